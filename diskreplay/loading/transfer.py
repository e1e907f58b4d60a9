"""A background thread that reads batches ahead and sends them to a device."""

import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from diskreplay.fields.codec import Allocate
from diskreplay.loading.pinned import Stage
from diskreplay.reading.batch import Batch

Fetch = Callable[[Allocate], Batch | None]
"""Gives the next batch, or `None` after the last."""
_JOIN_SECONDS = 10


class _Sent(NamedTuple):
    batch: Batch
    memory: list[torch.Tensor]
    copied: torch.cuda.Event | None


class Transfer:
    """The way to one device. With CUDA, copies go on a stream of their own, beside compute."""

    def __init__(self, device: torch.device) -> None:
        # To look at "cuda" now would start CUDA on GPU 0, before the rank has chosen its own.
        if device != torch.device("cuda") or not torch.cuda.device_count():
            torch.empty(0, device=device)  # Fails if there is no such device.
        self._device, self._expected = device, 0
        self._stream: torch.cuda.Stream | None = None

    def batches(self, fetch: Fetch, ahead: int) -> Generator[Batch, None, None]:
        """What `fetch` gives, on the device. Its error is raised in place of its batch."""
        # On the caller's thread, whose current device is what "cuda" means from now on.
        self._device = torch.empty(0, device=self._device).device
        if self._device.type == "cuda" and self._stream is None:
            self._stream = torch.cuda.Stream(self._device)
        pool = ThreadPoolExecutor(1, thread_name_prefix="diskreplay-loader")
        thread = pool.submit(self._settle_in).result()
        try:
            pending = deque(pool.submit(self._send, fetch) for _ in range(ahead))
            while sent := pending.popleft().result():
                pending.append(pool.submit(self._send, fetch))
                yield self._receive(sent)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            # The garbage collector can get here on that thread, or holding a lock that it needs.
            if thread is not threading.current_thread():
                thread.join(_JOIN_SECONDS)

    def _settle_in(self) -> threading.Thread:
        if self._stream is not None:  # Both are settings of the thread.
            torch.cuda.set_device(self._device)
            torch.cuda.set_stream(self._stream)
        return threading.current_thread()

    def _send(self, fetch: Fetch) -> _Sent | None:
        stage = Stage(self._device, self._expected)
        batch = fetch(stage.allocate)
        if batch is None:
            return None
        batch = stage.send(batch)
        self._expected = stage.used
        copied = None if self._stream is None else self._stream.record_event()
        return _Sent(batch, stage.sent, copied)

    def _receive(self, sent: _Sent) -> Batch:
        if sent.copied is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(sent.copied)
            # Or a later copy could reuse this memory while the caller's kernels still read it.
            for tensor in sent.memory:
                tensor.record_stream(stream)
        return sent.batch
