"""Takes packed fields apart and joins them, by their offsets."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from diskreplay._native.values import ranges
from diskreplay.common.types import Array
from diskreplay.errors import SchemaError
from diskreplay.fields.numbers import as_array, as_tensor, is_tensor


def edges_of(name: str, value: Any, offsets: Mapping[str, Any], count: int) -> Array | None:
    """The offsets of an array that is packed, or `None` if it has an entry for each item."""
    if name in offsets and len(value) == (edges := as_array(offsets[name], name))[-1]:
        return edges
    if len(value) != count:
        raise SchemaError(
            f"{name!r} has {len(value)} entries for {count} items, so it cannot be cut; give it "
            "one for each. If it is packed, have map return a Batch, and set "
            f"batch.offsets[{name!r}] to those of the field it is made from"
        )
    return None


def edges_for(lengths: Any) -> Array:
    """The offsets of values with these lengths."""
    return np.concatenate([[0], np.cumsum(as_array(lengths, "lengths"))]).astype(np.int64)


def like(array: Array, model: Any) -> Any:
    """As a tensor on the model's device, if that is a tensor."""
    return as_tensor(array).to(model.device) if is_tensor(model) else array


def joined_offsets(parts: Sequence[Any], order: Array, *, by_item: bool) -> Any:
    """The offsets of the items of several parts, in this order.

    `by_item` says that their field now has an entry for each item, so they must not seem to fit it.
    """
    lengths = np.concatenate([np.diff(as_array(part, "offsets")) for part in parts])
    edges = edges_for(lengths[order])
    return like(np.arange(len(edges)) if by_item and edges[-1] == len(order) else edges, parts[0])


def joined(values: Sequence[Any], edges: Sequence[Array], order: Array) -> Any:
    """The values of the items of several parts, in this order."""
    index = ranges(edges_for(np.concatenate(list(map(np.diff, edges)))), order)
    if is_tensor(values[0]):
        import torch

        return torch.cat(list(values))[index]
    return np.concatenate(values)[index]
