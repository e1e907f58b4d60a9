"""Changes to a state that are not appends. Each edits the list of extents and copies no row."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from diskreplay.common.types import MAX_IDS, MAX_STREAMS
from diskreplay.storage import versions
from diskreplay.storage.entries import PRIORITIES
from diskreplay.storage.evicted import Evicted
from diskreplay.storage.extents import ExtentTable, RowRange
from diskreplay.storage.layout import INTERRUPTS
from diskreplay.storage.state import Contents, Revised, State, UnsyncedMetadata, clip

_SPARE_STARTS = 64


def _with_ids(state: State, first: int, end: int, episodes: dict[int, int]) -> State:
    contents = state.contents
    metadata = replace(contents.metadata, end=end, open=list(episodes.items()))
    extents = clip(contents.extents, first, end)
    contents = replace(contents, first=first, extents=extents, metadata=metadata)
    return replace(state, contents=_pruned(contents))


def _pruned(contents: Contents) -> Contents:
    """Forget the interrupted episodes that are evicted, and the paused ones that went on."""
    killed = tuple(id for id in contents.interrupted if contents.first <= id < contents.end)
    paused = contents.paused and np.intersect1d(contents.paused, _lasts(contents)).tolist()
    return replace(contents, interrupted=killed, paused=tuple(paused))


def _lasts(contents: Contents) -> list[int]:
    """The last id of each open episode."""
    lasts: list[int] = np.array(contents.metadata.open, np.int64).reshape(-1, 2)[:, 1].tolist()
    return lasts


def revise(state: State, **changes: Any) -> State:
    """Change members of the contents' `Revised`. From then on, the store lists the feature."""
    revised = (state.contents.revised or Revised())._replace(**changes)
    return replace(state, contents=replace(state.contents, revised=revised), log=state.log or 1)


def with_attrs(state: State, attrs: dict[str, Any]) -> State:
    metadata = replace(state.contents.metadata, attrs=attrs)
    return replace(state, contents=replace(state.contents, metadata=metadata))


def with_rows(state: State, row_range: RowRange, metadata: UnsyncedMetadata) -> State:
    """Take in the rows and the revisions that have come since the commit."""
    table, first, end = row_range
    contents = replace(
        state.contents, first=first, extents=table.clip(first, end), metadata=metadata
    )
    contents = replace(_pruned(contents), tokens=versions.tokens(table, end))
    state = replace(state, contents=contents, checkpoints=state.unexpired(end))
    if table.log:
        state = revise(replace(state, log=table.log.cursor), spans=table.log.spans)
        if state.contents.priorities and table.log.holds(PRIORITIES):
            state = replace(state, contents=replace(state.contents, priorities=None))
    return with_starts(state, table)


def _evicted(contents: Contents, table: ExtentTable) -> Evicted:
    first, end, known = contents.first, contents.end, table.state.contents
    if first == known.first:
        return known.evicted
    if first == end:
        return Evicted(since=first)
    counts, since = table.evicted(first).counts, known.evicted.since
    # At most twice in a turn of the ring, since it reads every row to find the streams in use.
    if 2 * (first - since) > end - first and len(counts) > _SPARE_STARTS + 2 * len(
        _lasts(contents)
    ):
        used = np.isin(counts["stream"], [stream for stream, _ in contents.metadata.open])
        for _, headers in table.headers(first, end):
            used |= np.isin(counts["stream"], headers["stream"])
        counts, since = counts[used], first
    return Evicted(counts.tobytes(), since)


def with_starts(state: State, table: ExtentTable) -> State:
    """Before rows are evicted, count them, and record the ids by which labels are keyed."""
    contents = replace(state.contents, evicted=_evicted(state.contents, table))
    state = replace(state, contents=contents)
    if contents.revised is None or contents.revised.starts is None:
        return state
    starts = table.starts(contents.first)
    # Only now and then, since it reads rows to find the episodes that have lost their start.
    if len(starts) > _SPARE_STARTS and len(starts) > _SPARE_STARTS + 2 * len(_lasts(contents)):
        needed = set(dict(contents.metadata.open))
        for headers in table.cut_off(contents.first, contents.end):
            needed.update(headers["stream"].tolist())
        starts = {stream: id for stream, id in starts.items() if stream in needed}
    return revise(state, starts=tuple(starts.items()))


def pause(state: State) -> State:
    """Have each open episode go on only if its next row's `obs` matches: envs may have reset."""
    contents = state.contents
    stored = {stream: last for stream, last in contents.metadata.open if last >= contents.first}
    state = replace(state, contents=replace(contents, paused=tuple(stored.values())))
    return _with_ids(state, contents.first, contents.end, stored)


def interrupt(state: State, streams: Collection[int] | None = None, *, close: bool) -> State:
    """Mark the open episodes of some streams (`None`: all) as unfinished."""
    contents, episodes = state.contents, dict(state.contents.metadata.open)
    others = {s: id for s, id in episodes.items() if streams is not None and s not in streams}
    killed = sorted({*episodes.values()} - {*others.values()} | {*contents.interrupted})
    state = replace(state, contents=replace(contents, interrupted=tuple(killed)))
    return _with_ids(state, contents.first, contents.end, others if close else episodes)


def rewind(state: State, contents: Contents) -> State:
    """Replace the contents, so that ids may come to name other rows."""
    rewound = state.rewound + state.contents.end - contents.end
    return replace(state, contents=contents, rewind_count=state.rewind_count + 1, rewound=rewound)


def track_episodes(state: State, drops: bool) -> State:
    """Start recording episodes' first ids, before the first label or dropped episode."""
    revised = state.contents.revised or Revised()
    return revise(state, starts=revised.starts or (), drops=drops or revised.drops)


def pop(before: State, header: np.void) -> State:
    """Drop the newest row. The episode that was open before it opens again."""
    stream, back, contents = int(header["stream"]), int(header["back"]), before.contents
    end = contents.end - 1
    episodes = {own: last for own, last in contents.metadata.open if last != end}
    if 0 < back <= end and stream < MAX_STREAMS:  # They come from a row, which may be damaged.
        episodes[stream] = end - back
    if header["flags"] & INTERRUPTS:
        contents = replace(contents, paused=(*contents.paused, end - back))
    state = _with_ids(replace(before, contents=contents), contents.first, end, episodes)
    if revised := state.contents.revised:  # The next row with this id must not get its revisions.
        spans = tuple(span._replace(limit=min(span.limit, end)) for span in revised.spans)
        state = revise(state, spans=spans)
    return rewind(replace(before, pops=before.pops + 1), state.contents)


def clear(state: State) -> State:
    end = state.contents.end
    state = _with_ids(state, end, end, {})
    if state.contents.revised:
        state = revise(state, spans=())
    return replace(state, contents=replace(state.contents, priorities=None))


def resize(state: State, capacity: int | None) -> State:
    contents = state.contents
    first = max(contents.first, contents.end - (capacity or MAX_IDS))
    state = _with_ids(state, first, contents.end, dict(contents.metadata.open))
    return replace(state, contents=replace(state.contents, capacity=capacity))
