"""What a commit records: plain data, checked as it is read."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from diskreplay.common.types import MAX_IDS, MAX_STREAMS, Array
from diskreplay.storage.checksummed_json import (
    LOG_FEATURE,
    VERSIONS_FEATURE,
    digest,
    encode,
    parsing,
    whole,
)
from diskreplay.storage.entries import FILE_SHIFT, REVISIONS
from diskreplay.storage.evicted import Evicted
from diskreplay.storage.layout import LOW_BITS

BLOB_NAME = re.compile(r"checkpoint-[0-9a-f]{16}\.json|priorities-[0-9a-f]{16}\.bin")
PULLED = "before-pull-"
_KEYS = {"metadata": "notes", "rewind_count": "branch"}
"""The members whose key in the format is not their name."""


class Extent(NamedTuple):
    """A run of rows with consecutive ids, from `first`, in consecutive slots of one chunk."""

    chunk: int
    slot: int
    first: int
    rows: int


class Cursor(NamedTuple):
    """Where the next row goes. Chunk 0 means that there is no chunk yet."""

    chunk: int = 0
    slot: int = 0
    heap: int = 0


class Span(NamedTuple):
    """Entries of one file of the revision log. They count for the ids below `limit`."""

    start: int
    stop: int
    limit: int
    holds: int
    """`REVISIONS`, `PRIORITIES` or both."""


class Revised(NamedTuple):
    """What has been revised."""

    spans: tuple[Span, ...] = ()
    fields: tuple[dict[str, Any], ...] = ()
    """Those that were added."""
    starts: tuple[tuple[int, int], ...] | None = None
    """Once there are labels: for each stream, the last evicted id that started an episode."""
    drops: bool = False
    """Whether any episode may have been dropped."""
    schema: dict[str, Any] | None = None
    """Once a field is added, renamed or removed: the `names` that differ, `roles` and `tree`."""

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "Revised":
        spans, position = tuple(Span(*map(whole, span)) for span in data["spans"]), 0
        for start, stop, _, _ in spans:
            position = whole(stop, whole(start, position), start | (1 << FILE_SHIFT) - 1)
        starts = data["starts"]
        if starts is not None:
            starts = tuple((whole(s, 0, MAX_STREAMS - 1), whole(id)) for s, id in starts)
        schema = data.get("schema")
        schema = schema and {**schema, "names": dict(schema["names"])}
        return cls(spans, tuple(map(dict, data["fields"])), starts, bool(data["drops"]), schema)

    def plain(self) -> dict[str, Any]:
        """With no empty `schema`, since the digests in the histories of 1.1's stores lack it."""
        return {key: own for key, own in self._asdict().items() if own or key != "schema"}

    @property
    def names(self) -> dict[str, str | None]:
        """By the name in the files, that of each renamed field, or `None` if it was removed."""
        return self.schema["names"] if self.schema else {}

    def files(self) -> set[int]:
        return {span.start >> FILE_SHIFT for span in self.spans}


class CheckpointRef(NamedTuple):
    """A checkpoint as the state lists it: its file, and the files that it keeps alive."""

    name: str
    named: bool
    file: str
    rows: int
    chunks: list[tuple[int, int]]
    """Runs of chunk numbers, both ends included."""
    priorities: str | None
    revisions: tuple[int, ...] = ()
    """The numbers of its files of the revision log."""
    version: str = ""
    """Empty if a release that had no versions made it."""
    added: int | None = None
    """For one that a `restore` has kept: how many rows had ever been added by then."""

    @classmethod
    def parse(cls, data: list[Any]) -> "CheckpointRef":
        name, named, file, rows, chunks, priorities, logs, version, added = cls(*data)
        return cls(
            str(name),
            bool(named),
            _blob_name(str(file)) or "",
            whole(rows),
            [(whole(low), whole(high)) for low, high in chunks],
            _blob_name(priorities),
            tuple(map(whole, logs)),
            str(version),
            None if added is None else whole(added),
        )

    @property
    def is_pulled(self) -> bool:
        """Whether a pull made it. Such a checkpoint does not put a copy ahead of its source."""
        return not self.named and self.name.startswith(PULLED)

    def holds(self, chunk: int) -> bool:
        return any(low <= chunk <= high for low, high in self.chunks)


class Tokens(NamedTuple):
    """What names the last change to the rows, and the last revision. See `versions.py`."""

    rows: str = ""
    revisions: str = ""


class Stamp(NamedTuple):
    """How far one writer had got: counters that only rise, and a digest of what the store held."""

    writer: str
    digest: str
    sequence: int
    chunk: int
    slot: int
    log: int

    def covers(self, other: "Stamp") -> bool:
        """Compare every counter, since a loss of power may take rows and leave later metadata."""
        has_rows = (self.chunk, self.slot) >= (other.chunk, other.slot)
        has_rest = self.sequence >= other.sequence and self.log >= other.log
        return self.digest == other.digest or (has_rows and has_rest)


@dataclass
class OpenList:
    """Pairs of a stream and an id below `end`, kept as JSON and parsed only when used."""

    json: bytes = b"[]"
    end: int = field(default=MAX_IDS, compare=False)
    path: Path = field(default=Path(), compare=False)
    _pairs: Array | None = field(default=None, compare=False)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self._pairs is None:
            with parsing(self.path):
                numbers = self.json.translate(None, b"[] ")
                pairs = np.fromstring(numbers, np.int64, sep=",").reshape(-1, 2)
                if ((pairs < 0) | (pairs >= (MAX_STREAMS, self.end))).any():
                    raise ValueError("an open episode is out of range")
            pairs.flags.writeable, self._pairs = False, pairs
        return self._pairs.astype(dtype or np.int64, copy=bool(copy))

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(*np.asarray(self).T.tolist(), strict=True)


@dataclass(frozen=True)
class UnsyncedMetadata:
    """What changes too often to commit each time, as it stood when the ids ended at `end`."""

    end: int = 0
    open: OpenList | list[tuple[int, int]] = field(default_factory=OpenList)
    """The stream and the last id of each open episode."""
    attrs: dict[str, Any] = field(default_factory=dict)
    cut: str = ""
    """A random token, new whenever `end_episode` ends one."""

    @cached_property
    def digest(self) -> str:
        return digest([self.attrs, self.cut])

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "UnsyncedMetadata":
        end, episodes = whole(data["end"], 0, MAX_IDS), data["open"]
        if not isinstance(episodes, OpenList):
            pairs = [(whole(s, 0, MAX_STREAMS - 1), whole(i, 0, end - 1)) for s, i in episodes]
            episodes = OpenList(encode(pairs))
        return cls(end, episodes, dict(data["attrs"]), str(data.get("cut", "")))

    def plain(self) -> dict[str, Any]:
        """`open` comes first, so that its pages change little and a reader can skip parsing it."""
        return {"open": self.open, "end": self.end, "attrs": self.attrs, "cut": self.cut}


@dataclass(frozen=True)
class Contents:
    """The rows and what belongs to them. A checkpoint is a copy of this."""

    capacity: int | None = None
    first: int = 0
    extents: list[Extent] = field(default_factory=list)
    metadata: UnsyncedMetadata = field(default_factory=UnsyncedMetadata)
    priorities: str | None = None
    """The file in which version 1.0 saved them."""
    revised: Revised | None = None
    interrupted: tuple[int, ...] = ()
    """The last ids of the episodes that were open at a kill, or that were closed unfinished."""
    paused: tuple[int, ...] = ()
    """The last ids of the episodes that were open at the last reopening or `restore`."""
    tokens: Tokens = field(default_factory=Tokens)
    evicted: Evicted = field(default_factory=Evicted)

    @property
    def end(self) -> int:
        return self.metadata.end

    @classmethod
    def parse(cls, data: dict[str, Any], cursor: Cursor) -> "Contents":
        metadata = UnsyncedMetadata.parse(data["notes"])
        end = first = whole(data["first"], 0, metadata.end)
        extents = [Extent(*map(whole, extent)) for extent in data["extents"]]
        places = [(1, 0)]
        for extent in extents:
            end = whole(extent.first, end, end) + whole(extent.rows, 1)
            places += [(extent.chunk, extent.slot), (extent.chunk, extent.slot + extent.rows)]
        places.append((cursor.chunk, cursor.slot))
        if extents and places != sorted(places):
            raise ValueError("its extents overlap, or lie past the place of the next row")
        whole(end, metadata.end, metadata.end)
        capacity = None if data["capacity"] is None else whole(data["capacity"], 1, MAX_IDS)
        revised = Revised.parse(data["revised"]) if "revised" in data else None
        killed, paused = (
            tuple(whole(id, 0, MAX_IDS) for id in data.get(key, ()))
            for key in ("interrupted", "paused")
        )
        # Stores of 1.0 and 1.1 have no tokens. Where rows and revisions lie stands in for them.
        spans = [span for span in revised.spans if span.holds & REVISIONS] if revised else []
        given = data.get("tokens") or (digest([places[-2], sorted(metadata.open)]), digest(spans))
        tokens = Tokens(*map(str, given))
        priorities = _blob_name(data["priorities"])
        evicted = Evicted.parse(data["evicted"]) if "evicted" in data else Evicted()
        return cls(
            capacity, first, extents, metadata, priorities, revised, killed, paused, tokens, evicted
        )

    def plain(self) -> dict[str, Any]:
        data = {_KEYS.get(name, name): value for name, value in vars(self).items()}
        data = {"notes": None} | data | {"notes": self.metadata.plain()}
        del data["revised"], data["evicted"]
        data |= {"evicted": self.evicted.plain()} if self.evicted != Evicted() else {}
        return data | {"revised": self.revised.plain()} if self.revised else data

    @property
    def field_changes(self) -> tuple[Any, ...]:
        """All that makes the fields differ from the first row's. Empty if they do not."""
        own = self.revised
        return (own.fields, own.schema) if own and (own.fields or own.schema) else ()

    @property
    def names(self) -> dict[str, str | None]:
        return self.revised.names if self.revised else {}

    def log_files(self) -> set[int]:
        return self.revised.files() if self.revised else set()


@dataclass(frozen=True)
class State:
    """Everything about a store but the bytes of its rows."""

    uuid: str
    schema: dict[str, Any]
    contents: Contents
    generation: int = 0
    """Rises whenever the writer starts afresh. Rows past the cursor count only if they bear it."""
    rewind_count: int = 0
    """Rises whenever ids are wound back, and so may come to name other rows."""
    cursor: Cursor = field(default_factory=Cursor)
    checkpoints: list[CheckpointRef] = field(default_factory=list)
    log: int = 0
    """Where the next entry of the revision log goes; 0 in a store that was never revised."""
    writing: bool = False
    """False once a writer has closed the store. The next can so tell that one was killed."""
    writer: str = ""
    """The last writer's random name; none in a copy that no writer has opened."""
    history: tuple[Stamp, ...] = ()
    """The writers before it, oldest first."""
    rewound: int = 0
    """How many ids were wound back in all. See `added`."""
    pops: int = 0
    """How much of `rewind_count` is from `pop`. The rest may be from `restore`."""

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "State":
        cursor = Cursor(*map(whole, data["cursor"]))
        return cls(
            str(data["uuid"]),
            dict(data["schema"]),
            Contents.parse(data["contents"], cursor),
            whole(data["generation"], 0, LOW_BITS - 1),
            whole(data["branch"]),
            cursor,
            [CheckpointRef.parse(ref) for ref in data["checkpoints"]],
            whole(data.get("log", 0)),
            bool(data.get("writing")),
            str(data.get("writer", "")),
            tuple(Stamp(str(w), str(d), *map(whole, at)) for w, d, *at in data.get("history", ())),
            whole(data.get("rewound", 0), -MAX_IDS),
            whole(data.get("pops", 0)),
        )

    def plain(self) -> dict[str, Any]:
        features = [
            VERSIONS_FEATURE,
            *[LOG_FEATURE] * bool(self.log),
            *self.schema.get("features", ()),
        ]
        data = {_KEYS.get(name, name): value for name, value in vars(self).items()}
        return {"features": features, "contents": None} | data | {"contents": self.contents.plain()}

    @property
    def added(self) -> int:
        """How many rows were ever added, with those that were discarded since."""
        return self.contents.end + self.rewound

    def unexpired(self, end: int) -> list[CheckpointRef]:
        """The checkpoints that are left once the ids reach `end`."""
        horizon = end + self.rewound - (self.contents.capacity or MAX_IDS)
        return [ref for ref in self.checkpoints if ref.added is None or ref.added > horizon]

    def in_next_generation(self, skipped: int = 0) -> "State":
        return replace(self, generation=(self.generation + skipped) % (LOW_BITS - 1) + 1)

    def blobs(self) -> set[str]:
        """The files other than chunks that this state needs."""
        names = {self.contents.priorities}
        names.update(name for ref in self.checkpoints for name in (ref.file, ref.priorities))
        return {name for name in names if name}


def _blob_name(name: str | None) -> str | None:
    if name is not None and not BLOB_NAME.fullmatch(name):
        raise ValueError(f"{name!r:.60} is not the name of a file in a store")
    return name


def clip(extents: Iterable[Extent], first: int, end: int) -> list[Extent]:
    """The parts of `extents` that hold the ids from `first` up to `end`."""
    clipped = []
    for extent in extents:
        start, stop = max(extent.first, first), min(extent.first + extent.rows, end)
        if stop - start == extent.rows > 0:
            clipped.append(extent)
        elif start < stop:
            slot = extent.slot + start - extent.first
            clipped.append(Extent(extent.chunk, slot, start, stop - start))
    return clipped


def runs(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """Sorted runs of consecutive numbers, both ends included."""
    found: list[tuple[int, int]] = []
    for number in sorted(set(numbers)):
        if found and found[-1][1] == number - 1:
            found[-1] = (found[-1][0], number)
        else:
            found.append((number, number))
    return found
