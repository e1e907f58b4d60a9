"""A batch of items."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from diskreplay.errors import SchemaError
from diskreplay.fields.inference import is_graph
from diskreplay.fields.numbers import as_tensor, is_tensor
from diskreplay.fields.tree import is_under, map_leaves
from diskreplay.storage.layout import Array


class Batch(dict[str, Any]):
    """The fields of some items, nested as they were added, with a leading batch axis.

    It owns its memory. What sampling adds is in attributes, which are `None` where they do not
    apply.

    Attributes:
        ids: The id of each item, int64.
        discount: For transitions: `gamma ** rows_used`, or 0 on termination. Float32.
        weights: For prioritized samples: the importance weights. Float32.
        mask: For sequences and episodes: which steps are real.
        lengths: For ragged fields, by flat name: their sizes before padding.
        source: For a mix: the index of each item's view.
    """

    ids: Any = None
    discount: Any = None
    weights: Any = None
    mask: Any = None
    lengths: Any = None
    source: Any = None

    def to(self, device: Any, non_blocking: bool = False) -> "Batch":
        """A batch of tensors on `device`. Dtypes stay as they are."""
        import torch

        device = torch.device(device)
        return map_tensors(self, lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Batch":
        """A batch of tensors in page-locked memory."""
        return map_tensors(self, lambda tensor: tensor.pin_memory())

    def copy(self) -> "Batch":
        """A shallow copy, attributes included."""
        batch = Batch(self)
        vars(batch).update(vars(self))
        return batch


def _map_batches(function: Callable[..., Any], *batches: Batch) -> Batch:
    """`map_leaves` over the fields and the attributes."""
    batch = Batch(map_leaves(function, *batches))
    vars(batch).update(map_leaves(function, *map(vars, batches)))
    return batch


def map_tensors(batch: Batch, change: Callable[[Any], Any]) -> Batch:
    """A batch with each array made a tensor, and each tensor changed."""

    def changed(name: str, value: Any) -> Any:
        if is_graph(value):
            return value.__copy__().apply(change)
        value = as_tensor(value) if isinstance(value, np.ndarray) else value
        return change(value) if is_tensor(value) else value  # Lists hold strings or JSON.

    return _map_batches(changed, batch)


def as_item(batch: Batch) -> dict[str, Any]:
    """A plain dict, with the attributes that an item needs as keys."""
    extras = {"_discount": batch.discount, "_mask": batch.mask, "_lengths": batch.lengths or None}
    return {**batch, **{key: value for key, value in extras.items() if value is not None}}


def interleave(parts: Sequence[Batch], places: Sequence[Array]) -> Batch:
    """One batch with the items of each part at its places, padded to the widest part."""
    order = np.concatenate(places).argsort()

    def joined(name: str, *values: Any) -> Any:
        if isinstance(values[0], np.ndarray):
            return _interleave_arrays(values, places)
        if is_graph(values[0]):
            items = [
                item for pair in zip(parts, values, strict=True) for item in _graphs(name, *pair)
            ]
            return _batch_graphs([items[index] for index in order])
        if values[0] is None:
            return None
        items = [item for value in values for item in value]
        return [items[index] for index in order]

    return _map_batches(joined, *parts)


def _interleave_arrays(parts: Sequence[Array], places: Sequence[Array]) -> Array:
    shapes = {part.shape[1:] for part in parts}
    shape = (sum(map(len, parts)), *map(max, zip(*shapes, strict=True)))
    joined = (np.empty if len(shapes) == 1 else np.zeros)(shape, parts[0].dtype)
    for part, place in zip(parts, places, strict=True):
        joined[(slice(None), *map(slice, part.shape[1:]))][place] = part
    return joined


def _graphs(name: str, batch: Batch, value: Any) -> list[list[Any]]:
    """The graphs of each item. It has several where there is a time axis."""
    graphs, counts = value.to_data_list(), (batch.lengths or {}).get(name)
    edges = range(len(graphs) + 1) if counts is None else [0, *counts.cumsum(0).tolist()]
    return [graphs[start:stop] for start, stop in pairwise(edges)]


def _batch_graphs(items: list[list[Any]]) -> Any:
    from torch_geometric.data import Batch as GraphBatch

    return GraphBatch.from_data_list([graph for item in items for graph in item])


def by_agent(episode: Mapping[str, Any], *, shared: Collection[str] = ()) -> Any:
    """Turn `[T, agents, ...]` into `[agents, T, ...]`; in a `Batch`, after the batch axis.

    Args:
        episode: An item or a batch of `episodes` or `sequences`.
        shared: Fields that have no agent axis, which stay as they are. So do those with one
            number for each step, and strings, JSON and graphs.

    Raises:
        SchemaError: The fields do not agree on the number of agents.
    """
    time = int(isinstance(episode, Batch))
    agents: dict[str, int] = {}

    def swap(name: str, value: Any) -> Any:
        if any(is_under(name, prefix) for prefix in ("_lengths", *shared)):
            return value
        if (isinstance(value, np.ndarray) or is_tensor(value)) and value.ndim > time + 1:
            agents[name] = value.shape[time + 1]
            return value.swapaxes(time, time + 1)
        return value

    result = episode.copy() if isinstance(episode, Batch) else {}
    result.update(map_leaves(swap, episode))
    if len(set(agents.values())) > 1:
        raise SchemaError(f"the fields have {agents} agents; name those that have none in shared=")
    return result
