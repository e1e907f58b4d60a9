"""The sending side: a store at one moment, as files that are read in parts."""

import errno
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Protocol

from xxhash import xxh3_128

from diskreplay.common.progress import progress_bar
from diskreplay.common.threads import Pool
from diskreplay.errors import CorruptStoreError, DiskReplayError, OvertakenError
from diskreplay.storage import checkpoints, checksummed_json, files, history, system, verify
from diskreplay.storage.blobs import fits_name
from diskreplay.storage.chunk import Chunk
from diskreplay.storage.entries import FILE_SHIFT, log_number
from diskreplay.storage.extents import ExtentTable
from diskreplay.storage.log import Log
from diskreplay.storage.reader import Reader
from diskreplay.storage.state import Contents, Extent, State, clip
from diskreplay.storage.statefile import STATE_FILE, read_state_file

PART = 8 << 20
PROBE = ".probe-"
"""Starts the name of a file that is made, and deleted again, to try a target."""
_THREADS = 8


class Source(Protocol):
    """A `history.settled` state, and the sizes of the files that it needs."""

    name: str
    state: State
    sizes: dict[str, int]

    def verify(self, file: str) -> None: ...
    def read(self, file: str, start: int) -> bytes | memoryview: ...
    def digest(self, file: str, start: int) -> str: ...


def digest_of(part: bytes | memoryview) -> str:
    digest = xxh3_128()
    digest.update(part)  # Unlike the one-call form, this lets other threads run.
    return digest.hexdigest()


def no_parent(parent: str) -> FileNotFoundError:
    message = (
        "The folder or bucket that should hold the copy does not exist; mount its disk, correct "
        "its name, or make it"
    )
    return FileNotFoundError(errno.ENOENT, message, parent)


def needed(state: State, place: str | Path) -> set[str]:
    with checksummed_json.parsing(Path(place, STATE_FILE)):
        return files.needed(state)


class FolderSource:
    """It keeps all its files mapped, so the store's writer may go on, and delete them."""

    def __init__(self, folder: Path) -> None:
        reader = Reader(folder)
        self.name, self.state = str(folder), history.settled(reader)
        table = reader.current.table
        self._chunks: dict[str, Chunk] = {c.path.name: c for c in table.chunks.values()}
        self._extents: dict[int, set[Extent]] = defaultdict(set)
        self._logs = [table.log] if table.log else []
        try:
            for ref in self.state.checkpoints:
                self._open(reader, checkpoints.read(folder, self.state, ref)[0])
            maps = {f.path.name: f.map for log in self._logs for f in log.files.values()}
            maps |= {name: chunk.map for name, chunk in self._chunks.items()}
            self._maps = {
                name: maps.get(name) or _map(folder / name) for name in needed(self.state, folder)
            }
        except CorruptStoreError:
            if read_state_file(folder).state == table.state:
                raise
            raise OvertakenError(f"{folder} changes too fast to be copied") from None
        for extent in self.state.contents.extents:
            self._extents[extent.chunk].add(extent)
        self.sizes = {name: each.size for name, each in sorted(self._maps.items())}

    def _open(self, reader: Reader, contents: Contents) -> None:
        known = {chunk.number: chunk for chunk in self._chunks.values()}
        new = reader.open_chunks(self.state, [e for e in contents.extents if e.chunk not in known])
        # Built only to check that the extents fit their chunks.
        ExtentTable.build(self.state, contents.metadata, contents.extents, known | new)
        self._chunks |= {chunk.path.name: chunk for chunk in new.values()}
        self._logs.append(checkpoints.read_revisions(reader.folder, self.state, contents))
        for extent in contents.extents:
            self._extents[extent.chunk].add(extent)

    def verify(self, file: str) -> None:
        """Raise `CorruptStoreError` if anything that counts in the file is damaged."""
        if chunk := self._chunks.get(file):
            rows = verify.row_faults({chunk.number: chunk}, _once(self._extents[chunk.number]))
            verify.raise_faults([*rows, *verify.metadata_faults([chunk])])
            chunk.map.read_ahead(True)
        elif number := log_number(file):
            for span, log in {s: each for each in self._logs for s in each.spans}.items():
                if span.start >> FILE_SHIFT == number:
                    verify.raise_faults(Log((span,), 0, log.files, log.replay).faults())
        elif not fits_name(file, self._maps[file].bytes().tobytes()):
            raise CorruptStoreError(f"{self.name}/{file} is damaged: its checksum does not match")

    def read(self, file: str, start: int) -> memoryview:
        return self._maps[file].bytes()[start : start + PART].data

    def digest(self, file: str, start: int) -> str:
        return digest_of(self.read(file, start))


def _map(path: Path) -> system.Map:
    try:
        with system.opened(path) as descriptor:
            return system.Map(descriptor, max(os.fstat(descriptor).st_size, 1))
    except FileNotFoundError:
        raise CorruptStoreError(f"{path} is missing") from None


def _once(extents: Iterable[Extent]) -> Iterable[Extent]:
    """The rows of one chunk's extents, of which the store and its checkpoints share most."""
    done = 0
    for extent in sorted(extents):
        start = extent.first + max(done - extent.slot, 0)
        yield from clip([extent], start, extent.first + extent.rows)
        done = max(done, extent.slot + extent.rows)


def lacking(source: Source, target: str, old: State, sizes: Mapping[str, int]) -> list[str]:
    """The files that may be absent or out of date in a copy with this state and these files.

    Raises:
        DiskReplayError: The copy holds something that the source does not.
    """
    if old.uuid != source.state.uuid:
        raise DiskReplayError(
            f"{target} holds another store than {source.name}, and is left as it is; choose "
            "another place, or delete one of the two"
        )
    if not (stamp := history.shared(source.state, old)):
        raise DiskReplayError(
            f"{target} holds rows or other changes that {source.name} does not have, and is left "
            "as it is; another job may have written to it. To go on from it, pull it into a new "
            "folder; to keep both, push to another place"
        )
    final = needed(old, target) - files.growing(stamp)
    for ref in (*old.checkpoints, *source.state.checkpoints):
        if ref.is_pulled:  # Its last files may have grown in another copy.
            chunk, log = ref.chunks[-1][1], max(ref.revisions, default=0) << FILE_SHIFT
            final -= files.growing(stamp._replace(chunk=chunk, log=log))
    return [n for n, size in source.sizes.items() if n not in final or sizes.get(n) != size]


def send_each(source: Source, names: list[str], send: Callable[[str], None], bar: bool) -> None:
    """Verify and send files, several at a time, so that checksums, transfers and syncs overlap."""
    total = sum(source.sizes[name] for name in names)
    with progress_bar("Copying", total, bar, in_bytes=True) as advance:

        def work(name: str) -> None:
            source.verify(name)
            send(name)
            advance(source.sizes[name])

        in_threads(work, names)


def in_threads(work: Callable[[str], None], names: list[str]) -> None:
    pool = Pool(_THREADS, "diskreplay-copy")
    try:
        list(pool.map(work, names))
    finally:
        pool.shutdown(cancel_futures=True)
