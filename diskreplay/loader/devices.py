"""Sends batches to a device: a thread reads them ahead into pinned memory, and copies them."""

import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from diskreplay.batch import Batch, map_tensors
from diskreplay.common.types import Array
from diskreplay.fields.codec import Allocate

Fetch = Callable[[Allocate], Batch | None]
"""Gives the next batch, or `None` after the last."""
_JOIN_SECONDS = 10


class _Sent(NamedTuple):
    batch: Batch
    memory: list[torch.Tensor]
    copied: torch.cuda.Event | None


class Transfer:
    """Copies batches to one device. With CUDA they go on a stream of their own, beside compute."""

    def __init__(self, device: torch.device) -> None:
        # To look at "cuda" now would start CUDA on GPU 0, before the rank has chosen its own.
        if device != torch.device("cuda") or not torch.cuda.device_count():
            torch.empty(0, device=device)  # Fails if there is no such device.
        self._device = device
        self._stream: torch.cuda.Stream | None = None

    def batches(self, fetch: Fetch, ahead: int) -> Generator[Batch, None, None]:
        """What `fetch` gives, on the device. Its error is raised in place of its batch."""
        # On the caller's thread, whose current device is what "cuda" means from now on.
        self._device = torch.empty(0, device=self._device).device
        if self._device.type == "cuda" and self._stream is None:
            self._stream = torch.cuda.Stream(self._device)
        pool = ThreadPoolExecutor(1, thread_name_prefix="diskreplay-loader")
        thread = pool.submit(self._set_up_thread).result()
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

    def _set_up_thread(self) -> threading.Thread:
        if self._stream is not None:  # Both are settings of the thread.
            torch.cuda.set_device(self._device)
            torch.cuda.set_stream(self._stream)
        return threading.current_thread()

    def _send(self, fetch: Fetch) -> _Sent | None:
        stage = Stage(self._device)
        batch = fetch(stage.allocate)
        if batch is None:
            return None
        batch = stage.send(batch)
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


class Stage:
    """The host memory that one batch is gathered into, and from which it goes to a device.

    No block is used twice. Torch's allocator of pinned memory does the reusing: it holds a freed
    block back until the copies from it have finished. It finds the block by the storage of the
    tensor that is copied, so the copy is from the block, never from an array laid over it.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._is_cuda = device, device.type == "cuda"
        self.blocks: list[torch.Tensor] = []
        self.sent: list[torch.Tensor] = []
        """The batch's tensors on the device."""

    def allocate(self, size: int) -> Array:
        """The `Allocate` of a read."""
        block = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._is_cuda)
        self.blocks.append(block)
        return block.numpy()

    def send(self, batch: Batch) -> Batch:
        """The batch on the device. With CUDA, the copies are only queued, on the current stream."""
        return map_tensors(batch, self._send)

    def _send(self, tensor: torch.Tensor) -> torch.Tensor:
        # A storage for each: `torch.save` and `torch.compile` refuse one that dtypes share.
        sent = self._staged(tensor).to(self._device, non_blocking=self._is_cuda, copy=True)
        self.sent.append(sent)
        return sent

    def _staged(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor over its block's own storage, or pinned anew if it was made elsewhere."""
        for block in self.blocks:
            start, width = tensor.data_ptr() - block.data_ptr(), tensor.element_size()
            if 0 <= start < len(block) and start % width == 0:
                over = torch.empty(0, dtype=tensor.dtype, device="cpu")
                storage = block.untyped_storage()
                return over.set_(storage, start // width, tensor.shape, tensor.stride())
        return tensor.pin_memory() if self._is_cuda else tensor
