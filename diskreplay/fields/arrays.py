"""Arrays: of one shape, or ragged."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from diskreplay._native.values import join_spans
from diskreplay.common.types import Array
from diskreplay.errors import SchemaError
from diskreplay.fields.codec import Codec, DamagedValueError, Form, Gathered, Packed, Reading
from diskreplay.fields.field import Field, is_bfloat16, is_image, shape_advice
from diskreplay.fields.heap import any_predicted, expand, expand_into, pad_spans, stored_bytes
from diskreplay.fields.numbers import as_array, cast
from diskreplay.storage.layout import MAX_ROW_BYTES, Column, Staging

INLINE_BYTES = 256
"""Larger arrays go to the heap, which keeps records quick to scan."""
_COPY_BYTES = 32 << 10  # Up to this, copying rows costs less than finding their address.
_PREDICTED_BYTES = 8 << 10  # Smaller images are read faster all in one call, with no predictor.
_LARGE_BYTES, _LARGE_BATCH_BYTES = 64 << 10, 32 << 20
_GUESSED_BYTES = 256 << 10


class FixedArray(Codec):
    """Numbers and arrays whose shape never changes."""

    kind = "array"

    def __init__(self, name: str, field: Field, heap: bool, predictor: bool = False) -> None:
        """With `predictor`, a compressed image is stored as its residuals if that is smaller."""
        super().__init__(name, field)
        if field.shape is None or None in field.shape:
            raise ValueError(f"field {name!r} has no fixed shape")
        self.dtype: np.dtype[Any] = field.dtype
        self.shape = tuple(axis or 0 for axis in field.shape)
        self.size = math.prod(self.shape) * self.dtype.itemsize
        if self.size > MAX_ROW_BYTES:
            raise SchemaError(f"field {name!r} has {self.size} bytes; the limit is {MAX_ROW_BYTES}")
        self.heap = heap or bool(field.compress)
        if predictor and field.compress and is_image(field) and self.size >= _PREDICTED_BYTES:
            self.scheme = "predictor"
        self.round_integers = False

    def describe(self) -> dict[str, Any]:
        predictor = {"predictor": True} if self.scheme == "predictor" else {}
        return super().describe() | {"heap": self.heap} | predictor

    def columns(self) -> list[Column]:
        if self.heap:
            return [Column(self.name)]
        dtype = np.dtype("<u2") if is_bfloat16(self.dtype) else self.dtype
        return [Column(self.name, dtype, self.shape)]

    def inline(self, staging: Staging) -> Array:
        """The staged values of a field that is not in the heap."""
        return staging.inline[self.name].view(self.dtype)

    def rows(self, values: Any) -> Array | list[Any]:
        if isinstance(values, list) and len(set(map(type, values))) > 1:
            return values  # Together, NumPy would round large integers to the floats among them.
        array = as_array(values, self.name)
        if not array.ndim or (len(array) and array.shape[1:] != self.shape):
            raise SchemaError(
                f"field {self.name!r} holds shape {self.shape}, so extend takes "
                f"{('rows', *self.shape)}, got {array.shape}; to store one row, use add(), and "
                f"{shape_advice(self.name, self.shape, array.shape[1:])}"
            )
        return array

    def reserve(self, staging: Staging) -> Array | None:
        """Memory of the staging's own for this field's values, if they are to be copied there."""
        if self.field.compress or (staging.count > 1 and self.size * staging.count > _COPY_BYTES):
            return None
        if self.heap:
            staging.put_rows(
                self.name, target := np.zeros((staging.count, *self.shape), self.dtype)
            )
        else:
            target = self.inline(staging)
        staging.targets[self.name] = target
        return target

    def encode(self, staging: Staging, rows: Array | list[Any]) -> None:
        values: Any
        if not isinstance(rows, list):
            values = cast(rows, self.dtype, self.name, round_integers=self.round_integers)
        elif len(rows) == 1:  # As from `add`. NumPy is slow to make an array of a list.
            values = self._one(rows[0])[None]
        else:
            values = [self._one(value) for value in rows]
        if (target := staging.targets.get(self.name)) is not None:
            target[...] = values
        elif self.field.compress:
            staging.put_each(self.name, stored_bytes(values, True, bool(self.scheme)))
        else:
            staging.put_rows(self.name, np.ascontiguousarray(values))

    def _one(self, value: Any) -> Array:
        array = as_array(value, self.name)
        if array.shape != self.shape:
            raise SchemaError(
                f"field {self.name!r} holds shape {self.shape}, got {array.shape}; to add several "
                f"rows use extend(), and {shape_advice(self.name, self.shape, array.shape)}"
            )
        return cast(array, self.dtype, self.name, round_integers=self.round_integers)

    def decode(self, gathered: Gathered, reading: Reading) -> Any:
        """Only for compressed values: the compiled gather copies the others."""
        values = reading.empty(gathered.real.shape + self.shape, self.dtype)
        spans = gathered.columns[0].reshape(-1, 2)
        if self._one_by_one(spans):
            self.fill(values, gathered, reading)
        else:
            pad_spans(expand(spans, self.size, reading), values.ctypes.data, self.size)
        return reading.array(values)

    def _one_by_one(self, spans: Array) -> bool:
        """Decompressing a whole batch in one call is quicker, but needs memory for a copy."""
        is_large = self.size >= _LARGE_BYTES and self.size * len(spans) >= _LARGE_BATCH_BYTES
        return is_large or bool(self.scheme and any_predicted(spans))

    def fill(self, values: Array, gathered: Gathered, reading: Reading) -> None:
        """Have each of this field's values decoded into its place, at the end of the read."""
        values[~gathered.real] = 0
        targets = values.reshape(gathered.real.size, *self.shape)
        reading.packed.append(Packed(self.scheme, self.places(gathered), targets, self.unpack))

    def places(self, gathered: Gathered) -> list[tuple[int, ...]]:
        return list(map(tuple, gathered.columns[0].reshape(-1, 2).tolist()))

    def unpack(self, place: tuple[int, ...], target: Array) -> None:
        expand_into(target, place[0], place[1], bool(self.scheme))


class RaggedArray(Codec):
    """Arrays whose size varies along some axes. A batch is padded with zeros, or packed."""

    kind = "ragged"

    def __init__(self, name: str, field: Field) -> None:
        super().__init__(name, field)
        self.dtype: np.dtype[Any] = field.dtype
        self.shape = field.shape or ()
        self.axes = [axis for axis, size in enumerate(self.shape) if size is None]
        self._fixed = [size or 0 for size in self.shape]
        self._unit = math.prod(s for s in self.shape if s is not None) * self.dtype.itemsize

    def columns(self) -> list[Column]:
        sizes = Column(f"{self.name}.sizes", np.dtype("<u4"), (len(self.axes),))
        return [Column(self.name), sizes]

    def size_places(self) -> tuple[int, list[int]]:
        return 1, [0]

    def encode(self, staging: Staging, rows: list[Any]) -> None:
        arrays = [self._one(value) for value in rows]
        sizes = [[array.shape[axis] for axis in self.axes] for array in arrays]
        staging.put_inline(f"{self.name}.sizes", sizes)
        staging.put_each(self.name, stored_bytes(arrays, self.field.compress))

    def _one(self, value: Any) -> Array:
        array = as_array(value, self.name)
        if array.shape == (0,) and self.shape[0] is None:  # An empty list has only one axis.
            array = array.reshape(self._fixed)
        sizes = zip(self.shape, array.shape, strict=False)
        fits = all(got <= MAX_ROW_BYTES and size in (None, got) for size, got in sizes)
        if array.ndim != len(self.shape) or not fits:
            raise SchemaError(
                f"field {self.name!r} holds shape {self.shape}, got {array.shape}; "
                f"{shape_advice(self.name, self.shape, array.shape)}"
            )
        return cast(array, self.dtype, self.name)

    def decode(self, gathered: Gathered, reading: Reading) -> Any:
        lengths = gathered.columns[1].astype(np.int64)
        sizes = lengths.reshape(-1, len(self.axes)).prod(axis=1, dtype=np.float64) * self._unit
        if sizes.max(initial=0) > MAX_ROW_BYTES:
            raise DamagedValueError(f"field {self.name!r} has an impossible size")
        spans = expand(gathered.columns[0].reshape(-1, 2), sizes.astype(np.int64), reading)
        if reading.form in (Form.ROWS, Form.RAW, Form.STORED):
            return self._unpadded(spans, self._shapes(lengths))
        lengths = lengths[..., 0] if len(self.axes) == 1 else lengths
        if reading.form is Form.BATCH or gathered.real.ndim > 1:
            reading.lengths[gathered.name] = reading.array(lengths)
        if reading.offsets is None:
            padded = self._padded(spans, self._shapes(lengths), reading)
            return reading.array(padded.reshape(*gathered.real.shape, *padded.shape[1:]))
        offsets = np.zeros(lengths.size + 1, np.int64)
        lengths.cumsum(out=offsets[1:])
        if reading.form is Form.BATCH:
            steps = math.prod(lengths.shape[1:])
            reading.offsets[gathered.name] = reading.output(offsets[::steps].copy())
        elif gathered.real.ndim > 1:  # An item's steps stand where a batch's items do.
            reading.offsets[gathered.name] = reading.output(offsets)
        joined = join_spans(spans, reading.allocate)[0]
        if len(joined) != offsets[-1] * self._unit:
            raise DamagedValueError(f"field {self.name!r} has an impossible size")
        return reading.output(np.ndarray((offsets[-1], *self._fixed[1:]), self.dtype, joined))

    def _shapes(self, lengths: Array) -> Array:
        lengths = lengths.reshape(-1, len(self.axes))
        shapes = np.tile(self._fixed, (len(lengths), 1))
        shapes[:, self.axes] = lengths
        return shapes

    def _padded(self, spans: Array, shapes: Array, reading: Reading) -> Array:
        widest = self._fixed.copy()
        for axis in self.axes:
            widest[axis] = int(shapes[:, axis].max(initial=0))
        size = math.prod(widest) * self.dtype.itemsize
        reading.guard(size * len(shapes))
        padded = reading.empty([len(shapes), *widest], self.dtype)
        if self.axes == [0]:
            pad_spans(spans, padded.ctypes.data, size)
        else:
            padded[...] = 0
            for target, value in zip(padded, self._unpadded(spans, shapes), strict=True):
                target[tuple(map(slice, value.shape))] = value
        return padded

    def _unpadded(self, spans: Array, shapes: Array) -> list[Array]:
        joined, starts = join_spans(spans)
        places = zip(shapes.tolist(), starts.tolist(), strict=False)
        return [np.ndarray(shape, self.dtype, joined, start) for shape, start in places]


def row_bytes(codecs: Iterable[Codec]) -> int:
    """The memory that a row of these fields takes: exact for arrays of one shape, else a guess."""
    return max(sum(c.size if isinstance(c, FixedArray) else _GUESSED_BYTES for c in codecs), 1)
