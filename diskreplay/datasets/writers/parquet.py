"""One Parquet file with a row for each step, which data frames and databases can query."""

import json
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.common.advice import option
from diskreplay.common.types import Array
from diskreplay.datasets.columns import TEXT
from diskreplay.datasets.extras import needing
from diskreplay.datasets.segments import OWN_KEY
from diskreplay.datasets.writers.export import Export
from diskreplay.errors import DatasetError

_GROUP_BYTES = 32 << 20


def write_parquet(export: Export, path: Path) -> None:
    """Write `episode`, `step`, each field, and each label, which is null where it is unset."""
    with needing("tables"):
        import pyarrow as pa
        import pyarrow.parquet as pq

    starts, given = export.lengths.cumsum() - export.lengths, export.given()
    labels = {
        name: pa.array(values.tolist(), mask=~given[name] if name in given else None)
        for name, values in export.labels().items()
    }
    held: list[Any] = []
    done = 0
    with ExitStack() as stack:
        for slab in export.slabs():
            rows = done + np.arange(len(slab["terminated"]))
            episodes = starts.searchsorted(rows, "right") - 1
            columns = {"episode": episodes, "step": rows - starts[episodes]}
            fields = _free_names(slab, columns, "raw_", export)
            columns |= {column: slab[name] for column, name in fields.items()}
            own = _free_names(labels, columns, "label_", export)
            arrays = {column: as_arrow(column, values) for column, values in columns.items()}
            held.append(pa.table(arrays | {c: labels[n].take(episodes) for c, n in own.items()}))
            if not done:
                texts = {name for name, field in export.fields.items() if field.dtype == "json"}
                kinds = {column: "json" for column, name in fields.items() if name in texts}
                kinds |= {column: str(labels[name].type) for column, name in own.items()}
                about = export.description(fields, own) | {"kinds": kinds}
                schema = held[0].schema.with_metadata({OWN_KEY: json.dumps(about)})
                writer = stack.enter_context(pq.ParquetWriter(path, schema, compression="zstd"))
            done += len(rows)
            if done == export.rows or sum(piece.nbytes for piece in held) >= _GROUP_BYTES:
                writer.write_table(pa.concat_tables(held))
                held.clear()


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
    import pyarrow as pa

    if values.dtype.kind == "c" or not values.size:
        raise DatasetError(
            f"Parquet cannot hold the {'complex numbers' if values.size else 'empty arrays'} of "
            f"{name!r}; to export the rest, pass {option('skip', [name])}"
        )
    array = pa.array(values.reshape(-1), pa.string() if values.dtype == TEXT else None)
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array
