"""Checkpoints: copies of a state's contents, which pin the chunks that they refer to."""

import json
import uuid
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from diskreplay.errors import CorruptStoreError, NoCheckpointError
from diskreplay.storage import sealed
from diskreplay.storage.blobs import read_blob
from diskreplay.storage.log import Log, Replay, open_files
from diskreplay.storage.state import Contents, Pin, State, runs
from diskreplay.storage.statefile import MAX_STATE_BYTES
from diskreplay.storage.table import Table

if TYPE_CHECKING:
    from diskreplay.storage.writer import Writer

UNNAMED_KEPT = 3
_MAX_NAME = 255


def find(state: State, name: str) -> Pin:
    for pin in state.checkpoints:
        if pin.name == name:
            return pin
    raise NoCheckpointError(
        f"there is no checkpoint {name!r}; the store has {[pin.name for pin in state.checkpoints]}."
        f" Only the last {UNNAMED_KEPT} unnamed checkpoints are kept: to keep one, give it a "
        "name, as in checkpoint('best') or state_dict('best')"
    )


def read(folder: Path, state: State, pin: Pin) -> tuple[Contents, int]:
    """A checkpoint's contents, and the state of the sampling generator."""
    text = read_blob(folder, pin.file, MAX_STATE_BYTES)
    with sealed.parsing(folder / pin.file):
        document = json.loads(text)
        contents = Contents.parse(document, state.cursor)
        return contents, sealed.whole(document["generator"], 0, (1 << 64) - 1)


def read_priorities(folder: Path, contents: Contents) -> bytes | None:
    """As version 1.0 saved them."""
    # They may date from before some rows were evicted, but never cover more ids than were given.
    limit = 8 * (1 + contents.end)
    return read_blob(folder, contents.priorities, limit) if contents.priorities else None


def read_revisions(folder: Path, state: State, contents: Contents) -> Log:
    spans = contents.revised.spans if contents.revised else ()
    try:
        return Log(spans, 0, open_files(folder, state.uuid, spans, {}), Replay(contents.first))
    except FileNotFoundError as error:
        raise CorruptStoreError(f"{error.filename} is missing") from None


def create(writer: "Writer", name: str | None, generator: int) -> Pin:
    """Commit with a new checkpoint, which replaces any of the same name."""
    if name is not None and not (isinstance(name, str) and 0 < len(name) <= _MAX_NAME):
        raise ValueError(f"a checkpoint's name is a string of 1 to {_MAX_NAME} characters")

    def pinned(state: State) -> State:
        contents = state.contents
        text = sealed.encode(contents.plain() | {"generator": generator})
        pin = Pin(
            name or f"auto-{contents.end}-{uuid.uuid4().hex[:8]}",
            name is not None,
            writer.add_blob("checkpoint", "json", text),
            contents.end - contents.first,
            runs(extent.chunk for extent in contents.extents),
            contents.priorities,
            tuple(sorted(contents.log_files())),
        )
        pins = [old for old in state.checkpoints if old.name != pin.name] + [pin]
        expired = [old for old in pins if not old.named][:-UNNAMED_KEPT]
        return replace(state, checkpoints=[old for old in pins if old not in expired])

    with writer.lock:
        writer.commit(pinned)
        return writer.reader.current.table.state.checkpoints[-1]


def delete(writer: "Writer", name: str) -> None:
    with writer.lock:
        pin = find(writer.reader.latest().table.state, name)
        writer.forget_failed_commit()
        writer.commit(
            lambda state: replace(state, checkpoints=[p for p in state.checkpoints if p != pin]),
            priorities=False,  # Deleting a checkpoint is how users make room on a full disk.
        )


def restore(writer: "Writer", name: str, *, keep_open: bool) -> int:
    """Return to a checkpoint. Gives the state of its sampling generator."""
    with writer.lock:
        reader = writer.reader
        state = reader.latest().table.state
        contents, generator = read(reader.folder, state, find(state, name))
        # A damaged checkpoint must fail here, while the present state is still whole.
        chunks = reader.open_chunks(state, contents.extents)
        Table.build(state, contents.notes, contents.extents, chunks)
        read_priorities(reader.folder, contents)
        log = read_revisions(reader.folder, state, contents)
        log.newest(), log.priorities(contents.end)
        if not keep_open:
            contents = replace(contents, notes=replace(contents.notes, open=[]))
        writer.edit(
            lambda state: replace(state, contents=contents, branch=state.branch + 1),
            priorities=False,
        )
        return generator
