"""Draws batches across shards."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partialmethod
from typing import Any, NoReturn

import numpy as np

from diskreplay.errors import NotEnoughDataError, UnsupportedError
from diskreplay.fields.arguments import (
    MAX_BATCH,
    as_integers,
    check_count,
    check_exponent,
)
from diskreplay.fields.numbers import as_array
from diskreplay.generator import Generator
from diskreplay.ray.cluster import Shards, results
from diskreplay.ray.merging import Merger
from diskreplay.reading.batch import Batch
from diskreplay.reading.offsets import Offsets
from diskreplay.sampling.samplers import NO_ITEMS, check_total, importance_weights
from diskreplay.storage.layout import MAX_IDS, SOURCE_SHIFT, Array
from diskreplay.view import View

_MAX_PREFETCH = 64


def refusals(*names: str) -> list[Callable[..., NoReturn]]:
    def refuse(self: object, name: str, /, *arguments: Any, **options: Any) -> NoReturn:
        raise UnsupportedError(
            f"a sharded buffer has no {name}(); each shard is an ordinary store, so open it with "
            "ReplayBuffer(path, mode='r') on its node, or mix those of one node"
        )

    return [partialmethod(refuse, name) for name in names]  # type: ignore[misc]


class Seeds:
    """A seed for each batch. A copy in another process gives other seeds."""

    def __init__(self, seed: int | None) -> None:
        self._seed = seed
        self._generator = Generator() if seed is None else Generator(seed)
        self._copies = itertools.count()

    def __reduce__(self) -> tuple[Any, ...]:
        seed = self._seed
        return Seeds, (None if seed is None else Generator(seed, 1 + next(self._copies)).state,)

    def take(self) -> int:
        return self._generator.take(1)


class ShardedView:
    """The items of all shards, drawn uniformly. It can be passed to any process of the cluster."""

    def __init__(
        self,
        shards: Shards,
        offsets: Offsets,
        seeds: Seeds,
        output: str,
        alpha: float | None = None,
    ) -> None:
        self._alpha = alpha
        self._shards, self._offsets, self._seeds, self._output = shards, offsets, seeds, output
        self._merger: Merger | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_merger": None}

    def __repr__(self) -> str:
        shards = f"{self._shards.count} shards of {str(self._shards.path)!r}"
        return f"<{type(self).__name__}: {self._offsets.name} of {shards}>"

    def __len__(self) -> int:
        """The number of items."""
        return sum(count for count, _ in self._shards.call_each("total", self._offsets, None))

    wait = View.wait
    where, split, map, hindsight = refusals("where", "split", "map", "hindsight")
    stats, read, loader = refusals("stats", "read", "loader")

    def prioritized(self, alpha: float = 0.6) -> "PrioritizedShardedView":
        """The same items, drawn in proportion to `priority ** alpha` over all shards."""
        alpha = check_exponent(alpha, "alpha")
        return PrioritizedShardedView(self._shards, self._offsets, self._seeds, self._output, alpha)

    def sample(self, batch_size: int) -> Batch:
        """Items drawn with replacement. `batch.source` is the shard of each.

        Raises:
            NotEnoughDataError: No shard has an item.
            SchemaError: The shards disagree on a field.
        """
        return self._sampler(batch_size, None)(self._seeds.take())

    def batches(self, batch_size: int, *, steps: int, prefetch: int = 2) -> Iterator[Batch]:
        """`steps` samples, of which `prefetch` are drawn while the caller works."""
        return self._prefetched(self._sampler(batch_size, None), steps, prefetch)

    def _prefetched(
        self, sample: Callable[[int], Batch], steps: int, prefetch: int
    ) -> Iterator[Batch]:
        steps = check_count(steps, "steps", 0, MAX_IDS)
        prefetch = check_count(prefetch, "prefetch", 0, _MAX_PREFETCH)

        def batches() -> Iterator[Batch]:
            waiting: deque[Future[Batch]] = deque()
            with ThreadPoolExecutor(prefetch + 1, "diskreplay-prefetch") as threads:
                for _ in range(steps):
                    waiting.append(threads.submit(sample, self._seeds.take()))
                    if len(waiting) > prefetch:
                        yield waiting.popleft().result()
                while waiting:
                    yield waiting.popleft().result()

        return batches()

    def _sampler(self, batch_size: int, beta: float | None) -> Callable[[int], Batch]:
        count = check_count(batch_size, "batch_size", 1, MAX_BATCH)

        def sample(seed: int) -> Batch:
            generator, drawn = Generator(seed), None
            while drawn is None:
                drawn = self._draw(generator, count)
            batch, chances = drawn
            batch.source = batch.ids >> SOURCE_SHIFT
            if beta is not None:
                batch.weights = np.empty(count, np.float32)
                importance_weights(chances, beta, batch.weights)
            return batch if self._output == "numpy" else batch.to("cpu")

        return sample

    def _draw(self, generator: Generator, count: int) -> tuple[Batch, Array] | None:
        """A batch, and the chance of each item. `None` if a shard ran out after it was asked."""
        shares, merger = self._shares()
        sources = generator.sources(shares, count)
        places = {int(shard): np.flatnonzero(sources == shard) for shard in np.unique(sources)}
        parts = results(
            self._shards.send(
                shard, "draw", self._offsets, self._alpha, len(own), generator.take(1)
            )
            for shard, own in places.items()
        )
        if any(part is None for part in parts):
            return None
        chances = shares[sources]
        for own, (_, within) in zip(places.values(), parts, strict=True):
            chances[own] *= within
        return merger.merge([batch for batch, _ in parts], list(places.values())), chances

    def _shares(self) -> tuple[Array, Merger]:
        """Each shard's share of the draws, and a merger for their schemas as they are now."""
        answers = self._shards.call_each("total", self._offsets, self._alpha)
        totals = np.array([total for total, _ in answers], np.float64)
        if self._alpha is None and not totals.any():
            raise NotEnoughDataError(NO_ITEMS)
        check_total(totals.sum())
        merger, schemas = self._merger, [schema for _, schema in answers]
        if merger is None or merger.schemas != schemas:
            merger = self._merger = Merger(self._shards.path, self._offsets, schemas)
        return totals / totals.sum(), merger


class PrioritizedShardedView(ShardedView):
    """Draws by priority. A new row gets the highest priority on its own shard."""

    def sample(self, batch_size: int, beta: float = 0.4) -> Batch:
        """Items drawn by priority, with `batch.weights`: `(N * P) ** -beta` over its maximum."""
        return self._sampler(batch_size, check_exponent(beta, "beta"))(self._seeds.take())

    def batches(
        self, batch_size: int, beta: float = 0.4, *, steps: int, prefetch: int = 2
    ) -> Iterator[Batch]:
        """`steps` samples, each by the priorities of up to `prefetch` steps before."""
        sample = self._sampler(batch_size, check_exponent(beta, "beta"))
        return self._prefetched(sample, steps, prefetch)

    def update(self, ids: Any, priorities: Any) -> None:
        """Set priorities, given as `[B]` or `[B, 1]`. Evicted ids are skipped.

        Raises:
            ValueError: A priority is negative or not finite. Nothing has changed.
        """
        # Every shard gets them all, so that a bad one is refused by every shard alike.
        given = as_integers(ids, "ids"), as_array(priorities, "priorities")
        self._shards.call_each("update", self._offsets, self._alpha, *given)
