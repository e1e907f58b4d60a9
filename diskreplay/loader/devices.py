"""Sends batches to a device: a thread reads them ahead into pinned memory, and copies them."""

import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import torch

from diskreplay.batch import Batch, map_tensors
from diskreplay.common.types import Array
from diskreplay.fields.codec import Allocate

Fetch = Callable[[Allocate], Batch | None]
"""Gives the next batch, or `None` after the last."""
_JOIN_SECONDS, _ALIGNMENT = 10, 256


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
        self._device, self._expected = device, 0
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


@dataclass
class _Block:
    host: torch.Tensor
    used: int = 0


class Stage:
    """The host memory that one batch is gathered into, and from which it goes to a device.

    No block is used twice. Torch's allocator of pinned memory does the reusing: it holds a freed
    block back until the copies from it have finished. It finds the block by the storage of the
    tensor that is copied, so the copy is from `host`, never from an array laid over it.
    """

    def __init__(self, device: torch.device, expected: int) -> None:
        self._device, self._expected = device, expected
        self._is_cuda = device.type == "cuda"
        self._blocks: list[_Block] = []
        self.sent: list[torch.Tensor] = []
        """The batch's tensors on the device."""

    @property
    def used(self) -> int:
        """The bytes given out."""
        return sum(block.used for block in self._blocks)

    def allocate(self, size: int) -> Array:
        """The `Allocate` of a read."""
        block, start = self._reserve(size)
        return block.host.numpy()[start : start + size]

    def send(self, batch: Batch) -> Batch:
        """The batch on the device. With CUDA, the copies are only queued, on the current stream."""
        return map_tensors(batch, self._send)

    def _send(self, tensor: torch.Tensor) -> torch.Tensor:
        # A storage for each: `torch.save` and `torch.compile` refuse one that dtypes share.
        self.sent.append(
            self._staged(tensor).to(self._device, non_blocking=self._is_cuda, copy=True)
        )
        return self.sent[-1]

    def _reserve(self, size: int) -> tuple[_Block, int]:
        size = -(-size // _ALIGNMENT) * _ALIGNMENT
        if not self._blocks or self._blocks[-1].used + size > len(self._blocks[-1].host):
            room = max(size, self._expected - self.used, self.used // 4)
            host = torch.empty(room, dtype=torch.uint8, device="cpu", pin_memory=self._is_cuda)
            self._blocks.append(_Block(host))
        block = self._blocks[-1]
        block.used += size
        return block, block.used - size

    def _staged(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.numel():
            return tensor
        for block in self._blocks:
            start = tensor.data_ptr() - block.host.data_ptr()
            if 0 <= start < block.used and start % tensor.element_size() == 0:
                return _over(block.host, start, tensor)
        # It was made elsewhere: by a worker, say.
        block, start = self._reserve(tensor.nbytes)
        tensor = tensor.contiguous()
        return _over(block.host, start, tensor).copy_(tensor)


def _over(memory: torch.Tensor, start: int, like: torch.Tensor) -> torch.Tensor:
    """A tensor of the same form as `like`, at byte `start` of `memory`."""
    tensor = torch.empty(0, dtype=like.dtype, device=memory.device)
    offset = start // like.element_size()
    return tensor.set_(memory.untyped_storage(), offset, like.shape, like.stride())
