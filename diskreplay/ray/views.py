"""The views of a sharded buffer: each draws items from the shards, and joins them in a batch."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partialmethod
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from diskreplay._native.generator import Generator
from diskreplay._native.sumtree import importance_weights
from diskreplay.batch import Batch, interleave
from diskreplay.common.types import MAX_IDS, SOURCE_SHIFT, Array
from diskreplay.errors import NotEnoughDataError, SchemaError, UnsupportedError
from diskreplay.fields.arguments import MAX_BATCH, as_integers, check_count, check_exponent
from diskreplay.fields.numbers import as_array
from diskreplay.fields.schema import Schema
from diskreplay.fields.tree import flatten
from diskreplay.ray.cluster import Shards, results
from diskreplay.sampling.item_spec import ItemSpec
from diskreplay.sampling.items import ItemSchema
from diskreplay.sampling.read_plan import ReadPlan
from diskreplay.sampling.samplers import NO_ITEMS, check_total
from diskreplay.view import View

_MAX_PREFETCH = 64
_PADDING = {"str": "", "json": None}


def refusals(*names: str) -> list[Callable[..., NoReturn]]:
    """Methods with these names, which say that a sharded buffer does not have them."""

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
        return int(self._generator.take(1))


class ShardedView:
    """The items of all shards. It can be passed to any process of the cluster."""

    def __init__(
        self,
        shards: Shards,
        spec: ItemSpec,
        seeds: Seeds,
        output: str,
        alpha: float | None = None,
    ) -> None:
        self._alpha = alpha
        self._shards, self._spec, self._seeds, self._output = shards, spec, seeds, output
        self._joiner: _Joiner | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_joiner": None}

    def __repr__(self) -> str:
        shards = f"{self._shards.count} shards of {str(self._shards.path)!r}"
        return f"<{type(self).__name__}: {self._spec.name} of {shards}>"

    def __len__(self) -> int:
        """The number of items."""
        return sum(count for count, _ in self._shards.call_each("total", self._spec, None))

    wait = View.wait
    where, split, map, hindsight = refusals("where", "split", "map", "hindsight")
    stats, read, loader = refusals("stats", "read", "loader")

    def prioritized(self, alpha: float = 0.6) -> "ShardedView":
        """The same items, drawn in proportion to `priority ** alpha` over all shards.

        A new row gets the highest priority on its own shard.
        """
        alpha = check_exponent(alpha, "alpha")
        return ShardedView(self._shards, self._spec, self._seeds, self._output, alpha)

    def sample(self, batch_size: int, beta: float | None = None) -> Batch:
        """Items drawn with replacement. `batch.source` is the shard of each.

        Args:
            batch_size, beta: As for `View.sample`.

        Raises:
            NotEnoughDataError: No shard has an item.
            SchemaError: The shards disagree on a field.
        """
        return self._sampler(batch_size, beta)(self._seeds.take())

    def batches(
        self, batch_size: int, beta: float | None = None, *, steps: int, prefetch: int = 2
    ) -> Iterator[Batch]:
        """Yield `steps` samples. The next `prefetch` are drawn while the caller works.

        So a prioritized batch may miss the last `prefetch` updates.
        """
        sample = self._sampler(batch_size, beta)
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

    def update(self, ids: Any, priorities: Any) -> None:
        """Set a prioritized view's priorities, given as `[B]` or `[B, 1]`. Evicted ids are skipped.

        Raises:
            ValueError: A priority is negative or not finite. Nothing has changed.
        """
        self._require_priorities("update")
        # Every shard gets them all, so that a bad one is refused by every shard alike.
        given = as_integers(ids, "ids"), as_array(priorities, "priorities")
        self._shards.call_each("update", self._spec, self._alpha, *given)

    def _require_priorities(self, what: str) -> None:
        if self._alpha is None:
            raise TypeError(f"{what} is for a prioritized view; use view.prioritized()")

    def _sampler(self, batch_size: int, beta: float | None) -> Callable[[int], Batch]:
        count = check_count(batch_size, "batch_size", 1, MAX_BATCH)
        if beta is not None:
            self._require_priorities("beta")
        exponent = 0.4 if beta is None else check_exponent(beta, "beta")

        def sample(seed: int) -> Batch:
            generator, drawn = Generator(seed), None
            while drawn is None:
                drawn = self._draw(generator, count)
            batch, chances = drawn
            batch.source = batch.ids >> SOURCE_SHIFT
            if self._alpha is not None:
                batch.weights = importance_weights(chances, exponent)
            return batch if self._output == "numpy" else batch.to("cpu")

        return sample

    def _draw(self, generator: Generator, count: int) -> tuple[Batch, Array] | None:
        """A batch, and the chance of each item. `None` if a shard ran out after it was asked."""
        shares, joiner = self._shares()
        sources = generator.sources(shares, count)
        places = {int(shard): np.flatnonzero(sources == shard) for shard in np.unique(sources)}
        parts = results(
            self._shards.send(shard, "draw", self._spec, self._alpha, len(own), generator.take(1))
            for shard, own in places.items()
        )
        if any(part is None for part in parts):
            return None
        chances = shares[sources]
        for own, (_, within) in zip(places.values(), parts, strict=True):
            chances[own] *= within
        return joiner.join([batch for batch, _ in parts], list(places.values())), chances

    def _shares(self) -> tuple[Array, "_Joiner"]:
        """Each shard's share of the draws, and a joiner for their schemas as they are now."""
        answers = self._shards.call_each("total", self._spec, self._alpha)
        totals = np.array([total for total, _ in answers], np.float64)
        if self._alpha is None and not totals.any():
            raise NotEnoughDataError(NO_ITEMS)
        check_total(totals.sum())
        joiner, schemas = self._joiner, [schema for _, schema in answers]
        if joiner is None or joiner.schemas != schemas:
            joiner = self._joiner = _Joiner(self._shards.path, self._spec, schemas)
        return totals / totals.sum(), joiner


class _Joiner:
    """Makes one batch of the shards' parts, having checked that they agree on the fields."""

    def __init__(self, path: Path, spec: ItemSpec, schemas: list[dict[str, Any]]) -> None:
        self.schemas = schemas
        parsed = [Schema.parse(schema, path) for schema in schemas]
        items = [ItemSchema(schema, spec) if schema.fixed else None for schema in parsed]
        try:
            ReadPlan(items)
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
