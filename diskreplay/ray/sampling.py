"""Draws items from the shards, and joins them in a batch."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import numpy as np

from diskreplay._native.generator import Generator
from diskreplay._native.sumtree import importance_weights
from diskreplay.batch import Batch, interleave
from diskreplay.common.types import SOURCE_SHIFT, Array
from diskreplay.errors import NotEnoughDataError, SchemaError
from diskreplay.ray.cluster import Shards, results
from diskreplay.ray.shard import Form, Recipe
from diskreplay.sampling.item_spec import ItemSpec
from diskreplay.sampling.samplers import NO_ITEMS, check_total
from diskreplay.sampling.transforms import Functions

T = TypeVar("T")
_BLANKS = {"str": "", "json": None}


def prefetched(
    sample: Callable[[Generator], T], generators: Iterable[Generator], ahead: int
) -> Iterator[T]:
    """A sample for each generator. The next `ahead` are drawn while the caller works."""
    waiting: deque[Future[T]] = deque()
    with ThreadPoolExecutor(ahead + 1, "diskreplay-prefetch") as threads:
        for generator in generators:
            waiting.append(threads.submit(sample, generator))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


class Sampler(NamedTuple):
    """Which items a sharded view has, their chances, and the functions that map their batches."""

    shards: Shards
    spec: ItemSpec
    output: str
    alpha: float | None = None
    wheres: tuple[Mapping[str, Any], ...] = ()
    early: Functions = ()
    """Those that a loader runs before the copy to the device."""
    late: Functions = ()

    def recipe(self) -> Recipe:
        # Pickled anew for each call, so that the shards see what a function's variables are now.
        return Recipe(self.spec, self.alpha, tuple(map(cloudpickle.dumps, self.wheres)))

    def sample(self, count: int, beta: float, generator: Generator) -> Batch:
        drawn = None
        while drawn is None:
            drawn = self._draw(self.recipe(), generator, count)
        batch, chances = drawn
        batch.source = batch.ids >> SOURCE_SHIFT
        if self.alpha is not None:
            batch.weights = importance_weights(chances, beta)
        return batch if self.output == "numpy" else batch.to("cpu")

    def _draw(self, recipe: Recipe, generator: Generator, count: int) -> tuple[Batch, Array] | None:
        """A batch, and the chance of each item. `None` if a shard ran out after it was asked."""
        totals, forms = zip(*self.shards.call_each("total", recipe), strict=True)
        if self.alpha is None and not any(totals):
            raise NotEnoughDataError(NO_ITEMS)
        check_total(whole := np.sum(totals))
        shares = np.divide(totals, whole)
        shared = self._shared(forms)
        sources = generator.sources(shares, count)
        places = {int(shard): np.flatnonzero(sources == shard) for shard in np.unique(sources)}
        parts = results(
            self.shards.send(shard, "draw", recipe, len(own), generator.take(1))
            for shard, own in places.items()
        )
        if any(part is None for part in parts):
            return None
        chances = shares[sources]
        for own, (_, within) in zip(places.values(), parts, strict=True):
            chances[own] *= within
        batches = [batch for batch, _ in parts]
        _pad_text(batches, shared)
        return interleave(batches, list(places.values())), chances

    def _shared(self, forms: Sequence[dict[str, Form]]) -> dict[str, Form]:
        """The forms of every shard that has rows. It raises if they disagree."""
        (one, first), *others = ((index, own) for index, own in enumerate(forms) if own)
        for other, own in others:
            if odd := [name for name in first | own if first.get(name) != own.get(name)]:
                raise SchemaError(
                    f"shards {one} and {other} of {self.shards.path} disagree on {odd}, which one "
                    "lacks, or has in another type, shape or role; leave that out with keys="
                )
        return first


def _pad_text(batches: Sequence[Batch], forms: Mapping[str, Form]) -> None:
    """Pad episodes' text and JSON to the longest episode. `interleave` pads only arrays."""
    for name, form in forms.items():
        if form.steps.to_last and form.kind in _BLANKS:
            longest = max(len(batch[name][0]) for batch in batches)
            for batch in batches:
                padding = [_BLANKS[form.kind]] * (longest - len(batch[name][0]))
                batch[name] = [steps + padding for steps in batch[name]]
