"""What can be asked of a store's folder without opening it for writing."""

from collections.abc import Callable
from pathlib import Path

from diskreplay.errors import CorruptStoreError
from diskreplay.sampling.readable import ReadableStore
from diskreplay.storage import checkpoints, verify, versions
from diskreplay.storage.lock import has_writer as has_writer
from diskreplay.storage.reader import Reader
from diskreplay.storage.reader import holds_store as holds_store
from diskreplay.storage.statefile import STATE_FILE, read_state_file


def open_reader(
    folder: Path, checkpoint: checkpoints.Reference | None = None, *, check_tail: bool = True
) -> ReadableStore:
    """Its batches are NumPy arrays. Without `check_tail`, uncommitted rows are not verified."""
    return ReadableStore(
        Reader(folder, check_tail=check_tail, checkpoint=checkpoint), None, "numpy"
    )


def uuid_of(folder: Path) -> str | None:
    """The UUID, which a store shares with its copies. `None` if no store can be read there."""
    try:
        return read_state_file(folder).state.uuid if (folder / STATE_FILE).is_file() else None
    except (OSError, CorruptStoreError):
        return None


def stores_within(path: Path) -> list[Path]:
    return [file.parent for file in sorted(path.rglob(STATE_FILE)) if uuid_of(file.parent)]


def version_of(store: ReadableStore) -> str:
    return versions.of_rows(store.latest())


def checkpoint_names(store: ReadableStore) -> list[str]:
    return [ref.name for ref in checkpoints.listed(store.latest())]


def require_checkpoint(store: ReadableStore, name: str) -> None:
    """Raise `NoCheckpointError` if there is none of this name."""
    table, _, end = store.latest()
    checkpoints.find(table.state, name, end)


def reference_of(store: ReadableStore) -> checkpoints.Reference | None:
    """The checkpoint at which it was opened, told apart from a later one of the same name."""
    ref = store.reader.checkpoint
    return ref and checkpoints.reference(store.reader.current.table.state, ref)


def verify_store(store: ReadableStore, advance: Callable[[int], object] = int) -> None:
    """Check every checksum. `advance` is given the number of rows in each piece that is done."""
    verify.verify(store.reader, advance)


def verify_checkpoint(store: ReadableStore, advance: Callable[[int], object]) -> None:
    """`verify_store` for only the rows and revisions of the checkpoint at which it was opened."""
    table, first, end = store.latest()
    rows = verify.row_faults(table.chunks, table.clip(first, end), advance)
    revisions = table.log.faults() if table.log else []
    verify.raise_faults([*rows, *verify.metadata_faults(table.chunks.values()), *revisions])
