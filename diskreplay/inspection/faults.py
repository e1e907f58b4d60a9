"""`check`: faults in the values, and in how episodes begin and end."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from diskreplay.fields.codec import Codec
from diskreplay.fields.numbers import is_float
from diskreplay.inspection import graphs
from diskreplay.inspection.figures import Episodes, only
from diskreplay.inspection.findings import MAX_LISTED_IDS, Finding
from diskreplay.inspection.locating import Inspected, snapshot_of
from diskreplay.inspection.numbers import digests, numbers_in
from diskreplay.inspection.wording import counted, number
from diskreplay.snapshot import Snapshot
from diskreplay.storage.layout import Array

_FEW_ROWS = 20  # Among fewer, a field may well be constant by chance.
_LARGEST_STEP = 1 << 16
_FLAGGED = ("terminated", "truncated")
_FEW_EPISODES = 3
# Where some episodes do terminate early, a limit shows as a spike at a length that is not small.
_SPIKE, _SHORT = 10, 20


def check(source: Inspected, *, progress: bool = False) -> list[dict[str, Any]]:
    """The faults in the data. Damage to the files is for `verify` to find.

    Returns:
        A dict for each: its `kind` ("non_finite", "graph_index", "constant", "unflagged_reset",
        "autoreset" or "time_limit"), the `field` or `None`, a `message`, the `count` of rows that
        have it, and the `ids` of the first 1,000.
    """
    with snapshot_of(source, progress) as snapshot:
        return find_faults(snapshot, snapshot.episode_table())


def find_faults(snapshot: Snapshot, episodes: Episodes) -> list[dict[str, Any]]:
    return [
        *_bad_values(snapshot),
        *_unflagged_resets(snapshot, episodes),
        *_autoresets(snapshot, episodes),
        *_time_limits(snapshot, episodes),
        *_constants(snapshot),
    ]


def _bad_values(snapshot: Snapshot) -> Iterator[dict[str, Any]]:
    codecs = [
        codec
        for codec in snapshot.schema.codecs.values()
        if codec.kind == "graph"
        or (codec.kind not in ("str", "json") and is_float(codec.field.dtype))
    ]
    found: dict[tuple[str, str], Finding] = {}
    for run in snapshot.scan("Checking values"):
        for codec in codecs:
            for ids, values in snapshot.pieces(codec.name, run.ids):
                for kind, part, rows in _bad_rows(codec, values):
                    key = kind, codec.name + part
                    found.setdefault(key, Finding(snapshot, *key)).add(ids[rows])
    for (kind, name), finding in found.items():
        what = "NaN or infinite values" if kind == "non_finite" else "indices out of range"
        yield finding.plain(f"{name} has {what} in {counted(finding.count, 'row')}.")


def _bad_rows(codec: Codec, values: Any) -> Iterator[tuple[str, str, Any]]:
    for part, numbers in numbers_in(codec, values).items():
        if numbers.values.dtype.kind == "f" and (bad := ~np.isfinite(numbers.values)).any():
            yield "non_finite", part, numbers.rows_with(bad)
    if codec.kind == "graph":
        for row, graph in enumerate(values):
            for name in graphs.stray_indices(graph):
                yield "graph_index", f".{name}", [row]


def _constants(snapshot: Snapshot) -> Iterator[dict[str, Any]]:
    if snapshot.rows < _FEW_ROWS:
        return
    schema, implied = snapshot.schema, set()
    for name in sorted(schema.codecs, key=lambda name: name not in schema.successors):
        value = snapshot.value(name, snapshot.ids[0])
        if name in implied or _may_be_constant(snapshot, name, value) or _varies(snapshot, name):
            continue
        implied.add(schema.successors.get(name))
        finding = Finding(snapshot, "constant", name)
        finding.count, finding.ids = snapshot.rows, list(map(int, snapshot.ids[:MAX_LISTED_IDS]))
        yield finding.plain(f"{name} is {_described(value)} in all {snapshot.rows:,} rows.")


def _may_be_constant(snapshot: Snapshot, name: str, value: Any) -> bool:
    """A flag that is never set, the same reward for each step and an empty `info` are usual."""
    if name in snapshot.schema.endings.codecs:
        return not value.all()
    if name in snapshot.schema.rewards:
        return bool(value.any())
    return value.size == 0 if isinstance(value, np.ndarray | np.generic) else value in ({}, None)


def _varies(snapshot: Snapshot, name: str) -> bool:
    """In growing steps, since most fields show it at once."""
    start, step = 0, 16
    wanted = digests(snapshot, [name], np.array(snapshot.ids[:1]))
    while len(ids := snapshot.at(np.arange(start, min(start + step, snapshot.rows)))):
        if (digests(snapshot, [name], ids) != wanted).any():
            return True
        start, step = start + step, min(2 * step, _LARGEST_STEP)
    return False


def _described(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        low, high = value.min().item(), value.max().item()
        if low == high:
            return str(low).lower() if isinstance(low, bool) else number(low)
    return "the same"


def _observations(snapshot: Snapshot) -> tuple[list[str], list[str]]:
    """The fields of `obs` that have a `next_obs`, and those."""
    successors = snapshot.schema.successors
    names = [name for name in snapshot.schema.roles["obs"] if name in successors]
    return names, [successors[name] for name in names]


def _neighbours(episodes: Episodes) -> tuple[Episodes, Episodes]:
    """Each episode that another follows in its stream, and that other, by the other's id."""
    order = np.argsort(episodes["stream"], kind="stable")
    pairs = np.flatnonzero(np.diff(episodes["stream"][order]) == 0)
    pairs = pairs[np.argsort(order[pairs + 1])]
    return only(episodes, order[pairs]), only(episodes, order[pairs + 1])


def _unflagged_resets(snapshot: Snapshot, episodes: Episodes) -> Iterator[dict[str, Any]]:
    finding = Finding(snapshot, "unflagged_reset")
    if snapshot.schema.options.detect_resets:
        before, after = _neighbours(episodes)
        finding.add(after["id"][before["ending"] == "reset"])
        effect = "Each starts a new episode here. Flag the last step, or give each env a stream."
    else:
        for ids in _jumps(snapshot):
            finding.add(ids)
        effect = "The store does not detect resets, so stacks and n-step returns run across them."
    if finding.count:
        yield finding.plain(
            f"In {counted(finding.count, 'row')}, obs is not the next_obs of the row before, "
            f"which has no end flag. {effect}"
        )


def _jumps(snapshot: Snapshot) -> Iterator[Array]:
    names, laters = _observations(snapshot)
    if names:
        for run in snapshot.scan("Checking episodes"):
            linked = run.previous() >= snapshot.first
            ids, before = run.ids[linked], run.previous()[linked]
            yield ids[digests(snapshot, names, ids) != digests(snapshot, laters, before)]


def _autoresets(snapshot: Snapshot, episodes: Episodes) -> Iterator[dict[str, Any]]:
    """Rows that lead from an episode's final observation to another, with no reward or flag."""
    names, laters = _observations(snapshot)
    if not names:
        return
    before, after = _neighbours(episodes)
    flagged = np.isin(before["ending"], _FLAGGED)
    flagged &= (after["length"] > 1) | ~np.isin(after["ending"], _FLAGGED)
    flagged[flagged] = snapshot.rewards(after["id"][flagged]) == 0
    ids = after["id"][flagged]
    seen = digests(snapshot, names, ids)
    suspect = seen == digests(snapshot, laters, before["last_id"][flagged])
    suspect[suspect] = seen[suspect] != digests(snapshot, laters, ids[suspect])
    if not suspect.any():
        return
    # Where states are few, an episode may end by chance just where the next one begins.
    whole = episodes["id"][snapshot.index.episodes()[1]["whole"]]
    starts = digests(snapshot, names, np.setdiff1d(whole, ids[suspect]))
    finding = Finding(snapshot, "autoreset").add(ids[suspect & ~np.isin(seen, starts)])
    if finding.count:
        yield finding.plain(
            f"An autoreset seems to be stored as a step in {counted(finding.count, 'row')}: each "
            "starts at the final observation of the episode before, and has no reward. Leave them "
            "out with extend(..., where=), or record with diskreplay.gym.RecordVector."
        )


def _time_limits(snapshot: Snapshot, episodes: Episodes) -> Iterator[dict[str, Any]]:
    """Terminations at the greatest length that any episode reaches."""
    longest = int(episodes["length"].max(initial=0))
    done = only(episodes, episodes["complete"])
    lengths, terminated = done["length"], done["ending"] == "terminated"
    at_limit = done["last_id"][terminated & (lengths == longest)]
    # If the limit has a flag of its own, these did terminate on the last step.
    is_flagged = (lengths[done["ending"] == "truncated"] == longest).any()
    if longest < 2 or len(at_limit) < _FEW_EPISODES or is_flagged:
        return
    just_short, total = int((lengths[terminated] == longest - 1).sum()), int(terminated.sum())
    if len(at_limit) == total:
        share = f"All {len(at_limit):,}"
    elif longest >= _SHORT and len(at_limit) >= _SPIKE * (just_short + 1):
        share = f"{len(at_limit):,} of {total:,}"
    else:
        return
    finding = Finding(snapshot, "time_limit").add(np.sort(at_limit))
    yield finding.plain(
        f"{share} terminations fall at step {longest:,}, so they look like a time limit. If they "
        "are, flag them as truncated: a termination tells the learner that no reward can follow."
    )
