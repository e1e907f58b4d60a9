"""Carries what is intact of a damaged store's revisions over to its salvaged rows."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from diskreplay.buffer import ReplayBuffer
from diskreplay.common.types import MAX_IDS, Array
from diskreplay.errors import CorruptStoreError
from diskreplay.sampling.columns import packed_origins
from diskreplay.storage import checkpoints, edits
from diskreplay.storage.entries import FILE_SHIFT, OF_FIELDS, REVISIONS, LogFile, log_path
from diskreplay.storage.layout import FIRST, LOW_BITS
from diskreplay.storage.log import DROPPED, ORIGIN, Label, Log, Replay, read_log
from diskreplay.storage.logwriter import changes_at
from diskreplay.storage.state import State
from diskreplay.store.revising import allow_labels, label_changes

_LISTED = 20
NewIds = Callable[[Array], Array]


def intact_log(folder: Path, state: State, end: int | None, remarks: list[str]) -> Log:
    """The log, as far as its files are there; given the `end` of the rows, with any later calls."""
    assert state.contents.revised
    spans = []
    for span in state.contents.revised.spans:
        if not span.holds & REVISIONS:  # Priorities are not carried over.
            continue
        number = span.start >> FILE_SHIFT
        try:
            stop = (number << FILE_SHIFT) + LogFile(folder, number, state.uuid).size
        except (FileNotFoundError, CorruptStoreError):
            stop = 0
        if stop < span.stop:
            remarks.append(f"{log_path(folder, number)} is missing or cut short")
        if stop > span.start:
            spans.append(span._replace(stop=min(stop, span.stop)))
    state = edits.revise(state, spans=tuple(spans))
    if end is None:
        return checkpoints.read_revisions(folder, state, state.contents)
    log = read_log(folder, state, end, None, {}, check=True)
    assert log
    return log


class Heads(NamedTuple):
    """The salvaged episodes, each with the last start that its stream shows before it."""

    ids: Array
    """In the damaged store."""
    keys: Array
    """What labels and drops know that start by."""
    origins: Array
    is_sure: Array
    """Whether the start is the episode's own: none can have come among the rows lost since."""


def find_heads(state: State, runs: Iterable[tuple[int, Array]], ids: Array) -> Heads:
    """For the episodes that begin at `ids`. `runs` has each intact run's first id and headers."""
    contents, found = state.contents, []
    keys = dict((contents.revised and contents.revised.starts) or ())
    evicted = contents.evicted.counts[["stream", "start", "tag"]].tolist()
    origins = {stream: (start, tag) for stream, start, tag in evicted if tag}
    end, count, sure_from = contents.first, None, -MAX_IDS
    for start, headers in runs:
        begins = (headers["flags"] & FIRST).astype(np.bool_)
        # If no episode started among the lost rows, each stream is still in the same one.
        if start != end and count != (int(headers["episodes"][0]) - int(begins[0])) & LOW_BITS:
            sure_from = start
        end, count = start + len(headers), int(headers["episodes"][-1])
        heads = ids[ids.searchsorted(start) : ids.searchsorted(end)]
        for id in np.union1d(start + np.flatnonzero(begins), heads).tolist():
            stream, check = headers[["stream", "check"]][id - start].tolist()
            if begins[id - start]:
                keys[stream], origins[stream] = id, (id, check & LOW_BITS | 1)
            if id >= ids[0]:  # Those before it are evicted.
                key = keys.get(stream, -1 - stream)
                found.append((key, *origins.get(stream, (stream, 0)), key >= sure_from))
    key_of, starts, tags, is_sure = np.array(found, np.int64).T
    return Heads(ids, key_of, packed_origins(state.uuid, starts, tags), is_sure > 0)


def copy_fields(
    state: State, log: Log, new_ids: NewIds, buffer: ReplayBuffer, faults: list[str]
) -> dict[str, Label]:
    """Replay the log's values in `buffer`, and return its labels. Its damage goes into `faults`."""
    revised, writer = state.contents.revised, buffer.store.writing()
    assert revised
    writer.edit(lambda state: edits.revise(state, fields=revised.fields, schema=revised.schema))
    replay = Replay(0, {})
    for file, entry, position, limit in log.entries(report=faults.append):
        kind, stored, ids, values, _ = entry.change
        name = revised.names.get(stored, stored) if kind in OF_FIELDS else stored or "drops"
        ids, size = np.where(ids < limit, new_ids(ids), -1), values.shape[1]
        if name and not entry.is_intact():
            damage = f"{file.path} has {len(ids):,} damaged values of {name!r}"
            faults.append(f"{damage}; it names these rows: {_listed(ids[ids >= 0])}")
        elif kind not in OF_FIELDS:
            replay.apply(file, entry, position, limit)
        elif name and len(kept := np.flatnonzero(ids >= 0)):
            addresses = values.ctypes.data + size * kept
            writer.revise(list(changes_at(kind, name, ids[kept], addresses, size)))
    return replay.newest.labels


def copy_labels(
    labels: dict[str, Label], heads: Heads, new_ids: NewIds, first: int, buffer: ReplayBuffer
) -> Iterator[str]:
    """And the drops and the origins. Yields remarks. No id before `first` was stored."""
    ids, dropped = new_ids(heads.ids), labels.pop(DROPPED, None)
    origins, writer = heads.origins, buffer.store.writing()
    if copied := labels.pop(ORIGIN, None):
        given = copied.of(heads.keys)
        origins = np.where(given == b"", origins, given)
    allow_labels(writer, {})
    writer.revise(label_changes(ids[heads.is_sure], {ORIGIN: origins[heads.is_sure]}))
    for name, label in labels.items():
        if (has := heads.is_sure & np.isin(heads.keys, label.columns()[0])).any():
            buffer.label(ids[has], **{name: label.of(heads.keys[has])})
    if labels and len(unsure := ids[~heads.is_sure]):
        yield f"episodes that lost their first rows, and so any labels: {_listed(unsure)}"
    if dropped:
        keys, is_set = dropped.columns()
        lost = keys[is_set & (keys >= first) & (new_ids(keys) < 0)]
        follows_lost = lost.searchsorted(heads.keys, "right") < lost.searchsorted(heads.ids)
        # A drop in doubt is kept, since it can be undone, and a bad episode would be trained on.
        chosen = dropped.of(heads.keys) | (follows_lost & ~heads.is_sure)
        buffer.drop_episodes(ids[chosen])
        if len(unsure := ids[chosen & ~heads.is_sure]):
            yield f"episodes that may have been dropped, and are until `undrop`: {_listed(unsure)}"


def _listed(ids: Array) -> str:
    return f"{len(ids):,}, whose new ids begin with {ids[:_LISTED].tolist()}"
