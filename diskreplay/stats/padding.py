"""Which entries of a field are real steps, both as a view reads it and after a `map`."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from diskreplay.batch import Batch, as_item, lengths_of, offsets_of
from diskreplay.common.types import Array
from diskreplay.errors import SchemaError
from diskreplay.fields.field import widened
from diskreplay.fields.inference import is_graph, is_numbers
from diskreplay.fields.numbers import as_array
from diskreplay.fields.tree import flatten, is_under
from diskreplay.sampling.items import Output
from diskreplay.sampling.pieces import unbundle


class _Real(NamedTuple):
    """Which entries along some axes of a field count. The other axes are those of one value."""

    axes: tuple[int, ...]
    mask: Array
    is_stack: bool = False
    """Whether what is left out are the older frames of a stack, which a map may well use."""

    @property
    def has_padding(self) -> bool:
        return not (self.is_stack or self.mask.all())

    def fits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) > self.axes[-1] and tuple(shape[a] for a in self.axes) == self.mask.shape

    def aligned(self, values: Array) -> Array:
        """A view of the values that `mask` can index."""
        return np.moveaxis(values, self.axes, range(len(self.axes)))

    def take(self, values: Array) -> Array:
        values = self.aligned(values)
        if self.mask.all():
            return values.reshape(self.mask.size, *values.shape[len(self.axes) :])
        return np.asarray(values[self.mask])


class _Input(NamedTuple):
    """A field as it was before the map."""

    value: Any
    shape: tuple[int, ...]
    real: _Real


def real_values(
    key: str,
    given: Batch,
    outputs: Mapping[str, Output],
    transform: Callable[[Batch], Any],
    read_again: Callable[[], Batch],
) -> Array:
    """The field `key` of `transform(given)` without its padding, as `[steps, ...]`.

    It counts by the lengths or the mask that the map sets for it, or else like the field that it
    is, or whose name and shape it has. Failing that its shape suggests masks. Further runs of the
    map, with other values in the padding, must bear the mask out.
    """
    batch = _of_one_store(given)
    attributes, count, packed = as_item(batch), len(batch.ids), dict(offsets_of(batch))
    # Before the map, which may change the batch in place.
    lengths = {name: as_array(own, name).copy() for name, own in lengths_of(batch).items()}
    inputs = {
        name: _Input(
            value, value.shape, _real(name, value.shape, outputs, attributes, lengths.get(name))
        )
        for name, value in flatten(batch).items()
        if is_numbers(value) and name not in packed
    }
    before = _masks(key, attributes)
    is_padded = key in inputs and inputs[key].real.has_padding
    stored = widened(as_array(inputs[key].value, key)).tobytes() if is_padded else None
    named = [*flatten(batch).items(), *packed.items(), *lengths_of(batch).items()]
    names = {id(value): name for name, value in named}
    fields = flatten(result := transform(given))
    if is_graph(value := fields[name := field_for(key, fields)]):
        read = names.get(id(value), name)
        counted = _counted(read, outputs, attributes, count)
        return _of_graphs(key, key[len(name) + 1 :], value, counted, lengths.get(read))
    value = fields[field_for(key, fields, exact=True)]
    if (read := names.get(id(offsets_of(result).get(key, value)), key)) in packed:
        sizes = lengths[read].ravel()
        if getattr(value, "shape", ())[:1] == (sizes.sum(),):
            entries = _counted(read, outputs, attributes, count).mask.repeat(sizes)
            return np.asarray(_numbers(key, value, len(value))[entries])
    values = _numbers(key, value, count)
    if isinstance(result, Mapping):
        attributes |= as_item(result) if isinstance(result, Batch) else result
    after, stated = _masks(key, attributes), (lengths_of(result) or lengths_of(batch)).get(key)
    stated_sizes = None if stated is None else as_array(stated, key)
    if stated_sizes is not None and not np.array_equal(stated_sizes, lengths.get(key, ())):
        like = names.get(id(stated), key)
        return _real(like, values.shape, outputs, attributes, stated_sizes).take(values)

    origin = next((each for each in inputs.values() if each.value is value), inputs.get(key))
    known = origin.real if origin and origin.shape == values.shape else None
    if not known or known.axes in ((0,), (0, 1)):  # A mask cannot describe ragged axes.
        for old, new in zip(before, after, strict=True):
            if new and new.fits(values.shape) and not (old and np.array_equal(old.mask, new.mask)):
                return new.take(values)
    if known and (
        not known.has_padding or (origin is inputs.get(key) and values.tobytes() == stored)
    ):
        return known.take(values)

    def changed_by(change: Callable[[Array, _Real], None]) -> Array:
        """Which entries differ if the map is run on a batch whose fields were changed so."""
        for name, value in flatten(_of_one_store(other := read_again())).items():
            if name in inputs and inputs[name].real.axes != (0,):
                change(inputs[name].real.aligned(as_array(value, name)), inputs[name].real)
        again = flatten(transform(other))
        others = _numbers(key, again[field_for(key, again, exact=True)], count)
        if others.shape != values.shape:
            raise _unknown_padding(key)
        return np.asarray((others != values) & ~(np.isnan(others) & np.isnan(values)))

    changed = np.zeros(values.shape, np.bool_)
    if values.ndim > 1 and any(each.real.has_padding for each in inputs.values()):
        changed = changed_by(_change_padding)
    if known:
        # A return-to-go follows both. An entry that follows only the padding is padding, moved.
        if known.take(changed).any() and known.take(changed & ~changed_by(_change_real)).any():
            raise _unknown_padding(key)
        return known.take(values)
    for real in _suggested(key, values.shape, inputs, after[0], changed_by):
        if not real.take(changed).any() and (changed.any() or not real.has_padding):
            return real.take(values)
    raise _unknown_padding(key)


def _of_one_store(batch: Batch) -> Any:
    """A mix of unlike stores wraps the batch that it has read."""
    return unbundle(batch)[0][1].value


def field_for(key: str, fields: Collection[str], exact: bool = False) -> str:
    """The field that a key names. Unless `exact`, it may name an attribute, as in `"obs.x"`."""
    names = [name for name in fields if key == name or (not exact and key.startswith(f"{name}."))]
    if not names:
        raise SchemaError(f"there is no field {key!r}; the fields are {list(fields)}")
    return max(names, key=len)


def _counted(
    name: str, outputs: Mapping[str, Output], attributes: Mapping[str, Any], count: int
) -> _Real:
    """Which steps of a field or a label count."""
    output, (window, sequence) = outputs.get(name), _masks(name, attributes)
    if not output or not output.steps.axis:
        return _Real((0,), np.ones(count, np.bool_))
    if sequence and output.final:  # With `bootstrap`, there is one more step.
        return _Real((0, 1), np.pad(sequence.mask, [(0, 0), (1, 0)], constant_values=True))
    newest = np.arange(steps := len(output.steps.offsets)) == steps - 1
    return sequence or window or _Real((0, 1), np.tile(newest, (count, 1)), is_stack=True)


def _of_graphs(key: str, label: str, graphs: Any, counted: _Real, lengths: Any) -> Array:
    """An attribute of the graphs that count. A batch has none for a step that is zeros."""
    from diskreplay.fields.graphs.taking import attribute

    if counted.is_stack:
        positions = lengths.cumsum() - 1
    elif graphs.num_graphs == counted.mask.size:
        positions = np.flatnonzero(counted.mask)
    elif graphs.num_graphs == counted.mask.sum():
        positions = np.arange(graphs.num_graphs)
    else:
        raise _unknown_padding(key)
    values = attribute(graphs, positions, label)
    return _numbers(key, values, len(values))


def _numbers(key: str, value: Any, count: int) -> Array:
    if not is_numbers(value) or (values := as_array(value, key)).dtype.kind == "c":
        raise SchemaError(f"field {key!r} is not real numbers")
    if values.shape[:1] != (count,):
        raise SchemaError(
            f"map must give {key!r} a value for each of {count} items, not shape {values.shape}"
        )
    return widened(values)


def _masks(name: str, attributes: Mapping[str, Any]) -> list[_Real | None]:
    """The entry of `batch.masks` that covers a field, and `batch.mask`. Both are copies."""
    windows = attributes.get("_masks", {})
    prefix = max((prefix for prefix in windows if is_under(name, prefix)), key=len, default=None)
    given = windows.get(prefix), attributes.get("_mask")
    masks = [None if mask is None else np.atleast_1d(as_array(mask, "mask") != 0) for mask in given]
    return [None if mask is None else _Real(tuple(range(mask.ndim)), mask) for mask in masks]


def _real(
    name: str,
    shape: tuple[int, ...],
    outputs: Mapping[str, Output],
    attributes: Mapping[str, Any],
    lengths: Array | None,
) -> _Real:
    """What the batch's attributes and its `lengths` say of a value like the field `name`."""
    real = _counted(name, outputs, attributes, shape[0])
    if lengths is None:
        return real
    sizes = (name in outputs and outputs[name].codec.field.shape) or ()
    ragged = [axis for axis, size in enumerate(sizes, len(real.axes)) if size is None]
    if not ragged or len(shape) != len(real.axes) + len(sizes):  # A map has made it.
        if lengths.shape != real.mask.shape:
            real = _Real(tuple(range(lengths.ndim)), np.ones(lengths.shape, np.bool_))
        ragged = [lengths.ndim]
    if not (real.fits(shape[:-1]) and lengths.size == real.mask.size * len(ragged)):
        raise SchemaError(f"batch.lengths[{name!r}] does not fit a value of shape {shape}")
    lengths = lengths.reshape(*real.mask.shape, len(ragged))
    for index, axis in enumerate(ragged):
        limits = lengths[..., index].reshape(*lengths.shape[:-1], *[1] * (index + 1))
        within = np.arange(shape[axis]) < limits
        real = _Real((*real.axes, axis), real.mask[..., None] & within)
    return real


def _change_padding(values: Array, real: _Real) -> None:
    """Only 0 and 1 are put in, since a map may index by the values."""
    if real.has_padding:
        values[~real.mask] = values[~real.mask] == 0


def _change_real(values: Array, real: _Real) -> None:
    own = values[real.mask]
    values[real.mask] = own + 1 if values.dtype.kind == "f" else own == 0


def _change_last_step(values: Array, real: _Real) -> None:
    if real.axes[:2] == (0, 1):
        values[:, -1:] = values[:, -1:] == 0


def _suggested(
    key: str,
    shape: tuple[int, ...],
    inputs: Mapping[str, _Input],
    window: _Real | None,
    changed_by: Callable[[Any], Array],
) -> list[_Real]:
    """The masks that fit a shape. If none does, each item is taken to have one value."""
    own, items = inputs.get(key), _Real((0,), np.ones(shape[0], np.bool_))
    if own and own.real.axes == (0,) and len(own.shape) == len(shape):
        return [items]
    is_alike = own and len(own.shape) == len(shape) and own.shape[2:] == shape[2:]
    if own and is_alike and own.real.axes == (0, 1) and own.real.mask.all():
        return [_Real((0, 1), np.ones(shape[:2], np.bool_))]  # Steps were cut off, or added.
    series = [each for each in inputs.values() if each.real.axes != (0,)]
    masks = [window, *(each.real for each in series if len(each.shape) == len(shape))]
    if not (fitting := [real for real in masks if real and real.fits(shape)]):
        return [items]
    one_step = [each.shape[:1] + each.shape[2:] for each in series if each.real.axes == (0, 1)]
    if shape in one_step + [each.shape for each in inputs.values() if each.real.axes == (0,)]:
        changed = changed_by(_change_last_step)  # Its second axis may be steps, or one step's own.
        if changed[:, :-1].any() or not changed.any():
            raise _unknown_padding(key)
    return fitting


def _unknown_padding(key: str) -> SchemaError:
    return SchemaError(
        f"after map, nothing tells which steps of {key!r} are padding; set batch.masks = "
        f"{{{key!r}: real}}, with a bool for each step or for each item"
    )
