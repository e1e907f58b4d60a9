"""Checkpoints: copies of a state's contents, which keep the chunks that they refer to."""

import json
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from diskreplay.errors import CorruptStoreError, NoCheckpointError
from diskreplay.storage import checksummed_json, versions
from diskreplay.storage.blobs import read_blob
from diskreplay.storage.extents import RowRange
from diskreplay.storage.log import Log, Replay, open_files
from diskreplay.storage.state import CheckpointRef, Contents, State, runs
from diskreplay.storage.statefile import MAX_STATE_BYTES

UNNAMED_KEPT = 3
_LISTED = 20
Reference = str | Mapping[str, Any]
"""A checkpoint's name, or its `state_dict`."""


def listed(row_range: RowRange) -> list[CheckpointRef]:
    """A store's checkpoints, oldest first, without those that the next commit will drop."""
    return row_range.table.state.unexpired(row_range.end)


def reference(state: State, ref: CheckpointRef) -> dict[str, Any]:
    """The checkpoint's `state_dict`. It names the file too, since a name can be used again."""
    return {"store": state.uuid, "checkpoint": ref.name, "file": ref.file}


def find(state: State, wanted: Reference, end: int | None = None) -> CheckpointRef:
    """Give `end` if rows were added since the state: they may have expired a checkpoint."""
    refs = state.unexpired(state.contents.end if end is None else end)
    if isinstance(wanted, Mapping) and wanted.keys() >= {"store", "checkpoint", "file"}:
        name = wanted["checkpoint"]
        if wanted["store"] != state.uuid:
            raise NoCheckpointError(f"the checkpoint {name!r} is of another store")
    elif isinstance(wanted, str):
        name = wanted
    else:
        raise TypeError(
            f"a checkpoint is given by its name or by the buffer's state_dict, got {wanted!r:.60}"
        )
    for ref in refs:
        if ref.name == name:
            if not isinstance(wanted, str) and wanted["file"] != ref.file:
                raise NoCheckpointError(
                    f"the checkpoint {name!r} was replaced by a later one of that name; to keep "
                    "one, give it a name of its own"
                )
            return ref
    names = [ref.name for ref in refs[-_LISTED:]]
    has = f"the last of its {len(refs)} are" if len(refs) > _LISTED else "the store has"
    expiry = (
        f". A ring keeps only the last {UNNAMED_KEPT} unnamed ones: to keep one, give it a name, "
        "as in checkpoint('best') or state_dict('best')"
    )
    raise NoCheckpointError(
        f"there is no checkpoint {name!r}; {has} {names}{expiry * bool(state.contents.capacity)}"
    )


def read(folder: Path, state: State, ref: CheckpointRef) -> tuple[Contents, int]:
    """A checkpoint's contents, and the state of the sampling generator."""
    text = read_blob(folder, ref.file, MAX_STATE_BYTES)
    with checksummed_json.parsing(folder / ref.file):
        document = json.loads(text)
        contents = Contents.parse(document, state.cursor)
        return contents, checksummed_json.whole(document["generator"], 0, (1 << 64) - 1)


def with_version(folder: Path, state: State, ref: CheckpointRef) -> CheckpointRef:
    """Fill in the version of a checkpoint that 1.0 or 1.1 made, from its file."""
    if not ref.version:
        with suppress(CorruptStoreError):  # It then holds nothing, but can still be deleted.
            contents = read(folder, state, ref)[0]
            return ref._replace(version=versions.of_state(replace(state, contents=contents)))
    return ref


def read_priorities(folder: Path, contents: Contents) -> bytes | None:
    """The file of priorities, which only stores of 1.0 have."""
    # They may date from before some rows were evicted, but never cover more ids than were given.
    limit = 8 * (1 + contents.end)
    return read_blob(folder, contents.priorities, limit) if contents.priorities else None


def read_revisions(folder: Path, state: State, contents: Contents) -> Log:
    spans = contents.revised.spans if contents.revised else ()
    try:
        files = open_files(folder, state.uuid, spans, {})
        return Log(spans, state.log, files, Replay(contents.first, contents.names))
    except FileNotFoundError as error:
        raise CorruptStoreError(f"{error.filename} is missing") from None


def ref_of(state: State, name: str | None, file: str) -> CheckpointRef:
    """How the state lists a checkpoint of its own contents, which are saved in `file`."""
    contents = state.contents
    return CheckpointRef(
        name or f"auto-{contents.end}-{secrets.token_hex(4)}",
        name is not None,
        file,
        contents.end - contents.first,
        runs(extent.chunk for extent in contents.extents),
        contents.priorities,
        tuple(sorted(contents.log_files())),
        versions.of_state(state),
    )


def kept_before(ref: CheckpointRef, state: State) -> CheckpointRef:
    """The `before-` checkpoint of contents about to be discarded. It expires as rows are added."""
    return ref._replace(name=f"before-{ref.version}", named=False, added=state.added)


def text_of(contents: Contents, generator: int) -> bytes:
    return checksummed_json.encode(contents.plain() | {"generator": generator})
