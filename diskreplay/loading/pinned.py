"""Memory that a batch is gathered into, and from which it goes to a device."""

from dataclasses import dataclass

import torch

from diskreplay.reading.batch import Batch, map_tensors
from diskreplay.storage.layout import Array

_ALIGNMENT = 256


@dataclass
class _Block:
    host: torch.Tensor
    used: int = 0


class Stage:
    """Serves one batch.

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
