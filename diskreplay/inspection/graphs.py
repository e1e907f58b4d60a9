"""Looks into a graph without torch, in the raw form that a snapshot reads: a dict of PyG stores."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from diskreplay.common.types import Array
from diskreplay.fields.graphs.layout import Path, label

RawGraph = dict[Any, dict[str, Any]]
_PLAIN, _SIDES = "nodes", ("sources", "targets")


class Edges(NamedTuple):
    """An `edge_index`, and the groups of nodes that its two rows count in."""

    source: str
    target: str
    pairs: Array


def attributes(graph: RawGraph) -> dict[str, Any]:
    """Every value by its flat name, as in `"x"` or `"user__rates__item.edge_index"`."""
    return {
        label(key, path): value
        for key, store in graph.items()
        for path, value in _flattened(store["attributes"], ())
    }


def _flattened(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, part in value.items():
            yield from _flattened(part, (*path, key))
    else:
        yield path, value


def structure(graph: RawGraph) -> tuple[dict[str, int], list[Edges]]:
    """The size of each group of nodes, and the edges. A group is a type, or a bipartite side."""
    groups: dict[str, int] = {}
    edges = []
    for key, store in graph.items():
        pairs, shift = store["attributes"].get("edge_index"), store["increments"].get("edge_index")
        ends = (key[0], key[-1]) if isinstance(key, tuple) else (key or _PLAIN,) * 2
        if key is None and np.size(shift) == len(_SIDES):
            ends = _SIDES
            groups |= dict(zip(_SIDES, map(int, shift.reshape(-1)), strict=True))
        elif store["num_nodes"] is not None:
            groups[ends[0]] = store["num_nodes"]
        if isinstance(pairs, np.ndarray) and pairs.shape[:-1] == (2,):
            edges.append(Edges(ends[0], ends[1], pairs))
    return groups, edges


def sizes(graph: RawGraph) -> tuple[int, int]:
    """How many nodes and edges it has."""
    groups, edges = structure(graph)
    return sum(groups.values()), sum(part.pairs.shape[1] for part in edges)


def stray_indices(graph: RawGraph) -> Iterator[str]:
    """The attributes with an index that, in a batch, would point into another graph."""
    for key, store in graph.items():
        for name, limit in store["increments"].items():
            indices = np.asarray(store["attributes"][name])
            # A class that has nodes and shifts nothing has told us nothing of the range.
            unshifted = store["num_nodes"] and not limit.any()
            is_index = indices.dtype.kind in "iu" and not unshifted
            if is_index and ((indices < 0) | (indices >= limit)).any():
                yield label(key, (name,))
