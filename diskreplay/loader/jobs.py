"""A pass is a series of jobs, which this process or torch's workers turn into batches."""

import random
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from diskreplay._native.gather import allocate_plain
from diskreplay._native.generator import Generator
from diskreplay.common.types import Array
from diskreplay.fields.codec import Allocate, Form
from diskreplay.sampling.query import Query, SampledIds

Read = tuple[int, Sequence[float], Any]
"""The number of items that a job gave, its `carried`, and its batch after the early maps."""
_LOOK_AHEAD = 4
_STRIDE = 0x278DDE6E5FD29F05
"""2**62 over the golden ratio, whose multiples keep the batches' random numbers far apart."""


@dataclass(slots=True)
class Job:
    """One batch to read, with random numbers of its own."""

    ids: Array | None
    """`None`: they are drawn when it is read."""
    generator: Generator
    chances: Array | None = None
    carried: Sequence[float] = ()
    """For a budget: the id, and any chance, of a drawn item that is left to the next batch."""


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Lend out the global generators of torch, NumPy and Python. Those of GPUs are left alone."""
    states = torch.get_rng_state(), np.random.get_state(legacy=False), random.getstate()
    # All three are Mersenne Twisters, which must not give the same numbers.
    torch.default_generator.manual_seed(seed)
    np.random.seed([*divmod(seed, 1 << 32), 0])
    random.seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])


@dataclass
class Runner:
    """Turns jobs into batches. It pickles small, for workers."""

    query: Query
    output: str | None
    batch_size: int
    beta: float = 0.4
    keeps_empty: bool = False
    """Whether a batch with no item left is delivered."""

    def _pick(self, job: Job) -> SampledIds:
        if job.ids is None:
            return self.query.draw(job.generator, self.batch_size)
        picks = self.query.present(job.ids, job.generator)
        if job.chances is not None:
            picks.chances = job.chances[np.isin(job.ids, picks.ids)]
        return picks

    def read(self, job: Job, allocate: Allocate = allocate_plain) -> Read:
        picks, query = self._pick(job), self.query
        batch = query.read(picks, self.beta, Form.BATCH, allocate, self.output)
        if query.early and (len(picks.ids) or self.keeps_empty):
            with seeded(job.generator.state):
                batch = query.early(batch)
        return len(picks.ids), job.carried, batch

    def looking_ahead(self, jobs: Iterator[Job]) -> Iterator[Job]:
        """The same jobs. While the store is cold, the disk is told of each a few batches early.

        A prioritized view's batches are not announced, since updates will change what is drawn.
        """
        query, cold_reads = self.query, self.query.store.cold_reads
        announced: deque[Job] = deque()
        for job in jobs:
            announced.append(job)
            if early := cold_reads.cold and query.alpha is None and len(query) > 0:
                query.advise(self._pick(replace(job, generator=copy(job.generator))))
            while len(announced) > _LOOK_AHEAD * early:
                yield announced.popleft()
        yield from announced


def generators(first: Generator, start: int, stop: int) -> Iterator[Generator]:
    """A generator for each batch, independent of how many numbers the others take."""
    for index in range(start, stop):
        generator = Generator.__new__(Generator)  # Seeding anew would cost as much as the batch.
        generator.state = first.state
        generator.take(index * _STRIDE % 2**63)
        yield generator
