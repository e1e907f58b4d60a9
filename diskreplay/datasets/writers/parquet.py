"""One Parquet file with a row for each step, which data frames and databases can query."""

import json
from collections.abc import Collection
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from diskreplay.datasets.job import OWN_KEY
from diskreplay.datasets.lists import parts_of
from diskreplay.datasets.segments import END_FLAGS
from diskreplay.datasets.tables.arrow import as_arrow
from diskreplay.datasets.writers.export import Export, unwritable


class ParquetFile:
    """A new file, with the schema of the first rows added. Each `add` writes one row group."""

    def __init__(self, path: Path, compression: str = "snappy") -> None:
        self._path, self._compression = path, compression
        self._writer: Any = None

    def add(self, rows: pa.Table) -> None:
        if not self._writer:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._writer = pq.ParquetWriter(
                self._path, rows.schema, compression=self._compression, write_page_checksum=True
            )
        if rows.num_rows:
            self._writer.write_table(rows, rows.num_rows)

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
    forms: dict[str, Any] = {}
    about = export.description(fields, label_columns) | {"kinds": kinds, "forms": forms}
    taken = ["episode", "step", *fields, *label_columns]
    with closing(ParquetFile(path, "zstd")) as file:
        for start, slab in export.slabs():
            rows = start + np.arange(len(slab["terminated"]))
            episodes = starts.searchsorted(rows, "right") - 1
            columns = {"episode": episodes, "step": rows - starts[episodes]}
            for column, name in fields.items():
                if not (parts := parts_of(export.codecs.get(name), values := slab[name])):
                    if values.dtype.kind == "c" or not values.size:
                        kind = "complex numbers" if values.size else "empty arrays"
                        raise unwritable(name, f"holds {kind}, which Parquet cannot hold")
                    columns[column] = as_arrow(values)
                    continue
                if column not in forms:
                    free = _free_names([column + s for s in parts if s], taken, "raw_", export)
                    keys = {"": column} if "" in parts else {}
                    keys |= {wanted.removeprefix(column): key for key, wanted in free.items()}
                    forms[column] = export.codecs[name].describe() | {"columns": keys}
                    taken += keys.values()
                columns |= {key: parts[suffix] for suffix, key in forms[column]["columns"].items()}
            columns |= {column: labels[n].take(episodes) for column, n in label_columns.items()}
            file.add(pa.table(columns, metadata={OWN_KEY: json.dumps(about)}))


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
