"""How two copies of one store tell whether one has all that the other has.

Each writer takes a random name, and records in the state how far the one before it had got. A copy
records the same of the store that it was made from.
"""

import secrets
from dataclasses import replace

from diskreplay.storage import checksummed_json, edits
from diskreplay.storage.chunkwriter import recovered_cursor
from diskreplay.storage.reader import Reader
from diskreplay.storage.state import CheckpointRef, Stamp, State

MAX_STAMPS = 1000
_WRITER_SKIP, _COPY_SKIP = 1 << 14, 1 << 16


def settled(reader: Reader) -> State:
    """What a commit would record now, with the last writer's work added to the history."""
    table, _, end = row_range = reader.current
    metadata = replace(table.metadata, end=end, open=list(table.open_episodes(end).items()))
    state = replace(table.state, cursor=recovered_cursor(table, end))
    state = edits.with_rows(state, row_range, metadata)
    if state.history and not state.writer:
        return state
    chunk, slot, _ = state.cursor
    newest = table.chunks[chunk].headers["check"][slot - 1 : slot].tolist() if chunk else None
    held = replace(state.contents, metadata=replace(metadata, open=[])).plain()
    # Without what opening and closing change. Nor the tokens or an unused `cut`: the digests in
    # the histories of 1.1's stores and copies lack them, and must still match.
    del held["interrupted"], held["paused"], held["tokens"]
    held.pop("evicted", None)  # It follows from the rest.
    if not metadata.cut:
        del held["notes"]["cut"]
    shown = CheckpointRef._fields.index("version")
    refs = [ref[:shown] for ref in state.checkpoints if not ref.is_pulled]
    digest = checksummed_json.digest([held, state.schema, refs, state.cursor, newest])
    stamp = Stamp(state.writer or digest, digest, reader.sequence, chunk, slot, state.log)
    return replace(state, writer="", history=(*state.history, stamp)[-MAX_STAMPS:])


def with_new_writer(state: State) -> State:
    """With a generation of its own, so that no two copies that go on apart write the same row.

    The step is small: without a state, salvage tells newer rows by their generation.
    """
    state = state.in_next_generation(secrets.randbelow(_WRITER_SKIP))
    return replace(state, writer=secrets.token_hex(6))


def for_copy(state: State) -> State:
    """Give the state an unused generation, so that later rows in the copied files do not count."""
    return state.in_next_generation(_COPY_SKIP + secrets.randbelow(_COPY_SKIP))


def shared(state: State, other: State) -> Stamp | None:
    """If `state` has all that `other` has, the stamp up to which their files are the same.

    Both are `settled`. A writer of `other` that changed nothing does not count.
    """
    known = {stamp.writer: stamp for stamp in state.history if state.uuid == other.uuid}
    for stamp in reversed(other.history):
        if stamp.digest != other.history[-1].digest:
            break
        if (own := known.get(stamp.writer)) and own.covers(stamp):
            return stamp
    return None
