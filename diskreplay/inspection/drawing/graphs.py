"""Draws a graph as SVG. No text from a store goes into the drawing."""

from itertools import islice
from typing import NamedTuple

import networkx  # type: ignore[import-untyped]
import numpy as np

from diskreplay.common.types import Array
from diskreplay.inspection import graphs
from diskreplay.inspection.drawing.scales import COLOURS, data_url, drawable, evenly, span

_NODES, _EDGES = 120, 600
_WAVE = 30  # Nodes taken at a time, so that one hub's neighbours do not fill the drawing.
_WIDTH, _HEIGHT, _MARGIN = 270, 230, 12


class Drawing(NamedTuple):
    nodes: int
    edges: int
    drawn_nodes: int
    drawn_edges: int
    key: dict[str, str]
    """The colour of each type or one-hot class that is drawn, if there are several."""
    url: str


def draw_graph(graph: graphs.RawGraph) -> Drawing:
    """Of a value as a snapshot gives it. A large graph is cut down to a connected part."""
    groups, edges = graphs.structure(graph)
    groups = dict(islice(groups.items(), len(COLOURS)))
    ends, pairs = np.cumsum([0, *groups.values()])[1:], _numbered(groups, edges)
    nodes = _connected(pairs, sum(groups.values()))
    pairs = _thinned(nodes.searchsorted(pairs[np.isin(pairs, nodes).all(axis=1)]))
    kinds = ends.searchsorted(nodes, "right")
    places = _places(graph, nodes, kinds, pairs)
    kinds = _labels(graph, nodes) if len(groups) == 1 else kinds
    names = {
        kind: [*groups][kind] if len(groups) > 1 else f"x[{kind}]" for kind in np.unique(kinds)
    }
    key = {name: COLOURS[kind % len(COLOURS)] for kind, name in names.items() if kinds.any()}
    url = data_url("svg+xml", _svg(places, kinds, pairs).encode())
    return Drawing(*graphs.sizes(graph), len(kinds), len(pairs), key, url)


def _svg(places: Array, kinds: Array, pairs: Array) -> str:
    x = np.interp(places[:, 0], span(places[:, 0]), (_MARGIN, _WIDTH - _MARGIN))
    y = np.interp(places[:, 1], span(places[:, 1]), (_HEIGHT - _MARGIN, _MARGIN))
    placed = np.isfinite(x + y)
    lines = (
        f"M{x[a]:.1f} {y[a]:.1f}L{x[b]:.1f} {y[b]:.1f}" for a, b in pairs[placed[pairs].all(1)]
    )
    width, radius = np.clip(100 / (len(pairs) + 1), 0.4, 1.5), 5 if len(kinds) < 50 else 2.5
    dots = (
        f'<circle cx="{x[i]:.1f}" cy="{y[i]:.1f}" r="{radius}" fill="{COLOURS[colour]}"/>'
        for i, colour in enumerate(kinds % len(COLOURS))
        if placed[i]
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}">'
        f'<path d="{"".join(lines)}" stroke="#a9b1bd" stroke-width="{width:.1f}"/>'
        f"{''.join(dots)}</svg>"
    )


def _numbered(groups: dict[str, int], edges: list[graphs.Edges]) -> Array:
    """The edges whose ends exist, with the nodes numbered on through the groups."""
    starts = dict(zip(groups, np.cumsum([0, *groups.values()]).tolist(), strict=False))
    found = [np.zeros((0, 2), np.int64)]
    for source, target, pairs in edges:
        if source in groups and target in groups:
            counts, shifts = np.array([[d[source], d[target]] for d in (groups, starts)])
            inside = ((pairs.T >= 0) & (counts > pairs.T)).all(axis=1)
            found.append(pairs.T[inside].astype(np.int64) + shifts)
    return np.concatenate(found)


def _connected(pairs: Array, count: int) -> Array:
    """The nodes to draw, in order: breadth first from an edge, and from another if they run out."""
    nodes = np.zeros(0, np.int64)
    while count > _NODES > len(nodes):
        reached = np.isin(pairs, nodes)
        new = np.setdiff1d(pairs[reached.any(axis=1)], nodes)
        new = new if len(new) else pairs[~reached][:1]
        new = new if len(new) else np.setdiff1d(np.arange(_NODES), nodes)
        nodes = np.union1d(nodes, new[evenly(len(new), min(_NODES - len(nodes), _WAVE))])
    return nodes if count > _NODES else np.arange(count)


def _thinned(pairs: Array) -> Array:
    """Of too many edges, those of a spanning forest and an even sample of all."""
    if len(pairs) <= _EDGES:
        return pairs
    forest = networkx.minimum_spanning_tree(networkx.Graph(np.unique(pairs, axis=0).tolist()))
    spanning = np.array(forest.edges, np.int64).reshape(-1, 2)
    return np.concatenate([spanning, pairs[evenly(len(pairs), _EDGES - len(spanning))]])


def _node_table(graph: graphs.RawGraph, name: str, nodes: Array) -> Array | None:
    """The rows of the drawn nodes, if the graph has this attribute with several columns."""
    table = graph[None]["attributes"].get(name)
    if isinstance(table, np.ndarray) and table.ndim == 2 and table.dtype.kind != "c":
        fits = len(table) > nodes.max(initial=-1) and table.shape[1] > 1
        return drawable(table[nodes]) if fits else None
    return None


def _labels(graph: graphs.RawGraph, nodes: Array) -> Array:
    """Each node's class, if `x` is one-hot."""
    x = _node_table(graph, "x", nodes)
    if x is not None and np.isin(x, (0, 1)).all() and (x.sum(axis=1) == 1).all():
        return np.asarray(x.argmax(axis=1))
    return np.zeros(len(nodes), np.int64)


def _places(graph: graphs.RawGraph, nodes: Array, kinds: Array, pairs: Array) -> Array:
    """Two rows for a bipartite graph, `pos` if there is one, and otherwise a layout by springs."""
    sides = np.bincount(kinds)
    if len(sides) == 2 and (kinds[pairs[:, 0]] != kinds[pairs[:, 1]]).all():
        along = np.concatenate([(np.arange(count) + 0.5) / max(count, 1) for count in sides])
        return np.stack([along, -kinds], axis=1)
    if (given := _node_table(graph, "pos", nodes)) is not None:
        return given[:, :2]
    network = networkx.empty_graph(len(kinds))
    network.add_edges_from(pairs.tolist())
    if len(parts := list(networkx.connected_components(network))) > 1:
        # Unless tied to a hidden node, they fly apart until each looks like one dot.
        network.add_edges_from([(-1, min(part)) for part in parts], weight=0.3)
    places = networkx.spring_layout(network, iterations=300, seed=0)
    return np.array([places[node] for node in range(len(kinds))], float).reshape(-1, 2)
