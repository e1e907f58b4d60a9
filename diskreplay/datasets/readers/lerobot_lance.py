"""LeRobot's Lance storage, unpacked into the Parquet file and the videos that it was made from."""

import shutil
from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from diskreplay.datasets.checks import inside, needing, reading
from diskreplay.errors import DatasetError

STEPS = "frames.lance"
VIDEO = "videos.lance/{video_key}/{chunk_index}/{file_index}"
TABLES = (STEPS, "videos.lance", "meta.lance")
"""The last is a copy of `meta/`."""


def unpacked(root: Path, name: str, features: Iterable[str], scratch: Path) -> Path:
    """A file with the `STEPS` or a `VIDEO`, written once. It is absent if the dataset lacks it."""
    with needing("lance"):
        import lance
    path = scratch / sha256(bytes(root / name)).hexdigest()
    folder = inside(root, table_name := name.partition("/")[0])
    if path.exists() or not folder.is_dir():
        return path
    for file in folder.rglob("*"):
        inside(root, str(file))
    part = path.with_suffix(".part")
    with reading(table_name, (OSError, ValueError, pa.ArrowException)):
        table = lance.dataset(folder)
        rows = table.to_table().to_pylist() if name != STEPS else []
        if table.base_paths() or any(row["video_bytes"].get("blob_uri") for row in rows):
            raise DatasetError(f"{table_name} names files elsewhere, and only its own are read")
        if name == STEPS:
            keys = {key.replace(".", "_"): key for key in features}
            schema = pa.schema(f.with_name(keys.get(f.name, f.name)) for f in table.schema)
            with pq.ParquetWriter(part, schema) as steps:
                for batch in table.to_batches(batch_readahead=1, fragment_readahead=1):
                    steps.write_batch(pa.record_batch(batch.columns, schema=schema))
        elif found := [at for at, row in enumerate(rows) if VIDEO.format(**row) == name]:
            with part.open("wb") as video:
                shutil.copyfileobj(table.take_blobs("video_bytes", indices=found)[-1], video)
        else:
            return path
    return part.rename(path)
