"""CSV as people save it. pyarrow splits it into cells, from the row under the header on."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from itertools import islice
from pathlib import Path
from statistics import multimode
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
_DELIMITERS = "\t;|,"
_BLANK = f" \x1a{_DELIMITERS}"
Row = tuple[int, int, list[str]]
"""The numbers of lines before it and up to its end, and its cells."""


def read(path: Path, encoding: str, head: str, problems: Problems, job: Job) -> Iterator[Any]:
    """Batches of the rows under the header, which is in `head`, the start of the text."""
    delimiter, lines, names = _header(head, job) if head.strip() else (",", 1, [])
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
            invalid_row_handler=lambda row: "error" if row.text.strip(_BLANK) else "skip",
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


def _header(head: str, job: Job) -> tuple[str, int, list[str]]:
    """The delimiter, the number of lines above the values, and the names of the columns.

    The delimiter is the one that splits the values, and gives the likeliest header above them.
    """
    tables = {delimiter: _rows(head, delimiter) for delimiter in _DELIMITERS}
    if not tables[","]:
        raise DatasetError("the file has no row that can be read as its header")
    splitting = [delimiter for delimiter, rows in tables.items() if _width(rows) > 1] or [","]
    headers = {delimiter: _likeliest(tables[delimiter], job) for delimiter in splitting}
    delimiter = max(headers, key=lambda delimiter: headers[delimiter][0][:2])
    rows, (score, found) = tables[delimiter], headers[delimiter]
    (start, stop, names), width = rows[found], _width(rows)
    if found:
        job.note(f"skipped the lines above row {start + 1}, where the table starts")
    if not any(score):
        return delimiter, start, [str(place) for place in range(width)]
    if len(names) == 1 and re.search(r"[\s;|]", names[0]):
        raise DatasetError(f"put commas, semicolons or tabs between the columns {names[0]!r:.60}")
    if "".join(names).isdecimal():
        job.note(f"the row {', '.join(names)[:60]} was read as the header, and is no step")
    # A logger may end each row with a delimiter and not the header, or the reverse.
    return delimiter, stop, [*names, ""][:width] if score[0] else names


def _rows(head: str, delimiter: str) -> list[Row]:
    """The first rows that are not blank."""
    reader, rows, start = csv.reader(io.StringIO(head, newline=""), delimiter=delimiter), [], 0
    with suppress(csv.Error):  # It has a limit on the size of a cell, which pyarrow has not.
        for cells in islice(reader, 200):
            if "".join(cells).strip(_BLANK):
                cells[0] = cells[0].lstrip("# ")
                rows.append((start, reader.line_num, [cell.strip() for cell in cells]))
            start = reader.line_num
    return rows


def _width(rows: list[Row]) -> int:
    """The number of cells that most of the later rows have, since a title may have any."""
    return max(multimode(len(cells) for _, _, cells in rows[len(rows) // 2 :]), default=0)


def _likeliest(rows: list[Row], job: Job) -> tuple[tuple[bool, int, int], int]:
    """The header's score and place. If there is none, a score of zeros and the first step's place.

    Of the rows of names above the values, it is as wide as those, names roles, and is the fullest.
    """
    given = {name.strip() for key in job.roles.values() for name in (key or "").split(",")}
    given = {name for name in given if name and not name.isdecimal()}
    width, table = _width(rows), [cells for _, _, cells in rows]
    filled = [sum(map(bool, cells[1:])) for cells in table]  # pandas' index has no name.
    wide = [at for at, cells in enumerate(table) if len(cells) == width]
    # The details under a title may have numbers too, but in few cells.
    fullest = sorted(wide, key=filled.__getitem__, reverse=True)
    values = next((at for at in fullest if not _are_names(table[at])), None)
    is_padded = not any(table[at][-1] for at in wide)
    best = (False, 0, 0), wide[0]
    for at, cells in enumerate(table[:values]):
        fits = len(cells) in (width, width - is_padded) or cells[width:] == [""]
        roles = sum(c in given or re.split("[^a-z]", c.lower())[0] in _USUAL for c in cells)
        # A title may name one role, and a row of text any number.
        score = fits, min(roles, 2 if values else 1), filled[at]
        if (fits or (roles and filled[at])) and score > best[0] and _are_names(cells):
            best = score, at
    return best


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
