"""Copies one row's arrays and numbers out of their Python objects, all in one call.

It takes only the values that surely fit their fields, and leaves the rest to the codecs. For
small rows, the same checks in Python cost more than all the rest of `add`.
"""

import ctypes
from collections.abc import Collection, Iterable
from functools import cache
from typing import Any

import numpy as np
from numba import types

from diskreplay.fields.field import MAX_RANK
from diskreplay.fields.numbers import FLOAT32_MAX
from diskreplay.storage.layout import FLAGS, STREAM, Staging, struct
from diskreplay.storage.native import (
    brief_kernel,
    copy,
    equal,
    inner,
    load8,
    load64,
    record_at,
    store8,
    store32,
)

# What the C interfaces of CPython and NumPy lay down. An object's head ends with its type, and
# the value of a NumPy scalar or a Python float comes next.
_HEAD, _ITEMS = object.__basicsize__, tuple.__basicsize__
_TYPE, _C_CONTIGUOUS, _BIG_ENDIAN = _HEAD - 8, 1, ord(">")
_ARRAY = struct(
    names=["data", "ndim", "shape", "dtype", "flags"],
    formats=["i8", "i4", "i8", "i8", "i4"],
    offsets=[0, 8, 16, 40, 48],
)
_DTYPE = struct(names=["type", "order"], formats=["i8", "u1"], offsets=[0, 10])
_array_at, _dtype_at = record_at(_ARRAY), record_at(_DTYPE)
_float32_at, _float64_at = (record_at(np.dtype([("value", kind)])) for kind in ("f4", "f8"))
_as_int64 = types.ExternalFunction(
    "PyLong_AsLongLongAndOverflow", types.int64(types.int64, types.int64)
)

# A plan starts with the addresses of the staged header and of the types that the kernel knows.
_KNOWN = {"ndarray": np.ndarray, "int": int, "bool": bool, "float": float, "float64": np.float64}
_PLAN = np.dtype([(name, "i8") for name in ("may_end", "header", "count", *_KNOWN)])
# Then come the fields. Each holds the integers from `low` to `high` exactly.
_GIVEN = ("target", "size", "type", "ndim", "low", "high", "is_float", "is_flag")
_FOUND = ("whole", "overflow", "is_left")
_FIELD = np.dtype([*((name, "i8") for name in _FOUND + _GIVEN), ("shape", "i8", MAX_RANK)])
_WHOLE, _OVERFLOW, _SHAPE = 0, 8, _FIELD.itemsize - 8 * MAX_RANK
_plan_at, _field_at = record_at(_PLAN), record_at(_FIELD)
_PLAN_BYTES, _FIELD_BYTES = _PLAN.itemsize, _FIELD.itemsize


@inner
def _take(plan: Any, at: int, value: int) -> bool:
    """Copy the object at `value` to the field whose plan is `at`, if it fits."""
    field, kind = _field_at(at), load64(value + _TYPE)
    if kind == plan.ndarray:
        array = _array_at(value + _HEAD)
        dtype = _dtype_at(array.dtype + _HEAD)
        if dtype.type != field.type or dtype.order == _BIG_ENDIAN or array.ndim != field.ndim:
            return False
        if not (array.flags & _C_CONTIGUOUS and equal(array.shape, at + _SHAPE, 8 * field.ndim)):
            return False
        copy(field.target, array.data, field.size)
        return True
    if field.ndim:
        return False
    if kind == field.type:
        copy(field.target, value + _HEAD, field.size)
        return True
    if kind == plan.int or kind == plan.bool:
        field.whole = _as_int64(value, at + _OVERFLOW)
        if field.overflow or not field.low <= field.whole <= field.high:
            return False
        if not field.is_float:
            copy(field.target, at + _WHOLE, field.size)
            return True
        number = float(field.whole)
    elif field.is_float and (kind == plan.float or kind == plan.float64):
        number = _float64_at(value + _HEAD).value
    else:
        return False
    if field.size == 8:
        _float64_at(field.target).value = number
        return True
    _float32_at(field.target).value = number
    return bool(-FLOAT32_MAX <= number <= FLOAT32_MAX)


@brief_kernel
def unbox(plan_at: int, values: int, stream: int) -> bool:
    """Stage the tuple whose `id` is `values`. True if it took them all, and no end flag is set."""
    plan = _plan_at(plan_at)
    is_done, may_end = True, not plan.count
    for index in range(plan.count):
        at = plan_at + _PLAN_BYTES + index * _FIELD_BYTES
        field = _field_at(at)
        field.is_left = not _take(plan, at, load64(values + _ITEMS + 8 * index))
        is_done &= not field.is_left
        for byte in range(field.size * field.is_flag):
            may_end |= (field.is_left | load8(field.target + byte)) != 0
    store32(plan.header + STREAM, stream)
    store8(plan.header + FLAGS, 0)
    plan.may_end = may_end
    return is_done and not may_end


class Plan:
    """Tells `unbox` where the fields of `names` go, in a staging of one row."""

    def __init__(self, staging: Staging, names: Collection[str], flags: Iterable[str]) -> None:
        self._memory = np.zeros(_PLAN_BYTES + len(names) * _FIELD_BYTES, np.uint8)
        self.at = self._memory.ctypes.data
        count = len(names) if _layouts_are_known() else 0
        head = True, staging.header.ctypes.data, count, *map(id, _KNOWN.values())
        self._memory[:_PLAN_BYTES].view(_PLAN)[0] = head
        fields = self._memory[_PLAN_BYTES:].view(_FIELD)
        self.may_end = self._memory[:8].view(np.int64).data
        """Its one item: whether the last call found an end flag that is set, or left one."""
        self.is_left = fields["is_left"].data
        """For each field, whether the last call left it to its codec."""
        fields["is_left"], fields["ndim"] = True, -1  # No value fits.
        for field, name in zip(fields, names, strict=True):
            if (rows := staging.targets.get(name)) is not None:
                dtype, shape = rows.dtype, rows.shape[1:]
                field["target"], field["size"] = rows.ctypes.data, rows.nbytes
                field["type"], field["ndim"] = id(dtype.type), len(shape)
                field["shape"][: len(shape)] = shape
                field["low"], field["high"] = _exact_integers(dtype)
                field["is_float"], field["is_flag"] = dtype.char in "fd", name in flags


@cache
def _layouts_are_known() -> bool:
    """Whether this Python and this NumPy keep things where the kernel looks for them."""

    def read(address: int, form: Any) -> Any:
        return np.frombuffer(ctypes.string_at(address, np.dtype(form).itemsize), form)[0]

    array, numbers = np.zeros((3, 5), ">i2"), (0.1, np.float64(0.2), np.int64(3))
    found = read(id(array) + _HEAD, _ARRAY)
    wanted = array.ctypes.data, 2, id(array.dtype), array.flags.num
    return bool(
        found[["data", "ndim", "dtype", "flags"]].item() == wanted
        and read(int(found["shape"]), "i8,i8").item() == array.shape
        and read(id(array.dtype) + _HEAD, _DTYPE).item() == (id(np.int16), _BIG_ENDIAN)
        and read(id(array) + _TYPE, "i8") == id(np.ndarray)
        and read(id(numbers) + _ITEMS, "i8") == id(numbers[0])
        and all(read(id(number) + _HEAD, type(number)) == number for number in numbers)
    )


def _exact_integers(dtype: np.dtype[Any]) -> tuple[int, int]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, min(np.iinfo(dtype).max, (1 << 63) - 1)
    if dtype.char in "fd":
        return -(limit := 2 << np.finfo(dtype).nmant), limit
    return (0, 1) if dtype.kind == "b" else (1, 0)
