"""`info`: a quick summary of a store, a dataset or a pushed copy."""

from pathlib import Path
from typing import Any

from diskreplay.common.urls import is_url
from diskreplay.inspection.opening import Inspected, Location, store_at
from diskreplay.store import overview


def info(source: Inspected, *, progress: bool = False) -> dict[str, Any]:
    """A summary of a store. It reads only a few rows, so it is quick at any size.

    Args:
        source: A store's folder, an open buffer, a dataset that `import_dataset` reads, or the URL
            of a pushed copy. Of that only the state is fetched, so `episodes`, `raw_bytes` and
            `writer` are `None`; if any episode was dropped, so is `dropped_rows`, and `rows`
            counts those too.
        progress: Whether to draw a bar, if stderr is a terminal.

    Returns:
        `path`, `version` (`None` for a dataset), `rows`, `dropped_rows`, `first_id`, `capacity`,
        `episodes` and `attrs`; `fields`, with each one's `dtype`, `shape`, `compress` and
        `raw_bytes`; `bytes` on disk, and `raw_bytes`, which the values would take as plain arrays
        (estimated from a sample where sizes vary); `writer`, whether one is alive; `checkpoints`,
        with each one's `name`, `version`, `rows` and the `bytes` that it keeps beyond the current
        rows; and `checkpoint_bytes`, which deleting all would free.

    Raises:
        CorruptStoreError: One of the store's files is damaged or missing.
    """
    if isinstance(source, str) and is_url(source.strip()):
        from diskreplay.mirror.transfer import read_copy

        return overview.of_copy(*read_copy(source))
    with store_at(source, progress, compact=True) as folder:
        return describe(folder, Location.of(source))


def describe(folder: Path, named: Location) -> dict[str, Any]:
    """`named` is what the user gave: the folder itself, or the dataset that it was made from."""
    found = overview.of_store(folder, named.checkpoint)
    if named.path.resolve() == folder.resolve():
        return found
    for field in found["fields"].values():
        field["compress"] = False  # It is the temporary store that is compressed.
    files = (file for file in (named.path, *named.path.rglob("*")) if file.is_file())
    size = sum(file.stat().st_size for file in files)
    return found | {"path": str(named.path), "version": None, "bytes": size}
