"""Moves several tensors between the host and a device as one block of bytes.

Only plain copies are used, so it is right on any device and stream.
"""

from collections.abc import Callable
from typing import Any

from diskreplay.fields.numbers import is_tensor

Change = Callable[[Any], Any]
_SMALL_BYTES = 128 << 10  # A larger tensor takes longer to pack than its own transfer to start.
_FETCHED_BYTES = 256 << 20  # The block takes as much room again on the device.


def all_at_once(
    walk: Callable[[Any, Change], Any], value: Any, move: Change, other: Change = lambda part: part
) -> Any:
    """`value` with all the tensors that `walk` finds in it replaced by `move(tensors)`.

    PyG's walk also offers a graph's other attributes, such as a `SparseTensor`. Those get `other`.
    """
    found: list[Any] = []

    def collect(part: Any) -> Any:
        if not is_tensor(part):
            return other(part)
        found.append(part)
        return part

    value = walk(value, collect)
    moved = iter(move(found))
    return walk(value, lambda part: next(moved) if is_tensor(part) else part)


def upload(tensors: list[Any], send: Change) -> list[Any]:
    """The tensors where `send` puts them. It is called once for all the small ones."""
    import torch

    small = {
        place: tensor
        for place, tensor in enumerate(tensors)
        if type(tensor) is torch.Tensor and tensor.is_cpu and is_plain(tensor)
        if tensor.nbytes <= _SMALL_BYTES and tensor.is_contiguous() and not tensor.requires_grad
    }
    # Cloned, since `torch.save` and `torch.compile` refuse a storage that dtypes share, autograd
    # takes a change to one view for a change to all, and a view that is kept keeps the block.
    sent = {place: part.clone() for place, part in _as_block(small, send).items()}
    return [sent[place] if place in sent else send(own) for place, own in enumerate(tensors)]


def download(tensors: list[Any]) -> list[Any]:
    """The tensors on the host, after one wait for each device. Any that do not fit stay there."""
    groups: dict[Any, dict[int, Any]] = {}
    room = _FETCHED_BYTES
    for place, tensor in enumerate(tensors):
        if not tensor.is_cpu and is_plain(tensor) and tensor.nbytes <= room:
            room -= tensor.nbytes
            groups.setdefault(tensor.device, {})[place] = tensor.detach().contiguous()
    result = dict(enumerate(tensors))
    for group in groups.values():
        result |= _as_block(group, lambda block: block.cpu())
    return list(result.values())


def is_plain(tensor: Any) -> bool:
    """Whether it has bytes, and is nothing more. PyG's `EdgeIndex` also knows its order."""
    import torch

    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    is_lazy = tensor.is_conj() or tensor.is_neg()
    is_wrapper = hasattr(tensor, "__tensor_flatten__")
    return is_dense and not (is_lazy or is_wrapper) and tensor.numel() > 0


def _as_block(tensors: dict[int, Any], move: Change) -> dict[int, Any]:
    """Contiguous tensors, as views of one block that has been through `move`."""
    import torch

    if not tensors:
        return {}
    # The widest elements first, so that each tensor is aligned with no padding.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())
    # Not `view(-1)`, which leaves a single element whatever stride it had.
    flat = [own.as_strided((own.numel(),), (1,)).view(torch.uint8) for _, own in ordered]
    parts = move(torch.cat(flat)).split_with_sizes([own.numel() for own in flat])
    return {
        place: part.view(own.dtype).view(own.shape)
        for (place, own), part in zip(ordered, parts, strict=True)
    }
