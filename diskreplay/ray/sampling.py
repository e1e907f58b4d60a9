"""Draws items from the shards, and joins them in a batch."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import numpy as np

from diskreplay._native.generator import Generator
from diskreplay._native.sumtree import importance_weights
from diskreplay.batch import Batch, interleave
from diskreplay.common.types import SOURCE_SHIFT, Array
from diskreplay.errors import NotEnoughDataError, SchemaError
from diskreplay.fields.schema import Schema
from diskreplay.fields.tree import flatten
from diskreplay.ray.cluster import Shards, results
from diskreplay.ray.shard import Recipe
from diskreplay.sampling.item_spec import ItemSpec
from diskreplay.sampling.items import ItemSchema
from diskreplay.sampling.mixing import groups_of
from diskreplay.sampling.samplers import NO_ITEMS, check_total

T = TypeVar("T")
_PADDING = {"str": "", "json": None}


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


@dataclass
class Sampler:
    """Which items a sharded view has, and their chances."""

    shards: Shards
    spec: ItemSpec
    output: str
    alpha: float | None = None
    wheres: tuple[Mapping[str, Any], ...] = ()
    _joiner: "_Joiner | None" = field(default=None, init=False)

    def recipe(self) -> Recipe:
        # Pickled anew for each call, so that the shards see what a function's variables are now.
        return Recipe(self.spec, self.alpha, tuple(map(cloudpickle.dumps, self.wheres)))

    def count(self) -> int:
        answers = self.shards.call_each("total", self.recipe()._replace(alpha=None))
        return int(sum(count for count, _ in answers))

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
        shares, joiner = self._shares(recipe)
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
        return joiner.join([batch for batch, _ in parts], list(places.values())), chances

    def _shares(self, recipe: Recipe) -> tuple[Array, "_Joiner"]:
        """Each shard's share of the draws, and a joiner for their schemas as they are now."""
        answers = self.shards.call_each("total", recipe)
        totals = np.array([total for total, _ in answers], np.float64)
        if self.alpha is None and not totals.any():
            raise NotEnoughDataError(NO_ITEMS)
        check_total(totals.sum())
        joiner, schemas = self._joiner, [schema for _, schema in answers]
        if joiner is None or joiner.schemas != schemas:
            joiner = self._joiner = _Joiner(self.shards.path, self.spec, schemas)
        return totals / totals.sum(), joiner


class _Joiner:
    """Makes one batch of the shards' parts, having checked that they agree on the fields."""

    def __init__(self, path: Path, spec: ItemSpec, schemas: list[dict[str, Any]]) -> None:
        self.schemas = schemas
        parsed = [Schema.parse(schema, path) for schema in schemas]
        items = [ItemSchema(schema, spec) if schema.fixed else None for schema in parsed]
        try:
            groups_of(items, [False] * len(items))
        except SchemaError as error:
            raise SchemaError(f"the shards of {path} disagree; {error}") from None
        outputs = next(item.outputs for item in items if item)
        self._padding = {
            name: _PADDING[output.codec.kind]
            for name, output in outputs.items()
            if output.steps.to_last and output.codec.kind in _PADDING
        }

    def join(self, parts: Sequence[Batch], places: Sequence[Array]) -> Batch:
        """A batch with the items of each part at its places."""
        batch = interleave(parts, places)
        fields = flatten(batch)
        for name, padding in self._padding.items():
            longest = max(map(len, fields[name]))
            for steps in fields[name]:
                steps += [padding] * (longest - len(steps))
        return batch
