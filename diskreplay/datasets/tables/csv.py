"""CSV as people save it. pyarrow splits it into cells, from the row under the header on."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from diskreplay.datasets.columns import SLAB_BYTES
from diskreplay.datasets.roles import COUNTER_ROLES
from diskreplay.datasets.segments import Job
from diskreplay.datasets.tables.arrow import Problems, column_errors
from diskreplay.datasets.tables.csv_cells import VALUE, Cells, matching
from diskreplay.errors import DatasetError
from diskreplay.fields.roles import ROLE_KEYS, STATE_ROLE_KEYS

_USUAL = {*COUNTER_ROLES, *STATE_ROLE_KEYS["obs"], *sum(ROLE_KEYS.values(), ())}


def read(path: Path, encoding: str, head: str, problems: Problems, job: Job) -> Iterator[Any]:
    """Batches of the rows under the header, which is in `head`, the start of the text."""
    delimiter, lines, names = _header(head, job)
    if len(re.split(r"\r\n?|\n", head.rstrip(), maxsplit=lines + 1)) <= lines:
        return
    places = [str(place) for place in range(len(names))]
    reader = pyarrow.csv.open_csv(
        path,
        pyarrow.csv.ReadOptions(
            skip_rows=lines, column_names=places, encoding=encoding, block_size=SLAB_BYTES // 2
        ),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            invalid_row_handler=lambda row: "error" if row.text.strip(" \t,;|\x1a") else "skip",
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string())),
    )
    cells, start = Cells(delimiter), 0
    for batch in reader:
        columns = _without_blanks(batch, names if lines else [""] * len(names))
        arrays = []
        for place, (name, column) in enumerate(zip(names, columns, strict=True)):
            if name:
                arrays.append(pa.nulls(len(column)))
                with column_errors(name, problems):
                    arrays[-1] = cells.convert(name, column, start)
                if arrays[-1].type == pa.string():
                    _check_quotes(column, delimiter, len(names))
            elif pc.not_equal(column, "").true_count:
                job.note(f"skipped column {place + 1}, which has no name in the header")
        yield pa.record_batch(arrays, list(filter(None, names)))
        start += len(columns[0])
    for name, problem in cells.ambiguous():
        problems.setdefault(name, str(problem))


def _header(head: str, job: Job) -> tuple[str, int, list[str]]:
    """The delimiter, the number of lines above the values, and the names of the columns.

    The header is the row above the values that names the most roles, so it may follow a title.
    """
    given = {name.strip() for key in job.roles.values() for name in (key or "").split(",")}
    given = {name for name in given if name and not name.isdecimal()}
    text = io.StringIO(head, newline="")
    tables = {delimiter: _rows(text, delimiter) for delimiter in "\t;|,"}
    widths = {key: mode([len(row) for _, row in rows[::-1]] or [0]) for key, rows in tables.items()}
    delimiter = next((key for key, width in widths.items() if width > 1), ",")
    wide = (at for at, (_, row) in enumerate(tables[delimiter]) if len(row) == widths[delimiter])
    found, best = next(wide, 0), (0, 0)
    for key, rows in tables.items():
        # Stop at the values: a full row with a number or, if all is text, any after a full row.
        is_text = all(_are_names(row) for _, row in rows)
        for at, (_, row) in enumerate(rows):
            roles = sum(n in given or re.split("[^a-z]", n.lower())[0] in _USUAL for n in row)
            score = roles, sum(map(bool, row))
            filled = best[1] if is_text else 0 if _are_names(row) else score[1]
            if best[0] and key == delimiter and filled == widths[key]:
                break
            if roles and len(row) > 1 and score > best and _are_names(row):
                delimiter, found, best = key, at, score
    rows = tables[delimiter]
    if not rows:
        raise DatasetError("the file has no row that can be read")
    lines, names = rows[found]
    if not _are_names(names):
        return delimiter, 0, [str(place) for place in range(len(names))]
    if found:
        job.note(f"skipped the lines above the header, which ends on line {lines}")
    # A logger may end each row with a delimiter and not the header, or the reverse.
    below = rows[found + 1][1] if rows[found + 1 :] else names
    if [""] in (below[len(names) :], names[len(below) :]):
        names = [*names, ""][: len(below)]
    return delimiter, lines, [names[0].lstrip("# "), *names[1:]]


def _rows(text: io.StringIO, delimiter: str) -> list[tuple[int, list[str]]]:
    """The first rows that are not blank, each with the number of its last line."""
    text.seek(0)
    reader, rows = csv.reader(text, delimiter=delimiter), []
    with suppress(csv.Error):  # It has a limit on the size of a cell, which pyarrow has not.
        for row in islice(reader, 200):
            if "".join(row).strip():
                rows.append((reader.line_num, [cell.strip() for cell in row]))
    return rows


def _are_names(row: list[str]) -> bool:
    """Whether a row has no values, but for the 0, 1, ... that pandas calls unnamed columns."""
    values = [cell for cell in row if re.match(VALUE, cell) or re.match(r"-?\d+[.,]", cell)]
    return len(values) != 1 and values == [str(number) for number in range(len(values))]


def _without_blanks(batch: pa.RecordBatch, names: list[str]) -> list[Any]:
    """Leave out rows with only delimiters, and the header where files were joined."""
    columns = [pc.utf8_trim(cells, " \t\ufeff") for cells in batch.columns]
    unwanted = reduce(pc.and_, (pc.equal(cells, "") for cells in columns))
    if not "".join(names).isdecimal():  # Under such a header, 0,1,2 may well be a step.
        unwanted = pc.or_(unwanted, reduce(pc.and_, map(pc.equal, columns, names)))
    return [c.filter(pc.invert(unwanted)) for c in columns] if unwanted.true_count else columns


def _check_quotes(cells: Any, delimiter: str, width: int) -> None:
    """A quote that is never closed takes the rows after it into its cell."""
    rows = matching(cells, rf"[\r\n]([^\r\n]*[{delimiter}]){{{min(width - 1, 100)}}}")
    if len(rows := matching(rows, rf"\d[{delimiter}]\S|[{delimiter}]-?\d")):
        raise DatasetError(
            f"the cell {rows[0].as_py()!r:.60} has lines that look like rows; close the quote "
            "before them or, if they are its text, save the table as Parquet or JSON Lines"
        )
