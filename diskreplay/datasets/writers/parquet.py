"""One Parquet file with a row for each step, which data frames and databases can query."""

import json
from collections.abc import Collection
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from diskreplay.common.types import Array
from diskreplay.datasets.columns import TEXT
from diskreplay.datasets.segments import END_FLAGS, OWN_KEY
from diskreplay.datasets.writers.export import Export, unwritable

_GROUP_BYTES = 32 << 20


class ParquetFile:
    """A new file, with the schema of the first rows added."""

    def __init__(self, path: Path, compression: str = "snappy") -> None:
        self._path, self._compression = path, compression
        self._writer: Any = None
        self._held: list[pa.Table] = []

    def add(self, rows: pa.Table, group_bytes: float) -> None:
        """Hold the rows until there are `group_bytes` of them, and then write one row group."""
        if not self._writer:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._writer = pq.ParquetWriter(self._path, rows.schema, compression=self._compression)
        self._held.append(rows)
        if sum(table.nbytes for table in self._held) >= group_bytes:
            group, self._held = pa.concat_tables(self._held), []
            if group.num_rows:
                self._writer.write_table(group, group.num_rows)

    def close(self) -> None:
        if self._writer:
            self._writer.close()


def write_parquet(export: Export, path: Path) -> None:
    """Write `episode`, `step`, each field, and each label, which is null where it is unset."""
    starts = export.lengths.cumsum() - export.lengths
    labels = {
        name: pa.array(v.data.tolist(), mask=np.ma.getmaskarray(v))
        for name, v in export.labels().items()
    }
    fields = _free_names([*export.fields, *END_FLAGS], ("episode", "step"), "raw_", export)
    label_columns = _free_names(labels, ("episode", "step", *fields), "label_", export)
    texts = {name for name, field in export.fields.items() if field.dtype == "json"}
    kinds = {column: "json" for column, name in fields.items() if name in texts}
    kinds |= {column: str(labels[name].type) for column, name in label_columns.items()}
    about = {OWN_KEY: json.dumps(export.description(fields, label_columns) | {"kinds": kinds})}
    with closing(ParquetFile(path, "zstd")) as file:
        for start, slab in export.slabs():
            rows = start + np.arange(len(slab["terminated"]))
            episodes = starts.searchsorted(rows, "right") - 1
            columns = {"episode": episodes, "step": rows - starts[episodes]}
            columns |= {column: as_arrow(name, slab[name]) for column, name in fields.items()}
            columns |= {column: labels[n].take(episodes) for column, n in label_columns.items()}
            is_last = rows[-1] + 1 == export.rows
            file.add(pa.table(columns, metadata=about), 0 if is_last else _GROUP_BYTES)


def _free_names(
    names: Collection[str], taken: Collection[str], prefix: str, export: Export
) -> dict[str, str]:
    """Each name by its column, which is prefixed until it is free. As in SQL, case is ignored."""
    columns: dict[str, str] = {}
    used = {name.lower() for name in taken}
    for name in names:
        column = name
        while column.lower() in used or (column != name and column in names):
            column = prefix + column
        if column != name:
            export.note(f"{name!r} is written as {column!r}, since another column has that name")
        columns[column] = name
        used.add(column.lower())
    return columns


def as_arrow(name: str, values: Array) -> Any:
    """Each axis of a row is a list of fixed size."""
    if values.dtype.kind == "c" or not values.size:
        kind = "complex numbers" if values.size else "empty arrays"
        raise unwritable(name, f"holds {kind}, which Parquet cannot hold")
    array = pa.array(values.reshape(-1), pa.string() if values.dtype == TEXT else None)
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array
