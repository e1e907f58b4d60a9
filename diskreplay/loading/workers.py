"""Batches read by torch's worker processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from diskreplay.loading.passes import Reader
from diskreplay.views.batch import Batch


class _Jobs(Dataset[Batch]):
    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def __getitem__(self, job: Any) -> Batch:
        return self._reader.read(job)


def _unchanged(batch: Any) -> Any:
    return batch


@contextmanager
def working(
    settings: DataLoader[Any], reader: Reader, jobs: Iterator[Any]
) -> Iterator[Iterator[Batch]]:
    """The jobs' batches, in order, from workers that are set up as `settings` says."""
    loader = DataLoader(
        _Jobs(reader),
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
    batches: Any = iter(loader)
    try:
        yield batches
    finally:
        # Torch leaves this to `__del__`, which an error's traceback puts off.
        batches._shutdown_workers()
