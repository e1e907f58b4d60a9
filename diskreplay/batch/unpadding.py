"""Turns what a view gave back into rows, without the padding that reading added."""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations, pairwise
from typing import Any, NamedTuple

import numpy as np

from diskreplay.batch import Batch, lengths_of, offsets_of
from diskreplay.batch.packing import edges_for
from diskreplay.common.types import Array
from diskreplay.errors import SchemaError
from diskreplay.fields.field import Field
from diskreplay.fields.inference import is_graph
from diskreplay.fields.mistakes import refuse_padded_like
from diskreplay.fields.numbers import as_array
from diskreplay.fields.tree import map_leaves

Shape = Sequence[int | None]
_EXTRAS = ("_mask", "_lengths", "_is_first")


class Episode(dict[str, Any]):
    """An item of `episodes` whose end flags alone would misstate whether it is complete."""

    complete: bool


class Unpadded(NamedTuple):
    rows: Any
    ragged: dict[str, Field]
    """Declarations for the ragged fields that the store does not know."""
    starts: Array | None
    """For an episode or a sequence: which rows are taken to start an episode."""
    complete: bool | None
    """For an `Episode`."""


def unpad(padded: Any, lengths: Any, shape: Shape) -> list[Any]:
    """The rows of a ragged field of this `shape`, each cut to its `lengths`."""
    rows = []
    for value, own in zip(
        padded, lengths.reshape(len(padded), shape.count(None)).tolist(), strict=True
    ):
        sizes = iter(own)
        rows.append(value[tuple(slice(next(sizes) if size is None else None) for size in shape)])
    return rows


def unpadded(given: Mapping[str, Any], field: Callable[[str], Field]) -> Unpadded:
    """The rows of a batch, or of an item of `episodes` or `sequences`, for a store's `field`s."""
    mask = given.get("_mask", vars(given).get("mask") if isinstance(given, Batch) else None)
    if mask is not None and (mask := as_array(mask, "_mask")).dtype != np.bool_:
        raise SchemaError("the name '_mask' is taken, by an item's mask; rename that field")
    real = starts = None
    if mask is not None and mask.ndim == 1:
        real = np.flatnonzero(mask)
        is_first = given.get("_is_first")
        starts = (
            np.arange(len(real)) == 0 if is_first is None else as_array(is_first, "_is_first")[real]
        )
    elif mask is not None and not mask.all():
        raise SchemaError(
            "this is a batch of episodes or sequences, whose padding would be stored as steps; "
            "extend with one item at a time, as in extend(view[0])"
        )
    lengths, offsets, ragged = lengths_of(given), offsets_of(given), {}

    def rows(name: str, value: Any) -> Any:
        if value is None or is_graph(value):  # A batch of graphs has only the real steps.
            return value
        if name in offsets:
            value, edges = as_array(value, name), as_array(offsets[name], name)
            sizes = as_array(lengths[name], name) if name in lengths else np.diff(edges)
            if sizes.ndim != 1 or sizes.sum() != len(value):
                raise SchemaError(
                    f"field {name!r} is packed, and its lengths are not those of single rows; "
                    "extend with a batch of steps, or with one episode, as in extend(view[0])"
                )
            if None not in (field(name).shape or ()):
                shape: tuple[int | None, ...] = (None, *value.shape[1:])
                ragged[name] = Field(field(name).dtype, shape).stored_like(field(name))
            value = [value[start:stop] for start, stop in pairwise(edges_for(sizes).tolist())]
        elif name in lengths and len(value):
            value, sizes = as_array(value, name), as_array(lengths[name], name)
            shape = field(name).shape or ()
            if None not in shape:
                shape = _ragged_shape(name, value, sizes)
                ragged[name] = Field(field(name).dtype, shape).stored_like(field(name))
            if (len(shape), len(value) * shape.count(None)) != (value.ndim - 1, sizes.size):
                raise SchemaError(f"field {name!r} holds shape {shape}, got {value.shape[1:]}")
            _check_widths(name, value, sizes, shape)
            value = unpad(value, sizes, shape)
        elif getattr(value, "ndim", 0) and len(value) > 1:
            refuse_padded_like(name, field(name).shape or (), value.shape[1:], lengths)
        if real is not None and (isinstance(value, str) or getattr(value, "shape", None) == ()):
            raise SchemaError(
                f"{name!r} has one value, and not one for each step. If it is a label, leave it "
                "out, and give it to label() afterwards"
            )
        if real is None or len(real) == len(value):
            return value
        return [value[step] for step in real] if isinstance(value, list) else value[real]

    extras = (*_EXTRAS, "_offsets") if offsets else _EXTRAS
    fields = {key: value for key, value in dict(given).items() if key not in extras}
    complete = given.complete if isinstance(given, Episode) else None
    return Unpadded(map_leaves(rows, fields), ragged, starts, complete)


def _check_widths(name: str, padded: Array, lengths: Array, shape: Shape) -> None:
    """Raise if the lengths are plainly those of a value that this one has replaced."""
    sizes = lengths.reshape(len(padded), -1)
    spare = np.compress([size is None for size in shape], padded.shape[1:]) - sizes
    fits = spare.min() >= 0
    if fits and spare.min(0).any():
        # Some rows of a batch keep its width. A map may have filled their padding, but evenly.
        corners = padded[tuple(slice(-1 if size is None else 0, None) for size in (0, *shape))]
        filled = (padded != corners) & ((padded == padded) | (corners == corners))  # NaN is even.
        fits = sum(map(np.count_nonzero, unpad(filled, sizes, shape))) == filled.sum()
        fits &= not corners.any() or (spare.max() > 1 and filled.any())  # One entry shows nothing.
    if not fits:
        raise SchemaError(
            f"field {name!r} has shape {padded.shape}, which batch.lengths[{name!r}] does not fit; "
            "set those lengths, or delete them and give a list with each row's own array"
        )


def _ragged_shape(name: str, padded: Array, lengths: Array) -> tuple[int | None, ...]:
    """A batch does not say which axes are ragged. They are those past whose lengths all is zero."""
    found, sizes = [], lengths.reshape(len(padded), -1)
    for axes in combinations(range(1, padded.ndim), sizes.shape[1]):
        shape = tuple(None if axis in axes else size for axis, size in enumerate(padded.shape))[1:]
        kept = sum(map(np.count_nonzero, unpad(padded, sizes, shape)))
        if (sizes <= np.take(padded.shape, axes)).all() and kept == np.count_nonzero(padded):
            found.append(shape)
    if len(found) != 1:
        raise SchemaError(
            f"field {name!r} is ragged and was padded; make the new store with "
            "fields=source.schema, or declare it as Field(shape=(None, ...))"
        )
    return found[0]
