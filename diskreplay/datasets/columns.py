"""`Column`: an array of a source file, which is read a few rows at a time, and its nested name."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal

import numpy as np

from diskreplay.common.advice import option
from diskreplay.common.types import Array
from diskreplay.datasets.checks import MAX_ROW_BYTES, skip_advice
from diskreplay.errors import DatasetError
from diskreplay.fields.field import DTYPES

SLAB_BYTES = 8 << 20
TEXT = np.dtype(object)
"""The dtype of a column of strings."""
VARIES = -1
"""In a column's shape: an axis whose size differs between rows."""
NO_ROWS = np.empty(0, np.int64)
PICKLED = "is pickled, and nothing is ever unpickled"
MISFIT = "which does not fit its column"
"""Marks the problem of a column with a wrong value, which refuses the import."""
_TEXT_BYTES = 256  # A guess, used only to size slabs.
_WORDS = dict.fromkeys(("true", "yes", "wahr", "vrai", "verdadero"), 1)
_WORDS |= dict.fromkeys(("false", "no", "falsch", "faux", "falso"), 0)
"""Flags as spreadsheets write them."""


@dataclass(slots=True)
class Column:
    """An array in a file. `read(start, stop)` gives rows; nothing is read before that."""

    name: str
    """Its key in the source, for messages."""
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[int, int], Array]
    problem: str | None = None
    """Why it cannot be imported, in words that follow its name: "is pickled"."""
    block: int = 1
    """Rows that the file compresses together, and so are best read together."""
    is_json: bool = False
    """Whether each row of text is a JSON value, to be stored as that."""
    is_spare: bool = False
    """Whether it adds nothing here. A field that is spare in every segment is left out."""
    compress: Literal[True, "jpeg", "video"] | None = None
    """How the source holds these frames, and so how the store will, unless the user says otherwise.

    The shape and dtype are those of the frames. With "jpeg", `read` may give an object array with
    each frame's bytes. `True` is any other compression, and is stored without loss.
    """
    transcode: Callable[[int, int], Array] | None = None
    """A `read` for a "video" field, which gives encoded frames. Any thread may call it, later."""
    mean_bytes: int = 0
    """Roughly the size of a row, if the column `varies`."""

    @classmethod
    def of(cls, name: str, array: Array) -> Column:
        """A column over an array in memory."""
        return cls(name, array.shape, array.dtype, lambda start, stop: array[start:stop])

    @classmethod
    def stored(
        cls, name: str, shape: tuple[int, ...], dtype: Any, read: Callable[..., Array], **more: Any
    ) -> Column:
        """A column for what a file's header declares, checked before anything is allocated."""
        if math.prod(shape[1:]) * dtype.itemsize > MAX_ROW_BYTES:
            return cls.unreadable(name, f"has shape {shape}, over {MAX_ROW_BYTES >> 20} MiB a row")
        if dtype.kind in "OSU" and len(shape) <= 1:
            return cls(name, shape, TEXT, lambda a, b: _as_text(name, read(a, b)))
        if not _is_storable(dtype):
            return cls.unreadable(name, f"is {dtype} of shape {shape}, which no field holds")
        return cls(name, shape, dtype.newbyteorder("="), read, **more)

    @classmethod
    def unreadable(cls, name: str, problem: str) -> Column:
        """A key that exists but cannot be imported. That is an error only if it is needed."""

        def refuse(start: int, stop: int) -> Array:
            raise DatasetError(f"{name!r} {problem}")

        return cls(name, (), TEXT, refuse, problem)

    @classmethod
    def flag(cls, name: str, rows: Array, length: int) -> Column:
        """A flag that is true at the given rows, which are sorted."""

        def read(start: int, stop: int) -> Array:
            flags = np.zeros(stop - start, bool)
            flags[rows[rows.searchsorted(start) : rows.searchsorted(stop)] - start] = True
            return flags

        return cls(name, (length,), np.dtype(bool), read)

    @classmethod
    def per_step(cls, name: str, values: Array, lasts: Array) -> Column:
        """A value for each episode, repeated for each of its steps. `lasts` are their last rows."""
        shape = (int(lasts[-1]) + 1,)
        return cls(name, shape, values.dtype, lambda *r: values[lasts.searchsorted(np.arange(*r))])

    @property
    def length(self) -> int:
        """The number of rows; 0 for a scalar."""
        return self.shape[0] if self.shape else 0

    @property
    def varies(self) -> bool:
        """Whether `read` gives an object for each row: an array, or with `TEXT` a packed graph."""
        return VARIES in self.shape

    @property
    def row_bytes(self) -> int:
        """The size of one row in memory."""
        if self.varies or self.dtype == TEXT:
            return self.mean_bytes + _TEXT_BYTES
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def slab_rows(self) -> int:
        return max(SLAB_BYTES // max(self.row_bytes, 8), 1)

    def misfit(self, where: str) -> Column:
        """This column as unreadable, because its shape does not fit: "there are 5 steps"."""
        return self.unreadable(self.name, self.problem or f"has shape {self.shape} where {where}")

    def fitting(self, length: int) -> Column:
        """This column if it has so many rows. Otherwise a part of it might fit by chance."""
        return self if self.length == length else self.misfit(f"there are {length} rows")

    def rows(self, start: int, stop: int) -> Column:
        """The rows from `start` up to `stop`, as far as they exist."""
        count = max(min(stop, self.length) - start, 0)
        return self._with_rows(count, lambda a, b: self.read(start + a, start + b))

    def then(self, other: Column) -> Column:
        """These rows followed by those of `other`."""
        seam = self.length

        def read(start: int, stop: int) -> Array:
            if stop <= seam:
                return self.read(start, stop)
            after = other.read(max(start - seam, 0), stop - seam)
            return after if start >= seam else np.concatenate([self.read(start, seam), after])

        return self._with_rows(seam + other.length, read)

    def picked(self, length: int, sources: Callable[[Array], Array]) -> Column:
        """`length` of these rows. `sources` says which, given their numbers in the new column."""
        return self._with_rows(length, lambda a, b: self.take(sources(np.arange(a, b))))

    def without(self, rows: Array, shift: int = 0) -> Column:
        """The other rows, or those `shift` after them."""
        length, places = self.length - len(rows), rows - np.arange(len(rows))
        if len(rows) == 1 and rows[0] == length:
            return self.rows(shift, shift + length)
        return self.picked(length, lambda kept: kept + places.searchsorted(kept, "right") + shift)

    def _with_rows(self, length: int, read: Callable[[int, int], Array]) -> Column:
        shape = (length, *self.shape[1:])
        return replace(self, shape=shape, read=read, transcode=None) if self.shape else self

    def reshaped(self, shape: tuple[int, ...]) -> Column:
        """With each row in another shape of the same size. JPEG frames stay bytes."""

        def read(start: int, stop: int) -> Array:
            values = self.read(start, stop)
            return values if values.dtype == TEXT else values.reshape(stop - start, *shape)

        return replace(self, shape=(self.length, *shape), read=read)

    def squeezed(self) -> Column:
        """`[N, 1]` as `[N]`; any other shape as it is."""
        return self.reshaped(()) if set(self.shape[1:]) == {1} else self

    def slabs(self) -> Iterator[tuple[int, Array]]:
        """Every row in bounded pieces, each with the number of its first row."""
        for start in range(0, self.length, step := self.slab_rows):
            yield start, self.read(start, min(start + step, self.length))

    def take(self, rows: Array) -> Array:
        """The values at some rows, in any order. Only the slabs that hold them are read."""
        order = rows.argsort(kind="stable")
        ranked = rows[order]
        is_apart = np.diff(ranked // self.slab_rows) > 0
        if self.varies:  # Each row that is read costs an object.
            is_apart |= np.diff(ranked) > 1
        cuts = np.flatnonzero(is_apart) + 1
        parts = [self.read(p[0], p[-1] + 1)[p - p[0]] for p in np.split(ranked, cuts)]
        return np.concatenate(parts)[order.argsort()]

    def load(self) -> Array:
        """The whole of a small array, such as an index. A scalar comes back as one row."""
        if self.problem is None and self.length * self.row_bytes > MAX_ROW_BYTES:
            raise DatasetError(f"{self.name!r} has shape {self.shape}: too large for an index")
        return self.read(0, self.length if self.shape else 1)

    def rows_where(self, test: Callable[[Array], Array]) -> Array:
        """The rows that pass a test, of a column with one value in each."""
        return np.concatenate([NO_ROWS, *(a + np.flatnonzero(test(v)) for a, v in self.slabs())])

    def true_rows(self, length: int) -> Array:
        """The rows at which a flag is set. It must be `length` values of 0 and 1, in any dtype."""
        if self.problem:
            raise DatasetError(f"the flag {self.name!r} {self.problem}")
        if (column := self.squeezed()).shape != (length,):
            form = "lists of varying length" if self.varies else f"shape {self.shape}"
            raise DatasetError(
                f"the flag {self.name!r} has {form}, but there are {length} steps and each needs "
                f"one value; if that key is no flag, name the right one with {option('roles')}"
            )
        found = [NO_ROWS]
        for start, values in column.slabs():
            if values.dtype == TEXT:
                values = np.array([_WORDS.get(text.lower(), text) for text in values], TEXT)
            rows = np.flatnonzero(values != 0)
            if len(wrong := rows[values[rows] != 1]):
                raise DatasetError(
                    f"the flag {self.name!r} holds {values[wrong[0]]} at row {start + wrong[0]}; "
                    "a flag is 0 or 1"
                )
            found.append(start + rows)
        return np.concatenate(found)


Columns = dict[str, Column]
Slab = dict[str, Array]
"""The same few megabytes of rows of several columns, in memory."""


@lru_cache(64)
def _is_storable(dtype: np.dtype[Any]) -> bool:
    """NumPy works a dtype's name out anew each time, and a file has thousands of arrays."""
    return dtype.name in DTYPES


def _as_text(name: str, values: Array) -> Array:
    try:
        return np.array([v.decode() if isinstance(v, bytes) else v for v in values.tolist()], TEXT)
    except UnicodeDecodeError:
        raise DatasetError(f"{name!r} holds bytes that are no UTF-8; {skip_advice(name)}") from None


def top(name: str) -> str:
    """The first part of a nested name."""
    return name.partition("/")[0]


def first_under(columns: Columns, role: str) -> Column | None:
    """The first column that has this role, or is nested in it."""
    return next((column for name, column in columns.items() if top(name) == role), None)


def rows_of(columns: Mapping[str, Column], start: int, stop: int) -> Columns:
    """The same rows of every column."""
    return {name: column.rows(start, stop) for name, column in columns.items()}


def nest(leaves: Mapping[str, Any]) -> dict[str, Any]:
    """Flat names as nested dicts. `_index_0`, `_index_1`, ... make a tuple, as in Minari."""
    groups: dict[str, dict[str, Any]] = {}
    for name, leaf in leaves.items():
        head, _, rest = name.partition("/")
        groups.setdefault(head, {})[rest] = leaf
    return {head: _node(head, group) for head, group in groups.items()}


def _node(name: str, group: dict[str, Any]) -> Any:
    if "" in group and len(group) > 1:
        raise DatasetError(f"{name!r} is an array and a group; leave one out with {option('skip')}")
    if "" in group:
        return group[""]
    children = nest(group)
    items = [f"_index_{index}" for index in range(len(children))]
    return tuple(children[item] for item in items) if children.keys() == set(items) else children
