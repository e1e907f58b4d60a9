"""LeRobot's Parquet files, as Hugging Face writes them: arrays as lists, images as structs.

They are read in place, a column at a time. Any other Parquet file goes through `tables`.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from diskreplay.datasets.columns import (
    MAX_ROW_BYTES,
    SLAB_BYTES,
    Column,
    Columns,
    reading,
    skip_advice,
    stored_column,
)
from diskreplay.datasets.files.images import encoded_frames
from diskreplay.datasets.files.metadata import inside
from diskreplay.errors import DatasetError
from diskreplay.storage.layout import Array

ABSENT = "names image files that are absent"
_IMAGES_AT_ONCE = 16


def reading_parquet(name: str) -> AbstractContextManager[None]:
    """Have the library's errors name the file."""
    return reading(name, (pa.ArrowException, OSError))


class ParquetColumns:
    """An open file of a dataset. Each column is fastest to read from front to back."""

    def __init__(self, root: Path, name: str) -> None:
        self.name, self._root = name, root
        with reading_parquet(name):
            self._file = pq.ParquetFile(inside(root, name), buffer_size=1 << 20, pre_buffer=False)
            self._check_sizes()
            self.rows: int = self._file.metadata.num_rows
            first = next(self._file.iter_batches(1, use_threads=False), None)
        pairs = zip(first.schema.names, first.columns, strict=True) if first else ()
        self.columns: Columns = {key: self._column(key, values) for key, values in pairs}

    def close(self) -> None:
        """Close the file; its columns stop working."""
        self._file.close()

    def _check_sizes(self) -> None:
        for group in map(self._file.metadata.row_group, range(self._file.num_row_groups)):
            for chunk in map(group.column, range(group.num_columns)):
                size = max(8 * chunk.num_values, chunk.total_uncompressed_size)
                if size > MAX_ROW_BYTES * max(group.num_rows, 1):
                    raise DatasetError(
                        f"{chunk.path_in_schema!r} of {self.name} has over "
                        f"{MAX_ROW_BYTES >> 20} MiB a row"
                    )

    def _column(self, key: str, first: Any) -> Column:
        if pa.types.is_struct(first.type) and "bytes" in first.type.names:
            image = first[0].as_py() or {}
            if not image.get("bytes") and not os.path.isfile(self._root / str(image.get("path"))):
                return Column.unreadable(key, ABSENT)
            images = _Cursor(self._file, self.name, key, _IMAGES_AT_ONCE)
            return encoded_frames(
                key, self.rows, lambda a, b: [self._image(key, v) for v in images(a, b).to_pylist()]
            )
        try:
            row = _as_array(first)
        except ValueError as error:
            return Column.unreadable(key, str(error))
        batch = min(max(SLAB_BYTES // max(row.nbytes, 1), 1), 4096)
        cursor = _Cursor(self._file, self.name, key, batch)

        def read(start: int, stop: int) -> Array:
            try:
                return _as_array(cursor(start, stop), row.shape[1:])
            except ValueError as error:
                raise DatasetError(f"{key!r} {error} in {self.name}; {skip_advice(key)}") from None

        return stored_column(key, (self.rows, *row.shape[1:]), row.dtype, read)

    def _image(self, key: str, image: dict[str, Any] | None) -> bytes:
        if image and image["bytes"]:
            return bytes(image["bytes"])
        path = inside(self._root, str((image or {}).get("path") or ""))
        if not path.is_file() or path.stat().st_size > MAX_ROW_BYTES:
            raise DatasetError(f"a frame of {key!r} in {self.name} is absent; pass skip=[{key!r}]")
        return path.read_bytes()


class _Cursor:
    """Reads rows of one column, and keeps those that it decoded beyond them."""

    def __init__(self, file: Any, name: str, key: str, batch: int) -> None:
        self._file, self._name, self._key, self._batch = file, name, key, batch
        self._batches: Iterator[Any] | None = None
        self._held: list[Any] = []
        self._start = self._stop = 0

    def __call__(self, start: int, stop: int) -> Any:
        with reading_parquet(self._name):
            if self._batches is None or start < self._start:
                self._batches = self._file.iter_batches(self._batch, None, [self._key], False)
                self._held, self._start, self._stop = [], 0, 0
            while True:
                while self._held and self._start + len(self._held[0]) <= start:
                    self._start += len(self._held.pop(0))
                if self._stop >= stop:
                    return pa.chunked_array(self._held)[start - self._start : stop - self._start]
                if (batch := next(self._batches, None)) is None:
                    raise OSError("it has fewer rows than it declares")
                self._held.append(batch[self._key])
                self._stop += len(batch)


def _as_array(values: Any, expected: tuple[int, ...] | None = None) -> Array:
    """Nested lists as one array. A `ValueError` says why they are not one."""
    values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    values, shape = getattr(values, "storage", values), [len(values)]
    while hasattr(values, "value_lengths"):
        sizes = values.value_lengths().unique().to_pylist()
        if len(sizes) != 1 or not sizes[0]:
            raise ValueError("has lists that are empty, null or of varying length")
        values, shape = values.flatten(), [*shape, sizes[0]]
    if expected not in (None, tuple(shape[1:])):
        raise ValueError(f"has rows of shapes {expected} and {tuple(shape[1:])}")
    if values.null_count and not pa.types.is_floating(values.type):
        raise ValueError("has nulls")
    if pa.types.is_nested(values.type):
        raise ValueError("holds records")
    return np.asarray(values.to_numpy(zero_copy_only=False)).reshape(shape)
