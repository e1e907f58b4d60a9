"""Opens what the user named, be it a store, an open buffer or a dataset, as a store."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from diskreplay.common.urls import local_path
from diskreplay.errors import NoCheckpointError
from diskreplay.sampling.readable import ReadableStore
from diskreplay.store import Reference
from diskreplay.store.folders import holds_store, open_reader, reference_of, stores_within
from diskreplay.store.snapshot import Snapshot

if TYPE_CHECKING:
    from diskreplay.buffer import ReplayBuffer

_NAMED_STORES = 5


class Location(NamedTuple):
    """A store or a dataset, and the checkpoint to read a store at."""

    path: Path
    checkpoint: Reference | None = None

    @classmethod
    def of(cls, source: "Inspected | ReadableStore") -> "Location":
        if isinstance(source, Location):
            return source
        if isinstance(source, str | os.PathLike):
            return cls(local_path(source))
        store = source if isinstance(source, ReadableStore) else source.store
        return cls(store.folder, reference_of(store))

    @property
    def title(self) -> str:
        """As in `robot.replay`, or `robot.replay at v1`."""
        at = self.checkpoint
        at = at if at is None or isinstance(at, str) else at["checkpoint"]
        return self.path.resolve().name + ("" if at is None else f" at {at}")


Inspected: TypeAlias = "str | os.PathLike[str] | ReplayBuffer | Location"


@contextmanager
def store_at(source: Inspected, progress: bool, compact: bool = False) -> Iterator[Path]:
    """The store's own folder, or a temporary store with the rows of a dataset.

    With `compact`, video is encoded again, since its exact frames could fill the disk.
    """
    path, checkpoint = Location.of(source)
    if not path.is_file() and holds_store(path):
        yield path
        return
    if stores := stores_within(path):  # Their chunks would be taken for a dataset's HDF5 files.
        some = ", ".join(map(str, stores[:_NAMED_STORES])) + ", …" * (len(stores) > _NAMED_STORES)
        raise FileNotFoundError(errno.ENOENT, f"{path} is no store; name one of those in it", some)
    if checkpoint is not None:
        raise NoCheckpointError(f"{path} is no store, so it has no checkpoint {checkpoint!r}")
    from diskreplay.datasets.importing import import_dataset
    from diskreplay.datasets.planning import COMPACT

    with tempfile.TemporaryDirectory(prefix="diskreplay-") as scratch:
        folder, compress = Path(scratch) / "store", COMPACT if compact else True
        import_dataset(path, folder, compress=compress, progress=progress, output="numpy").close()
        yield folder


@contextmanager
def snapshot_of(
    source: Inspected, progress: bool, with_dropped: bool = False
) -> Iterator[Snapshot]:
    with store_at(source, progress) as folder:
        store = open_reader(folder.resolve(), Location.of(source).checkpoint)
        yield Snapshot(store, progress=progress, with_dropped=with_dropped)


def open_for_writing(folder: Path) -> "ReplayBuffer":
    """Unlike `ReplayBuffer(folder)`, it raises where there is no store."""
    from diskreplay.buffer import ReplayBuffer  # Slow to import, and only edits need it.

    open_reader(folder, check_tail=False)
    return ReplayBuffer(folder, output="numpy")
