"""`ShardedLoader`: what a sharded view's `loader` returns."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from diskreplay._native.generator import Generator
from diskreplay.batch import Batch
from diskreplay.fields.arguments import check_exponent
from diskreplay.loader import ranks
from diskreplay.loader.devices import Transfer
from diskreplay.loader.epochs import Epochs, Pass
from diskreplay.loader.jobs import generators, seeded
from diskreplay.ray.sampling import Sampler, prefetched
from diskreplay.sampling.transforms import apply

_AHEAD = 2


class ShardedLoader(DataLoader[Batch]):
    """A `DataLoader` whose every pass is `steps` batches sampled from the shards.

    `beta` can be set during a pass. Each `torch.distributed` rank draws batches of its own.
    """

    def __init__(
        self, sampler: Sampler, batch_size: int, steps: int, device: Any, seed: int
    ) -> None:
        self._epochs = Epochs(range(steps))
        super().__init__(range(steps), batch_size, sampler=self._epochs)  # type: ignore[arg-type]
        self._sampler, self._size, self._steps, self._seed = sampler, batch_size, steps, seed
        self._device = None if device is None else torch.device(device)
        self.beta = 0.4

    def __len__(self) -> int:
        """The number of batches in a pass."""
        return self._steps

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        return self._deliver(self._epochs.start())

    def set_epoch(self, epoch: int) -> None:
        """As `Loader.set_epoch`."""
        self._epochs.choose(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch delivered, as plain data."""
        return self._epochs.state() | {"seed": self._seed, "beta": self.beta}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from `state`."""
        if missing := sorted(self.state_dict().keys() - state.keys()):
            raise ValueError(f"this state_dict lacks {missing}")
        self._epochs.load(state)
        self._seed, self.beta = state["seed"], state["beta"]

    def _deliver(self, current: Pass) -> Iterator[Batch]:
        if current.withdrawn:
            current = self._epochs.start()
        current.begun = True
        first = Generator(current.epoch, 1 + ranks.place()[0], self._seed)
        # A prioritized batch waits for the updates from the one before.
        ahead = _AHEAD if self._sampler.alpha is None else 0
        samples = prefetched(self._sample, generators(first, current.batches, self._steps), ahead)
        batches: Iterator[Any] = (self._augmented(*sample) for sample in samples)
        if self._device and self._device.type != "cpu":
            on_host = batches
            batches = Transfer(self._device).batches(lambda allocate: next(on_host, None), 0)
        for batch in batches:
            current.batches += 1
            yield apply(self._sampler.late, batch)
        self._epochs.finish(current)

    def _sample(self, generator: Generator) -> tuple[Batch, int]:
        batch = self._sampler.sample(self._size, check_exponent(self.beta, "beta"), generator)
        return batch.to("cpu") if self._device else batch, generator.state

    def _augmented(self, batch: Batch, seed: int) -> Any:
        if not self._sampler.early:
            return batch
        with seeded(seed):
            return apply(self._sampler.early, batch)
