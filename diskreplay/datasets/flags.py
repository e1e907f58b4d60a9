"""Columns of flags: checking them, deriving them and finding where they are true."""

from itertools import pairwise

import numpy as np

from diskreplay.datasets.columns import Column
from diskreplay.errors import DatasetError
from diskreplay.storage.layout import Array

DERIVED = "the episode ends"
"""The name of a flag that is not a key of the source."""

_BOOL = np.dtype(bool)


def as_flag(column: Column, length: int) -> Column:
    """`length` values of 0 and 1, in any numeric dtype, as `[N]` bools."""
    column = column.squeezed()
    if column.problem:
        raise DatasetError(f"the flag {column.name!r} {column.problem}")
    if column.shape != (length,):
        raise DatasetError(
            f"the flag {column.name!r} has shape {column.shape}, but there are {length} steps "
            "and each needs one value; if that key is no flag, name the right one with roles="
        )

    def read(start: int, stop: int) -> Array:
        values = column.read(start, stop)
        if values.dtype == _BOOL:
            return values
        flags: Array = values == 1
        wrong = np.flatnonzero(~flags & (values != 0))
        if len(wrong):
            raise DatasetError(
                f"the flag {column.name!r} holds {values[wrong[0]]} at row {start + wrong[0]}; "
                "a flag is 0 or 1"
            )
        return flags

    return Column(column.name, (length,), _BOOL, read)


def true_at(rows: Array | list[int], length: int) -> Column:
    """A flag that is true at the given rows, which are sorted."""
    marked = np.asarray(rows, dtype=np.int64)

    def read(start: int, stop: int) -> Array:
        flags = np.zeros(stop - start, dtype=bool)
        first, last = np.searchsorted(marked, [start, stop])
        flags[marked[first:last] - start] = True
        return flags

    return Column(DERIVED, (length,), _BOOL, read)


def true_rows(flag: Column) -> Array:
    """The rows at which a flag is true."""
    found = [start + np.flatnonzero(values) for start, values in flag.slabs()]
    return np.concatenate([np.empty(0, dtype=np.int64), *found])


def negated(flag: Column) -> Column:
    """True where `flag` is false."""
    return Column(flag.name, flag.shape, _BOOL, lambda a, b: ~flag.read(a, b))


def both(one: Column, other: Column) -> Column:
    """True where both flags are."""
    return Column(one.name, one.shape, _BOOL, lambda a, b: one.read(a, b) & other.read(a, b))


def either(one: Column, other: Column) -> Column:
    """True where at least one flag is."""
    return Column(one.name, one.shape, _BOOL, lambda a, b: one.read(a, b) | other.read(a, b))


def spans(ends: Array, length: int) -> list[tuple[int, int]]:
    """Each episode's (start, stop), given its last row. An unfinished tail is one too."""
    edges = np.unique(np.concatenate([[0], ends + 1, [length]])).tolist()
    return list(pairwise(edges))
