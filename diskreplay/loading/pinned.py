"""Memory that a batch is gathered into, and from which it goes to a device in one copy."""

from dataclasses import dataclass

import torch

from diskreplay.reading.batch import Batch, map_tensors
from diskreplay.storage.layout import Array

_ALIGNMENT = 256


@dataclass
class _Block:
    host: torch.Tensor
    twin: torch.Tensor
    """As many bytes, on the device."""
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

    @property
    def used(self) -> int:
        """The bytes given out."""
        return sum(block.used for block in self._blocks)

    @property
    def twins(self) -> list[torch.Tensor]:
        """The device's memory under the batch."""
        return [block.twin for block in self._blocks]

    def allocate(self, size: int) -> Array:
        """The `Allocate` of a read."""
        block, start = self._reserve(size)
        return block.host.numpy()[start : start + size]

    def send(self, batch: Batch) -> Batch:
        """The batch on the device. With CUDA, the copy is only queued, on the current stream."""
        moved = map_tensors(batch, self._counterpart)
        for block in self._blocks:
            block.twin[: block.used].copy_(block.host[: block.used], non_blocking=self._is_cuda)
        return moved

    def _reserve(self, size: int) -> tuple[_Block, int]:
        size = -(-size // _ALIGNMENT) * _ALIGNMENT
        if not self._blocks or self._blocks[-1].used + size > len(self._blocks[-1].host):
            room = max(size, self._expected - self.used, self.used // 4)
            host = torch.empty(room, dtype=torch.uint8, device="cpu", pin_memory=self._is_cuda)
            twin = torch.empty(room, dtype=torch.uint8, device=self._device)
            self._blocks.append(_Block(host, twin))
        block = self._blocks[-1]
        block.used += size
        return block, block.used - size

    def _counterpart(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.numel():
            return torch.empty_like(tensor, device=self._device)
        for block in self._blocks:
            start = tensor.data_ptr() - block.host.data_ptr()
            if 0 <= start < block.used and start % tensor.element_size() == 0:
                return _over(block.twin, start, tensor)
        # It was made elsewhere: by a worker, say.
        block, start = self._reserve(tensor.nbytes)
        tensor = tensor.contiguous()
        _over(block.host, start, tensor).copy_(tensor)
        return _over(block.twin, start, tensor)


def _over(memory: torch.Tensor, start: int, like: torch.Tensor) -> torch.Tensor:
    """A tensor of the same form as `like`, at byte `start` of `memory`.

    Not a view: views share a version counter, so that autograd would take a change to one field
    for a change to all.
    """
    tensor = torch.empty(0, dtype=like.dtype, device=memory.device)
    offset = start // like.element_size()
    return tensor.set_(memory.untyped_storage(), offset, like.shape, like.stride())
