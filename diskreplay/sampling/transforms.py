"""The functions of `map`, applied to the batches of one store or of a mix.

They make a tree. Its leaves have the functions of single views, and its other nodes those of the
mixes that hold them. A batch goes up it in pieces, which each mix joins.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from diskreplay.batch import Batch
from diskreplay.fields.numbers import as_array
from diskreplay.sampling.mixing import Member
from diskreplay.sampling.pieces import Piece, bundle, is_bundle, joined, unbundle

Functions = tuple[Callable[[Any], Any], ...]


def apply(functions: Functions, batch: Any) -> Any:
    for function in functions:
        if (batch := function(batch)) is None:
            raise TypeError(f"map's function must return the batch, and {function!r} gave None")
    return batch


def identity_of(function: Callable[[Any], Any]) -> tuple[int, int]:
    """Equal for one function, or one method of one object. A function's own `==` may fail."""
    return id(getattr(function, "__self__", None)), id(getattr(function, "__func__", function))


@dataclass(eq=False)
class _Node:
    number: int
    parent: "_Node | None"
    early: Functions
    late: Functions
    first: int
    """The first source of the mix whose ids and sources the functions see."""
    is_mix: bool
    starts_early: bool = True
    """Whether all that comes before its functions runs before the copy to the device."""


Waiting = dict[_Node, list[Piece]]


class Transforms:
    """Calling it runs all the functions. It does not depend on the stores' fields.

    Args:
        views: For each source: its functions, how many are early, and its place in each mix.
    """

    def __init__(self, views: Sequence[tuple[Functions, int, Sequence[Member]]]) -> None:
        nodes: dict[object, _Node] = {}
        firsts: dict[object, int] = {}
        leaves = []
        for source, (functions, early, mixes) in enumerate(views):
            starts = [*(member.maps for member in mixes), 0]
            node, stop, first = None, len(functions), 0
            for depth, start in enumerate(starts):
                cut = min(max(early, start), stop)
                own = functions[start:cut], functions[cut:stop]
                key: object = tuple(member.position for member in mixes[:depth])
                if is_mix := depth < len(mixes):
                    first = firsts.setdefault(key, source)
                else:  # Views with the same functions share a leaf, and so a call.
                    key = (node, first, cut, *map(identity_of, functions[:stop])) if stop else node
                if start < stop or not (node and is_mix):  # An inner mix with none needs no join.
                    node = nodes.setdefault(key, _Node(len(nodes), node, *own, first, is_mix))
                    node.starts_early &= early >= start
                stop = start
            assert node
            leaves.append(node.number)
        self._nodes, self._leaves = list(nodes.values()), np.array(leaves)
        self._root = self._nodes[0]
        self._has_own = any(node.early or node.late for node in self._nodes[1:])

    def __call__(self, batch: Batch) -> Any:
        return apply(self._root.early + self._root.late, self._joined(batch))

    def early(self, batch: Batch) -> Any:
        """Run the early functions. If views are still to be joined, it gives a batch of pieces."""
        if self._root.starts_early:
            return apply(self._root.early, self._joined(batch))
        waiting, done = self._split(batch), []
        for node, pieces in self._upwards(waiting):
            if node.starts_early:
                pieces = _run(node, node.early, pieces)
                if node.parent and node.parent.starts_early:
                    waiting.setdefault(node.parent, []).extend(pieces)
                    continue
            done += [piece._replace(node=node.number) for piece in pieces]
        return bundle(done, batch.ids)

    def late(self, batch: Any) -> Any:
        """Run the other functions, on what `early` gave."""
        if self._root.starts_early:
            return apply(self._root.late, batch)
        waiting: Waiting = {}
        for piece in unbundle(batch):
            waiting.setdefault(self._nodes[piece.node], []).append(piece)
        return apply(self._root.late, self._join(waiting, early=False))

    def _joined(self, batch: Batch) -> Any:
        """What the root's functions get."""
        if not (self._has_own or is_bundle(batch)):
            return batch
        return self._join(self._split(batch), early=True)

    def _join(self, waiting: Waiting, early: bool) -> Any:
        for node, pieces in self._upwards(waiting):
            if node.parent:
                functions = node.early + node.late if early else node.late
                waiting.setdefault(node.parent, []).extend(_run(node, functions, pieces))
        return joined(waiting[self._root], 0).value

    def _upwards(self, waiting: Waiting) -> Iterator[tuple[_Node, list[Piece]]]:
        return ((node, waiting[node]) for node in reversed(self._nodes) if node in waiting)

    def _split(self, batch: Batch) -> Waiting:
        """Each leaf's items, in a piece for each group of like stores."""
        if len(self._nodes) == 2 and not is_bundle(batch):
            return {self._nodes[1]: unbundle(batch)}
        waiting: Waiting = {}
        for piece in unbundle(batch):
            sources = (
                as_array(piece.value.source, "source") if len(piece.places) else [piece.source]
            )
            leaves = self._leaves[sources]
            for leaf in (distinct := np.unique(leaves).tolist()):
                own = np.flatnonzero(leaves == leaf)
                taken = piece.take(own) if len(distinct) > 1 else piece
                taken = taken._replace(source=int(sources[own[0]]))
                waiting.setdefault(self._nodes[leaf], []).append(taken)
        return waiting


def _run(node: _Node, functions: Functions, pieces: list[Piece]) -> list[Piece]:
    for_node = [joined(pieces, node.first)] if node.is_mix else pieces
    if not functions:
        return for_node
    return [p.counted_from(node.first).mapped(lambda v: apply(functions, v)) for p in for_node]
