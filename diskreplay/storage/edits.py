"""Changes to a state that are not appends. Each edits the list of extents and copies no row."""

from dataclasses import replace

from diskreplay.storage.layout import MAX_IDS, MAX_STREAMS
from diskreplay.storage.state import State, clip


def _with_ids(state: State, first: int, end: int, episodes: dict[int, int]) -> State:
    contents = state.contents
    notes = replace(contents.notes, end=end, open=list(episodes.items()))
    extents = clip(contents.extents, first, end)
    return replace(state, contents=replace(contents, first=first, extents=extents, notes=notes))


def pop(state: State, stream: int, back: int, priorities: str | None) -> State:
    """Drop the newest row. The episode that was open before it, `back` ids away, opens again."""
    end, episodes = state.contents.end - 1, dict(state.contents.notes.open)
    episodes.pop(stream, None)
    if 0 < back <= end and stream < MAX_STREAMS:  # They come from a row, which may be damaged.
        episodes[stream] = end - back
    state = _with_ids(state, state.contents.first, end, episodes)
    contents = replace(state.contents, priorities=priorities)
    return replace(state, contents=contents, branch=state.branch + 1)


def clear(state: State) -> State:
    end = state.contents.end
    state = _with_ids(state, end, end, {})
    return replace(state, contents=replace(state.contents, priorities=None))


def resize(state: State, capacity: int | None) -> State:
    contents = state.contents
    first = max(contents.first, contents.end - (capacity or MAX_IDS))
    state = _with_ids(state, first, contents.end, dict(contents.notes.open))
    return replace(state, contents=replace(state.contents, capacity=capacity))
