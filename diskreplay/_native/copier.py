"""Copies the observations and actions that a recorder must keep while its environment steps."""

from collections.abc import Callable
from typing import Any

from cython import cast, cclass, final
from cython.cimports.libc.string import memcmp, memcpy
from cython.cimports.numpy import (
    PyArray_DATA,
    PyArray_DIMS,
    PyArray_ISCARRAY_RO,
    PyArray_NBYTES,
    PyArray_NDIM,
    PyArray_SimpleNew,
    PyArray_TYPE,
    import_array,
    ndarray,
)

from diskreplay.common.types import Array

import_array()


@final
@cclass
class ArrayCopier:
    """Copies an array that has the dtype and shape of `like`, and gives other values to `convert`.

    A simulator's step pushes NumPy's own copying code out of the CPU's cache.
    """

    _like: ndarray
    _convert: Any

    def __init__(self, like: Array, convert: Callable[[Any], Any]) -> None:
        self._like, self._convert = like, convert

    def __call__(self, value: Any) -> Any:
        if type(value) is ndarray:
            given, like = cast(ndarray, value), self._like
            kind, rank, shape = PyArray_TYPE(like), PyArray_NDIM(like), PyArray_DIMS(like)
            if (
                PyArray_TYPE(given) == kind
                and PyArray_ISCARRAY_RO(given)
                and PyArray_NDIM(given) == rank
                and not memcmp(PyArray_DIMS(given), shape, 8 * rank)
            ):
                copy: ndarray = PyArray_SimpleNew(rank, shape, kind)
                memcpy(PyArray_DATA(copy), PyArray_DATA(given), PyArray_NBYTES(given))
                return copy
        return self._convert(value)
