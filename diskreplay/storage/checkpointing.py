"""Makes, deletes and returns to checkpoints. Each is one commit of the writer."""

from dataclasses import replace

from diskreplay.storage import edits, versions
from diskreplay.storage.checkpoints import (
    UNNAMED_KEPT,
    Reference,
    find,
    kept_before,
    listed,
    read,
    read_priorities,
    read_revisions,
    ref_of,
    text_of,
    with_version,
)
from diskreplay.storage.extents import ExtentTable
from diskreplay.storage.state import CheckpointRef, State
from diskreplay.storage.writer import Writer

_MAX_NAME = 255


def _new_ref(writer: Writer, state: State, name: str | None, generator: int) -> CheckpointRef:
    file = writer.add_blob("checkpoint", "json", text_of(state.contents, generator))
    return ref_of(state, name, file)


def create(writer: Writer, name: str | None, generator: int) -> CheckpointRef:
    """Commit with a new checkpoint, which replaces any of the same name."""
    if name is not None and not (isinstance(name, str) and 0 < len(name) <= _MAX_NAME):
        raise ValueError(f"a checkpoint's name is a string of 1 to {_MAX_NAME} characters")
    name = name and str.__str__(name)  # The text of an enum's member, which saves as plain data.

    def with_checkpoint(state: State) -> State:
        ref = _new_ref(writer, state, name, generator)
        refs = [old for old in state.checkpoints if old.name != ref.name] + [ref]
        unnamed = [old for old in refs if not old.named and old.added is None]
        # Only in a ring does a checkpoint keep rows on the disk.
        expired = unnamed[:-UNNAMED_KEPT] if state.contents.capacity else []
        return replace(state, checkpoints=[old for old in refs if old not in expired])

    with writer.lock:
        writer.commit(with_checkpoint)
        return writer.reader.current.table.state.checkpoints[-1]


def delete(writer: Writer, name: str) -> None:
    with writer.lock:
        table, _, end = writer.reader.latest()
        ref = find(table.state, name, end)
        writer.forget_failed_commit()
        writer.commit(
            lambda state: replace(state, checkpoints=[p for p in state.checkpoints if p != ref]),
            priorities=False,  # Deleting a checkpoint is how users make room on a full disk.
        )


def restore(
    writer: Writer, wanted: Reference, generator: int, *, pause: bool
) -> tuple[int, str | None]:
    """Return to a checkpoint, and keep the present contents as one unless another holds them.

    Gives the checkpoint's state of the sampling generator, and the name of any that was made.
    """
    with writer.lock:
        reader = writer.reader
        table, _, end = present = reader.latest()
        state = table.state
        contents, restored_generator = read(reader.folder, state, find(state, wanted, end))
        # A damaged checkpoint must fail here, while the present state is still whole.
        chunks = reader.open_chunks(state, contents.extents)
        ExtentTable.build(state, contents.metadata, contents.extents, chunks)
        read_priorities(reader.folder, contents)
        log = read_revisions(reader.folder, state, contents)
        log.newest(), log.priorities(contents.end)
        version = versions.of_rows(present)
        refs = [with_version(reader.folder, state, ref) for ref in listed(present)]
        holders = [ref for ref in refs if ref.version == version]
        # What an earlier restore kept may be about to expire, and so is kept anew.
        keeps = version != versions.of_state(replace(state, contents=contents)) and all(
            ref.added is not None for ref in holders
        )
        if keeps:
            writer.commit()  # The next commit syncs only the files of the restored contents.

        def restored(state: State) -> State:
            named = {ref.name: ref for ref in state.checkpoints}
            if keeps:
                ref = holders[0] if holders else _new_ref(writer, state, None, generator)
                ref = kept_before(ref, state)
                named[ref.name] = ref
            state = edits.rewind(replace(state, checkpoints=[*named.values()]), contents)
            return edits.pause(state) if pause else state

        writer.edit(restored, priorities=False)
        is_new = keeps and not holders
        return restored_generator, listed(reader.current)[-1].name if is_new else None
