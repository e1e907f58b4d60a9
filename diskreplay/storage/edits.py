"""Changes to a state that are not appends. Each edits the list of extents and copies no row."""

from dataclasses import replace
from typing import Any

from diskreplay.storage.entries import PRIORITIES
from diskreplay.storage.layout import MAX_IDS, MAX_STREAMS
from diskreplay.storage.state import Notes, Revised, State, clip
from diskreplay.storage.table import Table, Version


def _with_ids(state: State, first: int, end: int, episodes: dict[int, int]) -> State:
    contents = state.contents
    notes = replace(contents.notes, end=end, open=list(episodes.items()))
    extents = clip(contents.extents, first, end)
    killed = tuple(id for id in contents.interrupted if first <= id < end)
    contents = replace(contents, first=first, extents=extents, notes=notes, interrupted=killed)
    return replace(state, contents=contents)


def revise(state: State, **changes: Any) -> State:
    """Change members of the contents' `Revised`. From then on, the store lists the feature."""
    revised = (state.contents.revised or Revised())._replace(**changes)
    return replace(state, contents=replace(state.contents, revised=revised), log=state.log or 1)


def with_rows(state: State, version: Version, notes: Notes) -> State:
    """Take in the rows and the revisions that have come since the commit."""
    table, first, end = version
    killed = tuple(id for id in state.contents.interrupted if id >= first)
    contents = replace(state.contents, first=first, extents=table.clip(first, end), notes=notes)
    state = replace(state, contents=replace(contents, interrupted=killed))
    if table.log:
        state = revise(replace(state, log=table.log.cursor), spans=table.log.spans)
        if state.contents.priorities and table.log.holds(PRIORITIES):
            state = replace(state, contents=replace(state.contents, priorities=None))
    return with_starts(state, table)


def with_starts(state: State, table: Table) -> State:
    """Before rows go, note those that start episodes: labels know an episode by that id."""
    revised = state.contents.revised
    if revised is None or revised.starts is None:
        return state
    return revise(state, starts=tuple(table.starts(state.contents.first).items()))


def interrupt(state: State) -> State:
    """Note the episodes that a killed writer left open."""
    contents = state.contents
    lasts = (last for _, last in contents.notes.open if last >= contents.first)
    killed = tuple(sorted({*contents.interrupted, *lasts}))
    return replace(state, contents=replace(contents, interrupted=killed))


def track_episodes(state: State, drops: bool) -> State:
    """Before the first label, or the first dropped episode."""
    revised = state.contents.revised or Revised()
    return revise(state, starts=revised.starts or (), drops=drops or revised.drops)


def pop(state: State, stream: int, back: int) -> State:
    """Drop the newest row. The episode that was open before it, `back` ids away, opens again."""
    end, episodes = state.contents.end - 1, dict(state.contents.notes.open)
    episodes.pop(stream, None)
    if 0 < back <= end and stream < MAX_STREAMS:  # They come from a row, which may be damaged.
        episodes[stream] = end - back
    state = _with_ids(state, state.contents.first, end, episodes)
    if revised := state.contents.revised:  # The next row with this id must not get its revisions.
        spans = tuple(span._replace(limit=min(span.limit, end)) for span in revised.spans)
        state = revise(state, spans=spans)
    return replace(state, branch=state.branch + 1)


def clear(state: State) -> State:
    end = state.contents.end
    state = _with_ids(state, end, end, {})
    if state.contents.revised:
        state = revise(state, spans=())
    return replace(state, contents=replace(state.contents, priorities=None))


def resize(state: State, capacity: int | None) -> State:
    contents = state.contents
    first = max(contents.first, contents.end - (capacity or MAX_IDS))
    state = _with_ids(state, first, contents.end, dict(contents.notes.open))
    return replace(state, contents=replace(state.contents, capacity=capacity))
