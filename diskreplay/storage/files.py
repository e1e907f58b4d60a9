"""Which files of a folder are the store's, and which of those a state needs."""

from pathlib import Path

from diskreplay.storage.checksummed_json import whole
from diskreplay.storage.chunk import chunk_number, chunk_path
from diskreplay.storage.entries import FILE_SHIFT, log_number, log_path
from diskreplay.storage.state import BLOB_NAME, Stamp, State

_MAX_PINNED = 1 << 24


def is_ours(name: str) -> bool:
    """Whether a store may have a file of this name. Users keep their own files beside those."""
    return (chunk_number(name), log_number(name)) != (None, None) or bool(BLOB_NAME.fullmatch(name))


def chunks_in_use(state: State) -> set[int]:
    return {state.cursor.chunk, *(extent.chunk for extent in state.contents.extents)} - {0}


def needed(state: State) -> set[str]:
    """The names of all that a state and its checkpoints refer to."""
    refs, here = state.checkpoints, Path()
    runs = {range(low, high + 1) for ref in refs for low, high in ref.chunks}
    whole(sum(map(len, runs)), 0, _MAX_PINNED)
    chunks = [chunk_path(here, number) for number in chunks_in_use(state).union(*runs)]
    logs = state.contents.log_files().union(*(ref.revisions for ref in refs))
    return state.blobs() | {path.name for path in (*chunks, *(log_path(here, n) for n in logs))}


def growing(stamp: Stamp) -> set[str]:
    """The files that were still being filled at that moment. No other changes once it is there."""
    return {chunk_path(Path(), stamp.chunk).name, log_path(Path(), stamp.log >> FILE_SHIFT).name}
