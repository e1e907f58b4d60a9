"""How the ranks of `torch.distributed` share a pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch.distributed as dist

from diskreplay.common.types import Array

T = TypeVar("T")


@dataclass(frozen=True)
class Share:
    """One rank's part of a pass over `count` items: every `ranks`-th of them."""

    count: int
    batch_size: int
    drop_last: bool
    rank: int
    ranks: int
    edges: list[int] | None = None
    """With a budget: where all ranks' batches start. It takes every `ranks`-th of those."""

    @property
    def batches(self) -> int:
        """Their number. It is equal on all ranks, or one would wait for the others for ever."""
        if self.edges:
            return -(-(len(self.edges) - 1) // self.ranks)
        step = self.batch_size * self.ranks
        return self.count // step if self.drop_last else -(-self.count // step)

    def places(self, index: int) -> Array:
        """The places in the pass that this rank's batch number `index` takes."""
        rank, ranks, size, batches = self.rank, self.ranks, self.batch_size, self.batches
        if self.edges:
            turn = (rank + index * ranks) % (len(self.edges) - 1)  # Too few items to go round.
            return np.arange(self.edges[turn], self.edges[turn + 1])
        own = len(range(rank, self.count, ranks))
        if own < batches:  # Too few items to go round, so it repeats one of another rank's.
            return np.array([(rank + index * ranks) % self.count])
        # Leave at least one item for each later batch.
        spare = own - batches + index
        start, stop = min(index * size, spare), min((index + 1) * size, spare + 1)
        return np.arange(rank + start * ranks, rank + stop * ranks, ranks)


def place() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def levelled(edges: list[int], count: int, drop_last: bool) -> list[int]:
    """The edges of the full batches among `count` items, made to go round the ranks evenly.

    Without `drop_last`, the rest is a batch too, and the largest are halved as far as they can be.
    """
    ranks = place()[1]
    if drop_last:
        return edges[: len(edges) - (len(edges) - 1) % ranks]
    edges = edges + [count] * (edges[-1] < count)
    while (len(edges) - 1) % ranks and len(edges) <= count:
        widest = int(np.diff(edges).argmax())
        edges.insert(widest + 1, (edges[widest] + edges[widest + 1]) // 2)
    return edges


def of_all(value: T) -> list[T]:
    """Each rank's value, on every rank."""
    values = [value] * place()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def of_first(make: Callable[[], T]) -> T:
    """What `make` gives or raises on rank 0, on every rank: each sees a live store differently."""
    rank, ranks = place()
    if ranks == 1:
        return make()
    outcome: list[Any] = [None, None]
    try:
        outcome[0] = None if rank else make()
    except Exception as error:
        outcome[1] = error
    dist.broadcast_object_list(outcome, src=0)
    if outcome[1]:
        raise outcome[1]
    return outcome[0]  # type: ignore[no-any-return]


def check_stores(suits: bool) -> None:
    """Raise on every rank, unless each one's stores suit those of rank 0."""
    if not all(answers := of_all(suits)):
        raise ValueError(
            f"ranks share a pass over one store, but rank {answers.index(False)} has another store "
            "than rank 0, with other items; give each rank a mix of all the stores, or give steps= "
            "alone to have each sample its own"
        )
