"""`Loader`: what `View.loader` returns."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from diskreplay.fields.arguments import MAX_BATCH, check_count, check_exponent, check_seed
from diskreplay.generator import Generator
from diskreplay.loading import ranks
from diskreplay.loading.epochs import Epochs, Progress, refuse_rebuilding
from diskreplay.loading.order import Order
from diskreplay.loading.pacing import Pace
from diskreplay.loading.passes import Job, Runner, generators
from diskreplay.loading.transfer import Fetch, Transfer
from diskreplay.loading.workers import working
from diskreplay.reading.batch import Batch
from diskreplay.sampling.query import Query

_MAX_STEPS = 1 << 62
_MAX_WORKERS = 1 << 10
_AHEAD = 2


class Loader(DataLoader[Batch]):
    """A `DataLoader` of a view's batches, as `View.loader` makes it.

    Each `iter` starts a pass, with the next epoch's order. Under `torch.distributed`, all ranks
    must start a pass over every item together, since they agree on its items then.
    """

    def __init__(
        self,
        view: Any,
        batch_size: int,
        steps: int | None,
        shuffle: bool,
        drop_last: bool,
        device: Any,
        num_workers: int,
        seed: int | None,
        samples_per_insert: float | None,
    ) -> None:
        query: Query = view.query
        self._query, self._shuffle = query, bool(shuffle)
        self._size = check_count(batch_size, "batch_size", 1, MAX_BATCH)
        self._steps = None if steps is None else check_count(steps, "steps", 0, _MAX_STEPS)
        self._pace = None if samples_per_insert is None else Pace(query, samples_per_insert)
        self._epochs = Epochs(view)
        super().__init__(
            view,
            self._size,
            sampler=self._epochs,
            drop_last=bool(drop_last),
            num_workers=check_count(num_workers, "num_workers", 0, _MAX_WORKERS),
        )
        self._check_priorities()
        device = None if device is None else torch.device(device)
        if query.transform:  # It runs here, after the copy to the device, so no worker needs it.
            query = query.changed(lambda part: replace(part, transforms=()))
        self._runner = Runner(query, None if device is None else "torch", self._size)
        self._transfer = None if device is None or device.type == "cpu" else Transfer(device)
        self._seed = query.store.generator.take(1) if seed is None else check_seed(seed)

    def _check_priorities(self) -> None:
        if self._query.alpha is not None:
            if self._steps is None:
                raise ValueError("a prioritized loader samples its batches, so it needs steps=")
            if self.num_workers:
                raise ValueError(
                    "a prioritized loader needs num_workers=0: workers would not see update()"
                )

    @property
    def beta(self) -> float:
        """The exponent of a prioritized view's `batch.weights`. It can be set during a pass."""
        return self._runner.beta

    @beta.setter
    def beta(self, value: float) -> None:
        if self._query.alpha is None:
            raise ValueError("beta is for the loader of a prioritized view; use view.prioritized()")
        self._runner.beta = check_exponent(value, "beta")

    @property
    def collate_fn(self) -> Any:
        """There is none. Only code that rebuilds a loader asks for it."""
        refuse_rebuilding()

    @collate_fn.setter
    def collate_fn(self, function: Any) -> None:
        if function is not default_collate:  # Which `DataLoader.__init__` sets.
            raise TypeError(
                "a view's loader reads whole batches and has no collate_fn; to change them, use "
                "view.map(function).loader(...)"
            )

    def __len__(self) -> int:
        """The number of batches that this rank gets in a whole pass that starts now."""
        return self._share(len(self._query)).batches if self._steps is None else self._steps

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        return self._deliver(self._start())

    def _start(self) -> Progress:
        self._check_priorities()
        progress = self._epochs.next
        if self._steps is None and progress.order is None:
            agreed = ranks.agree(self._seed, progress.epoch, Order.of(self._query))
            self._seed, progress.epoch, progress.order = agreed
        self._epochs.running, self._epochs.next = progress, Progress(progress.epoch + 1)
        return progress

    def set_epoch(self, epoch: int) -> None:
        """Give the next pass this epoch's order. A loaded state of that epoch still resumes."""
        self._epochs.choose(check_count(epoch, "epoch", 0, _MAX_STEPS))

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch delivered, as plain data. It is the same on every rank."""
        progress = self._epochs.running or self._epochs.next
        order = progress.order
        return {
            "settings": self._settings(),
            "seed": self._seed,
            "beta": self._runner.beta,
            "epoch": progress.epoch,
            "batches": progress.batches,
            "lead": self._epochs.lead,
            "delivered": self._pace.delivered if self._pace else 0,
            "items": order and [order.stores, order.count, order.starts, order.shifts],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from a `state_dict`.

        Raises:
            ValueError: It was saved during a pass, with other arguments, another number of
                ranks or another store. Nothing has changed.
        """
        order = state["items"] and Order(*state["items"])
        if state["batches"] or order:
            for name, value in self._settings().items():
                if (saved := state["settings"][name]) != value:
                    raise ValueError(
                        f"this state_dict was saved during a pass with {name}={saved!r}, and "
                        f"cannot go on with {name}={value!r}"
                    )
        if order and not order.suits(Order.of(self._query)):
            raise ValueError("this state_dict was saved during a pass over another store")
        self._seed, self._runner.beta = state["seed"], state["beta"]
        self._epochs.running, self._epochs.lead = None, state.get("lead", 0)
        self._epochs.next = Progress(state["epoch"], state["batches"], order)
        if self._pace:
            self._pace.delivered = state.get("delivered", 0)

    def _settings(self) -> dict[str, Any]:
        return {
            "view": ", ".join(part.offsets.name for part in self._query.parts),
            "batch_size": self._size,
            "steps": self._steps,
            "shuffle": self._shuffle,
            "drop_last": self.drop_last,
            "ranks": ranks.place()[1],
        }

    def _share(self, count: int) -> ranks.Share:
        return ranks.Share(count, self._size, self.drop_last, *ranks.place())

    def _jobs(self, progress: Progress) -> Iterator[Job]:
        order, start = progress.order, progress.batches
        first = Generator(progress.epoch, 1 + ranks.place()[0], self._seed)
        if order is None:
            assert self._steps is not None
            return ((None, generator) for generator in generators(first, start, self._steps))
        key = Generator(progress.epoch, 0, self._seed).state if self._shuffle else None
        share = self._share(order.count)
        numbered = enumerate(generators(first, start, share.batches), start)
        return ((order.ids(share.turns(index), key), generator) for index, generator in numbered)

    def _deliver(self, progress: Progress) -> Iterator[Batch]:
        if progress.withdrawn:
            progress = self._start()
        progress.begun = True
        # Ranks wait for each other at every batch, so theirs is delivered even if nothing is left.
        keeps_empty = progress.order is None or ranks.place()[1] > 1
        transform, pace = self._query.transform, self._pace
        if pace and progress.batches < (self._steps or 0):
            pace.wait(self._size, self.timeout, to_draw=True)  # Before anything is read ahead.
        with ExitStack() as stack:
            for batch in self._batches(stack, self._jobs(progress)):
                if pace:
                    pace.wait(len(batch.ids), self.timeout)
                    pace.delivered += len(batch.ids)
                progress.batches += 1
                if keeps_empty or len(batch.ids):
                    yield transform(batch) if transform else batch
        if self._epochs.running is progress:
            self._epochs.running = None

    def _batches(self, stack: ExitStack, jobs: Iterator[Job]) -> Iterator[Batch]:
        runner = self._runner
        if self.num_workers:
            batches = stack.enter_context(working(self, runner, jobs))
            if self._transfer is None:
                return batches
            return self._sent(stack, lambda allocate: next(batches, None))
        jobs = runner.looking_ahead(jobs)
        if self._transfer is None:
            return map(runner.read, jobs)
        return self._sent(stack, lambda to: next((runner.read(job, to) for job in jobs), None))

    def _sent(self, stack: ExitStack, fetch: Fetch) -> Iterator[Batch]:
        assert self._transfer is not None
        ahead = _AHEAD if self._query.alpha is None else 1
        return stack.enter_context(closing(self._transfer.batches(fetch, ahead)))
