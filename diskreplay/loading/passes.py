"""The kinds of pass. Each splits into jobs, which any thread or worker can turn into batches."""

from collections import deque
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass
from typing import Any, Protocol

from diskreplay.fields.codec import Allocate, allocate_plain
from diskreplay.loading.ranks import Share
from diskreplay.loading.roster import Roster
from diskreplay.storage.layout import Array
from diskreplay.views.batch import Batch
from diskreplay.views.generator import Generator
from diskreplay.views.prioritized import PrioritizedView
from diskreplay.views.view import View

_LOOK_AHEAD = 4
_STRIDE = 0x278DDE6E5FD29F05
"""2**62 over the golden ratio, whose multiples keep the batches' random numbers far apart."""


class Reader(Protocol):
    """Turns jobs into batches. It pickles small, for workers."""

    @property
    def view(self) -> View: ...

    def read(self, job: Any, allocate: Allocate = allocate_plain) -> Batch: ...

    def advise(self, job: Any) -> None:
        """Have the disk start on a job that comes later."""


@dataclass
class ById:
    """A job is the ids of a batch."""

    view: View
    output: str | None
    span: tuple[int, int]
    """The lowest and the highest id of the pass."""

    def read(self, job: Array, allocate: Allocate = allocate_plain) -> Batch:
        if self.view._is_plain:  # If all are still there, looking for each would double the cost.
            [(_, first, end)] = windows = self.view._windows()
            if first <= self.span[0] and self.span[1] < end:
                return self.view._batch(windows, job, allocate, self.output)
        return self.view._load(job, allocate, self.output)

    def advise(self, job: Array) -> None:
        self.view._advise(job)


@dataclass
class Uniform:
    """A job is a generator, which draws from the items there are when the batch is read."""

    view: View
    output: str | None
    batch_size: int

    def read(self, job: Generator, allocate: Allocate = allocate_plain) -> Batch:
        return self.view._batch(*self.view._draw(job, self.batch_size), allocate, self.output)

    def advise(self, job: Generator) -> None:
        if len(self.view):
            self.view._advise(self.view._draw(copy(job), self.batch_size)[1])


@dataclass
class ByPriority:
    """As `Uniform`, with the priorities and the beta there are when the batch is read."""

    view: PrioritizedView
    output: str | None
    batch_size: int
    beta: Callable[[], float]

    def read(self, job: Generator, allocate: Allocate = allocate_plain) -> Batch:
        return self.view._sample(job, self.batch_size, self.beta(), True, allocate, self.output)

    def advise(self, job: Generator) -> None:
        """The updates to come will change what is drawn, so there is nothing to ask for."""


def sweep(roster: Roster, share: Share, key: int | None, start: int) -> Iterator[Array]:
    """The jobs of a pass over every item, from batch `start` on."""
    for index in range(start, share.batches):
        yield roster.ids(share.turns(index), key)


def generators(first: Generator, start: int, stop: int) -> Iterator[Generator]:
    """The jobs of a sampled pass. None depends on how many numbers another one takes."""
    for index in range(start, stop):
        generator = object.__new__(Generator)  # Seeding anew would cost as much as the batch.
        generator.state = first.state
        generator.take(index * _STRIDE)
        yield generator


def looking_ahead(reader: Reader, jobs: Iterator[Any]) -> Iterator[Any]:
    """The same jobs. While the store is cold, each is announced to the disk a few batches early."""
    pressure = reader.view._source.pressure
    announced: deque[Any] = deque()
    for job in jobs:
        announced.append(job)
        if pressure.mode:
            reader.advise(job)
        while len(announced) > (_LOOK_AHEAD if pressure.mode else 0):
            yield announced.popleft()
    yield from announced
