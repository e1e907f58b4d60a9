"""`Scan`: one field of all that a view yields at one moment, without the padding."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from diskreplay._native.generator import Generator
from diskreplay._native.lookup import REMAINING
from diskreplay.batch import Batch, as_item
from diskreplay.common.types import MAX_IDS, SOURCE_SHIFT, Array
from diskreplay.errors import SchemaError
from diskreplay.fields.field import widened
from diskreplay.fields.numbers import as_array, is_tensor
from diskreplay.fields.tree import flatten, is_under
from diskreplay.sampling.items import Output
from diskreplay.sampling.query import Query
from diskreplay.sampling.selection import Selections
from diskreplay.store.snapshot import Snapshot, size_of

_PIECE_BYTES = 4 << 20


class Scan:
    """Each pass over it gives the real values, `[n, ...]`, in pieces of bounded size.

    A piece comes with the index of its view in the mix. Views of weight 0 are left out.
    """

    def __init__(self, query: Query, key: str) -> None:
        if not isinstance(key, str):
            raise TypeError(
                f"key must be a field's flat name, such as 'obs/state'; got {key!r:.80}"
            )
        parts = query.parts
        len(query)  # So that it knows the fields.
        if query.program and not query.transform:
            _require(key, query.program.fields)
            if not any(part.hindsight for part in parts):  # Then no other field bears on it.
                parts = [replace(p, offsets=replace(p.offsets, keys=(key,))) for p in parts]
        # A query of its own, which nothing moves on to a later moment.
        self._query, self._key = Query(parts, query.shares, query.mixed), key
        with self._query.locked():
            row_ranges, items = self._query.refresh()
            self._items = [Selections([selection.frozen()]) for selection in items.parts]
            self._snapshots = [*map(Snapshot, query.stores, row_ranges)]
        self.counts = np.array([len(own) for own in self._items])
        """How many items each view has."""

    def __iter__(self) -> Iterator[tuple[int, Array]]:
        forms, weights = set(), self._query.shares
        generator = Generator(0)  # For hindsight's goals, which must be the same in each pass.
        for part in np.flatnonzero(weights).tolist() if len(weights) else range(len(self.counts)):
            for batch, outputs in self._batches(part, generator):
                if len(values := self._real_values(batch, outputs)):
                    forms.add(f"{values.dtype} {values.shape[1:]}")
                    if len(forms) > 1:
                        raise SchemaError(f"the steps of {self._key!r} differ: {sorted(forms)}")
                    yield part, values

    def _batches(
        self, part: int, generator: Generator
    ) -> Iterator[tuple[Batch, Mapping[str, Output]]]:
        query, snapshots, snapshot = self._query, self._snapshots, self._snapshots[part]
        row_ranges, rule = [each.row_range for each in snapshots], query.parts[part].offsets.rule
        indexes = np.array([each.index.address for each in snapshots if query.locates])
        most = 2  # Items, or steps of episodes. It grows to what fits in a piece.
        for ids in self._items[part].ids():
            steps = np.ones_like(ids)
            if rule and rule.heads:
                steps += snapshot.index.locate(snapshot.table, ids)[REMAINING]
            while len(ids):
                padded = np.maximum.accumulate(steps[:most]) * np.arange(1, len(ids[:most]) + 1)
                count = max(int(padded.searchsorted(most, "right")), 1)
                own = ids[:count] + (part << SOURCE_SHIFT)
                picks = query.pick(row_ranges, own, generator, indexes=indexes)
                assert picks.fetcher
                item = picks.fetcher.program.items[part]
                assert item
                snapshot.verify(picks.fetcher.rows_read(row_ranges, own, picks.found) % MAX_IDS)
                batch = query.read(picks, output=None if query.transform else "numpy")
                fitting = _PIECE_BYTES * int(padded[count - 1]) // size_of(batch)
                ids, steps, most = ids[count:], steps[count:], min(16 * most, 2 + fitting)
                yield batch, item.outputs

    def _real_values(self, batch: Batch, outputs: Mapping[str, Output]) -> Array:
        key, count, transform = self._key, len(batch.ids), self._query.transform
        extras = as_item(batch)
        inputs = {  # Before the map, which may change the batch in place.
            name: _Input(value, _real(name, tuple(value.shape), outputs[name], extras))
            for name, value in flatten(batch).items()
            if is_tensor(value) or isinstance(value, np.ndarray)
        }
        mask, window = _mask(extras.get("_mask")), _window(key, extras)
        result = transform(batch) if transform else batch
        _require(key, fields := flatten(result))
        values = _numbers(key, fields[key], count)
        if isinstance(result, Mapping):
            extras |= as_item(result) if isinstance(result, Batch) else result
        stated = _window(key, extras)
        if stated is None and not np.array_equal(_mask(extras.get("_mask")), mask):
            stated = _mask(extras["_mask"])
        if key in inputs and np.array_equal(stated, window):
            is_series = mask is not None or window is not None
            _check_steps(key, values.shape, inputs[key], is_series)
        axes, real = _follow(key, fields[key], inputs, stated)
        values = np.moveaxis(values, axes, range(len(axes)))
        return values.reshape(real.size, *values.shape[len(axes) :]) if real.all() else values[real]


class _Real(NamedTuple):
    """Which entries along some axes of a field are real. The other axes are those of one value."""

    axes: tuple[int, ...]
    mask: Array

    def fits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) > self.axes[-1] and tuple(shape[a] for a in self.axes) == self.mask.shape


class _Input(NamedTuple):
    """A field as it was before any map."""

    value: Any
    real: _Real


def _require(key: str, fields: Mapping[str, Any]) -> None:
    if key not in fields:
        raise SchemaError(f"there is no field {key!r}; the fields are {list(fields)}")


def _numbers(key: str, value: Any, count: int) -> Array:
    is_array = is_tensor(value) or (
        isinstance(value, np.ndarray) and value.dtype.kind not in "OSUT"
    )
    if not is_array or (values := as_array(value, key)).dtype.kind == "c":
        raise SchemaError(f"field {key!r} is not real numbers")
    if values.shape[:1] != (count,):
        raise SchemaError(
            f"map must give {key!r} a value for each of {count} items, not shape {values.shape}"
        )
    return widened(values)


def _mask(given: Any) -> Any:
    return None if given is None else as_array(given, "mask") != 0


def _window(name: str, extras: Mapping[str, Any]) -> Any:
    """The entry of `batch.masks` that covers a field, if any does."""
    prefixes = [prefix for prefix in extras.get("_masks", ()) if is_under(name, prefix)]
    return _mask(extras["_masks"][max(prefixes, key=len)]) if prefixes else None


def _real(name: str, shape: tuple[int, ...], output: Output, extras: Mapping[str, Any]) -> _Real:
    """What the batch's attributes say of a field that the view has read."""
    if not output.steps.axis:
        mask = np.ones(shape[0], np.bool_)
    elif "_mask" in extras:
        mask = _mask(extras["_mask"])
        if output.final:  # With `bootstrap`, there is one more step.
            mask = np.pad(mask, [(0, 0), (1, 0)], constant_values=True)
    elif (mask := _window(name, extras)) is None:
        # A stack. Its older frames are the newest of other items, or padding.
        mask = np.broadcast_to(np.arange(shape[1]) == shape[1] - 1, shape[:2])
    axes = lead = tuple(range(mask.ndim))
    if (lengths := extras.get("_lengths", {}).get(name)) is not None:
        sizes = enumerate(output.codec.field.shape or (), len(lead))
        ragged = [axis for axis, size in sizes if size is None]
        lengths = as_array(lengths, name).reshape(*mask.shape, len(ragged))
        for index, axis in enumerate(ragged):
            limits = lengths[..., index].reshape(*lengths.shape[:-1], *[1] * (index + 1))
            axes, mask = (*axes, axis), mask[..., None] & (np.arange(shape[axis]) < limits)
    return _Real(axes, mask)


def _check_steps(key: str, shape: tuple[int, ...], own: _Input, is_series: bool) -> None:
    """Raise if a map has moved a padded axis of steps, or may have taken that axis away."""
    before, fits = tuple(own.value.shape), own.real.fits(shape)
    if own.real.axes == (0, 1):
        has_moved = not fits and sorted(shape) == sorted(before) and not own.real.mask.all()
        if (is_series and has_moved) or (fits and shape == before[:1] + before[2:]):
            raise _unknown_padding(key)


def _follow(key: str, value: Any, inputs: Mapping[str, _Input], stated: Any) -> _Real:
    """What is real in a value that a map may have made, given any mask that is `stated` for it.

    It is padded like the field whose name it has or, failing that, like those that it resembles.
    """
    shape, own = tuple(value.shape), inputs.get(key)
    whole = _Real((0,), np.ones(shape[0], np.bool_))
    padded = [each for each in inputs.values() if each.real.axes != (0,)]
    fitting = [each for each in padded if each.real.fits(shape)]
    is_ragged = own and own.real.axes not in ((0,), (0, 1)) and own.real.fits(shape)
    if stated is not None and not is_ragged and _Real((0, 1), stated).fits(shape):
        return _Real((0, 1), stated)
    if own and own.real.axes != (0,) and own.real.fits(shape):
        return own.real
    if own and own.real.axes == (0,) and own.value.ndim >= len(shape):
        return whole
    plain = [e for e in inputs.values() if e.real.axes == (0,) and e.value.ndim == len(shape)]
    twins = [each for each in plain if each.value.shape == shape]
    for alike, rivals in (
        ([each for each in inputs.values() if each.value is value], []),
        ([each for each in fitting if each.value.shape == shape], twins),
        ([each for each in fitting if each.value.ndim == len(shape)], twins),
        (fitting, plain),
    ):
        if alike:
            first, *others = (each.real for each in alike + rivals)
            if any(real.axes != first.axes or (real.mask != first.mask).any() for real in others):
                raise _unknown_padding(key)
            return first
    for each in padded:  # One that lost or gained steps is still a series of them.
        if each.value.shape[2:] == shape[2:] and len(shape) > (1 if each is own else 2):
            if not each.real.mask.all():
                raise _unknown_padding(key)
            return _Real((0, 1), np.ones(shape[:2], np.bool_))
    return whole


def _unknown_padding(key: str) -> SchemaError:
    return SchemaError(
        f"after map, nothing tells which steps of {key!r} are padding. Have it keep the name and "
        f"the steps of the field that it is made from, or set batch.masks = {{{key!r}: real_steps}}"
    )
