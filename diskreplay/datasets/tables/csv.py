"""CSV as people save it. pyarrow splits it into cells, from the row under the header on."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from diskreplay.datasets.columns import SLAB_BYTES
from diskreplay.datasets.job import Job
from diskreplay.datasets.tables.arrow import Problems, column_errors
from diskreplay.datasets.tables.csv_cells import VALUE, Cells, matching
from diskreplay.errors import DatasetError
from diskreplay.fields.roles import ROLE_KEYS, STATE_ROLE_KEYS

_USUAL = {*STATE_ROLE_KEYS["obs"], *sum(ROLE_KEYS.values(), ())}
_ROW = re.compile(r'(?:[^\r\n"]+|(?<![^\t;|,\r\n"])"[^"]*"|")*+(?:\r\n?|\n)?')
"""A line, with those that follow within a quoted cell."""
_DELIMITERS = "\t;|,"


def read(path: Path, encoding: str, head: str, problems: Problems, job: Job) -> Iterator[Any]:
    """Batches of the rows under the header, which is in `head`, the start of the text."""
    rows = [row[0] for row in islice(_ROW.finditer(head.rstrip()), 200) if row[0]] or [","]
    delimiter, above, names = _header(rows, job)
    if len(rows) <= above:
        return
    lines = len(re.findall(r"\r\n?|\n", "".join(rows[:above])))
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
        columns = _without_blanks(batch, names)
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


def _header(rows: list[str], job: Job) -> tuple[str, int, list[str]]:
    """The delimiter, the number of rows above the values, and the names of the columns.

    The header is the fullest row above the values that names a role, so it may follow a title.
    Failing that, it is the first with several cells.
    """
    given = {name.strip() for key in job.roles.values() for name in (key or "").split(",")}
    given = {name for name in given if name and not name.isdecimal()}
    found, best = None, (1, 0)
    for number, cells in enumerate(_cells(row, _delimiter(row)) for row in rows):
        roles = sum(c in given or re.split("[^a-z]", c.lower())[0] in _USUAL for c in cells)
        score = sum(map(bool, cells)), roles
        if roles and score[0] > 1 and score > best and _are_names(cells):
            found, best = number, score
        elif best[1] and score[0] >= best[0]:
            break
        elif found is None and len(cells) > 1:
            found = number
    found = next((at for at, row in enumerate(rows) if row.strip()), 0) if found is None else found
    names = _cells(rows[found], delimiter := _delimiter(rows[found]))
    if not names:
        raise DatasetError("the file has no row that can be read as its header")
    if found:
        job.note(f"skipped the lines above row {found + 1}, where the table starts")
    if not _are_names(names):
        return delimiter, found, [str(place) for place in range(len(names))]
    # A logger may end each row with a delimiter and not the header, or the reverse.
    below = next(filter(any, (_cells(row, delimiter) for row in rows[found + 1 :])), names)
    if [""] in (below[len(names) :], names[len(below) :]):
        names = [*names, ""][: len(below)]
    return delimiter, found + 1, names


def _delimiter(row: str) -> str:
    """Of those in the row, the commonest. A comma between digits may be a decimal mark."""
    sniffer, row = csv.Sniffer(), row[:1000].replace("\n", " ")
    sniffer.preferred = sorted(_DELIMITERS, key=re.sub(r"\d,\d", "", row).count, reverse=True)
    with suppress(csv.Error):
        return sniffer.sniff(row, _DELIMITERS).delimiter
    return ","


def _cells(row: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):  # It has a limit on the size of a cell, which pyarrow has not.
        return [cell.strip() for cell in next(csv.reader([row.lstrip("# ")], delimiter=delimiter))]
    return []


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
