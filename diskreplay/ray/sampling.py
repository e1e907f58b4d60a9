"""Draws items from the shards, and joins them in a batch."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import numpy as np

from diskreplay._native.generator import Generator
from diskreplay._native.sumtree import importance_weights
from diskreplay.batch import Batch, interleave
from diskreplay.common.types import SOURCE_SHIFT, Array
from diskreplay.errors import NotEnoughDataError, SchemaError
from diskreplay.fields.schema import Schema
from diskreplay.ray.cluster import Shards, results
from diskreplay.ray.shard import Recipe
from diskreplay.sampling.item_spec import ItemSpec
from diskreplay.sampling.items import ItemSchema
from diskreplay.sampling.mixing import groups_of
from diskreplay.sampling.pieces import pad_alike
from diskreplay.sampling.samplers import NO_ITEMS, check_total

T = TypeVar("T")
_MAX_SCHEMAS = 64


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
    """Which items a sharded view has, and their chances."""

    shards: Shards
    spec: ItemSpec
    output: str
    alpha: float | None = None
    wheres: tuple[Mapping[str, Any], ...] = ()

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
        totals, schemas = zip(*self.shards.call_each("total", recipe), strict=True)
        if self.alpha is None and not any(totals):
            raise NotEnoughDataError(NO_ITEMS)
        check_total(whole := np.sum(totals))
        shares = np.divide(totals, whole)
        item = _item_schema(self.shards.path, self.spec, schemas)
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
        pad_alike(batches, [item] * len(batches))
        return interleave(batches, list(places.values())), chances


@lru_cache(_MAX_SCHEMAS)
def _item_schema(path: Path, spec: ItemSpec, schemas: tuple[str, ...]) -> ItemSchema:
    """That of every shard with rows, given their schemas as JSON. It raises if they disagree."""
    parsed = [Schema.parse(json.loads(schema), path) for schema in schemas]
    items = [ItemSchema(schema, spec) if schema.fixed else None for schema in parsed]
    try:
        groups_of(items, [False] * len(items))
    except SchemaError as error:
        raise SchemaError(f"the shards of {path} disagree; {error}") from None
    return next(item for item in items if item)
