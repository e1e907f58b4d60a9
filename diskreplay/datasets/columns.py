"""`Column`: an array of a source file, which is read a few rows at a time, and its nested name."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from diskreplay.common.advice import option
from diskreplay.common.types import Array
from diskreplay.errors import DatasetError, DiskReplayError
from diskreplay.fields.field import DTYPES

SLAB_BYTES = 8 << 20
MAX_ROW_BYTES = 256 << 20
MAX_CHUNK_BYTES = 1 << 30
MAX_COLUMNS = 10_000
MAX_DEPTH = 16
TEXT = np.dtype(object)
"""The dtype of a column of strings."""
VARIES = -1
"""In a column's shape: an axis whose size differs between rows."""
NO_VALUES = "holds no values"
PICKLED = "is pickled, and nothing is ever unpickled"
_TEXT_BYTES = 256  # A guess, used only to size slabs.
DERIVED = "the episode ends"
"""The name of a flag that is not a key of the source."""

_BOOL = np.dtype(bool)
_WORDS = dict.fromkeys(("true", "yes", "wahr", "vrai", "verdadero"), 1) | dict.fromkeys(
    ("false", "no", "falsch", "faux", "falso"), 0
)
"""Flags as spreadsheets write them."""


class IncompleteError(DatasetError):
    """A file of the source is absent, short or damaged. `skip_incomplete` gets past it."""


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
    error: DatasetError | None = None
    """Set with a `problem` that refuses the import, unless the user skips this key."""
    block: int = 1
    """Rows that the file compresses together, and so are best read together."""
    is_json: bool = False
    """Whether each row of text is a JSON value, to be stored as that."""
    is_spare: bool = False
    """Whether a label says it all. A field that is spare in every segment is left out."""
    compress: Literal[True, "jpeg", "video"] | None = None
    """How the source holds these frames, and so how the store will, unless the user says otherwise.

    The shape and dtype are those of the frames. With "jpeg", `read` may give an object array with
    each frame's bytes. `True` is any other compression, and is stored without loss.
    """
    read_packets: Callable[[int, int], Array] | None = None
    """A quicker `read` for a "video" field, which gives frames that are already encoded.

    It must be asked for every row of every segment once, in order.
    """
    mean_bytes: int = 0
    """Roughly the size of a row, if the column `varies`."""

    @classmethod
    def of(cls, name: str, array: Array) -> Column:
        """A column over an array in memory."""
        return cls(name, array.shape, array.dtype, lambda start, stop: array[start:stop])

    @classmethod
    def unreadable(cls, name: str, problem: str, error: DatasetError | None = None) -> Column:
        """A key that exists but cannot be imported. That is an error only if it is needed."""

        def refuse(start: int, stop: int) -> Array:
            raise error or DatasetError(f"{name!r} {problem}")

        return cls(name, (), TEXT, refuse, problem, error)

    def misfit(self, where: str) -> Column:
        """This column as unreadable, because its shape does not fit: "there are 5 steps"."""
        problem = f"has shape {self.shape} where {where}"
        return self if self.error else self.unreadable(self.name, self.problem or problem)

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
        if self.varies:
            return self.mean_bytes + _TEXT_BYTES
        itemsize = _TEXT_BYTES if self.dtype == TEXT else self.dtype.itemsize
        return math.prod(self.shape[1:]) * itemsize

    @property
    def _slab_rows(self) -> int:
        return max(SLAB_BYTES // max(self.row_bytes, 8), 1)

    def rows(self, start: int, stop: int) -> Column:
        """The rows from `start` up to `stop`, as far as they exist."""
        if not self.shape:
            return self
        count = max(min(stop, self.length) - start, 0)
        return replace(
            self,
            shape=(count, *self.shape[1:]),
            read=lambda a, b: self.read(start + a, start + b),
            read_packets=None,
        )

    def then(self, other: Column) -> Column:
        """These rows followed by those of `other`."""
        seam = self.length

        def read(start: int, stop: int) -> Array:
            if stop <= seam:
                return self.read(start, stop)
            after = other.read(max(start - seam, 0), stop - seam)
            return after if start >= seam else np.concatenate([self.read(start, seam), after])

        return replace(
            self, shape=(seam + other.length, *self.shape[1:]), read=read, read_packets=None
        )

    def picked(self, length: int, sources: Callable[[Array], Array]) -> Column:
        """`length` of these rows. `sources` says which, given their numbers in the new column."""

        def read(start: int, stop: int) -> Array:
            return self.take(sources(np.arange(start, stop)))

        return replace(self, shape=(length, *self.shape[1:]), read=read, block=1)

    def squeezed(self) -> Column:
        """`[N, 1]` as `[N]`; any other shape as it is."""
        if set(self.shape[1:]) != {1}:
            return self
        return replace(self, shape=self.shape[:1], read=lambda a, b: self.read(a, b).reshape(-1))

    def slabs(self) -> Iterator[tuple[int, Array]]:
        """Every row in bounded pieces, each with the number of its first row."""
        step = self._slab_rows
        for start in range(0, self.length, step):
            yield start, self.read(start, min(start + step, self.length))

    def take(self, rows: Array) -> Array:
        """The values at some rows, in any order. Only the slabs that hold them are read."""
        order = rows.argsort(kind="stable")
        ranked = rows[order]
        is_apart = np.diff(ranked // self._slab_rows) > 0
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

    def as_flag(self, length: int) -> Column:
        """`length` values of 0 and 1, in any numeric dtype, as `[N]` bools."""
        column = self.squeezed()
        if column.problem:
            raise column.error or DatasetError(f"the flag {column.name!r} {column.problem}")
        if column.shape != (length,):
            form = "lists of varying length" if column.varies else f"shape {column.shape}"
            raise DatasetError(
                f"the flag {column.name!r} has {form}, but there are {length} steps "
                "and each needs one value; if that key is no flag, name the right one with "
                + option("roles")
            )

        def read(start: int, stop: int) -> Array:
            values = column.read(start, stop)
            if values.dtype == _BOOL:
                return values
            if values.dtype == TEXT:
                values = np.array([_WORDS.get(text.lower(), text) for text in values], TEXT)
            flags: Array = values == 1
            wrong = np.flatnonzero(~flags & (values != 0))
            if len(wrong):
                raise DatasetError(
                    f"the flag {column.name!r} holds {values[wrong[0]]} at row {start + wrong[0]}; "
                    "a flag is 0 or 1"
                )
            return flags

        return Column(column.name, (length,), _BOOL, read)

    def true_rows(self) -> Array:
        """The rows at which a flag is true."""
        found = [start + np.flatnonzero(values) for start, values in self.slabs()]
        return np.concatenate([np.empty(0, dtype=np.int64), *found])

    def changes(self, by: int = 0) -> Array:
        """The rows whose value is not the one before plus `by`. NaN after NaN is no change."""
        found, last = [], self.read(0, 1)
        for start, values in self.slabs():
            before = np.concatenate([last, values[:-1]])
            differs = values != (before + by if by else before)
            found.append(
                start + np.flatnonzero(differs & ((values == values) | (before == before)))
            )
            last = values[-1:]
        return np.concatenate(found)

    def __invert__(self) -> Column:
        return replace(self, read=lambda a, b: ~self.read(a, b))

    def __and__(self, other: Column) -> Column:
        return replace(self, read=lambda a, b: self.read(a, b) & other.read(a, b))

    def __or__(self, other: Column) -> Column:
        return replace(self, read=lambda a, b: self.read(a, b) | other.read(a, b))


Columns = dict[str, Column]
Slab = dict[str, Array]
"""The same few megabytes of rows of several columns, in memory."""


@contextmanager
def reading(what: str, damage: tuple[type[Exception], ...]) -> Iterator[None]:
    """Turn the errors that a library has for a damaged file into ours. The system's stay."""
    try:
        yield
    except damage as error:
        if isinstance(error, DiskReplayError) or getattr(error, "errno", None) is not None:
            raise
        raise IncompleteError(
            f"{what} cannot be read, so the file is damaged or cut short ({error}); "
            "fetch or save it again"
        ) from error


def check_limits(count: int, name: str) -> None:
    """Raise if `count` arrays are too many, or if a name is nested too deep."""
    if count > MAX_COLUMNS or name.count("/") >= MAX_DEPTH:
        raise DatasetError(
            f"there are over {MAX_COLUMNS} arrays, or names nested over {MAX_DEPTH} deep"
        )


def skip_advice(key: str) -> str:
    return f"to import the rest without it, pass {option('skip', [key])}"


def stored_column(
    name: str,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    read: Callable[[int, int], Array],
    block: int = 1,
    is_compressed: bool = False,
) -> Column:
    """A column for what a file's header declares, checked before anything is allocated."""
    if math.prod(shape[1:]) * dtype.itemsize > MAX_ROW_BYTES:
        return Column.unreadable(name, f"has shape {shape}, over {MAX_ROW_BYTES >> 20} MiB a row")
    if dtype.kind in "OSU" and len(shape) <= 1:
        return Column(name, shape, TEXT, lambda a, b: _as_text(name, read(a, b)))
    if not _is_storable(dtype):
        return Column.unreadable(name, f"has dtype {dtype} and shape {shape}, which no field holds")
    return Column(
        name, shape, dtype.newbyteorder("="), read, block=block, compress=is_compressed or None
    )


@lru_cache(64)
def _is_storable(dtype: np.dtype[Any]) -> bool:
    """NumPy works a dtype's name out anew each time, and a file has thousands of arrays."""
    return dtype.name in DTYPES


def _as_text(name: str, values: Array) -> Array:
    try:
        texts = [v.decode() if isinstance(v, bytes) else v for v in values.tolist()]
    except UnicodeDecodeError:
        raise DatasetError(
            f"{name!r} holds bytes that are not UTF-8 text; {skip_advice(name)}"
        ) from None
    return np.array(texts, dtype=TEXT)


def top(name: str) -> str:
    """The first part of a nested name."""
    return name.partition("/")[0]


def with_top(tops: Mapping[str, str], name: str) -> str:
    """A nested name with its first part replaced, if `tops` has another for it."""
    return tops.get(top(name), top(name)) + name.removeprefix(top(name))


def first_under(columns: Columns, role: str) -> Column | None:
    """The first column that has this role, or is nested in it."""
    return next((column for name, column in columns.items() if top(name) == role), None)


def rows_of(columns: Mapping[str, Column], start: int, stop: int) -> Columns:
    """The same rows of every column."""
    return {name: column.rows(start, stop) for name, column in columns.items()}


def true_at(rows: Array | list[int], length: int) -> Column:
    """A flag that is true at the given rows, which are sorted."""
    marked = np.asarray(rows, dtype=np.int64)

    def read(start: int, stop: int) -> Array:
        flags = np.zeros(stop - start, dtype=bool)
        first, last = marked.searchsorted(start), marked.searchsorted(stop)
        flags[marked[first:last] - start] = True
        return flags

    return Column(DERIVED, (length,), _BOOL, read)


def per_step(name: str, values: Array, ends: Array, length: int) -> Column:
    """A value for each episode, repeated for each of its steps. `ends` are the last rows."""
    return Column(
        name, (length,), values.dtype, lambda a, b: values[ends.searchsorted(np.arange(a, b))]
    )


def spans(ends: Array, length: int) -> list[tuple[int, int]]:
    """Each episode's (start, stop), given its last row. An unfinished tail is one too."""
    edges = np.unique(np.concatenate([[0], ends + 1, [length]])).tolist()
    return list(pairwise(edges))


def nest(leaves: Mapping[str, Any]) -> dict[str, Any]:
    """Flat names as nested dicts. `_index_0`, `_index_1`, ... make a tuple, as in Minari."""
    groups: dict[str, dict[str, Any]] = {}
    for name, leaf in leaves.items():
        head, _, rest = name.partition("/")
        groups.setdefault(head, {})[rest] = leaf
    return {head: _node(head, group) for head, group in groups.items()}


def _node(name: str, group: dict[str, Any]) -> Any:
    if "" in group:
        if len(group) > 1:
            raise DatasetError(
                f"{name!r} is both an array and a group; leave one out with {option('skip')}"
            )
        return group[""]
    children = nest(group)
    items = [f"_index_{index}" for index in range(len(children))]
    return tuple(children[item] for item in items) if children.keys() == set(items) else children
