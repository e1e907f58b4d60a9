"""Has torch's worker processes read jobs, and hands their batches over."""

import copyreg
import io
import pickle
from collections.abc import Generator, Iterator
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from diskreplay.fields.numbers import as_array, as_tensor
from diskreplay.loader.jobs import Job, Read, Runner
from diskreplay.loader.torch_internals import stop_workers

_SHARED_BYTES = 1 << 18
_Message = tuple[bytes, list[torch.Tensor]]


class _Jobs(Dataset[_Message]):
    """Hands a batch over as one message, with only its large arrays in shared memory.

    Torch would share each tensor, which takes a millisecond, and a file descriptor for as long as
    the batch is kept.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def __getitem__(self, job: Job) -> _Message:
        message, shared = io.BytesIO(), list[torch.Tensor]()

        def stays_in_message(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes >= _SHARED_BYTES and not raw.readonly:
                with suppress(RuntimeError):  # Containers often have little shared memory.
                    shared.append(torch.frombuffer(raw, dtype=torch.uint8).share_memory_())
                    return False
            return True

        pickler = pickle.Pickler(message, protocol=5, buffer_callback=stays_in_message)
        pickler.dispatch_table = copyreg.dispatch_table | {torch.Tensor: _reduce_tensor}
        pickler.dump(self._runner.read(job))
        return message.getvalue(), shared


def _reduce_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    if tensor.layout != torch.strided:
        return tensor.__reduce_ex__(5)  # type: ignore[no-any-return]
    return as_tensor, (np.asarray(as_array(tensor, "tensor"), order="C"),)


def _unchanged(message: Any) -> Any:
    return message


class Workers:
    """Processes that are set up as `settings` says. They start with the first jobs."""

    def __init__(self, settings: DataLoader[Any], runner: Runner) -> None:
        self._jobs: Iterator[Job] = iter(())
        self._messages: Iterator[_Message] | None = None
        self._loader = DataLoader(
            _Jobs(runner),
            batch_size=None,
            sampler=self,
            collate_fn=_unchanged,
            generator=torch.Generator(),  # Or torch would seed the workers from its global one.
            num_workers=settings.num_workers,
            multiprocessing_context=settings.multiprocessing_context,
            prefetch_factor=settings.prefetch_factor,
            timeout=settings.timeout,
            worker_init_fn=settings.worker_init_fn,
            persistent_workers=True,
        )

    def __iter__(self) -> Iterator[Job]:
        return self._jobs

    def read(self, jobs: Iterator[Job]) -> Generator[Read, None, None]:
        """The jobs' batches, in order. Those of the call before must all have been taken."""
        self._jobs = jobs
        # Torch could not use the generator under another default device.
        with nullcontext() if torch.empty(0).is_cpu else torch.device("cpu"):
            self._messages = iter(self._loader)
        return (
            pickle.loads(message, buffers=[tensor.numpy() for tensor in shared])
            for message, shared in self._messages
        )

    def close(self) -> None:
        if self._messages is not None:
            stop_workers(self._messages)
