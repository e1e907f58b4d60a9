"""Answers from the episode index. An episode is named by the address of its record."""

import numpy as np
from cython import NULL, address, bint, cast, cfunc, double, exceptval, nogil, pointer, sizeof, void
from cython.cimports.diskreplay._native.episodes import (
    AN_ENDING,
    BY_TERMINATION,
    ITS_END,
    ITS_START,
    Episode,
    Index,
    Places,
    Stream,
    episodes_of,
    id_at,
    likely_step,
    may_enter,
    places_of,
    search,
    step_at,
)
from cython.cimports.diskreplay._native.memory import (
    Ints,
    as_ints,
    bools,
    bytes_of,
    floats,
    int64,
    ints,
    length,
    new_ints,
    new_table,
    prefetch,
    uint32,
)
from cython.cimports.diskreplay._native.rows import (
    MAX_IDS,
    SOURCE_SHIFT,
    Row,
    Table,
    find_extents,
    request,
    row_in,
    table_of,
)
from cython.cimports.numpy import import_array

from diskreplay.common.types import Array

import_array()

EPISODE_AT, STEP, REMAINING, STREAM_AT = range(4)
"""The rows of what `locate` gives. EPISODE_AT is 0 for an id that is not in the store."""
ENDINGS = ("terminated", "truncated", "reset", "cut", "open", "interrupted")
TERMINATED, TRUNCATED, RESET, CUT, OPEN, INTERRUPTED = range(len(ENDINGS))
NO_START, NO_END, UNFINISHED = ITS_START, ITS_END, AN_ENDING
EPISODE = np.dtype(
    [
        *((name, "i8") for name in ("head", "last", "length", "stride", "ids")),
        *(("room", "i4"), ("number", "u4"), ("origin", "i8"), ("total", "f8"), ("summed", "i8")),
        *(("stream", "i4"), ("ending", "u1"), ("whole", "?"), ("lacks", "u1"), ("dropped", "?")),
    ]
)
"""An `Episode`, for NumPy."""
assert EPISODE.itemsize == sizeof(Episode)


@cfunc
@nogil
@exceptval(check=False)
def _likely_episode(stream: pointer[Stream], row: Row) -> pointer[Episode]:
    """A row bears the count of episodes so far, which with one stream leads straight to its own."""
    span: uint32 = stream.stop[-1].number - stream.start.number
    share = cast(double, cast(uint32, row.episodes - stream.start.number)) / max(span, 1)
    return stream.start + cast(int64, min(share, 1.0) * (stream.stop - stream.start - 1) + 0.01)


@cfunc
@nogil
@exceptval(check=False)
def _find_streams(
    table: pointer[Table],
    indexes: pointer[pointer[Index]],
    sources: int64,
    ids: Ints,
    count: int64,
    places: Places,
    cold: bint,
) -> void:
    """It leaves each id's row in place of its `remaining`."""
    rows, row = cast(pointer[Row], places.remaining), cast(Row, NULL)
    find_extents(table, ids, places.steps, count)
    for item in range(count):
        source, own = ids[item] >> SOURCE_SHIFT, ids[item] & (MAX_IDS - 1)
        extent = places.steps[item]
        rows[item], places.streams[item] = NULL, NULL
        if 0 <= source < sources and indexes[source].first <= own < indexes[source].end:
            rows[item] = row_in(table, extent, ids[item])
            request(rows[item], table.record_sizes[extent], cold, row)
            row = rows[item]
    for item in range(count):
        if rows[item]:
            index, number = indexes[ids[item] >> SOURCE_SHIFT], rows[item].stream
            if number < index.width:
                places.streams[item] = index.streams + number
                prefetch(places.streams[item])


@cfunc
@nogil
@exceptval(check=False)
def _find_episodes(ids: Ints, count: int64, places: Places, with_dropped: bint) -> void:
    for item in range(count):
        stream, places.episodes[item] = places.streams[item], NULL
        if stream != NULL and stream.stamp and ids[item] & (MAX_IDS - 1) >= stream.head:
            places.episodes[item] = _likely_episode(stream, cast(Row, places.remaining[item]))
            prefetch(places.episodes[item])
            prefetch(places.episodes[item] + 1)
    for item in range(count):
        if places.episodes[item]:
            start, own = places.streams[item].start, ids[item] & (MAX_IDS - 1)
            listed, guess = places.streams[item].stop - start, places.episodes[item] - start
            episode = start + search(start, sizeof(Episode), listed, guess, 0, -1, own)
            if episode.ids:
                prefetch(episode.ids + likely_step(episode, own))
            places.episodes[item] = episode
    for item in range(count):
        episode, own = places.episodes[item], ids[item] & (MAX_IDS - 1)
        step = step_at(episode, own) if episode else 0
        places.steps[item] = step
        places.remaining[item] = episode.length - 1 - step if episode else 0
        # Another id means that the file has changed since.
        if episode != NULL and (
            (episode.dropped and not with_dropped) or id_at(episode, step) != own
        ):
            places.episodes[item] = NULL


def locate(
    extents: Array, indexes: Array, ids: Array, cold: bint, with_dropped: bint = False
) -> Array:
    """Where each id is. It works in passes over all of them, so that cache misses overlap.

    `indexes` has the address of each store's index, and `extents` their tables, joined.
    """
    table, ids, sources = table_of(extents), as_ints(ids), length(indexes, 0)
    count, wanted, found = length(ids, 0), ints(ids), new_table(4, len(ids))
    places, own = places_of(found), cast(pointer[pointer[Index]], ints(indexes))
    with nogil:
        _find_streams(address(table), own, sources, wanted, count, places, cold)
        _find_episodes(wanted, count, places, with_dropped)
    return found


def ids_at(addresses: Array, steps: Array) -> Array:
    """The id at a step of each episode, or -1."""
    addresses, steps, found = as_ints(addresses), as_ints(steps), new_ints(len(steps))
    episodes, wanted, ids = episodes_of(addresses), ints(steps), ints(found)
    for item in range(length(steps, 0)):
        is_there: bint = episodes[item] != NULL and 0 <= wanted[item] < episodes[item].length
        ids[item] = id_at(episodes[item], wanted[item]) if is_there else -1
    return found


def fill_slots(located: Array, ids: Array, offsets: Array, limits: Array, cross: bint) -> Array:
    """The `found` of `gather`, given what `locate` gave and each slot's offset.

    A slot outside the episode (with `cross`, the stream) has the nearest row. For each source,
    `limits` has the rows that a transition uses after its own (or -1), whether it needs one more
    for its `next_obs`, and the address of its `Filters.sides`.
    """
    last: int64
    low: int64
    ids, places, depth, count = as_ints(ids), places_of(located), length(offsets, 0), len(ids)
    found, own = new_table(depth + 3, count), 0
    wanted, shifts, rules, slots = ints(ids), ints(offsets), ints(limits), ints(found)
    with nogil:
        while own < depth and shifts[own] < 0:
            own += 1
        for item in range(count):
            episode, step, low, last = places.episodes[item], places.steps[item], 0, -1
            oldest = places.streams[item].start if cross else episode
            newest = places.streams[item].stop - 1 if cross else episode
            rule = rules + 3 * (wanted[item] >> SOURCE_SHIFT)
            sides = cast(Ints, rule[2])
            while step + shifts[0] < 0 and episode > oldest and may_enter(episode - 1, sides):
                episode -= 1
                step += episode.length
            for slot in range(depth):
                while (
                    step + shifts[slot] >= episode.length
                    and episode < newest
                    and may_enter(episode + 1, sides)
                ):
                    step -= episode.length
                    episode += 1
                low += step + shifts[slot] < 0
                last += step + shifts[slot] < episode.length
                nearest = id_at(episode, min(max(step + shifts[slot], 0), episode.length - 1))
                slots[slot * count + item] = (wanted[item] & -MAX_IDS) + nearest
            used = last
            if rule[0] >= 0:
                # Without `next_obs`, a final row that did not terminate only gives its `obs`.
                spare = 1 if rule[1] and episode.ending != BY_TERMINATION else 0
                used = own + max(min(places.remaining[item] - spare, rule[0]), 0)
            rest = slots + depth * count + item
            rest[0], rest[count], rest[2 * count] = used, min(used + 1, last), low
    return found


def find_keys(located: Array, ids: Array, keys: Array, starts: Array) -> tuple[Array, int]:
    """Where the first id of each item's episode is among its source's keys, which rise.

    Those run from one of `starts` to the next. The first is below any id, and stands for those that
    are not there. An episode whose first row is evicted gets -1; it also gives how many did.
    """
    ids, found, headless = as_ints(ids), new_ints(len(ids)), 0
    episodes, wanted, positions, edges = episodes_of(located), ints(ids), ints(found), ints(starts)
    for item in range(length(ids, 0)):
        start, head = edges[wanted[item] >> SOURCE_SHIFT], episodes[item].head
        own, count = ints(keys) + start, edges[(wanted[item] >> SOURCE_SHIFT) + 1] - start
        positions[item] = start
        if not episodes[item].whole:
            positions[item], headless = -1, headless + 1
        elif count > 1 and own[1] <= head <= own[count - 1]:
            share = cast(double, head - own[1]) / max(own[count - 1] - own[1], 1)
            at = search(own, 8, count, 1 + cast(int64, share * (count - 2) + 0.5), 0, -1, head)
            positions[item] += at if own[at] == head else 0
    return found, headless


def copy_records(addresses: Array) -> Array:
    addresses, found = as_ints(addresses), np.empty(len(addresses), EPISODE)
    episodes, records = episodes_of(addresses), cast(pointer[Episode], bytes_of(found))
    for item in range(length(addresses, 0)):
        records[item] = episodes[item][0]
    return found


def mark_dropped(addresses: Array, dropped: Array) -> None:
    episodes, marks = episodes_of(addresses), bools(dropped)
    for item in range(length(addresses, 0)):
        episodes[item].dropped = marks[item]


def forget_rewards(addresses: Array) -> None:
    episodes = episodes_of(addresses)
    for item in range(length(addresses, 0)):
        episodes[item].total, episodes[item].summed = 0, 0


def add_rewards(addresses: Array, rewards: Array) -> None:
    """Count each reward as that of its episode's next row."""
    episodes, values = episodes_of(addresses), floats(rewards)
    for item in range(length(addresses, 0)):
        episodes[item].total += values[item]
        episodes[item].summed += 1
