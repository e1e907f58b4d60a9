"""`Loader`: what `View.loader` returns."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from diskreplay._native.generator import Generator
from diskreplay.batch import Batch
from diskreplay.fields.arguments import MAX_BATCH, check_count, check_exponent, check_seed
from diskreplay.loader import ranks
from diskreplay.loader.devices import Fetch, Transfer
from diskreplay.loader.epochs import Epochs, Pass, refuse_rebuilding
from diskreplay.loader.jobs import Job, Runner, generators, read_by_workers
from diskreplay.loader.order import Order
from diskreplay.loader.pacing import Pace
from diskreplay.sampling.query import Part

_MAX_STEPS = 1 << 62
_NEW_PASS = "to start a new pass here, call set_epoch in place of load_state_dict"
_MAX_WORKERS = 1 << 10
_AHEAD = 2


def _without_functions(part: Part) -> Part:
    """The part with a stand-in for its `map` functions, since a mix asks which views have any."""
    return replace(part, transforms=(Batch.copy,)) if part.transforms else part


class Loader(DataLoader[Batch]):
    """A `DataLoader` of a view's batches. Make one with `View.loader`, which lists the arguments.

    Each loop over it is a *pass*: every item once, in a new order, or `steps` sampled batches.
    Under `torch.distributed` it splits a pass over the ranks by itself. All ranks must start a
    pass over every item together, since they agree on its items then.

    Raises:
        ValueError: An argument is out of range; the view has priorities or weights, and the loader
            no `steps`; or it has priorities, and the loader has workers.
        NotEnoughDataError: A pass starts over a side of a split that got none of the items.
    """

    def __init__(
        self,
        view: Any,
        batch_size: int,
        *,
        steps: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        device: Any = None,
        num_workers: int = 0,
        seed: int | None = None,
        samples_per_insert: float | None = None,
    ) -> None:
        query = view.query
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
        self._check_sampler()
        device = None if device is None else torch.device(device)
        if query.transform:  # `map` runs after the copy to the device, so no worker needs it.
            query = query.changed(_without_functions)
        self._runner = Runner(query, None if device is None else "torch", self._size)
        self._transfer = None if device is None or device.type == "cpu" else Transfer(device)
        self._seed = query.store.generator.take(1) if seed is None else check_seed(seed)

    def _check_sampler(self) -> None:
        if len(self._query.shares) and self._steps is None:
            raise ValueError(
                "a pass over every item once would ignore the mix's weights; give steps= to sample "
                "by them, or mix the views without weights"
            )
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
        """There is none. Only code that rebuilds a loader asks for it, and is refused."""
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

    def _start(self) -> Pass:
        self._check_sampler()
        current = self._epochs.next
        if self._steps is None and current.order is None:
            agreed = ranks.agree(self._seed, current.epoch, Order.of(self._query))
            self._seed, current.epoch, current.order = agreed
            if not current.order.count:
                self._query.check_split()
        self._epochs.running, self._epochs.next = current, Pass(current.epoch + 1)
        return current

    def set_epoch(self, epoch: int) -> None:
        """Give the next pass the order of this epoch. Without this call, epochs count up from 0.

        If a state that was saved during that epoch has been loaded, the pass still resumes it.
        """
        self._epochs.choose(check_count(epoch, "epoch", 0, _MAX_STEPS))

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch delivered, as plain data. Rank 0's serves every rank."""
        current = self._epochs.running or self._epochs.next
        order = current.order
        return {
            "settings": self._settings(),
            "seed": self._seed,
            "beta": self._runner.beta,
            "epoch": current.epoch,
            "batches": current.batches,
            "lead": self._epochs.lead,
            "delivered": self._pace.delivered if self._pace else 0,
            "items": order and [order.stores, order.count, order.starts, order.shifts],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from `state`, which `state_dict` returned.

        Raises:
            ValueError: It is incomplete; or it was saved during a pass, with other arguments,
                another number of ranks or another store. Nothing has changed.
        """
        if missing := sorted(self.state_dict().keys() - state.keys()):
            raise ValueError(f"this state_dict lacks {missing}; {_NEW_PASS}")
        order = state["items"] and Order(*state["items"])
        if state["batches"] or order:
            own = self._settings()
            changed = {name: was for name, was in state["settings"].items() if was != own.get(name)}
            # The other ranks may have stores of their own, and be given rank 0's state.
            is_foreign = changed.pop("stores", None) and ranks.place()[0] == 0
            for name, was in changed.items():
                raise ValueError(
                    f"this state_dict was saved during a pass with {name}={was!r}, and "
                    f"cannot go on with {name}={own.get(name)!r}"
                )
            if is_foreign or (order and not order.suits(Order.of(self._query))):
                raise ValueError(
                    f"this state_dict was saved during a pass over another store; {_NEW_PASS}"
                )
        self._seed, self._runner.beta = state["seed"], state["beta"]
        self._epochs.running, self._epochs.lead = None, state["lead"]
        self._epochs.next = Pass(state["epoch"], state["batches"], order)
        if self._pace:
            self._pace.delivered = state["delivered"]

    def _settings(self) -> dict[str, Any]:
        return {
            "view": ", ".join(part.spec.name for part in self._query.parts),
            "batch_size": self._size,
            "steps": self._steps,
            "shuffle": self._shuffle,
            "drop_last": self.drop_last,
            "ranks": ranks.place()[1],
            "stores": self._query.uuids(),
        }

    def _share(self, count: int) -> ranks.Share:
        return ranks.Share(count, self._size, self.drop_last, *ranks.place())

    def _jobs(self, current: Pass) -> Iterator[Job]:
        order, start = current.order, current.batches
        first = Generator(current.epoch, 1 + ranks.place()[0], self._seed)
        if order is None:
            assert self._steps is not None
            return ((None, generator) for generator in generators(first, start, self._steps))
        key = Generator(current.epoch, 0, self._seed).state if self._shuffle else None
        share = self._share(order.count)
        numbered = enumerate(generators(first, start, share.batches), start)
        return ((order.ids(share.places(index), key), generator) for index, generator in numbered)

    def _deliver(self, current: Pass) -> Iterator[Batch]:
        if current.withdrawn:
            current = self._start()
        current.begun = True
        # Ranks wait for each other at every batch, so even a wholly evicted one is delivered.
        keeps_empty = current.order is None or ranks.place()[1] > 1
        transform, pace = self._query.transform, self._pace
        if pace and current.batches < (self._steps or 0):
            pace.wait(self._size, self.timeout, to_draw=True)  # Before anything is read ahead.
        with ExitStack() as stack:
            for batch in self._batches(stack, self._jobs(current)):
                if pace:
                    pace.wait(len(batch.ids), self.timeout)
                    pace.delivered += len(batch.ids)
                current.batches += 1
                if keeps_empty or len(batch.ids):
                    yield transform(batch) if transform else batch
        if self._epochs.running is current:
            self._epochs.running = None

    def _batches(self, stack: ExitStack, jobs: Iterator[Job]) -> Iterator[Batch]:
        runner = self._runner
        if self.num_workers:
            batches = stack.enter_context(read_by_workers(self, runner, jobs))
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
