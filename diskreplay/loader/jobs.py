"""A pass is a series of jobs, which this process or torch's workers turn into batches."""

import copyreg
import io
import pickle
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from diskreplay._native.gather import allocate_plain
from diskreplay._native.generator import Generator
from diskreplay.batch import Batch
from diskreplay.common.types import Array
from diskreplay.fields.codec import Allocate, Form
from diskreplay.fields.numbers import as_array, as_tensor
from diskreplay.loader.torch_internals import stop_workers
from diskreplay.sampling.query import Query, SampledIds

Job = tuple[Array | None, Generator]
"""The ids of a batch, or `None` to draw it when it is read; and its random numbers."""
_LOOK_AHEAD = 4
_STRIDE = 0x278DDE6E5FD29F05
"""2**62 over the golden ratio, whose multiples keep the batches' random numbers far apart."""


@dataclass
class Runner:
    """Turns jobs into batches. It pickles small, for workers."""

    query: Query
    output: str | None
    batch_size: int
    beta: float = 0.4

    def _pick(self, job: Job) -> SampledIds:
        ids, generator = job
        if ids is None:
            return self.query.draw(generator, self.batch_size)
        return self.query.present(ids, generator)

    def read(self, job: Job, allocate: Allocate = allocate_plain) -> Batch:
        return self.query.read(self._pick(job), self.beta, Form.BATCH, allocate, self.output)

    def looking_ahead(self, jobs: Iterator[Job]) -> Iterator[Job]:
        """The same jobs. While the store is cold, the disk is told of each a few batches early.

        A prioritized view's batches are not announced, since updates will change what is drawn.
        """
        query, cold_reads = self.query, self.query.store.cold_reads
        announced: deque[Job] = deque()
        for job in jobs:
            announced.append(job)
            if early := cold_reads.cold and query.alpha is None and len(query) > 0:
                query.advise(self._pick((job[0], copy(job[1]))))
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


class _Jobs(Dataset[bytes]):
    """Hands a batch over as one message.

    Torch would give each tensor shared memory of its own, which takes a millisecond, and a file
    descriptor for as long as the batch is kept.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def __getitem__(self, job: Job) -> bytes:
        message = io.BytesIO()
        pickler = pickle.Pickler(message, protocol=5)
        pickler.dispatch_table = copyreg.dispatch_table | {torch.Tensor: _reduce_tensor}
        pickler.dump(self._runner.read(job))
        return message.getvalue()


def _reduce_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    return as_tensor, (as_array(tensor, "tensor"),)


def _unchanged(message: Any) -> Any:
    return message


@contextmanager
def read_by_workers(
    settings: DataLoader[Any], runner: Runner, jobs: Iterator[Job]
) -> Iterator[Iterator[Batch]]:
    """The jobs' batches, in order, from workers that are set up as `settings` says."""
    loader = DataLoader(
        _Jobs(runner),
        batch_size=None,
        sampler=jobs,
        collate_fn=_unchanged,
        generator=torch.Generator(),  # Or torch would seed the workers from its global one.
        num_workers=settings.num_workers,
        multiprocessing_context=settings.multiprocessing_context,
        prefetch_factor=settings.prefetch_factor,
        timeout=settings.timeout,
        worker_init_fn=settings.worker_init_fn,
    )
    messages = iter(loader)
    try:
        yield map(pickle.loads, messages)
    finally:
        stop_workers(messages)
