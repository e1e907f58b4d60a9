"""Opens what the user named, be it a store, an open buffer or a dataset, as a store."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from diskreplay.common.urls import local_path
from diskreplay.errors import CorruptStoreError, NoCheckpointError
from diskreplay.storage import checkpoints
from diskreplay.storage.reader import Reader, holds_store
from diskreplay.storage.statefile import STATE_FILE, read_state_file

if TYPE_CHECKING:
    from diskreplay.buffer import ReplayBuffer
    from diskreplay.store.snapshot import Snapshot

_NAMED_STORES = 5


class Source(NamedTuple):
    """A store or a dataset, and the checkpoint to read a store at."""

    path: Path
    checkpoint: checkpoints.Reference | None = None


Inspected: TypeAlias = "str | os.PathLike[str] | ReplayBuffer | Source"


def source_of(source: Inspected) -> Source:
    if isinstance(source, str | os.PathLike):
        return Source(local_path(source))
    return source if isinstance(source, Source) else read_by(source.store.reader)


def title_of(source: Source) -> str:
    """As in `robot.replay`, or `robot.replay at v1`."""
    at = source.checkpoint
    at = at if at is None or isinstance(at, str) else at["checkpoint"]
    return source.path.resolve().name + ("" if at is None else f" at {at}")


def read_by(reader: Reader) -> Source:
    """With it, no later checkpoint of the same name passes for the reader's."""
    state, ref = reader.current.table.state, reader.checkpoint
    return Source(reader.folder, ref and checkpoints.reference(state, ref))


@contextmanager
def store_at(source: Inspected, progress: bool, compact: bool = False) -> Iterator[Path]:
    """The store's own folder, or a temporary store with the rows of a dataset.

    With `compact`, video is encoded again, since its exact frames could fill the disk.
    """
    path, checkpoint = source_of(source)
    if not path.is_file() and holds_store(path):
        yield path
        return
    _refuse_stores_within(path)
    if checkpoint is not None:
        raise NoCheckpointError(f"{path} is no store, so it has no checkpoint {checkpoint!r}")
    from diskreplay.datasets.importing import import_dataset
    from diskreplay.datasets.planning import COMPACT

    with tempfile.TemporaryDirectory(prefix="diskreplay-") as scratch:
        folder, compress = Path(scratch) / "store", COMPACT if compact else True
        import_dataset(path, folder, compress=compress, progress=progress, output="numpy").close()
        yield folder


def _refuse_stores_within(path: Path) -> None:
    """Their chunks would be taken for a dataset's HDF5 files."""
    stores = []
    for file in sorted(path.rglob(STATE_FILE)):
        with suppress(CorruptStoreError, OSError):  # A dataset may have a `state` of its own.
            read_state_file(file.parent)
            stores.append(str(file.parent))
    if stores:
        some = ", ".join(stores[:_NAMED_STORES]) + ", …" * (len(stores) > _NAMED_STORES)
        raise FileNotFoundError(errno.ENOENT, f"{path} is no store; name one of those in it", some)


@contextmanager
def snapshot_of(source: Inspected, progress: bool) -> Iterator["Snapshot"]:
    from diskreplay.store.snapshot import Snapshot
    from diskreplay.store.store import Store

    with store_at(source, progress) as folder:
        reader = Reader(folder.resolve(), checkpoint=source_of(source).checkpoint)
        yield Snapshot(Store(reader, None, "numpy"), progress=progress)
