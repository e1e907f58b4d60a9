"""Carries what is intact of a damaged store's revisions over to its salvaged rows."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from diskreplay.buffer import ReplayBuffer
from diskreplay.errors import CorruptStoreError
from diskreplay.fields.arrays import FixedArray
from diskreplay.storage import edits
from diskreplay.storage.entries import FILE_SHIFT, REVISIONS, Kind, LogFile, log_path
from diskreplay.storage.layout import FIRST, LOW_BITS, Array
from diskreplay.storage.log import DROPPED, Log, Replay, read_log
from diskreplay.storage.state import Extent, State


def intact_log(folder: Path, state: State, end: int, remarks: list[str]) -> Log:
    """The log, as far as its files are there."""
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
    log = read_log(folder, edits.revise(state, spans=tuple(spans)), end, None)
    assert log
    return log


def episode_keys(state: State, runs: Iterable[tuple[int, Array]], first: int) -> dict[int, int]:
    """For each id from `first` on that may start a salvaged episode, the key of its labels.

    `runs` has the first id and the headers of each run of intact rows. An id is left out if the
    rows that would show its key are lost.
    """
    assert state.contents.revised
    starts, is_whole = dict(state.contents.revised.starts or ()), True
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


def carry_over(
    state: State, log: Log, runs: Sequence[Extent], keys: dict[int, int], buffer: ReplayBuffer
) -> list[str]:
    """Replay the log in `buffer`, which has the rows of `runs` from id 0. Returns its damage."""
    assert state.contents.revised
    firsts, counts = (np.array([run[column] for run in runs]) for column in (2, 3))
    bases, fields = np.cumsum(counts) - counts, state.contents.revised.fields

    def new_ids(ids: Array) -> Array:
        at = firsts.searchsorted(ids, "right") - 1
        return np.where((at >= 0) & (ids < (firsts + counts)[at]), ids + (bases - firsts)[at], -1)

    if fields:
        buffer.store.writing().edit(lambda state: edits.revise(state, fields=fields))
    codecs, replay, faults = buffer.store.schema().codecs, Replay(0), list[str]()
    for file, entry, position, limit in log.entries(report=faults.append):
        kind, name, ids, values = entry.change
        if not entry.is_intact():
            faults.append(f"{file.path} has {len(ids):,} damaged values of {name or 'drops'!r}")
        elif kind != Kind.FIELD:
            replay.apply(file, entry, position, limit)
        elif isinstance(codec := codecs.get(name), FixedArray) and values.shape[1] == codec.size:
            values = values.view(codec.dtype).reshape(len(ids), *codec.shape)
            buffer.write(np.where(ids < limit, new_ids(ids), -1), {name: values})
    heads, known = (np.array(list(column), np.int64) for column in (keys, keys.values()))
    labels = {name: label.of(known) for name, label in replay.newest.labels.items()}
    for name, values in labels.items():
        if name != DROPPED:
            buffer.label(new_ids(heads), **{name: values})
    if labels and (unknown := len(buffer.episodes()) - len(heads)) > 0:
        faults.append(
            f"episodes that may have lost their labels with their first rows: {unknown:,}"
        )
    if DROPPED in labels:
        buffer.drop_episodes(new_ids(heads)[labels[DROPPED]])
    return faults
