"""A batch of items."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from diskreplay.errors import SchemaError
from diskreplay.fields.field import Field
from diskreplay.fields.inference import is_graph
from diskreplay.fields.numbers import as_array, as_tensor, is_tensor
from diskreplay.fields.tree import is_under, join, map_leaves
from diskreplay.storage.layout import Array


class Batch(dict[str, Any]):
    """The fields of some items, nested as they were added, with a leading batch axis.

    It owns its memory. What sampling adds is in attributes, which are `None` where they do not
    apply. A slice, a mask or an array of positions gives those items, as in `batch[:4]`.

    Attributes:
        ids: The id of each item, int64.
        discount: For transitions: `gamma ** rows_used`, or 0 on termination. Float32.
        weights: For prioritized samples: the importance weights. Float32.
        mask: For sequences and episodes: which steps are real.
        masks: For windows: the same, for each name in their `offsets`.
        is_first: For sequences that cross episodes: which steps start one.
        lengths: For ragged fields, by flat name: their sizes before padding.
        source: For a mix: the index of each item's view.
    """

    ids: Any = None
    discount: Any = None
    weights: Any = None
    mask: Any = None
    masks: Any = None
    is_first: Any = None
    lengths: Any = None
    source: Any = None

    def __getitem__(self, key: Any) -> Any:
        if type(key) is str or not (
            isinstance(key, slice | range | list | np.ndarray) or is_tensor(key)
        ):
            return dict.__getitem__(self, key)
        return _take(self, key)

    def __or__(self, fields: Any) -> "Batch":  # type: ignore[override]
        """A batch with these fields added or replaced, and the same attributes."""
        batch = self.copy()
        batch.update(fields)
        return batch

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


def _take(batch: Batch, key: Any) -> Batch:
    if not isinstance(key, slice):
        key = as_array(key, "positions")
        key = key if key.size else key.astype(np.int64)
    positions = np.arange(len(batch.ids))[key].copy()
    if positions.ndim != 1:
        raise IndexError("a batch takes a field's name, a slice, a mask or a list of positions")
    index = key if isinstance(key, slice) and (key.step or 1) > 0 else positions

    def taken(name: str, value: Any) -> Any:
        if is_graph(value):
            graphs = _graphs(name, batch, value)
            return _batch_graphs([graphs[position] for position in positions])
        if _has_parts(value):
            return [taken(name, part) for part in value]
        if isinstance(value, list):
            return [value[position] for position in positions]
        return value[index] if _has_axis(value) else value

    return _map_batches(taken, batch)


def _has_axis(value: Any) -> bool:
    """`map` may have put anything in a batch."""
    return bool(getattr(value, "shape", ()))


def _has_parts(value: Any) -> bool:
    """Whether it is a list of arrays, which `map` made, and not one with an entry for each item."""
    return isinstance(value, list) and any(map(_has_axis, value))


def as_item(batch: Batch) -> dict[str, Any]:
    """A plain dict, with the attributes that an item needs as keys."""
    extras = {name: getattr(batch, name) for name in ("discount", "mask", "masks", "is_first")}
    extras["lengths"] = batch.lengths or None
    return {**batch, **{f"_{name}": value for name, value in extras.items() if value is not None}}


def unbatch(batch: Any, count: int) -> list[Any]:
    """Each of the `count` items of a batch, or of any values that are nested like one."""

    def items(value: Any, name: str) -> Sequence[Any]:
        if is_graph(value):
            graphs = _graphs(name, batch, value)
            timed = name in (getattr(batch, "lengths", None) or {})
            return [_batch_graphs([own]) if timed else own[0] for own in graphs]
        if (isinstance(value, Mapping | tuple) and value) or _has_parts(value):
            keys = list(value if isinstance(value, Mapping) else range(len(value)))
            rows = zip(*(items(value[key], join(name, key)) for key in keys), strict=True)
            return (
                list(rows)
                if not isinstance(value, Mapping)
                else [dict(zip(keys, row, strict=True)) for row in rows]
            )
        return list(value) if isinstance(value, list) or _has_axis(value) else [value] * count

    return list(items(as_item(batch) if isinstance(batch, Batch) else batch, ""))


def unpad(padded: Any, lengths: Any, shape: Sequence[int | None]) -> list[Any]:
    """The rows of a ragged field of this `shape`, each cut to its `lengths`."""
    rows = []
    for value, own in zip(
        padded, lengths.reshape(len(padded), shape.count(None)).tolist(), strict=True
    ):
        sizes = iter(own)
        rows.append(value[tuple(slice(next(sizes) if size is None else None) for size in shape)])
    return rows


def as_rows(item: Mapping[str, Any], field: Callable[[str], Field]) -> Any:
    """An item of `episodes` or `sequences`, without its padding and its extras."""
    mask, lengths = as_array(item["_mask"], "_mask"), item.get("_lengths", {})
    real = np.flatnonzero(mask)

    def rows(name: str, value: Any) -> Any:
        if value is None or is_graph(value):  # A batch of graphs has only the real steps.
            return value
        if name in lengths:
            if None not in (shape := field(name).shape or ()):
                raise SchemaError(
                    f"field {name!r} is ragged and was padded; make the new store with "
                    "fields=source.schema, or declare it as Field(shape=(None, ...))"
                )
            value = unpad(value, lengths[name], shape)
        if len(real) == len(mask):
            return value
        return [value[step] for step in real] if isinstance(value, list) else value[real]

    extras = ("_mask", "_lengths")
    return map_leaves(rows, {key: value for key, value in item.items() if key not in extras})


def interleave(parts: Sequence[Batch], places: Sequence[Array]) -> Batch:
    """One batch with the items of each part at its places, padded to the widest part."""
    order = np.concatenate(places).argsort()

    def joined(name: str, *values: Any) -> Any:
        if isinstance(values[0], np.ndarray) or is_tensor(values[0]):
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


def _interleave_arrays(parts: Sequence[Any], places: Sequence[Array]) -> Any:
    shapes = {part.shape[1:] for part in parts}
    shape = (sum(map(len, parts)), *map(max, zip(*shapes, strict=True)))
    joined = parts[0].new_zeros(shape) if is_tensor(parts[0]) else np.zeros(shape, parts[0].dtype)
    for part, place in zip(parts, places, strict=True):
        joined[(slice(None), *map(slice, part.shape[1:]))][place] = part
    return joined


def _graphs(name: str, batch: Any, value: Any) -> list[list[Any]]:
    """The graphs of each item. It has several where there is a time axis."""
    graphs, counts = value.to_data_list(), (getattr(batch, "lengths", None) or {}).get(name)
    edges = range(len(graphs) + 1) if counts is None else [0, *counts.cumsum(0).tolist()]
    return [graphs[start:stop] for start, stop in pairwise(edges)]


def _batch_graphs(items: list[list[Any]]) -> Any:
    from torch_geometric.data import Batch as GraphBatch

    graphs = [graph for item in items for graph in item]
    return GraphBatch.from_data_list(graphs) if graphs else GraphBatch()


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
