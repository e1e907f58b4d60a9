"""Carries what is intact of a damaged store's revisions over to its salvaged rows."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from diskreplay.buffer import ReplayBuffer
from diskreplay.common.types import Array
from diskreplay.errors import CorruptStoreError
from diskreplay.sampling.columns import packed_origins
from diskreplay.storage import checkpoints, edits
from diskreplay.storage.entries import FILE_SHIFT, OF_FIELDS, REVISIONS, LogFile, log_path
from diskreplay.storage.layout import FIRST, LOW_BITS
from diskreplay.storage.log import DROPPED, ORIGIN, Log, Replay, read_log
from diskreplay.storage.logwriter import changes_at
from diskreplay.storage.state import State
from diskreplay.store.revising import allow_labels, label_changes

_LISTED = 20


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


def episode_keys(
    state: State, runs: Iterable[tuple[int, Array]], first: int, known: Iterable[tuple[int, int]]
) -> dict[int, int]:
    """For each id from `first` on that may start a salvaged episode, the key of its labels.

    `runs` has the first id and the headers of each run of intact rows, and `known` each
    stream's last start before them. An id is left out if the rows that would show its key are lost.
    """
    starts, is_whole = dict(known), True
    keys, end, count = {}, state.contents.first, None
    for start, headers in runs:
        begins = (headers["flags"] & FIRST).astype(np.bool_)
        # If no episode started among the lost rows, each stream is still in the same one.
        if start != end and count != (int(headers["episodes"][0]) - int(begins[0])) & LOW_BITS:
            starts, is_whole = {}, False
        ids = start + np.arange(len(headers))
        for row in np.flatnonzero(begins | (ids - headers["back"] < max(start, first))).tolist():
            id, stream = start + row, int(headers["stream"][row])
            if begins[row]:
                starts[stream] = id
            if id >= first and (is_whole or stream in starts):
                keys[id] = starts.get(stream, -1 - stream)
        end, count = start + len(headers), int(headers["episodes"][-1])
    return keys


def own_origins(state: State, runs: list[tuple[int, Array]], first: int) -> tuple[Array, Array]:
    """The ids that may start a salvaged episode, and its origin unless it was copied there."""
    counts = state.contents.evicted.counts
    counts = counts[counts["tag"] != 0]
    tags = dict(counts[["start", "tag"]].tolist())
    for start, headers in runs:
        rows = np.flatnonzero(headers["flags"] & FIRST)
        own = headers["check"][rows] & LOW_BITS | 1
        tags.update(zip((start + rows).tolist(), own.tolist(), strict=True))
    keys = episode_keys(state, runs, first, counts[["stream", "start"]].tolist())
    pairs = [(key, tags[key]) if key >= 0 else (-1 - key, 0) for key in keys.values()]
    origins = packed_origins(state.uuid, *np.array(pairs, np.int64).reshape(-1, 2).T)
    return np.array(list(keys), np.int64), origins


def set_origins(buffer: ReplayBuffer, ids: Array, origins: Array) -> None:
    writer, kept = buffer.store.writing(), ids >= 0
    allow_labels(writer, {})
    writer.revise(label_changes(buffer.locate(ids[kept])["episode"], {ORIGIN: origins[kept]}))


def carry_over(
    state: State,
    log: Log,
    new_ids: Callable[[Array], Array],
    keys: dict[int, int],
    buffer: ReplayBuffer,
) -> list[str]:
    """Replay the log in `buffer`, whose rows have `new_ids`. Returns its damage."""
    revised, writer = state.contents.revised, buffer.store.writing()
    assert revised
    writer.edit(lambda state: edits.revise(state, fields=revised.fields, schema=revised.schema))
    replay, faults = Replay(0, {}), list[str]()
    for file, entry, position, limit in log.entries(report=faults.append):
        kind, stored, ids, values, _ = entry.change
        if not entry.is_intact():
            faults.append(f"{file.path} has {len(ids):,} damaged values of {stored or 'drops'!r}")
        elif kind not in OF_FIELDS:
            replay.apply(file, entry, position, limit)
        elif name := revised.names.get(stored, stored):
            ids, size = np.where(ids < limit, new_ids(ids), -1), values.shape[1]
            if len(kept := np.flatnonzero(ids >= 0)):
                addresses = values.ctypes.data + size * kept
                writer.revise(list(changes_at(kind, name, ids[kept], addresses, size)))
    heads, known = (np.array(list(column), np.int64) for column in (keys, keys.values()))
    labels = replay.newest.labels
    if copied := labels.pop(ORIGIN, None):
        has = np.isin(known, copied.columns()[0])
        set_origins(buffer, new_ids(heads[has]), copied.of(known[has]))
    for name, label in labels.items():
        if name != DROPPED and (has := np.isin(known, label.columns()[0])).any():
            buffer.label(new_ids(heads[has]), **{name: label.of(known[has])})
    if labels and len(unknown := np.setdiff1d(buffer.episode_table()["id"], new_ids(heads))):
        faults.append(
            "episodes that may have lost their labels, or their drop, with their first rows: "
            f"{len(unknown):,}, whose new ids begin with {unknown[:_LISTED].tolist()}"
        )
    if DROPPED in labels:
        buffer.drop_episodes(new_ids(heads)[labels[DROPPED].of(known)])
    return faults
