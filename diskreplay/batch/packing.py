"""Takes packed fields apart and joins them.

A field is packed if it has offsets, and otherwise has an entry for each item. A value whose length
goes against that is refused.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from diskreplay._native.values import ranges
from diskreplay.common.types import Array
from diskreplay.errors import SchemaError
from diskreplay.fields.numbers import as_array, as_tensor, is_tensor


def edges_of(name: str, value: Any, offsets: Mapping[str, Any], count: int) -> Array | None:
    """The offsets of a value that is packed, or `None` if it has an entry for each item."""
    edges = as_array(offsets[name], name) if name in offsets else None
    if edges is not None and len(value) != edges[-1]:
        raise SchemaError(
            f"{name!r} has {len(value)} entries, but batch.offsets[{name!r}] ends at {edges[-1]}, "
            "so it cannot be cut; set those offsets, or delete them if it is no longer packed"
        )
    if edges is None and len(value) != count:
        raise SchemaError(
            f"{name!r} has {len(value)} entries for {count} items, so it cannot be cut; give it "
            "one for each. If it is packed, have map return a Batch, and set "
            f"batch.offsets[{name!r}] to those of the field it is made from"
        )
    return edges


def edges_for(lengths: Any) -> Array:
    """The offsets of values with these lengths."""
    return np.concatenate([[0], np.cumsum(as_array(lengths, "lengths"))]).astype(np.int64)


def offsets_for(lengths: Any, like: Any = None) -> Any:
    """`edges_for`, as a tensor on their device if the lengths, or what they are `like`, are one."""
    model, edges = lengths if like is None else like, edges_for(lengths)
    return as_tensor(edges).to(model.device) if is_tensor(model) else edges


def as_signed(function: Callable[..., Any], *values: Any) -> Any:
    """`function(*values)`, which only moves elements. CUDA cannot index uint16 or wider."""
    dtype = values[0].dtype if is_tensor(values[0]) else None
    if (name := str(dtype)) not in ("torch.uint16", "torch.uint32", "torch.uint64"):
        return function(*values)
    import torch

    signed = getattr(torch, name.removeprefix("torch.u"))
    return function(*(value.view(signed) for value in values)).view(dtype)


def joined_offsets(parts: Sequence[Any], order: Array) -> Any:
    """The offsets of the items of several parts, in this order."""
    lengths = np.concatenate([np.diff(as_array(part, "offsets")) for part in parts])
    return offsets_for(lengths[order], like=parts[0])


def joined(values: Sequence[Any], edges: Sequence[Array], order: Array) -> Any:
    """The values of the items of several parts, in this order."""
    index = ranges(edges_for(np.concatenate(list(map(np.diff, edges)))), order)
    if is_tensor(values[0]):
        import torch

        return as_signed(lambda *parts: torch.cat(parts)[index], *values)
    return np.concatenate(values)[index]
