"""The cells of a CSV file as numbers, vectors or text."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from diskreplay.datasets.tables.arrow import (
    CellError,
    UnreadableError,
    as_floats,
    converted,
    misfit,
    nested,
)

_SCALAR = r"([-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf|infinity)|true|false)"
_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
VALUE = rf"(?i)^({_SCALAR}([\s{_SPACES},;|]+{_SCALAR})*$|[\[(][\[(\s]*{_SCALAR}[\s,;\]])"
"""A number, several of them, or the start of a list or tuple."""
_CALL = r"(\w+\.)?([aA]rray|tensor|u?int\d*|float\d*|bool_?)\(([^()]*?)(,\s*\w+=[^()]*)?\)"
_GROUPED = rf"[-+]?[1-9]\d{{0,2}}([{_SPACES}.,]\d{{3}})+([.,]\d+)?"
_THOUSANDS = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"
_PAIRS = r"^\D*((0|[1-9]\d*),(0|[1-9]\d{0,2})(\D+|$))+$"
"""Numbers whose commas could also separate whole numbers, as in "3,4"."""
_MISSING = pa.array(["", "NA", "N/A", "n/a", "#N/A", "None", "null", "NULL", "<NA>"])
_ADVICE = "; write numbers like 1200.5, without separators of thousands, and vectors like [1, 2]"
_AMBIGUOUS = f" or is ambiguous{_ADVICE}"


class Cells:
    """Converts the columns of one file. `convert` every batch, then ask for the `ambiguous`."""

    def __init__(self, delimiter: str) -> None:
        self._delimiter = delimiter
        self._kinds: dict[str, str] = {}
        self._marks: dict[tuple[str, str], UnreadableError] = {}
        """By column and decimal mark, an error that names the first cell with that mark."""
        self._sure: set[tuple[str, str]] = set()
        """The columns and marks for which some cell shows that the mark is decimal."""

    def convert(self, name: str, cells: Any, start: int) -> Any:
        """A column is text unless half of its first cells are values, which then all must be."""
        given = pc.if_else(pc.is_in(cells, _MISSING), None, cells)
        if given.null_count == len(given):
            return pa.nulls(len(cells))
        kind = self._kinds.get(name) or self._kinds.setdefault(name, _kind(given.drop_null()[:100]))
        if kind == "text":
            return cells
        if kind == "numbers":
            values = converted(_numbers, given, start)
            for mark in ".," if pa.types.is_floating(values.type) else "":
                if (name, mark) not in self._sure and _contains(given, mark):
                    self._find_mark(name, _plain(given), mark, start, mark == self._delimiter)
            return values
        has_two_separators = _any(given, r"\d,\d") and _any(given, r"[;|]|\d,?\s+[-+\d]")
        if has_two_separators and not _any(given, r"\.|,\d+,\d"):
            self._find_mark(name, given, ",", start, may_separate=True)
            given = pc.replace_substring_regex(given, r"(\d),(\d)", r"\1.\2")
        return converted(_vectors, given, start)

    def _find_mark(self, name: str, cells: Any, mark: str, start: int, may_separate: bool) -> None:
        if len(marked := cells.filter(pc.match_substring(cells, mark))):
            row = start + cells.index(marked[0]).as_py()
            self._marks.setdefault((name, mark), misfit(marked[0], row, _AMBIGUOUS))
            if not _all(marked, _THOUSANDS) and not (may_separate and _all(cells, _PAIRS)):
                self._sure.add((name, mark))

    def ambiguous(self) -> Iterator[tuple[str, UnreadableError]]:
        """The columns in which no other number shows whether 1.250 is 1250, or 3,4 a vector."""
        usual = "," if self._delimiter == ";" else "."
        decimal = {mark for _, mark in self._sure} or {usual}
        for (name, mark), error in self._marks.items():
            is_mixed = mark != usual and (name, usual) in self._marks
            if is_mixed or ((name, mark) not in self._sure and decimal != {mark}):
                yield name, error


def matching(cells: Any, pattern: str) -> Any:
    return cells.filter(pc.match_substring_regex(cells, pattern))


def _contains(cells: Any, text: str) -> bool:
    """False only if no cell has the text. One search of their bytes is far faster than many."""
    return text.encode() in bytes(cells.buffers()[2] or b"")


def _replaced(cells: Any, old: str, new: str) -> Any:
    return pc.replace_substring(cells, old, new) if _contains(cells, old) else cells


def _any(cells: Any, pattern: str) -> bool:
    return bool(pc.match_substring_regex(cells, pattern).true_count)


def _all(cells: Any, pattern: str) -> bool:
    return not pc.match_substring_regex(cells, pattern).false_count


def _kind(cells: Any) -> str:
    values = matching(_plain(cells), VALUE)
    if len(values) * 2 < len(cells) or _any(values, r"^\d{21,}$"):
        return "text"
    is_scalar = len(matching(values, rf"(?i)^{_SCALAR}$")) * 2 >= len(values)
    return "numbers" if is_scalar or _all(values, rf"(?i)^({_SCALAR}|{_GROUPED})$") else "vectors"


def _plain(cells: Any) -> Any:
    """`tensor(1., device='cpu')` as `1.`, and a typeset minus as a plain one."""
    if _contains(cells, "("):
        cells = pc.replace_substring_regex(cells, _CALL, r"\3")
    return _replaced(cells, "\N{MINUS SIGN}", "-")


def _numbers(cells: Any) -> Any:
    """As the first type that holds them all: integers, floats or bools."""
    cells = _replaced(_plain(cells), ",", ".")
    for kind in (pa.int64(), pa.uint64(), pa.float64(), pa.bool_()):
        with suppress(pa.ArrowInvalid):
            cells[:10].cast(kind)  # A cast goes through every cell, even once one has failed.
            return as_floats(cells) if kind == pa.float64() else cells.cast(kind)
    raise CellError(_ADVICE)


def _vectors(cells: Any) -> Any:
    """Lists, tuples, arrays and tensors as Python prints them, or numbers with no brackets."""
    if pc.match_substring(cells, "...").true_count:
        raise CellError(", since it was printed with '...' in place of values")
    cells = _plain(cells)
    for old, new in zip("(),;|", "[]   ", strict=True):
        cells = _replaced(cells, old, new)
    words = pc.replace_substring(pc.replace_substring(cells, "[", " "), "]", " ")
    lists = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(words))
    lists = pc.if_else(pc.utf8_is_space(words), pa.scalar([], lists.type), lists)
    values, shape = _numbers(lists.flatten()), _inner_shape(cells)
    offsets = pc.divide(lists.offsets, pa.scalar(math.prod(shape), lists.offsets.type))
    return pa.ListArray.from_arrays(offsets, nested(values, shape), mask=lists.is_null())


def _inner_shape(cells: Any) -> tuple[int, ...]:
    """The axes of nested lists after the first. Every cell must have the same brackets."""
    opened, closed = (pc.count_substring(cells, bracket) for bracket in "[]")
    if pc.not_equal(opened, closed).true_count:
        raise CellError(", since a bracket is missing")
    if (pc.max(opened).as_py() or 0) < 2:
        return ()
    forms = pc.unique(pc.replace_substring_regex(cells.drop_null(), r"[^\[\]\s]+", "0"))
    with suppress(ValueError, RecursionError):
        (form,) = {"".join(form.split()) for form in forms.to_pylist()}
        return tuple(np.shape(json.loads(re.sub(r"(?<=[0\]])(?=[0\[])", ",", form)))[1:])
    raise UnreadableError("holds nested lists of varying length")
