"""A batch of items."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import wrapt

from diskreplay._native.values import ranges
from diskreplay.batch import packing, rebuilding, transfers
from diskreplay.common.types import Array
from diskreplay.errors import DiskReplayError, SchemaError
from diskreplay.fields.inference import is_graph
from diskreplay.fields.numbers import as_array, as_tensor, is_tensor
from diskreplay.fields.tree import is_under, join, map_leaves, parts_of

_OF_ITEMS = ("discount", "mask", "masks", "is_first", "lengths", "offsets")
_ATTRIBUTES = ("ids", "row_ids", *_OF_ITEMS, "weights", "source")
_ABSENT, _OFFSETS = object(), "_/offsets/"


class _Unset:
    """An attribute that a batch does not have: `None`, unless it may have been lost."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, batch: "Batch | None", owner: type | None = None) -> None:
        if batch is not None and "ids" not in batch.__dict__:
            # Not an AttributeError, which `getattr(batch, "mask", None)` would hide.
            raise DiskReplayError(
                f"batch.{self._name} is lost: this Batch was built from changed fields alone. Use "
                f"view.map(Batch.as_dict) or batch.as_dict(), and read batch['_{self._name}']"
            )


class Batch(dict[str, Any]):
    """The fields of some items, nested as they were added, with a leading batch axis.

    It owns its memory. What sampling adds is in attributes, which are `None` where they do not
    apply. A slice, a mask or an array of positions gives those items, as in `batch[:4]`. A flat
    name reads or replaces a nested field, as in `batch["obs/pos"]`.

    Attributes:
        ids: The id of each item, int64.
        discount: For transitions: `gamma ** rows_used`, or 0 on termination. Float32.
        weights: For prioritized samples: the importance weights. Float32.
        mask: For sequences and episodes: which steps are real.
        row_ids: For sequences and episodes: the id of each step, and -1 where it is padding.
        masks: For windows: the same, for each name in their `offsets`.
        is_first: For sequences that cross episodes: which steps start one.
        lengths: For ragged fields, by flat name: their sizes before padding.
        offsets: For those of a packed view: where each item starts, and where the last one ends.
        source: For a mix: the index of each item's view.
    """

    ids: Any = _Unset()
    discount: Any = _Unset()
    weights: Any = _Unset()
    mask: Any = _Unset()
    row_ids: Any = _Unset()
    masks: Any = _Unset()
    is_first: Any = _Unset()
    lengths: Any = _Unset()
    offsets: Any = _Unset()
    source: Any = _Unset()

    def __init__(self, *fields: Any, **named: Any) -> None:
        super().__init__(*fields, **named)
        is_copy = bool(fields) and isinstance(fields[0], Batch)
        attributes = vars(fields[0]) if is_copy else rebuilding.attributes_for(self)
        for name, value in attributes.items():
            setattr(self, name, value)

    def items(self) -> Any:
        rebuilding.note(self)
        return super().items()

    def __getitem__(self, key: Any) -> Any:
        if type(key) is str or not (
            isinstance(key, slice | range | list | np.ndarray) or is_tensor(key)
        ):
            return dict.__getitem__(self, key)
        return _take(self, key)

    def __missing__(self, key: Any) -> Any:
        if (value := find(self, key, _ABSENT) if isinstance(key, str) else _ABSENT) is _ABSENT:
            raise KeyError(key)
        return value

    def __contains__(self, key: object) -> bool:
        return self.get(key, _ABSENT) is not _ABSENT

    def get(self, key: Any, default: Any = None, /) -> Any:
        if dict.__contains__(self, key):
            return dict.__getitem__(self, key)
        return find(self, key, default) if isinstance(key, str) else default

    def __setitem__(self, key: Any, value: Any) -> None:
        # As a second entry, it would leave the nested field with its old value.
        if isinstance(key, str) and "/" in key and not dict.__contains__(self, key) and key in self:
            # Its groups are copied, since other batches may share them.
            split = partial(_towards, key)
            dict.update(
                self, map_leaves(lambda n, old: value if n == key else old, self, split=split)
            )
        else:
            dict.__setitem__(self, key, value)

    def update(self, fields: Any = (), /, **named: Any) -> None:
        for key, value in dict(fields, **named).items():
            self[key] = value

    def __ior__(self, fields: Any) -> "Batch":  # type: ignore[override]
        self.update(fields)
        return self

    def __or__(self, fields: Any) -> "Batch":  # type: ignore[override]
        """A batch with these fields added or replaced, and the same attributes."""
        batch = self.copy()
        batch.update(fields)
        return batch

    def to(self, device: Any, non_blocking: bool = False) -> "Batch":
        """A batch of tensors on `device`. Dtypes stay as they are."""
        import torch

        device = torch.device(device)

        def send(tensor: Any) -> Any:
            return tensor.to(device, non_blocking=non_blocking)

        if device.type == "cpu" or non_blocking:  # Packing would unpin what the caller pinned.
            return map_tensors(self, send)
        upload = partial(transfers.upload, send=send)
        sent: Batch = transfers.all_at_once(map_tensors, self, upload, send)
        return sent

    def pin_memory(self) -> "Batch":
        """A batch of tensors in page-locked memory."""
        return map_tensors(self, lambda tensor: tensor.pin_memory())

    def copy(self) -> "Batch":
        """A shallow copy, attributes included."""
        batch = new_batch(self)
        vars(batch).update(vars(self))
        return batch

    def as_dict(self) -> dict[str, Any]:
        """A plain dict of the fields, with the attributes that apply as `_ids`, `_mask` and so on.

        Raises:
            SchemaError: A field has one of those names.
        """
        extras = _as_keys({name: getattr(self, name) for name in _ATTRIBUTES})
        if taken := [key for key in extras if key in self]:
            raise SchemaError(f"as_dict needs the name {taken[0]!r}; rename that field in a map")
        return {**self, **extras}


def new_batch(fields: Any) -> Batch:
    """A batch with no attributes yet, which is not taken for a rebuilt one."""
    batch = dict.__new__(Batch)
    dict.update(batch, fields)
    return batch


def find(fields: Any, name: str, default: Any = None) -> Any:
    """The field or the group of fields with this flat name."""
    parts = parts_of("", fields) or {}
    for key in parts:
        if name == str(key):
            return parts[key]
        rest = name.removeprefix(f"{key}/")
        if rest != name and (value := find(parts[key], rest, _ABSENT)) is not _ABSENT:
            return value
    return default


def _towards(wanted: str, name: str, value: Any) -> Mapping[Any, Any] | None:
    """A `Split` that opens only the groups which hold the flat name `wanted`."""
    return parts_of(name, value) if not name or wanted.startswith(f"{name}/") else None


def _as_keys(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {
        f"_{name}": value
        for name, value in attributes.items()
        if (value if isinstance(value, dict) else value is not None)
    }


_Names = tuple[tuple[str, ...], tuple[str, ...]]
"""The names of a batch's fields, and of its attributes."""


def _flatten(batch: Batch) -> tuple[list[Any], _Names]:
    attributes = {name: value for name, value in sorted(vars(batch).items()) if value is not None}
    return [*batch.values(), *attributes.values()], (tuple(batch), tuple(attributes))


def _unflatten(values: Iterable[Any], names: _Names) -> Batch:
    values, (fields, attributes) = list(values), names
    batch = new_batch(zip(fields, values, strict=False))
    for name, value in zip(attributes, values[len(fields) :], strict=True):
        setattr(batch, name, value)
    return batch


def _keyed(batch: Batch, item: Any, attribute: Any) -> tuple[list[tuple[Any, Any]], _Names]:
    values, names = _flatten(batch)
    return list(zip([*map(item, names[0]), *map(attribute, names[1])], values, strict=True)), names


def _register_with_torch(_: object) -> None:
    from torch.utils import _pytree as pytree  # Torch has no public name for it.

    pytree.register_pytree_node(
        Batch,
        _flatten,
        _unflatten,
        serialized_type_name="diskreplay.Batch",
        flatten_with_keys_fn=lambda batch: _keyed(batch, pytree.MappingKey, pytree.GetAttrKey),
    )


def _register_with_jax(jax: Any) -> None:
    pytree = jax.tree_util
    pytree.register_pytree_with_keys(
        Batch,
        lambda batch: _keyed(batch, pytree.DictKey, pytree.GetAttrKey),
        lambda names, values: _unflatten(values, names),
        _flatten,
    )


# Each runs once its library has been imported, be that before or after this.
wrapt.register_post_import_hook(_register_with_torch, "torch")
wrapt.register_post_import_hook(_register_with_jax, "jax")


def _map_batches(function: Callable[..., Any], *batches: Batch) -> Batch:
    """`map_leaves` over the fields, and over the attributes as `_/ids` and so on."""
    batch = new_batch(map_leaves(function, *batches, split=split_lists))
    vars(batch).update(map_leaves(function, *map(vars, batches), name="_"))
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
    positions = np.arange(count := len(batch.ids))[key].copy()
    if positions.ndim != 1:
        raise IndexError("a batch takes a field's name, a slice, a mask or a list of positions")
    index = key if isinstance(key, slice) and (key.step or 1) > 0 else positions
    lengths, offsets = lengths_of(batch), offsets_of(batch)

    def taken(name: str, value: Any) -> Any:
        if is_graph(value):
            from diskreplay.fields.graphs.taking import take

            steps = packing.edges_for(lengths[name]) if name in lengths else None
            return take(value, positions if steps is None else ranges(steps, positions))
        if name.startswith(_OFFSETS):
            return packing.joined_offsets([value], positions)
        if not _has_entries(value):
            return value
        edges = packing.edges_of(name, value, offsets, count)
        if isinstance(value, list):
            return [value[at] for at in (positions if edges is None else ranges(edges, positions))]
        if isinstance(part := index if edges is None else ranges(edges, positions), slice):
            return value[part]
        return packing.as_signed(lambda own: own[part], value)

    return _map_batches(taken, batch)


def _has_axis(value: Any) -> bool:
    """Whether it is an array with an axis. `map` may have put anything in a batch."""
    return bool(getattr(value, "shape", ()))


def _has_entries(value: Any) -> bool:
    return isinstance(value, list) or _has_axis(value)


def split_lists(name: str, value: Any) -> Mapping[Any, Any] | None:
    """A `Split` for what `map` has made, in which a list of arrays is several fields."""
    has_parts = isinstance(value, list) and any(map(_has_axis, value))
    return dict(enumerate(value)) if has_parts else parts_of(name, value)


def as_item(batch: Batch) -> dict[str, Any]:
    """A plain dict, with the attributes that an item needs as keys."""
    return {**batch, **_as_keys({name: vars(batch).get(name) for name in _OF_ITEMS})}


def lengths_of(batch: Any) -> Mapping[str, Any]:
    """The `lengths` of a batch, or of whatever `map` made of one."""
    if isinstance(batch, Batch):
        return vars(batch).get("lengths") or {}
    return batch.get("_lengths", {}) if isinstance(batch, Mapping) else {}


def offsets_of(batch: Any) -> Mapping[str, Any]:
    """The `offsets` of a batch or an item, or of whatever `map` made of one."""
    if isinstance(batch, Batch):
        return vars(batch).get("offsets") or {}
    return batch.get("_offsets", {}) if lengths_of(batch) else {}


def unbatch(batch: Any, count: int) -> list[Any]:
    """Each of the `count` items of a batch, or of any values that are nested like one."""
    lengths, offsets = lengths_of(batch), offsets_of(batch)

    def items(value: Any, name: str) -> Sequence[Any]:
        if is_graph(value):
            graphs = _graphs(name, batch, value)
            return [_batch_graphs([own]) if name in lengths else own[0] for own in graphs]
        if offsets and name == "_offsets":  # An item's are those of its steps.
            packed = {own: steps for own, steps in lengths.items() if own in offsets}
            return [{n: packing.offsets_for(packed[n][at]) for n in packed} for at in range(count)]
        if parts := split_lists(name, value):
            keys = list(parts)
            rows = zip(*(items(parts[key], join(name, key)) for key in keys), strict=True)
            return (
                [dict(zip(keys, row, strict=True)) for row in rows] if parts is value else [*rows]
            )
        if not _has_entries(value):
            return [value] * count
        if (edges := packing.edges_of(name, value, offsets, count)) is None:
            return list(value)
        return [value[start:stop] for start, stop in pairwise(edges.tolist())]

    return list(items(as_item(batch) if isinstance(batch, Batch) else batch, ""))


def interleave(parts: Sequence[Batch], places: Sequence[Array]) -> Batch:
    """One batch with the items of each part at its places, padded to the widest part."""
    order = np.concatenate(places).argsort()

    def joined(name: str, *values: Any) -> Any:
        if is_graph(values[0]):
            items = [
                item for pair in zip(parts, values, strict=True) for item in _graphs(name, *pair)
            ]
            return _batch_graphs([items[index] for index in order])
        if isinstance(values[0], list):
            items = [item for value in values for item in value]
            return [items[index] for index in order]
        if not _has_axis(values[0]):
            return values[0]
        if name.startswith(_OFFSETS):
            return packing.joined_offsets(values, order)
        each = zip(values, map(offsets_of, parts), map(len, places), strict=True)
        if edges := [own for args in each if (own := packing.edges_of(name, *args)) is not None]:
            return packing.joined(values, edges, order)
        padding = -1 if name == "_/row_ids" else 0
        return packing.as_signed(lambda *own: _interleave_arrays(own, places, padding), *values)

    return _map_batches(joined, *parts)


def _interleave_arrays(parts: Sequence[Any], places: Sequence[Array], padding: int) -> Any:
    if is_tensor(parts[0]) and all(part.is_cpu and not part.requires_grad for part in parts):
        # Torch assigns by index one element at a time.
        arrays = [as_array(part, "a field") for part in parts]
        return as_tensor(_interleave_arrays(arrays, places, padding))
    shapes = {part.shape[1:] for part in parts}
    shape = (sum(map(len, parts)), *map(max, zip(*shapes, strict=True)))
    first = parts[0]
    joined = first.new_zeros(shape) if is_tensor(first) else np.zeros(shape, np.result_type(*parts))
    if padding:
        joined[...] = padding
    for part, place in zip(parts, places, strict=True):
        joined[(slice(None), *map(slice, part.shape[1:]))][place] = part
    return joined


def _graphs(name: str, batch: Any, value: Any) -> list[list[Any]]:
    """The graphs of each item. It has several where there is a time axis."""
    from diskreplay.fields.graphs.taking import separate

    graphs, counts = separate(value), lengths_of(batch).get(name)
    edges = range(len(graphs) + 1) if counts is None else packing.edges_for(counts).tolist()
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
            number for each step, and strings, JSON, graphs and packed fields.

    Raises:
        SchemaError: The fields do not agree on the number of agents.
    """
    time = int(isinstance(episode, Batch))
    agents: dict[str, int] = {}

    def swap(name: str, value: Any) -> Any:
        if any(is_under(name, prefix) for prefix in ("_lengths", *offsets_of(episode), *shared)):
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
