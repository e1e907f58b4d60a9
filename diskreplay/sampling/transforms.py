"""The functions of `map`, applied to the batches of one store or of a mix.

In a mix they make a tree of *stages*, each a function or a join. A batch is cut into pieces, one
for each chain of functions that its views have. These go up the tree, and the root joins them all.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from diskreplay.batch import Batch
from diskreplay.fields.numbers import as_array
from diskreplay.sampling.forms import Forms
from diskreplay.sampling.mixing import Member
from diskreplay.sampling.pieces import Piece, bundle, is_bundle, joined, unbundle

Functions = tuple[Callable[[Any], Any], ...]
Waiting = dict[int, list[tuple[int, Piece]]]
"""By the number of the stage that comes next: pieces, each with that of the one where it began."""
_ROOT, _DONE = 0, -1


def apply(functions: Functions, batch: Any) -> Any:
    for function in functions:
        if (batch := function(batch)) is None:
            raise TypeError(f"map's function must return the batch, and {function!r} gave None")
    return batch


def identity_of(function: Callable[[Any], Any]) -> tuple[int, int]:
    """Equal for one function, or one method of one object. A function's own `==` may fail."""
    return id(getattr(function, "__self__", None)), id(getattr(function, "__func__", function))


@dataclass
class _Stage:
    number: int
    parent: int
    function: Callable[[Any], Any] | None
    """`None` for a join."""
    base: int
    """The first view of the mix whose ids and sources it sees."""
    is_early: bool = True
    """Whether a loader runs it before the copy to the device."""
    seen: dict[tuple[int, int], Forms] = field(default_factory=dict)
    """For a join: what each chain of functions first gave for each group of stores."""

    def run(self, pieces: list[tuple[int, Piece]]) -> list[tuple[int, Piece]]:
        if self.function:
            return [(start, p.counted_from(self.base).mapped(self.function)) for start, p in pieces]
        whole = joined([piece for _, piece in pieces], self.base)
        for start, piece in pieces:  # Views must agree even if they never share a batch.
            if (start, piece.group) not in self.seen and len(piece.places):
                forms = piece.forms()
                next(iter(self.seen.values()), forms).check(forms, same_batch=False)
                self.seen[start, piece.group] = forms
        return [(self.number, whole)]


class Transforms:
    """Calling it runs all the functions.

    Args:
        views: For each source: its functions, how many are early, and its place in each mix.
    """

    def __init__(self, views: Sequence[tuple[Functions, int, Sequence[Member]]]) -> None:
        functions, early, mixes = views[0]
        inner = mixes[0].maps if mixes else 0
        # Those of the whole view get the whole batch, and may return anything.
        self._early, self._late = functions[inner:early], functions[max(inner, early) :]
        self._stages = [_Stage(_ROOT, _DONE, None, 0)]
        self._numbers: dict[object, int] = {}
        self._bases: dict[object, int] = {}
        self._starts = np.array([self._add(source, *view) for source, view in enumerate(views)])
        """For each source, the stage at which its items begin."""
        self._distinct_starts = np.unique(self._starts).tolist()

    def _add(self, source: int, functions: Functions, early: int, mixes: Sequence[Member]) -> int:
        """Add the stages of one view from the root down, and give the number of the last."""
        if not mixes:
            return _ROOT
        stage, base, stop = self._stages[_ROOT], 0, mixes[0].maps
        stage.is_early &= early >= stop
        for depth in range(1, len(mixes) + 1):
            # The path to an inner mix, or `None` for the view's own functions.
            mix = tuple(member.position for member in mixes[:depth]) if depth < len(mixes) else None
            base = self._bases.setdefault(mix, source) if mix else base
            start = mixes[depth].maps if mix else 0
            for index in reversed(range(start, stop)):
                stage = self._below(stage, mix, functions[index], base, index < early)
            if mix and start < stop:  # An inner mix with no function is joined with the outer one.
                stage = self._below(stage, mix, None, base, True)
                stage.is_early &= early >= start
            stop = start
        return stage.number

    def _below(self, parent: _Stage, mix: object, function: Any, base: int, early: bool) -> _Stage:
        """Views that have the same functions share their stages, and so their calls."""
        key = parent.number, mix, identity_of(function), base, early
        if (number := self._numbers.setdefault(key, len(self._stages))) == len(self._stages):
            checked = None if function is None else partial(apply, (function,))
            self._stages.append(_Stage(number, parent.number, checked, base, early))
        return self._stages[number]

    def forget_forms(self) -> None:
        """For when the stores' fields have changed."""
        for stage in self._stages:
            stage.seen = {}

    def __call__(self, batch: Batch) -> Any:
        return apply(self._early + self._late, self._whole(batch))

    def early(self, batch: Batch) -> Any:
        """Run the early functions. If views are still to be joined, it gives a bundle of pieces."""
        if self._stages[_ROOT].is_early:
            return apply(self._early, self._whole(batch))
        waiting = self._climb(self._cut(batch), only_early=True)
        pieces = [((at, start), piece) for at, own in waiting.items() for start, piece in own]
        return bundle(pieces, batch.ids)

    def late(self, batch: Any) -> Any:
        """Run the other functions, on what `early` gave."""
        if not self._stages[_ROOT].is_early:
            waiting: Waiting = defaultdict(list)
            for (at, start), piece in unbundle(batch):
                waiting[at].append((start, piece))
            batch = self._finish(waiting)
        return apply(self._late, batch)

    def _whole(self, batch: Batch) -> Any:
        """What the functions of the whole view get."""
        has_stages = len(self._stages) > 1 or is_bundle(batch)
        return self._finish(self._cut(batch)) if has_stages else batch

    def _finish(self, waiting: Waiting) -> Any:
        [(_, whole)] = self._climb(waiting)[_DONE]
        return whole.value

    def _climb(self, waiting: Waiting, only_early: bool = False) -> Waiting:
        for stage in reversed(self._stages):  # A stage comes after its parent in the list.
            if stage.number in waiting and (stage.is_early or not only_early):
                waiting[stage.parent] += stage.run(waiting.pop(stage.number))
        return waiting

    def _cut(self, batch: Batch) -> Waiting:
        """A piece for each group of like stores and each stage at which its items begin."""
        waiting: Waiting = defaultdict(list)
        for _, piece in unbundle(batch):
            if len(self._distinct_starts) == 1 or not len(piece.places):
                start = int(self._starts[piece.view])
                waiting[start].append((start, piece))
                continue
            sources = as_array(piece.value.source, "source")
            starts = self._starts[sources]
            for start in (distinct := np.unique(starts).tolist()):
                own = np.flatnonzero(starts == start)
                taken = piece.take(own) if len(distinct) > 1 else piece
                waiting[start].append((start, taken._replace(view=int(sources[own[0]]))))
        return waiting
