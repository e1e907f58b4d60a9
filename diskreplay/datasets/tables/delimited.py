"""CSV as people save it. pyarrow splits it into cells, and casts them."""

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
from diskreplay.datasets.segments import Job
from diskreplay.datasets.tables.arrow import UnreadableError
from diskreplay.errors import DatasetError

_NUMBER = r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf|infinity)"
_VECTOR = r"((np\.|torch\.)?(array|tensor)\()?[\[(]+\s*([-+.\d]|nan|inf|true|false|np\.)"
_VALUE = rf"(?i)^(({_NUMBER}|true|false)$|{_VECTOR})"
_WRAPPING = r",\s*(dtype|device|grad_fn|requires_grad)=.*|(np\.|torch\.)?[a-z]+\d*_?\(|[\[\]()]"
_MISSING = pa.array(["", "NA", "N/A", "n/a", "#N/A", "None", "null", "NULL", "<NA>"])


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
    is_text: dict[str, bool] = {}
    for batch in reader:
        arrays, kept = [], []
        for name, cells in zip(names, _without_blanks(batch, names), strict=True):
            if name and len(cells):  # pandas writes its index under no name.
                kept.append(name)
                try:
                    arrays.append(_column(cells, name, is_text, delimiter))
                except UnreadableError as error:
                    problems.setdefault(name, str(error))
                    arrays.append(pa.nulls(len(cells)))
        yield pa.RecordBatch.from_arrays(arrays, kept)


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
                elif headers and sum(bool(re.match(_VALUE, cell)) for cell in row):
                    break
        if headers:
            line, names = max(headers, key=lambda header: sum(map(bool, header[1])))
            return delimiter, line, [names[0].lstrip("# "), *names[1:]]
    raise DatasetError(
        "found no header: a table needs a first row that names each column, with commas, "
        "semicolons or tabs between as many cells as the other rows have"
    )


def _is_header(row: list[str]) -> bool:
    """pandas numbers the columns that have no names, so whole numbers may be among them."""
    names = [cell for cell in row if cell]
    values = [cell for cell in names if re.match(_VALUE, cell) or re.match(r"-?\d+[.,]", cell)]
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


def _column(cells: Any, name: str, is_text: dict[str, bool], delimiter: str) -> Any:
    """A column is text unless half of its first cells are values, which then all must be."""
    given = pc.if_else(pc.is_in(cells, _MISSING), None, cells)
    first = given.drop_null()[:100]
    if not len(first):
        return pa.nulls(len(cells))
    if name not in is_text:
        is_text[name] = pc.match_substring_regex(first, _VALUE).true_count * 2 < len(first)
        is_text[name] |= pc.any(pc.match_substring_regex(first, r"^\d{21,}$")).as_py()
    if is_text[name]:
        return cells
    if re.match(_VECTOR, first[0].as_py(), re.IGNORECASE):
        return _vectors(given, first[0].as_py(), delimiter != ",")
    commas = given.filter(pc.match_substring(given, ","))
    if not len(commas):
        return _numbers(given)
    like_thousands = pc.match_substring_regex(commas, r"^-?[1-9]\d{0,2},\d{3}$").false_count == 0
    if pc.match_substring(given, ".").true_count or (like_thousands and delimiter != ";"):
        raise UnreadableError(
            f"holds {commas[0].as_py()[:40]!r}, and may have separators of thousands; "
            "save it without them, or with decimal points"
        )
    return _numbers(pc.replace_substring(given, ",", "."))


def _numbers(cells: Any) -> Any:
    for kind in (pa.int64(), pa.uint64(), pa.float64(), pa.bool_()):
        with suppress(pa.ArrowInvalid):
            cells[:10].cast(kind)  # A cast goes through every cell, even once one has failed.
            return cells.cast(kind)
    odd = cells.filter(pc.invert(pc.match_substring_regex(cells, rf"(?i)^({_NUMBER})$")))
    odd = pa.concat_arrays([odd, cells])
    odd = odd.filter(pc.invert(pc.is_in(pc.utf8_lower(odd), pa.array(["true", "false"]))))
    raise UnreadableError(f"holds {odd.drop_null()[0].as_py()[:40]!r} among its numbers")


def _vectors(cells: Any, first: str, decimal_comma: bool) -> Any:
    """Lists, tuples, arrays and tensors as Python prints them."""
    if pc.any(pc.match_substring(cells, "...")).as_py():
        raise UnreadableError("holds arrays that were printed with '...' in place of their values")
    text = pc.replace_substring_regex(cells, f"(?s){_WRAPPING}", " ")
    if decimal_comma and pc.any(pc.match_substring_regex(text, r"\d,? *[; ] *[-+\d]")).as_py():
        text = pc.replace_substring_regex(text, r"(\d),(\d)", r"\1.\2")
    words = pc.utf8_trim_whitespace(pc.replace_substring_regex(text, "[,;]", " "))
    lists = pc.utf8_split_whitespace(words)
    values = _numbers(lists.flatten())
    offsets, depth, opened = lists.offsets, 0, Counter[int]()
    for bracket in re.findall(r"[\[\]]", first):
        depth += 1 if bracket == "[" else -1
        opened[depth] += bracket == "["
    # The first cell's brackets give the inner axes, from the last outward.
    size = len(lists.drop_null()[0])
    for level in range(max(opened, default=0), 1, -1):
        inner, odd = divmod(size, opened[level])
        if odd or not inner or len(values) % inner or (offsets.to_numpy() % inner).any():
            raise UnreadableError("holds nested lists of varying length")
        values, size = pa.FixedSizeListArray.from_arrays(values, inner), opened[level]
        offsets = pc.divide(offsets, pa.scalar(inner, offsets.type))
    return pa.ListArray.from_arrays(offsets, values, mask=lists.is_null())
