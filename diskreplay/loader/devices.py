"""Sends batches to a device: a thread reads them ahead into pinned memory, and copies them."""

import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import torch

from diskreplay.batch.fetching import map_nested
from diskreplay.batch.transfers import all_at_once, is_plain, upload
from diskreplay.common.types import Array
from diskreplay.fields.codec import Allocate

Fetch = Callable[[Allocate], Any]
"""Gives the next batch, or any value that holds tensors, or `None` after the last."""
_JOIN_SECONDS = 10


class _Sent(NamedTuple):
    batch: Any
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

    def batches(self, fetch: Fetch, ahead: int) -> Generator[Any, None, None]:
        """What `fetch` gives, on the device. Its error is raised in place of its batch.

        If it is no batch `ahead`, `fetch` runs only while the caller waits.
        """
        # On the caller's thread, whose current device is what "cuda" means from now on.
        self._device = torch.empty(0, device=self._device).device
        if self._device.type == "cuda" and self._stream is None:
            self._stream = torch.cuda.Stream(self._device)
        pool = ThreadPoolExecutor(1, thread_name_prefix="diskreplay-loader")
        thread = pool.submit(self._set_up_thread).result()
        try:
            pending = deque(pool.submit(self._send, fetch) for _ in range(ahead))
            while True:
                pending.append(pool.submit(self._send, fetch))
                if not (sent := pending.popleft().result()):
                    return
                yield self._receive(sent)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            # The garbage collector can get here on that thread, or holding a lock that it needs.
            if thread is not threading.current_thread():
                thread.join(_JOIN_SECONDS)

    def _set_up_thread(self) -> threading.Thread:
        if self._stream is not None:  # Or pinning memory would start CUDA on GPU 0 too.
            torch.cuda.set_device(self._device)
        return threading.current_thread()

    def _send(self, fetch: Fetch) -> _Sent | None:
        stage = Stage(self._device, self._stream)
        batch = fetch(stage.allocate)
        if batch is None:
            return None
        batch = stage.send(batch)
        copied = None if self._stream is None else self._stream.record_event()
        return _Sent(batch, stage.sent, copied)

    def _receive(self, sent: _Sent) -> Any:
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

    def __init__(self, device: torch.device, stream: torch.cuda.Stream | None = None) -> None:
        self._device, self._stream, self._is_cuda = device, stream, device.type == "cuda"
        self.blocks: list[torch.Tensor] = []
        self.sent: list[torch.Tensor] = []
        """The batch's tensors that were made on the stream."""

    def allocate(self, size: int) -> Array:
        """The `Allocate` of a read."""
        block = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._is_cuda)
        self.blocks.append(block)
        return block.numpy()

    def send(self, value: Any) -> Any:
        """A batch, or what `map` made of one, on the device. CUDA only queues the copies."""
        return all_at_once(partial(map_nested, arrays=True), value, self._send_all)

    def _send_all(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Any other tensor that a map has made, such as a sparse one, takes an ordinary copy.

        It may have no block to pin, or be the result of work that this stream does not wait for.
        """
        plain = [type(own) is torch.Tensor and own.is_cpu and is_plain(own) for own in tensors]
        with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            self.sent = upload(list(compress(tensors, plain)), self._send)
        sent, pairs = iter(self.sent), zip(tensors, plain, strict=True)
        return [next(sent) if is_sent else own.to(self._device) for own, is_sent in pairs]

    def _send(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._staged(tensor).to(self._device, non_blocking=self._is_cuda, copy=True)

    def _staged(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor over its block's own storage, or pinned anew if it was made elsewhere."""
        for block in self.blocks:
            start, width = tensor.data_ptr() - block.data_ptr(), tensor.element_size()
            if 0 <= start < len(block) and start % width == 0:
                over = torch.empty(0, dtype=tensor.dtype, device="cpu")
                storage = block.untyped_storage()
                return over.set_(storage, start // width, tensor.shape, tensor.stride())
        # An expanded tensor cannot be pinned as it is.
        return tensor.contiguous().pin_memory() if self._is_cuda else tensor
