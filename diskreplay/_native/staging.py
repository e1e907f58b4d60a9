"""Copies the arrays and numbers of a call to where the writer takes them from."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from cython import address, bint, cast, cclass, cfunc, declare, double, exceptval, final
from cython import int as c_int
from cython.cimports.cpython.long import PyLong_AsLongLongAndOverflow
from cython.cimports.diskreplay._native.memory import (
    Bytes,
    bytes_of,
    equal,
    int64,
    ints,
    length,
    store_float,
)
from cython.cimports.diskreplay._native.rows import Row
from cython.cimports.libc.float import FLT_MAX
from cython.cimports.libc.string import memcpy
from cython.cimports.numpy import (
    PyArray_DATA,
    PyArray_DIMS,
    PyArray_GETCONTIGUOUS,
    PyArray_ISCARRAY_RO,
    PyArray_NBYTES,
    PyArray_NDIM,
    PyArray_ScalarAsCtype,
    PyArray_TYPE,
    import_array,
    ndarray,
)

from diskreplay.common.types import Array

import_array()
_FLOAT64 = declare(object, np.float64)


@final
@cclass
class _Target:
    """The memory for a field that is not compressed, in the shape in which a call gives it."""

    array: ndarray
    data: Bytes
    size: int64
    scalar_type: object
    is_float: bint
    is_flag: bint
    low: int64  # It holds the integers from this to `high` exactly.
    high: int64

    def __init__(self, array: Array, is_flag: bool) -> None:
        dtype = array.dtype
        self.array, self.data, self.size = array, bytes_of(array), array.nbytes
        self.is_float, self.is_flag = dtype.char in "fd", is_flag
        self.scalar_type = dtype.type if dtype.kind in "biufc" else None
        if dtype.kind in "iu":
            self.low, self.high = np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**63 - 1)
        elif self.is_float:
            self.high = 2 << np.finfo(dtype).nmant
            self.low = -self.high
        else:
            self.low, self.high = (0, 1) if dtype.kind == "b" else (1, 0)

    @cfunc
    def take(self, value: Any) -> bint:
        """Copy the value, unless it needs a conversion or a check. Returns whether it did."""
        kind, rank = type(value), PyArray_NDIM(self.array)
        if kind is ndarray:
            given = cast(ndarray, value)
            fits: bint = (
                PyArray_TYPE(given) == PyArray_TYPE(self.array)
                and PyArray_ISCARRAY_RO(given)
                and PyArray_NDIM(given) == rank
                and (not rank or equal(PyArray_DIMS(given), PyArray_DIMS(self.array), 8 * rank))
            )
            if fits:
                memcpy(self.data, PyArray_DATA(given), self.size)
            return fits
        if rank:
            return False
        if kind is self.scalar_type:
            PyArray_ScalarAsCtype(value, self.data)
            return True
        if kind is int or kind is bool:
            overflow = declare(c_int, 0)
            whole: int64 = PyLong_AsLongLongAndOverflow(value, address(overflow))
            if self.is_float:
                store_float(self.data, self.size, whole)
            else:
                memcpy(self.data, address(whole), min(self.size, 8))  # The format is little-endian.
            return not overflow and self.low <= whole <= self.high
        if self.is_float and (kind is float or kind is _FLOAT64):
            number: double = value
            store_float(self.data, self.size, number)
            return self.size == 8 or -FLT_MAX <= number <= FLT_MAX
        return False

    @cfunc
    @exceptval(check=False)
    def is_set(self) -> bint:
        byte = 0
        while byte < self.size and not self.data[byte]:
            byte += 1
        return byte < self.size


@final
@cclass
class Stager:
    """Copies the values that already fit their fields, and leaves the rest to the codecs."""

    may_end = declare(bint, visibility="readonly")  # False only if no row has an end flag set.
    _targets: list[Any]
    _leaves_a_flag: bint
    _header_array: object  # Keeps the memory of `_headers` alive.
    _headers: Row
    _count: int64

    def __init__(self, headers: Array, targets: Sequence[Any], flags: Collection[int]) -> None:
        """`targets` has each field's array or `None`, and `flags` the positions of end flags."""
        self._targets = [
            None if array is None else _Target(array, index in flags)
            for index, array in enumerate(targets)
        ]
        self._leaves_a_flag = None in [self._targets[index] for index in flags]
        self._header_array, self._count = headers, len(headers)
        self._headers = cast(Row, bytes_of(headers))

    def take(self, values: tuple[Any, ...], stream: int64) -> list[Any]:
        """Start the rows afresh in a stream, with a value for each field.

        Returns the positions of the values that it left.
        """
        row: int64
        left, self.may_end = [], self._leaves_a_flag
        for row in range(self._count):
            self._headers[row].stream, self._headers[row].flags = stream, 0
        for index in range(len(self._targets)):
            target = cast(_Target, self._targets[index])
            if target is None or not target.take(values[index]):
                left.append(index)
                self.may_end |= target is not None and target.is_flag
            elif target.is_flag:
                self.may_end |= target.is_set()
        return left


def address_of(array: Array) -> int64:
    """`array.ctypes.data`, which is slow: tens of microseconds once the cache has lost it."""
    return cast(int64, bytes_of(array))


def point_at(arrays: Sequence[Any], values: Array, column: int64) -> list[Any]:
    """Write each array's address and length at `values[row, column]`.

    Returns the arrays that these name, with a copy in place of any that is not C-contiguous.
    """
    array: ndarray
    columns = length(values, 1)
    if len(arrays) != length(values, 0) or not 0 <= column < columns or length(values, 2) != 2:
        raise ValueError("the arrays do not fit the table")
    value, kept = ints(values) + 2 * column, []
    for array in arrays:
        if array is None:
            raise TypeError("a compiled loop got None for an array")
        kept.append(array := PyArray_GETCONTIGUOUS(array))
        value[0], value[1] = cast(int64, PyArray_DATA(array)), PyArray_NBYTES(array)
        value += 2 * columns
    return kept
