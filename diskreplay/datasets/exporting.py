"""`export_dataset`."""

import os
import warnings
from collections.abc import Collection
from importlib import import_module

from diskreplay.common.progress import progress_bar
from diskreplay.common.urls import local_path
from diskreplay.copying import Sourced, source_of
from diskreplay.datasets.checks import needing
from diskreplay.datasets.writers.export import Export
from diskreplay.errors import DatasetError
from diskreplay.store.atomic import staged

WRITERS = {name: name for name in ("lerobot", "minari", "parquet", "robomimic", "zarr")}
WRITERS |= {"d4rl": "flat", "npz": "flat"}
"""By format, the module of `writers` that has `write_<format>`."""


def export_dataset(
    buffer: Sourced,
    target: str | os.PathLike[str],
    *,
    format: str,
    skip: Collection[str] = (),
    derive_next_obs: bool = False,
    fps: float | None = None,
    progress: bool = True,
) -> None:
    """Write a store in another library's format, in bounded memory.

    Episodes are written whole, ordered by their first row. One that is open, or ended with no
    flag, is marked truncated; the labels `complete` and `ending` say which are incomplete.
    Whatever is changed or assumed is given as a warning.

    Args:
        buffer: A store, its path, or a view from its `where`, `split` or `map`.
        target: The file or folder to make. It appears whole or not at all.
        format: "parquet", "lerobot", "zarr", "minari", "robomimic", "d4rl" or "npz".
        skip: Fields or labels to leave out, with their nested fields and `next_` twins.
        derive_next_obs: If the store has no `next_obs`, which Minari needs, take it from each
            following row, as `transitions()` does. A terminated episode repeats its last
            observation, and any other loses its last step.
        fps: Steps a second, which LeRobot needs and the others keep. By default it is the
            store's `attrs["fps"]`.
        progress: Draw a progress bar, if stderr is a terminal.

    Raises:
        DatasetError: There are no rows, or the format cannot hold what the store has, needs what
            it lacks, or needs an extra that is not installed.
        CorruptStoreError: A row fails its checksum.
        TypeError: `buffer` is a mix, or a view whose items are not single rows.
        FileExistsError: `target` exists.
    """
    target = local_path(target)
    if format not in WRITERS:
        raise DatasetError(f"format {format!r} is unknown; choose from {list(WRITERS)}")
    if fps is not None and not 0 < fps < float("inf"):
        raise DatasetError(f"fps must be a number above 0, not {fps!r}")
    with needing("tables" if format == "parquet" else format):
        writer = import_module(f"diskreplay.datasets.writers.{WRITERS[format]}")
    source = source_of(buffer)
    with staged(target) as draft:
        export = Export(source, target, format, skip, derive_next_obs, fps)
        with progress_bar("Exporting", export.rows, progress) as export.advance:
            getattr(writer, f"write_{format}")(export, draft)
        for note in export.notes:
            warnings.warn(f"{target.name}: {note}", stacklevel=2)
