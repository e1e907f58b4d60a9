"""CSV as people save it. pyarrow splits it into cells."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from diskreplay.datasets.columns import SLAB_BYTES
from diskreplay.datasets.roles import COUNTER_ROLES, ROLE_KEYS, STATE_ROLE_KEYS
from diskreplay.datasets.segments import Job
from diskreplay.datasets.tables.csv_cells import VALUE, Cells
from diskreplay.errors import DatasetError

_USUAL = {
    *COUNTER_ROLES,
    *STATE_ROLE_KEYS["obs"],
    *(name for names in ROLE_KEYS.values() for name in names),
}


def batches(path: Path, problems: dict[str, str], job: Job) -> Iterator[pa.RecordBatch]:
    """The rows under the header. `problems` gets the columns that cannot be read, and why."""
    with pa.input_stream(path) as stream:
        head = stream.read(SLAB_BYTES)
    encoding = _encoding(head, job)
    text = head.decode(encoding, "ignore").removeprefix("\ufeff")
    delimiter, lines, names = _header(text, is_whole=len(head) < SLAB_BYTES)
    if len(head) < SLAB_BYTES and len(text.splitlines()) <= lines:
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
    cells = Cells(delimiter, problems, job)
    for batch in reader:
        arrays, kept = [], []
        columns = _without_blanks(batch, names)
        for place, (name, column) in enumerate(zip(names, columns, strict=True)):
            if name and len(column):
                kept.append(name)
                arrays.append(cells.convert(name, column))
                if pa.types.is_string(arrays[-1].type):
                    _note_open_quote(column, name, delimiter, len(names), job)
            elif place and pc.not_equal(column, "").true_count:  # pandas' index comes first.
                job.note(f"skipped column {place + 1}, which has no name in the header")
        yield pa.RecordBatch.from_arrays(arrays, kept)
    cells.finish()


def _note_open_quote(column: Any, name: str, delimiter: str, width: int, job: Job) -> None:
    """A quote that is never closed takes the rows after it into its cell."""
    row = rf"[\r\n]([^\r\n]*[{delimiter}]){{{min(width - 1, 100)}}}"
    if pc.match_substring_regex(column, row).true_count:
        job.note(
            f"a cell of {name!r} has lines that look like rows, and they were read as its text; "
            "if they are rows, close the quote before them"
        )


def _encoding(head: bytes, job: Job) -> str:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        job.note("the text is not UTF-8, and was read as Windows-1252")
        return "cp1252"
    return "utf-8"


def _header(text: str, is_whole: bool) -> tuple[str, int, list[str]]:
    """The delimiter, the number of lines to the end of the header, and its names.

    The header is the first row of names that is as wide as most rows are; a title is narrower.
    """
    for delimiter in "\t;|,":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        rows = []
        with suppress(csv.Error):  # It has a limit on the size of a cell, which pyarrow has not.
            for row, _ in zip(reader, range(200), strict=False):
                if any(cell.strip() for cell in row):
                    rows.append((reader.line_num, [cell.strip() for cell in row]))
        rows = rows if is_whole or len(rows) < 2 else rows[:-1]
        widths = Counter(len(row) for _, row in rows)
        width = max(widths, key=lambda width: (widths[width], width), default=0)
        is_padded = not any(row[-1] for _, row in rows if len(row) == width)
        headers = []
        for line, row in rows:
            # A logger may end each row with a delimiter and not the header, or the reverse.
            if (len(row) == width - 1 and is_padded) or row[width:] == [""]:
                row = [*row, ""][:width]
            if len(row) == width > 1:
                if _is_header(row):
                    headers.append((line, row))
                elif headers and sum(bool(re.match(VALUE, cell)) for cell in row):
                    break
        if headers:
            line, names = max(headers, key=lambda header: _likeness(header[1]))
            return delimiter, line, [names[0].lstrip("# "), *names[1:]]
    raise DatasetError(
        "found no header: a table needs a first row that names each column, with commas, "
        "semicolons or tabs between as many cells as the other rows have"
    )


def _likeness(row: list[str]) -> tuple[bool, int]:
    """A title or a row of text can be as wide as the header, but hardly has two usual keys."""
    usual = sum(re.split("[^a-z]", cell.lower())[0] in _USUAL for cell in row)
    return usual > 1, sum(map(bool, row))


def _is_header(row: list[str]) -> bool:
    """pandas numbers the columns that have no names, so whole numbers may be among them."""
    names = [cell for cell in row if cell]
    values = [cell for cell in names if re.match(VALUE, cell) or re.match(r"-?\d+[.,]", cell)]
    counted = values == [str(number) for number in range(len(values))] and len(values) != 1
    if any(";" in cell for cell in names):
        return False
    return len(names) * 2 >= len(row) and len(values) < len(names) and counted


def _without_blanks(batch: pa.RecordBatch, names: list[str]) -> list[Any]:
    """Leave out rows with only delimiters, and the header where files were joined."""
    columns = [pc.utf8_trim(cells, " \t\ufeff") for cells in batch.columns]
    blank = reduce(pc.and_, (pc.equal(cells, "") for cells in columns))
    header = reduce(pc.and_, map(pc.equal, columns, names))
    unwanted = pc.or_(blank, header)
    return [c.filter(pc.invert(unwanted)) for c in columns] if unwanted.true_count else columns
