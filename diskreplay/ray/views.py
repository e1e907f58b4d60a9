"""`ShardedView`: the items of all the shards of a buffer."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial, partialmethod
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from diskreplay._native.generator import Generator
from diskreplay.batch import Batch
from diskreplay.common.types import MAX_IDS
from diskreplay.errors import SchemaError, UnsupportedError
from diskreplay.fields.arguments import (
    MAX_BATCH,
    as_integers,
    check_count,
    check_exponent,
    check_seed,
)
from diskreplay.fields.numbers import as_array
from diskreplay.ray.sampling import Sampler, prefetched
from diskreplay.sampling.filters import ids_or_mask
from diskreplay.sampling.transforms import apply
from diskreplay.view import View

if TYPE_CHECKING:
    from diskreplay.ray.loader import ShardedLoader

_MAX_PREFETCH = 64


def refusals(*names: str) -> list[Callable[..., NoReturn]]:
    """Methods with these names, which say that a sharded buffer does not have them."""

    def refuse(self: object, name: str, /, *arguments: Any, **options: Any) -> NoReturn:
        raise UnsupportedError(
            f"a sharded buffer has no {name}(); each shard is an ordinary store, so open it with "
            "ReplayBuffer on its node: with mode='r', or to revise it, after closing this buffer"
        )

    return [partialmethod(refuse, name) for name in names]  # type: ignore[misc]


class Seeds:
    """A seed for each batch. A copy in another process gives other seeds."""

    def __init__(self, seed: int | None) -> None:
        self._seed = seed
        self.generator = Generator() if seed is None else Generator(seed)
        self._copies = itertools.count()

    def __reduce__(self) -> tuple[Any, ...]:
        seed = self._seed
        return Seeds, (None if seed is None else Generator(seed, 1 + next(self._copies)).state,)

    def take(self) -> int:
        return int(self.generator.take(1))


class ShardedView:
    """The items of all shards. It can be passed to any process of the cluster."""

    def __init__(self, sampler: Sampler, seeds: Seeds) -> None:
        self._sampler, self._seeds = sampler, seeds

    def __repr__(self) -> str:
        shards, spec = self._sampler.shards, self._sampler.spec
        of = f"{shards.count} shards of {str(shards.path)!r}"
        return f"<{type(self).__name__}: {spec.name} of {of}>"

    def __len__(self) -> int:
        """The number of items."""
        uniform = self._sampler.recipe()._replace(alpha=None)
        return int(sum(count for count, _ in self._sampler.shards.call_each("total", uniform)))

    wait = View.wait
    split, weighted, hindsight, packed = refusals("split", "weighted", "hindsight", "packed")
    stats, sizes, read, to_pandas = refusals("stats", "sizes", "read", "to_pandas")
    episode_table, locate, shift = refusals("episode_table", "locate", "shift")

    def _with(self, **changes: Any) -> "ShardedView":
        return ShardedView(self._sampler._replace(**changes), self._seeds)

    def where(
        self,
        *,
        episodes: Any = None,
        rows: Any = None,
        newest: int | None = None,
        since: None = None,
    ) -> "ShardedView":
        """As `View.where` on a mix of the shards, with ids or functions.

        A function runs on each shard, for that shard's rows or episodes. It is sent with every
        call, and when a value that it refers to has changed, it judges them all again.
        """
        if since is not None:
            raise SchemaError("each shard has ids of its own, so none is a start; use newest=")
        tests = {"episodes": episodes, "rows": rows, "newest": newest}
        for name in ("episodes", "rows"):
            if (given := tests[name]) is not None and not callable(given):
                ids = ids_or_mask(given, name, "ids or a function")
                if ids.dtype == np.bool_:
                    raise SchemaError(f"on shards, {name}= takes ids or a function, not a mask")
                tests[name] = ids.copy()
        view = self._with(wheres=(*self._sampler.wheres, tests))
        len(view)  # The shards check the tests, and find the ids before any is evicted.
        return view

    def map(self, function: Callable[[Batch], Any], *, workers: bool = False) -> "ShardedView":
        """As `View.map`. The function gets the joined batch, in the process that samples."""
        if not callable(function):
            raise TypeError(f"map takes a function of a batch, got {function!r:.80}")
        early, late = self._sampler.early, (*self._sampler.late, function)
        return self._with(early=early + late, late=()) if workers else self._with(late=late)

    def prioritized(self, alpha: float = 0.6) -> "ShardedView":
        """The same items, drawn in proportion to `priority ** alpha` over all shards.

        A new row gets the highest priority on its own shard.
        """
        return self._with(alpha=check_exponent(alpha, "alpha"))

    def sample(self, batch_size: int, beta: float | None = None) -> Batch:
        """Items drawn with replacement. `batch.source` is the shard of each.

        Args:
            batch_size, beta: As for `View.sample`.

        Raises:
            NotEnoughDataError: No shard has an item.
            SchemaError: The shards disagree on a field.
        """
        return self._mapped(self._sampling(batch_size, beta)(Generator(self._seeds.take())))

    def batches(
        self, batch_size: int, beta: float | None = None, *, steps: int, prefetch: int = 2
    ) -> Iterator[Batch]:
        """Yield `steps` samples. The next `prefetch` are drawn while the caller works.

        So a prioritized batch may miss the last `prefetch` updates.
        """
        sample = self._sampling(batch_size, beta)
        steps = check_count(steps, "steps", 0, MAX_IDS)
        prefetch = check_count(prefetch, "prefetch", 0, _MAX_PREFETCH)
        generators = (Generator(self._seeds.take()) for _ in range(steps))
        return (self._mapped(batch) for batch in prefetched(sample, generators, prefetch))

    def loader(
        self,
        batch_size: int,
        *,
        steps: int | None = None,
        device: Any = None,
        seed: int | None = None,
    ) -> "ShardedLoader":
        """As `View.loader` with `steps`, which it needs. The shards are its workers."""
        from diskreplay.ray.loader import ShardedLoader

        if steps is None:
            raise ValueError("a sharded view's loader samples its batches, so it needs steps=")
        return ShardedLoader(
            self._sampler,
            check_count(batch_size, "batch_size", 1, MAX_BATCH),
            check_count(steps, "steps", 0, MAX_IDS),
            device,
            self._seeds.take() if seed is None else check_seed(seed),
        )

    def update(self, ids: Any, priorities: Any) -> None:
        """Set a prioritized view's priorities, given as `[B]` or `[B, 1]`. Evicted ids are skipped.

        Raises:
            ValueError: A priority is negative or not finite. Nothing has changed.
        """
        self._require_priorities("update")
        # Every shard gets them all, so that a bad one is refused by every shard alike.
        given = as_integers(ids, "ids"), as_array(priorities, "priorities")
        self._sampler.shards.call_each("update", self._sampler.recipe(), *given)

    def _require_priorities(self, what: str) -> None:
        if self._sampler.alpha is None:
            raise TypeError(f"{what} is for a prioritized view; use view.prioritized()")

    def _sampling(self, batch_size: int, beta: float | None) -> Callable[[Generator], Batch]:
        count = check_count(batch_size, "batch_size", 1, MAX_BATCH)
        if beta is not None:
            self._require_priorities("beta")
        exponent = 0.4 if beta is None else check_exponent(beta, "beta")
        return partial(self._sampler.sample, count, exponent)

    def _mapped(self, batch: Batch) -> Batch:
        return apply(self._sampler.early + self._sampler.late, batch)  # type: ignore[no-any-return]
