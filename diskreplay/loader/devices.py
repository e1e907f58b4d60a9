"""Sends batches to a device: a thread reads them ahead into pinned memory, and copies them."""

import threading
from collections import deque
from collections.abc import Callable, Generator
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch

from diskreplay.batch.fetching import map_nested
from diskreplay.batch.transfers import all_at_once, is_plain, upload
from diskreplay.common.threads import Pool
from diskreplay.common.types import Array
from diskreplay.fields.codec import Allocate

Fetch = Callable[[Allocate], Any]
"""Gives the next batch, or any value that holds tensors, or `None` after the last."""
_JOIN_SECONDS = 10


class _Sent(NamedTuple):
    batch: Any
    sources: list[torch.Tensor]
    """Held until they are `copied`. Torch's allocator does not know an array over its memory."""
    copies: list[torch.Tensor]
    copied: torch.cuda.Event | None


class Transfer:
    """Copies batches to one device. With CUDA they go on a stream of their own, beside compute."""

    def __init__(self, device: torch.device) -> None:
        # To look at "cuda" now would start CUDA on GPU 0, before the rank has chosen its own.
        if device != torch.device("cuda") or not torch.cuda.device_count():
            torch.empty(0, device=device)  # Fails if there is no such device.
        self._device, self._is_cuda = device, device.type == "cuda"
        self._stream: torch.cuda.Stream | None = None

    def batches(self, fetch: Fetch, ahead: int) -> Generator[Any, None, None]:
        """What `fetch` gives, on the device. Its error is raised in place of its batch.

        If it is no batch `ahead`, `fetch` runs only while the caller waits.
        """
        # On the caller's thread, whose current device is what "cuda" means from now on.
        self._device, callers = torch.empty(0, device=self._device).device, None
        if self._is_cuda:
            self._stream = self._stream or torch.cuda.Stream(self._device)
            callers = torch.cuda.current_stream(self._device)
        pool = Pool(1, thread_name_prefix="diskreplay-loader")
        thread = pool.submit(_set_up_thread, callers).result()
        try:
            pending = deque(pool.submit(self._send, fetch) for _ in range(ahead))
            while True:
                pending.append(pool.submit(self._send, fetch))
                if not (sent := pending.popleft().result()):
                    return
                if sent.copied is not None:
                    sent.copied.synchronize()  # For this copy alone, not for the caller's kernels.
                    # Or a later copy could reuse this memory while those kernels still read it.
                    for tensor in sent.copies:
                        tensor.record_stream(torch.cuda.current_stream(self._device))
                yield sent.batch
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            # The garbage collector can get here on that thread, or holding a lock that it needs.
            if thread is not threading.current_thread():
                thread.join(_JOIN_SECONDS)

    def _allocate(self, size: int) -> Array:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._is_cuda).numpy()

    def _send(self, fetch: Fetch) -> _Sent | None:
        """Read a batch, and queue its copies.

        Anything unusual that a map has made, such as a sparse tensor, takes an ordinary copy. It
        may have no memory to pin, or be the result of work that the stream does not wait for.
        """
        if (batch := fetch(self._allocate)) is None:
            return None
        sources, copies = list[torch.Tensor](), list[torch.Tensor]()

        def queue(tensor: torch.Tensor) -> torch.Tensor:
            # What was gathered is pinned already. An expanded tensor cannot be pinned as it is.
            sources.append(tensor.contiguous().pin_memory() if self._is_cuda else tensor)
            return sources[-1].to(self._device, non_blocking=self._is_cuda, copy=True)

        def move(part: Any) -> Any:
            return part.to(self._device) if hasattr(part, "to") else part

        def send_all(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            with torch.cuda.stream(self._stream) if self._is_cuda else nullcontext():
                copies.extend(upload([*filter(_is_usual, tensors)], queue))
            queued = iter(copies)
            return [next(queued) if _is_usual(own) else move(own) for own in tensors]

        batch = all_at_once(partial(map_nested, arrays=True), batch, send_all, move)
        copied = None if self._stream is None else self._stream.record_event()
        return _Sent(batch, sources, copies, copied)


def _is_usual(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.is_cpu and is_plain(tensor)


def _set_up_thread(callers: torch.cuda.Stream | None) -> threading.Thread:
    """Have what a map does on the GPU keep its order with the caller's work."""
    if callers is not None:
        torch.cuda.set_device(callers.device)  # Or pinning memory would start CUDA on GPU 0 too.
        torch.cuda.set_stream(callers)
    return threading.current_thread()
