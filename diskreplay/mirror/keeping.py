"""What a pull keeps of a folder whose source has gone back to a checkpoint since.

A restore keeps what it discards, and that checkpoint comes with the pull. Where it does not, the
pull makes one, which is the folder's own: later pulls leave it there.
"""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from diskreplay.common.types import MAX_IDS
from diskreplay.errors import DiskReplayError
from diskreplay.mirror.source import PART, Source, digest_of
from diskreplay.storage import checkpoints, system
from diskreplay.storage.blobs import blob_name
from diskreplay.storage.chunk import Chunk, chunk_path
from diskreplay.storage.entries import FILE_SHIFT, OFFSET, REVISIONS, log_path
from diskreplay.storage.state import PULLED, CheckpointRef, Contents, State, clip


def _goes_back(old: State, new: State) -> bool:
    """Whether a restore has discarded what eviction would not have taken by now."""
    restored = new.rewind_count - old.rewind_count > new.pops - old.pops
    is_evicted = new.added - old.added >= (new.contents.capacity or MAX_IDS)
    return restored and not is_evicted and not _follows(new.contents, old.contents)


def _follows(later: Contents, old: Contents, *, was_kept: bool = False) -> bool:
    """Whether `later` came of `old` by adding to it. No place in a file is ever used twice."""
    if old.first == old.end:
        return True
    newest = old.end - 1, old.end
    if clip(later.extents, *newest) != clip(old.extents, *newest):
        return False
    if old.revised and later.tokens.revisions != old.tokens.revisions:
        stops = [span.stop for span in old.revised.spans if span.holds & REVISIONS]
        spans = later.revised.spans if later.revised else ()
        if stops and not any(span.start < stops[-1] <= span.stop for span in spans):
            return False
    is_alike = later.metadata.digest == old.metadata.digest
    is_alike &= later.field_changes == old.field_changes
    return was_kept or later.end > old.end or is_alike


def _own(old: State, new: State) -> list[CheckpointRef]:
    names = {ref.name for ref in new.checkpoints}
    refs = [ref for ref in old.checkpoints if ref.is_pulled and ref.name not in names]
    return replace(new, checkpoints=refs).unexpired(new.contents.end)


def check_files(folder: Path, old: State, source: Source) -> None:
    """Raise if the source's copy of a file lacks rows that a checkpoint here needs.

    That happens only by way of a third copy, made before this folder added those rows.
    """
    kept = [checkpoints.read(folder, old, ref)[0] for ref in _own(old, source.state)]
    for contents in kept + [old.contents] * _goes_back(old, source.state):
        for path, start, stop in _ends(folder, contents, source):
            with system.opened(path) as descriptor:
                for at in range(start - start % PART, stop, PART):
                    own, end = os.pread(descriptor, PART, at), slice(max(start - at, 0), stop - at)
                    if digest_of(own) == source.digest(path.name, at):
                        continue
                    if own[end] != source.read(path.name, at)[end]:
                        raise DiskReplayError(
                            f"{folder} holds rows that a restore has discarded from {source.name}, "
                            "and cannot hold both; it is left as it is, so pull into a new folder"
                        )


def _ends(folder: Path, contents: Contents, source: Source) -> Iterator[tuple[Path, int, int]]:
    """Where the last bytes that count lie, in each file that both sides have."""
    shared = source.sizes.keys() & os.listdir(folder)
    for number, slot, _, rows in {extent.chunk: extent for extent in contents.extents}.values():
        if chunk_path(folder, number).name in shared:
            chunk = Chunk(folder, number)
            stop = chunk.rows_offset + (slot + rows) * chunk.record_size
            yield chunk.path, stop - chunk.record_size, stop
    spans = contents.revised.spans if contents.revised else ()
    for number, span in {span.start >> FILE_SHIFT: span for span in spans}.items():
        if (path := log_path(folder, number)).name in shared:
            yield path, span.start & OFFSET, span.stop & OFFSET


def keep(folder: Path, old: State, new: State) -> tuple[State, str | None]:
    """The state to write, and the checkpoint that holds what it discards, if it discards any.

    The files of both states are in the folder.
    """
    new = replace(new, checkpoints=_own(old, new) + new.checkpoints)
    if not _goes_back(old, new):
        return new, None
    for ref in new.checkpoints:
        contents = checkpoints.read(folder, new, ref)[0]
        if _follows(contents, old.contents, was_kept=ref.added is not None):
            return new, ref.name
    text = checkpoints.text_of(old.contents, 0)
    file = blob_name("checkpoint", "json", text)
    system.create_file(folder / file, len(text), [(0, text)])
    ref = checkpoints.kept_before(checkpoints.ref_of(old, None, file), new)
    ref = ref._replace(name=PULLED + ref.version)
    return replace(new, checkpoints=[*new.checkpoints, ref]), ref.name
