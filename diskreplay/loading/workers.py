"""Batches read by torch's worker processes."""

import copyreg
import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from diskreplay.fields.numbers import as_array, as_tensor
from diskreplay.loading.passes import Job, Runner
from diskreplay.reading.batch import Batch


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
def working(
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
    messages: Any = iter(loader)
    try:
        yield map(pickle.loads, messages)
    finally:
        # Torch leaves this to `__del__`, which an error's traceback puts off.
        messages._shutdown_workers()  # noqa: SLF001
