"""A few of a field's graphs, drawn."""

from itertools import islice
from typing import NamedTuple

import networkx  # type: ignore[import-untyped]
import numpy as np

from diskreplay.inspection import graphs
from diskreplay.report import plots
from diskreplay.report.histograms import leading_fields
from diskreplay.snapshot import Snapshot
from diskreplay.storage.layout import Array

_FIELDS, _SAMPLES = 2, 8
_NODES, _EDGES = 120, 600
_SIZE = (2.7, 2.3)


class Drawing(NamedTuple):
    id: int
    nodes: int
    edges: int
    drawn_nodes: int
    drawn_edges: int
    url: str


class Samples(NamedTuple):
    drawings: list[Drawing]
    groups: list[str]
    """The node types, or the two sides, in the order of their colours."""


def graph_samples(snapshot: Snapshot) -> dict[str, Samples]:
    names = [n for n in leading_fields(snapshot) if snapshot.schema.codecs[n].kind == "graph"]
    ids = snapshot.at(plots.evenly(snapshot.rows, _SAMPLES))
    return {name: _samples(snapshot, name, ids) for name in names[:_FIELDS] if len(ids)}


def _samples(snapshot: Snapshot, name: str, ids: Array) -> Samples:
    drawings = [_draw(id, snapshot.value(name, id)) for id in ids.tolist()]
    groups, _ = graphs.structure(snapshot.value(name, ids[0]))
    return Samples(drawings, list(groups)[: len(plots.COLOURS)])


def _draw(id: int, graph: graphs.RawGraph) -> Drawing:
    groups, edges = graphs.structure(graph)
    groups = dict(islice(groups.items(), len(plots.COLOURS)))
    share = min(1, _NODES / max(sum(groups.values()), 1))
    kept = {name: int(np.ceil(count * share)) for name, count in groups.items()}
    pairs = _pairs_among(kept, edges)
    pairs = pairs[plots.evenly(len(pairs), _EDGES)]
    kinds = np.repeat(np.arange(len(kept)), list(kept.values())).astype(np.int64)
    places = _places(graph, kinds, pairs)
    kinds = _labels(graph, len(kinds)) if len(kept) == 1 else kinds
    with plots.drawing(_SIZE) as plot:
        axes = plot.axes
        axes.set_position((0.03, 0.03, 0.94, 0.94))
        axes.set_axis_off()
        segments = np.pad(places[pairs], ((0, 0), (0, 1), (0, 0)), constant_values=np.nan)
        width = np.clip(70 / (len(pairs) + 1), 0.3, 1.1)
        axes.plot(*segments.reshape(-1, 2).T, color="#a9b1bd", linewidth=width)
        size = 7 if len(kinds) < 50 else 3.5
        for index, colour in enumerate(plots.COLOURS):
            axes.plot(*places[kinds % len(plots.COLOURS) == index].T, "o", c=colour, ms=size, mew=0)
    return Drawing(id, *graphs.sizes(graph), len(kinds), len(pairs), plot.url)


def _pairs_among(kept: dict[str, int], edges: list[graphs.Edges]) -> Array:
    """The edges between the first nodes of each group, which are numbered on through the groups."""
    starts = dict(zip(kept, np.cumsum([0, *kept.values()]).tolist(), strict=False))
    found = [np.zeros((0, 2), np.int64)]
    for source, target, pairs in edges:
        if source in kept and target in kept:
            counts, shifts = np.array([[d[source], d[target]] for d in (kept, starts)])
            inside = ((pairs.T >= 0) & (counts > pairs.T)).all(axis=1)
            found.append(pairs.T[inside].astype(np.int64) + shifts)
    return np.concatenate(found)


def _node_table(graph: graphs.RawGraph, name: str, count: int) -> Array | None:
    """The rows of the drawn nodes, if the graph has this attribute with several columns."""
    table = graph[None]["attributes"].get(name)
    if isinstance(table, np.ndarray) and table.ndim == 2 and table.dtype.kind != "c":
        return plots.drawable(table[:count]) if len(table) >= count and table.shape[1] > 1 else None
    return None


def _labels(graph: graphs.RawGraph, count: int) -> Array:
    """Each node's class, if `x` is one-hot."""
    x = _node_table(graph, "x", count)
    if x is not None and np.isin(x, (0, 1)).all() and (x.sum(axis=1) == 1).all():
        return np.asarray(x.argmax(axis=1))
    return np.zeros(count, np.int64)


def _places(graph: graphs.RawGraph, kinds: Array, pairs: Array) -> Array:
    """Two rows for a bipartite graph, `pos` if there is one, and otherwise a layout by springs."""
    sides = np.bincount(kinds)
    if len(sides) == 2 and (kinds[pairs[:, 0]] != kinds[pairs[:, 1]]).all():
        along = np.concatenate([(np.arange(count) + 0.5) / max(count, 1) for count in sides])
        return np.stack([along, -kinds], axis=1)
    if (given := _node_table(graph, "pos", len(kinds))) is not None:
        return given[:, :2]
    network = networkx.empty_graph(len(kinds))
    network.add_edges_from(pairs.tolist())
    places = networkx.spring_layout(network, iterations=300, seed=0)
    return np.array([places[node] for node in network], float).reshape(-1, 2)
