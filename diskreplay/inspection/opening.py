"""Opens what the user named, be it a store, an open buffer or a dataset, as a store."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from diskreplay.storage.reader import Reader, holds_store

if TYPE_CHECKING:
    from diskreplay.buffer import ReplayBuffer
    from diskreplay.snapshot import Snapshot

Inspected: TypeAlias = "str | os.PathLike[str] | ReplayBuffer"


def path_of(source: Inspected) -> Path:
    return Path(source).expanduser() if isinstance(source, str | os.PathLike) else source.path


@contextmanager
def store_at(source: Inspected, progress: bool, compact: bool = False) -> Iterator[Path]:
    """The store's own folder, or a temporary store with the rows of a dataset.

    With `compact`, video is encoded again, since its exact frames could fill the disk.
    """
    path = path_of(source)
    if not path.is_file() and holds_store(path):
        yield path
        return
    from diskreplay.datasets.importing import import_dataset
    from diskreplay.datasets.planning import COMPACT

    with tempfile.TemporaryDirectory(prefix="diskreplay-") as scratch:
        folder, compress = Path(scratch) / "store", COMPACT if compact else True
        import_dataset(path, folder, compress=compress, progress=progress, output="numpy").close()
        yield folder


@contextmanager
def snapshot_of(source: Inspected, progress: bool) -> Iterator["Snapshot"]:
    from diskreplay.snapshot import Snapshot
    from diskreplay.store import Store

    with store_at(source, progress) as folder:
        yield Snapshot(Store(Reader(folder.resolve()), None, "numpy"), progress=progress)
