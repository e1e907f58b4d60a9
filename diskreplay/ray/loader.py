"""`ShardedLoader`: what a sharded view's `loader` returns."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from diskreplay._native.generator import Generator
from diskreplay.batch import Batch
from diskreplay.common.types import MAX_IDS
from diskreplay.fields.arguments import check_count, check_exponent
from diskreplay.loader import ranks
from diskreplay.loader.devices import Transfer
from diskreplay.loader.jobs import generators, seeded
from diskreplay.ray.sampling import Sampler, prefetched
from diskreplay.sampling.transforms import Functions, apply

_AHEAD = 2


class ShardedLoader(DataLoader[Batch]):
    """A `DataLoader` whose every pass is `steps` batches sampled from the shards.

    `beta` can be set during a pass. Each `torch.distributed` rank draws batches of its own.
    """

    def __init__(
        self,
        sampler: Sampler,
        maps: tuple[Functions, Functions],
        batch_size: int,
        steps: int,
        device: Any,
        seed: int,
    ) -> None:
        super().__init__(range(steps), batch_size)  # type: ignore[arg-type]
        self._sampler, self._size, self._steps, self._seed = sampler, batch_size, steps, seed
        self._early, self._late = maps
        self._device = None if device is None else torch.device(device)
        self.beta = 0.4
        self._place, self._resumes = (0, 0), True
        """The epoch, with the batches delivered in it; and whether the next pass goes on there."""

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        epoch, start = self._place if self._resumes else (self._place[0] + 1, 0)
        self._place, self._resumes = (epoch, start), False
        return self._deliver(epoch, start)

    def set_epoch(self, epoch: int) -> None:
        """As `Loader.set_epoch`."""
        if not self._resumes or epoch != self._place[0]:
            self._place, self._resumes = (check_count(epoch, "epoch", 0, MAX_IDS), 0), True

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch delivered, as plain data."""
        epoch, batches = self._place
        return {"seed": self._seed, "beta": self.beta, "epoch": epoch, "batches": batches}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from `state`."""
        place = state["epoch"], state["batches"]
        self._seed, self.beta = state["seed"], state["beta"]
        self._place, self._resumes = place, True

    def _deliver(self, epoch: int, start: int) -> Iterator[Batch]:
        first = Generator(epoch, 1 + ranks.place()[0], self._seed)
        # A prioritized batch waits for the updates from the one before.
        ahead = _AHEAD if self._sampler.alpha is None else 0
        samples = prefetched(self._sample, generators(first, start, self._steps), ahead)
        batches: Iterator[Any] = (self._augmented(*sample) for sample in samples)
        if self._device and self._device.type != "cpu":
            on_host = batches
            batches = Transfer(self._device).batches(lambda allocate: next(on_host, None), 0)
        for count, batch in enumerate(batches, start + 1):
            self._place = epoch, count
            yield apply(self._late, batch)
        self._place, self._resumes = (epoch + 1, 0), True

    def _sample(self, generator: Generator) -> tuple[Batch, int]:
        batch = self._sampler.sample(self._size, check_exponent(self.beta, "beta"), generator)
        return batch.to("cpu") if self._device else batch, generator.state

    def _augmented(self, batch: Batch, seed: int) -> Any:
        if not self._early:
            return batch
        with seeded(seed):
            return apply(self._early, batch)
