"""Checks every checksum of a store, and says where the damage is."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from diskreplay._native.checksums import check_ids
from diskreplay.common.types import Array
from diskreplay.errors import CorruptStoreError
from diskreplay.storage import checkpoints
from diskreplay.storage.chunk import Chunk
from diskreplay.storage.extents import ExtentTable, intact
from diskreplay.storage.reader import Reader
from diskreplay.storage.state import CheckpointRef, Contents, Extent, State, clip, runs
from diskreplay.storage.statefile import read_state_file

_STEP_ROWS = 1 << 16
_LISTED = 10


def _listed(items: list[str], separator: str) -> str:
    rest = f"{separator}and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return separator.join(items[:_LISTED]) + rest


def row_faults(
    chunks: Mapping[int, Chunk],
    extents: Iterable[Extent],
    advance: Callable[[int], object] = lambda rows: None,
) -> Iterator[str]:
    """A line for each extent that has damaged rows. `advance` is told of each piece checked."""
    for extent in extents:
        chunk, damaged = chunks[extent.chunk], []
        for start in range(extent.first, extent.first + extent.rows, _STEP_ROWS):
            (piece,) = clip([extent], start, start + _STEP_ROWS)
            damaged += runs((start + np.flatnonzero(~intact(chunk, piece))).tolist())
            advance(piece.rows)
        if damaged:
            ids = [str(low) if low == high else f"{low} to {high}" for low, high in damaged]
            yield f"{chunk.path} has damaged rows, ids {_listed(ids, ', ')}"


def verify_rows(table: ExtentTable, ids: Array) -> None:
    """Raise `CorruptStoreError` if any of these rows does not match its checksum."""
    good = check_ids(table.array, table.state.schema["record"][1], ids)
    damaged = runs(ids[~good].tolist())[: _LISTED + 1]
    extents = (extent for low, high in damaged for extent in table.clip(low, high + 1))
    raise_faults(row_faults(table.chunks, extents))


def metadata_faults(chunks: Iterable[Chunk]) -> Iterator[str]:
    for chunk in chunks:
        if not chunk.metadata_is_intact():
            yield f"{chunk.path} has damaged HDF5 metadata"


def _checkpoint_faults(
    reader: Reader, state: State, ref: CheckpointRef, seen: set[Extent]
) -> list[str]:
    contents: Contents = checkpoints.read(reader.folder, state, ref)[0]
    checkpoints.read_priorities(reader.folder, contents)
    extents = [extent for extent in contents.extents if extent not in seen]
    seen.update(extents)
    chunks = reader.open_chunks(state, extents)
    ExtentTable.build(state, contents.metadata, extents, chunks)
    revisions = checkpoints.read_revisions(reader.folder, state, contents).faults()
    return [*row_faults(chunks, extents), *metadata_faults(chunks.values()), *revisions]


def raise_faults(faults: Iterable[str]) -> None:
    if lines := list(dict.fromkeys(faults)):
        raise CorruptStoreError(_listed(lines, "; "))


def verify(folder_reader: Reader, advance: Callable[[int], object] = lambda rows: None) -> None:
    """Raise `CorruptStoreError` if any row, revision, checkpoint or saved priority is damaged."""
    uuid = folder_reader.latest().table.state.uuid
    # Afresh, since a file may have been deleted or cut short under the maps that are open.
    reader = Reader(folder_reader.folder)
    table, first, end = reader.latest()
    state, extents = table.state, table.clip(first, end)
    if state.uuid != uuid:
        raise CorruptStoreError(f"{reader.folder} was replaced by another store; reopen it")
    faults = [*row_faults(table.chunks, extents, advance), *metadata_faults(table.chunks.values())]
    faults += _lost_tail(folder_reader, reader)
    faults += table.log.faults() if table.log else []
    seen = set(extents)
    for ref in [None, *state.checkpoints]:
        try:
            if ref is None:
                checkpoints.read_priorities(reader.folder, state.contents)
            else:
                found = _checkpoint_faults(reader, state, ref, seen)
                faults += [f"{fault} (checkpoint {ref.name!r})" for fault in found]
        except CorruptStoreError as error:
            # A live writer may have let go of the file since the state was read.
            needed = ref.file if ref else state.contents.priorities
            if needed in read_state_file(reader.folder).state.blobs():
                faults.append(str(error))
    raise_faults(faults)


def _lost_tail(old: Reader, fresh: Reader) -> Iterator[str]:
    """Damage to rows not yet committed, which a fresh reader takes for a loss of power."""
    table, _, end = old.current
    committed = fresh.current.table.state
    yield from row_faults(table.chunks, table.clip(committed.contents.end, end))
    yield from table.log.faults(committed.log) if table.log else ()
