"""Which pass a loader is on, and which comes next."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from torch.utils.data import DistributedSampler

from diskreplay.fields.arguments import check_count
from diskreplay.loader.order import Order

_MAX_EPOCH = 1 << 62


@dataclass
class Pass:
    """One run through a loader, and how far it has come."""

    epoch: int
    batches: int = 0
    order: Order | None = None
    carried: Sequence[float] = ()
    """With a budget and `steps`: the `Job.carried` of the last batch delivered."""
    begun: bool = False
    """Whether its iterator has been asked for a batch."""
    withdrawn: bool = False
    """Whether the epoch changed before it began, so its iterator must start a new pass."""


def refuse_rebuilding() -> NoReturn:
    raise TypeError(
        "a view's loader has no collate_fn or sampler to rebuild it from, and would lose its "
        "order, weights and state. Use it as it is, since it splits itself over the ranks: with "
        "Accelerate, leave it out of prepare() and give it device=accelerator.device"
    )


class Epochs(DistributedSampler[int]):
    """Stands as the loader's `sampler`, which is what trainers tell their epoch to.

    Its base class keeps Lightning from adding a `DistributedSampler` of its own.
    """

    def __init__(self, view: Sized) -> None:
        self._view = view
        self.running: Pass | None = None
        self.next = Pass(0)
        self.lead = 0
        """How many epochs the loader is ahead of its trainer, if it was used before training."""

    def __len__(self) -> int:
        return len(self._view)

    def __iter__(self) -> NoReturn:
        refuse_rebuilding()

    @property
    def current(self) -> Pass:
        return self.running or self.next

    def start(self) -> Pass:
        self.running, self.next = self.next, Pass(self.next.epoch + 1)
        return self.running

    def finish(self, finished: Pass) -> None:
        if self.running is finished:
            self.running = None

    def state(self) -> dict[str, Any]:
        return {"epoch": self.current.epoch, "batches": self.current.batches, "lead": self.lead}

    def load(
        self, state: Mapping[str, Any], order: Order | None = None, carried: Sequence[float] = ()
    ) -> None:
        self.next, self.lead = Pass(state["epoch"], state["batches"], order, carried), state["lead"]
        self.running = None

    def choose(self, epoch: int) -> None:
        """As `Loader.set_epoch`."""
        epoch, self.running = check_count(epoch, "epoch", 0, _MAX_EPOCH), None
        if epoch != self.next.epoch:
            self.next = Pass(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Follow a trainer's count of epochs, but never back to an order that has been used.

        On resuming, Lightning calls `iter` first, and only then says whether the saved epoch
        goes on or is over.
        """
        if self.running and not self.running.begun:
            self.next, self.running.withdrawn = replace(self.running), True
        self.lead = max(self.lead, self.next.epoch - epoch)
        self.choose(epoch + self.lead)
