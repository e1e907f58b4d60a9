"""`episodes`: a table of every episode, from one pass over the records."""

from collections.abc import Iterator

import numpy as np

from diskreplay.inspection.locating import Source
from diskreplay.inspection.snapshot import Run, Snapshot, snapshot_of
from diskreplay.storage.layout import ENDED, FIRST, MAX_STREAMS, TERMINATED, Array

ENDINGS = ("terminated", "truncated", "reset", "cut", "open")
EPISODE = np.dtype(
    [
        ("id", "i8"),
        ("last_id", "i8"),
        ("stream", "i4"),
        ("length", "i8"),
        ("return", "f8"),
        ("ending", "u1"),
        ("whole", "?"),
    ]
)
"""`ending` is an index into ENDINGS. `whole` is false if the first rows were evicted."""
_TERMINATED, _TRUNCATED, _RESET, _CUT, _OPEN = range(len(ENDINGS))


def episodes(source: Source, *, progress: bool = False) -> dict[str, Array]:
    """A table of the episodes, in the order of `buffer.episodes()`, as a dict of columns.

    Returns:
        `id` and `last_id`, of the first and the last row; `stream`; `length`; `return`, the sum
        of all agents' rewards, if the store has any; `complete`, false if open or partly evicted;
        and `ending`: "terminated" or "truncated" by its flags, "reset" with no flag, "cut" by
        `end_episode` or by reopening, or "open".
    """
    with snapshot_of(source, progress) as snapshot:
        return columns(take_census(snapshot), bool(snapshot.reward_names()))


def columns(census: Array, has_reward: bool) -> dict[str, Array]:
    names = ["id", "last_id", "stream", "length", *["return"] * has_reward]
    return {name: census[name].copy() for name in names} | {
        "ending": np.array(ENDINGS)[census["ending"]],
        "complete": complete(census),
    }


def complete(census: Array) -> Array:
    mask: Array = census["whole"] & (census["ending"] != _OPEN)
    return mask


def ended(census: Array, *endings: str) -> Array:
    """Which episodes have one of these endings."""
    return np.isin(census["ending"], [ENDINGS.index(ending) for ending in endings])


def take_census(snapshot: Snapshot) -> Array:
    """An EPISODE for each episode, ordered by first row."""
    census, count = np.zeros(0, EPISODE), 0
    latest = np.full(MAX_STREAMS, -1)
    before_resets = [np.zeros(0, np.int64)]
    for run in snapshot.runs("Counting episodes"):
        flags, back = run.headers["flags"], run.headers["back"]
        streams, firsts = run.headers["stream"] % MAX_STREAMS, flags & FIRST != 0
        labels, heads = _label(streams, firsts, latest, count)
        if count + len(heads) > len(census):
            census = np.concatenate([census, np.zeros(count + len(heads), EPISODE)])
        new, count = census[count : count + len(heads)], count + len(heads)
        new["id"], new["stream"], new["whole"] = run.ids[heads], streams[heads], firsts[heads]
        _extend(census, labels, run, snapshot.rewards(run.ids))
        before_resets.append((run.ids - back)[firsts & (back > 0)])
    census = census[:count]
    census["ending"][np.isin(census["last_id"], np.concatenate(before_resets))] = _RESET
    still_open = list(snapshot.table.open_episodes(snapshot.end).values())
    census["ending"][np.isin(census["last_id"], still_open)] = _OPEN
    return census


def _extend(census: Array, labels: Array, run: Run, rewards: Array) -> None:
    """Count a run's rows into their episodes."""
    touched, from_end, groups, lengths = np.unique(labels[::-1], True, True, True)
    lasts = len(labels) - 1 - from_end
    flags = run.headers["flags"][lasts]
    by_flag = [flags & TERMINATED != 0, flags & ENDED != 0]
    census["ending"][touched] = np.select(by_flag, [_TERMINATED, _TRUNCATED], _CUT)
    census["last_id"][touched] = run.ids[lasts]
    census["length"][touched] += lengths
    with np.errstate(all="ignore"):
        census["return"][touched] += np.bincount(groups[::-1], rewards)


def _label(streams: Array, firsts: Array, latest: Array, count: int) -> tuple[Array, Array]:
    """The number of each row's episode, and the rows that head new ones.

    `count` episodes are known, and `latest`, which is brought up to date, has each stream's last.
    """
    order = np.argsort(streams, kind="stable")
    edges = np.flatnonzero(np.diff(streams[order])) + 1
    leading, trailing = order[np.append(0, edges)], order[np.append(edges - 1, -1)]
    labels, is_head = np.full(len(streams), -1), firsts.copy()
    labels[leading] = latest[streams[leading]]
    is_head[leading] |= labels[leading] < 0
    heads = np.flatnonzero(is_head)
    labels[heads] = count + np.arange(len(heads))
    known = np.where(labels[order] >= 0, np.arange(len(order)), 0)
    labels[order] = labels[order][np.maximum.accumulate(known)]
    latest[streams[trailing]] = labels[trailing]
    return labels, heads


def rows_of(snapshot: Snapshot, episode: np.void) -> Iterator[Array]:
    """The ids of an episode's rows, in runs."""
    for start, headers in snapshot.table.headers(int(episode["id"]), int(episode["last_id"]) + 1):
        yield start + np.flatnonzero(headers["stream"] == episode["stream"])
