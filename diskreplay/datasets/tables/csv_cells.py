"""The cells of a CSV file as numbers, vectors or text."""

import json
import re
from collections import defaultdict
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from diskreplay.datasets.segments import Job
from diskreplay.datasets.tables.arrow import UnreadableError

_NUMBER = r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf|infinity)"
_SCALAR = rf"({_NUMBER}|true|false)"
VALUE = rf"(?i)^({_SCALAR}([\s,;|]+{_SCALAR})*$|[\[(][\[(\s]*{_SCALAR}[\s,;\]])"
"""A number, several of them, or the start of a list or tuple."""
_CALL = r"(\w+\.)?([aA]rray|tensor|u?int\d*|float\d*|bool_?)\(([^()]*?)(,\s*\w+=[^()]*)?\)"
_GROUPED = r"^[-+]?[1-9]\d{0,2}([ .,]\d{3})+([.,]\d+)?$"
_THOUSANDS = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"
_MISSING = pa.array(["", "NA", "N/A", "n/a", "#N/A", "None", "null", "NULL", "<NA>"])


class Cells:
    """`convert` every batch of one file, then `finish`. `problems` gets what cannot be read."""

    def __init__(self, delimiter: str, problems: dict[str, str], job: Job) -> None:
        self._delimiter, self._problems, self._job = delimiter, problems, job
        self._is_text: dict[str, bool] = {}
        self._marked: dict[str, dict[str, str]] = defaultdict(dict)
        """By column and decimal mark, a cell that has it: if possible, one that is unlike 1,000."""

    def convert(self, name: str, cells: Any) -> Any:
        """A column is text unless half of its first cells are values, which then all must be."""
        given = pc.if_else(pc.is_in(cells, _MISSING), None, cells)
        if given.null_count == len(given):
            return pa.nulls(len(cells))
        if name not in self._is_text:
            first = _plain(given.drop_null()[:100])
            values = pc.match_substring_regex(first, VALUE).true_count
            self._is_text[name] = values * 2 < len(first) or _any(first, r"^\d{21,}$")
        try:
            return cells if self._is_text[name] else self._values(name, given)
        except UnreadableError as error:
            self._problems.setdefault(name, str(error))
            return pa.nulls(len(cells))

    def finish(self) -> None:
        """Whether 1.250 is over a thousand shows only in the file's other numbers."""
        marked = [(name, *found) for name, marks in self._marked.items() for found in marks.items()]
        sure = {mark for _, mark, cell in marked if not re.match(_THOUSANDS, cell)}
        usual = "," if self._delimiter == ";" else "."
        for name, mark, cell in marked:
            is_doubtful = re.match(_THOUSANDS, cell) and (sure or {usual}) != {mark}
            if is_doubtful and not sure and mark == ".":
                self._job.note(f"the point in {cell!r} of {name!r} was read as a decimal point")
            elif is_doubtful or len(self._marked[name]) > 1:
                self._problems.setdefault(name, _may_have_thousands(cell))
            elif mark == self._delimiter:
                self._note_commas(name, cell)

    def _values(self, name: str, cells: Any) -> Any:
        values = _cast(cells)
        if values is None:
            cells = _plain(cells)
            first = cells.drop_null()[:100]
            scalars = pc.match_substring_regex(first, rf"(?i)^{_SCALAR}$").true_count
            if pc.match_substring_regex(first, VALUE).true_count > 2 * scalars:
                return self._vectors(name, cells)
            self._find_mark(name, cells, ",")
            values = _numbers(cells, pc.replace_substring(cells, ",", "."))
        if pa.types.is_floating(values.type):
            self._find_mark(name, cells, ".")
        return values

    def _find_mark(self, name: str, cells: Any, mark: str) -> None:
        marks = self._marked[name]
        if mark not in marks or re.match(_THOUSANDS, marks[mark]):
            marked = cells.filter(pc.match_substring(cells, mark))
            # The first few nearly always settle it.
            for some in (marked[:10], marked):
                if len(sure := some.filter(pc.invert(pc.match_substring_regex(some, _THOUSANDS)))):
                    marks[mark] = sure[0].as_py()
                    return
            if len(marked):
                marks.setdefault(mark, marked[0].as_py())

    def _note_commas(self, name: str, cell: str) -> None:
        self._job.note(
            f"the commas of {name!r}, as in {cell[:40]!r}, were read as decimal commas; "
            "write a vector as [1, 2]"
        )

    def _vectors(self, name: str, cells: Any) -> Any:
        """Lists, tuples, arrays and tensors as Python prints them, or numbers with no brackets."""
        first = cells.drop_null()[0].as_py()
        if pc.match_substring(cells, "...").true_count:
            raise UnreadableError("holds arrays that were printed with '...' in place of values")
        if not pc.match_substring_regex(cells, _GROUPED).false_count:
            raise UnreadableError(_may_have_thousands(first))
        has_two_separators = _any(cells, r"\d,\d") and _any(cells, r"[;|]|\d,?\s+[-+\d]")
        if has_two_separators and not _any(cells, r"\.|,\d+,\d"):
            self._note_commas(name, first)
            cells = pc.replace_substring_regex(cells, r"(\d),(\d)", r"\1.\2")
        for old, new in zip("(),;|", "[]   ", strict=True):
            cells = pc.replace_substring(cells, old, new)
        words = pc.replace_substring(pc.replace_substring(cells, "[", " "), "]", " ")
        lists = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(words))
        values, offsets = _numbers(lists.flatten(), lists.flatten()), lists.offsets
        for size in reversed(_inner_shape(cells)):
            values = pa.FixedSizeListArray.from_arrays(values, size)
            offsets = pc.divide(offsets, pa.scalar(size, offsets.type))
        return pa.ListArray.from_arrays(offsets, values, mask=lists.is_null())


def _any(cells: Any, pattern: str) -> bool:
    return bool(pc.match_substring_regex(cells, pattern).true_count)


def _may_have_thousands(cell: str) -> str:
    return (
        f"holds {cell[:40]!r}, and may have separators of thousands; save it without them, "
        "with decimal points, and with any vector in brackets"
    )


def _plain(cells: Any) -> Any:
    """`tensor(1., device='cpu')` as `1.`, and a typeset minus as a plain one."""
    if pc.match_substring(cells, "(").true_count:
        cells = pc.replace_substring_regex(cells, _CALL, r"\3")
    return pc.replace_substring(cells, "\N{MINUS SIGN}", "-")


def _cast(cells: Any) -> Any:
    for kind in (pa.int64(), pa.uint64(), pa.float64(), pa.bool_()):
        with suppress(pa.ArrowInvalid):
            cells[:10].cast(kind)  # A cast goes through every cell, even once one has failed.
            return cells.cast(kind)
    return None


def _numbers(cells: Any, with_points: Any) -> Any:
    if (values := _cast(with_points)) is not None:
        return values
    odd = cells.filter(pc.invert(pc.match_substring_regex(cells, rf"(?i)^{_SCALAR}$")))
    if not len(odd):
        raise UnreadableError("holds both numbers and the words true or false")
    if re.match(_GROUPED, odd[0].as_py()):
        raise UnreadableError(_may_have_thousands(odd[0].as_py()))
    raise UnreadableError(f"holds {odd[0].as_py()[:40]!r} among its numbers")


def _inner_shape(cells: Any) -> tuple[int, ...]:
    """The axes of nested lists after the first. Every cell must have the same brackets."""
    opened, closed = (pc.count_substring(cells, bracket) for bracket in "[]")
    if pc.not_equal(opened, closed).true_count:
        raise UnreadableError("holds a list that is cut short")
    if pc.max(opened).as_py() < 2:
        return ()
    forms = pc.unique(pc.replace_substring_regex(cells.drop_null(), r"[^\[\]\s]+", "0"))
    with suppress(ValueError, RecursionError):
        (form,) = {"".join(form.split()) for form in forms.to_pylist()}
        return tuple(np.shape(json.loads(re.sub(r"(?<=[0\]])(?=[0\[])", ",", form)))[1:])
    raise UnreadableError("holds nested lists of varying length")
