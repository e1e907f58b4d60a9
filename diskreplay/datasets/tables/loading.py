"""The files of one table, as columns."""

import io
import re
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet

from diskreplay.common.advice import option
from diskreplay.datasets import checks
from diskreplay.datasets.checks import MAX_ROW_BYTES, IncompleteError, check_file, reading
from diskreplay.datasets.columns import PICKLED, SLAB_BYTES, TEXT, Column, Columns
from diskreplay.datasets.files.images import encoded_frames
from diskreplay.datasets.job import Job
from diskreplay.datasets.tables import csv
from diskreplay.datasets.tables import json as json_steps
from diskreplay.datasets.tables.arrow import Problems
from diskreplay.datasets.tables.encoding import encoding_of
from diskreplay.datasets.tables.table import Table
from diskreplay.errors import DatasetError

ABSENT = "names image files that are absent"
_NO_CELLS = Column.unreadable("", ABSENT)
_DAMAGE = (OSError, pa.ArrowException)
_open_parquet = partial(pyarrow.parquet.ParquetFile, page_checksum_verification=True)
_RLLIB_PICKLE = "BCJNG"
"""How an LZ4 frame starts in base64."""


def load(paths: list[Path], job: Job, root: Path | None) -> Table:
    """Parse the files, one after another. Under a `root`, folders named `key=value` are columns."""
    file_before = job.current_file
    with _new_table(job, None) as table:
        for path in paths:
            job.current_file = str(path.relative_to(root)) if root else file_before
            folders, problems = path.relative_to(root or path).parts[:-1], Problems()
            batches = (_with_folders(batch, folders) for batch in _batches(path, problems, job))
            with job.attempt(path.name):
                table.add(path.name, batches, problems)
    job.current_file = file_before
    pa.default_memory_pool().release_unused()
    return table


def load_parquet(path: Path, name: str, job: Job, images: Path, keys: str = ".*") -> Table:
    """One file's columns that match the pattern `keys`. Images that cells name are in `images`."""
    check_file(path, name)
    with _new_table(job, images) as table, reading(name, _DAMAGE):
        table.add(name, _parquet(path, problems := Problems(), job, keys), problems)
    for key in (key for key, column in table.columns.items() if column.varies):
        table.columns[key] = Column.unreadable(key, "has lists of varying length")
    return table


@contextmanager
def _new_table(job: Job, images: Path | None) -> Iterator[Table]:
    with NamedTemporaryFile(dir=job.scratch) as scratch:
        yield (table := Table(scratch))
        table.finish()
    table.columns = dict(_decoded(table.columns, images))


def records(path: Path, name: str, keys: list[str] | None = None) -> Iterator[dict[str, Any]]:
    """The rows of a Parquet file: these keys, or all but LeRobot's bulky statistics."""
    with reading(name, _DAMAGE), _open_parquet(path) as file:
        keys = keys or [key for key in file.schema_arrow.names if not key.startswith("stats/")]
        for batch in file.iter_batches(1024, columns=keys):
            yield from batch.to_pylist()


def _with_folders(batch: pa.RecordBatch, folders: tuple[str, ...]) -> pa.RecordBatch:
    for folder in folders:
        key, _, text = map(unquote, folder.partition("="))
        if key and text and key not in batch.schema.names:
            value = int(text) if text.isdecimal() and len(text) < 19 else text
            batch = batch.append_column(key, pa.repeat(value, len(batch)))
    return batch


def _batches(path: Path, problems: Problems, job: Job) -> Iterator[pa.RecordBatch]:
    """A file's rows, a few megabytes at a time."""
    head = check_file(path, path.name)
    with reading(path.name, _DAMAGE):
        if head.startswith(b"PAR1") or path.suffix == ".parquet":
            batches = _parquet(path, problems, job, ".*")
        elif head.startswith(b"ARROW1"):
            file = pa.ipc.open_file(pa.memory_map(str(path)))
            batches = map(_valid, map(file.get_batch, range(file.num_record_batches)))
        elif head.startswith(b"\xff\xff\xff\xff"):
            batches = map(_valid, pa.ipc.open_stream(pa.memory_map(str(path))))
        else:
            batches = _text(path, problems, job)
        for batch in batches:
            rows = max(len(batch) * SLAB_BYTES // max(batch.get_total_buffer_size(), 1), 1)
            yield from (batch.slice(start, rows) for start in range(0, len(batch), rows))


def _valid(batch: pa.RecordBatch) -> pa.RecordBatch:
    batch.validate(full=True)
    return batch


def _parquet(path: Path, problems: Problems, job: Job, keys: str) -> Iterator[pa.RecordBatch]:
    """The columns that match `keys`. A damaged one is named, and can be skipped."""
    with _open_parquet(path, buffer_size=1 << 16, pre_buffer=False) as file:
        row_bytes: dict[str, int] = {}
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            for chunk in map(group.column, range(group.num_columns)):
                size = max(4 * chunk.num_values, chunk.total_uncompressed_size)
                key = chunk.path_in_schema
                row_bytes[key] = max(size // max(group.num_rows, 1), row_bytes.get(key, 0))

        def read(names: Collection[str]) -> Iterator[pa.RecordBatch]:
            rows = max(SLAB_BYTES // 4 // (1 + sum(sizes[name] for name in names)), 1)
            return map(_valid, file.iter_batches(rows, None, list(names), use_threads=False))

        def is_damaged(name: str) -> bool:
            with suppress(*_DAMAGE):
                deque(read([name]), 0)
                return False
            return True

        kinds = {f.name: f.type for f in file.schema_arrow if re.fullmatch(keys, f.name, re.DOTALL)}
        sizes = {
            name: sum(size for key, size in row_bytes.items() if f"{key}.".startswith(f"{name}."))
            for name in kinds
        }
        for name, size in sizes.items():
            if size > MAX_ROW_BYTES:
                problems[name] = f"takes over {MAX_ROW_BYTES >> 20} MiB a row"
            # A plain column may mark the episodes, even if it is skipped.
            elif job.skips(name) and (kinds[name].num_fields or is_damaged(name)):
                problems[name] = "is skipped"
        names = [name for name in sizes if name not in problems]
        try:
            yield from read(names)
        except _DAMAGE as error:
            advice = (f"; {checks.skip_advice(name)}" for name in names if is_damaged(name))
            raise OSError(f"{error}{next(advice, '')}") from error


def _text(path: Path, problems: Problems, job: Job) -> Iterator[pa.RecordBatch]:
    with pa.input_stream(path) as stream:
        data = stream.read(SLAB_BYTES)
    encoding = encoding_of(data, job)
    head, name = data.decode(encoding, "ignore"), path.name.lower()
    try:
        if head.lstrip().startswith("{") or ".json" in name:
            is_list = bool(re.match(r"\s*\[\s*" + ("{" if "jsonl" in name else r"[\[{]"), head))
            with io.TextIOWrapper(io.BufferedReader(pa.input_stream(path)), encoding) as stream:
                yield from json_steps.read(stream, is_list, problems)
        else:
            yield from csv.read(path, encoding, head, problems, job)
    except UnicodeError as error:
        way_out = f"pass its {option('encoding')}, or save it as UTF-8"
        raise DatasetError(f"not all of the text is {encoding}; {way_out}") from error
    except pa.ArrowInvalid as error:
        with pa.input_stream(path) as stream:
            while more := stream.read(SLAB_BYTES):
                data = data[-4096:] + more
        last = data.decode(encoding, "ignore").rpartition("\n")[2]
        kind = IncompleteError if last and f": {last[:90]}" in str(error) else DatasetError
        raise kind(f"{str(error)[:300]}; mend that row, or take it out") from error


def _decoded(columns: Columns, images: Path | None) -> Iterator[tuple[str, Column]]:
    """Bytes are images, alone or in Hugging Face's struct of `bytes` and `path`."""
    for name, column in columns.items():
        group, _, member = name.rpartition("/")
        data, paths = columns.get(f"{group}/bytes"), columns.get(f"{group}/path")
        is_image = images or (paths and data and (data.problem or isinstance(_first(data), bytes)))
        if group and member in ("bytes", "path") and is_image:
            if column is (data or paths):
                yield group, _frames(group, data or _NO_CELLS, paths or _NO_CELLS, images)
        elif isinstance(first := _first(column), bytes):
            yield name, _frames(name, column, _NO_CELLS, None)
        elif first.startswith(_RLLIB_PICKLE):
            advice = "record it again with output_compress_columns=[]"
            yield name, Column.unreadable(name, f"{PICKLED}; {advice}")
        else:
            yield name, column


def _first(column: Column) -> Any:
    return column.read(0, 1)[0] if column.dtype == TEXT and column.length else ""


def _frames(name: str, data: Column, paths: Column, folder: Path | None) -> Column:
    """Each row's image is in `data`, or else in the file of `folder` that `paths` names."""

    def file(row: int) -> bytes:
        path = (
            checks.inside(folder, paths.read(row, row + 1)[0]) if folder and paths.shape else None
        )
        if not path or not path.is_file() or path.stat().st_size > MAX_ROW_BYTES:
            raise IncompleteError(f"the image in row {row + 1} of {name!r} is missing")
        return path.read_bytes()

    def fetch(start: int, stop: int) -> list[bytes]:
        given = data.read(start, stop) if data.shape else [b""] * (stop - start)
        return [cell or file(row) for row, cell in enumerate(given, start)]

    files = (Path(folder or "", file) for _, files in paths.slabs() for file in files)
    if not data.shape and not (folder and any(map(checks.is_begun, files))):
        return Column.unreadable(name, ABSENT)
    return encoded_frames(name, max(data.length, paths.length), fetch)
