"""How the ranks of `torch.distributed` share a pass."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.distributed as dist

from diskreplay.common.types import Array
from diskreplay.loader.order import Order


@dataclass(frozen=True)
class Share:
    """One rank's part of a pass over `count` items: every `ranks`-th of them."""

    count: int
    batch_size: int
    drop_last: bool
    rank: int
    ranks: int

    @property
    def batches(self) -> int:
        """Their number. It is equal on all ranks, or one would wait for the others for ever."""
        step = self.batch_size * self.ranks
        return self.count // step if self.drop_last else -(-self.count // step)

    def places(self, index: int) -> Array:
        """The places in the pass that this rank's batch number `index` takes."""
        rank, ranks, size, batches = self.rank, self.ranks, self.batch_size, self.batches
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


def agree(seed: int, epoch: int, order: Order) -> tuple[int, int, Order]:
    """Rank 0's arguments, on every rank: each may have seen a live store at another moment."""
    _, ranks = place()
    if ranks == 1:
        return seed, epoch, order
    first: list[Any] = [seed, epoch, order]
    dist.broadcast_object_list(first, src=0)
    suits = [True] * ranks
    dist.all_gather_object(suits, order.suits(first[2]))
    if not all(suits):
        raise ValueError(
            f"ranks share a pass over one store, but rank {suits.index(False)} has another store "
            "than rank 0, with other items; give steps= to have each rank sample its own"
        )
    return first[0], first[1], first[2]
