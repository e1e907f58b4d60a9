"""`check`: faults in the values, and in how episodes begin and end."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from diskreplay.fields.codec import Codec
from diskreplay.fields.numbers import is_float
from diskreplay.fields.schema import Schema
from diskreplay.inspection import graphs
from diskreplay.inspection.constants import constants
from diskreplay.inspection.figures import Episodes, only
from diskreplay.inspection.findings import Finding
from diskreplay.inspection.frames import Footage, Motion
from diskreplay.inspection.images import image_fields
from diskreplay.inspection.locating import Inspected, snapshot_of
from diskreplay.inspection.numbers import (
    NO_ROW,
    Sample,
    digests,
    numbers_in,
    rows_before,
    shared_rows,
)
from diskreplay.inspection.signals import Signal, is_clock, is_signal
from diskreplay.snapshot import Run, Snapshot
from diskreplay.storage.layout import Array

_STATE = re.compile("obs|state|pos|proprio|joint")
_FLAGGED = ("terminated", "truncated")
_FEW_EPISODES = 3
# Where some episodes do terminate early, a limit shows as a spike at a length that is not small.
_SPIKE, _SHORT = 10, 20


def check(source: Inspected, *, progress: bool = False) -> list[dict[str, Any]]:
    """The faults in the data. Damage to the files is for `verify` to find.

    Returns:
        A dict for each: its `kind` ("non_finite", "outlier", "jump", "time_gap", "frozen",
        "blank", "graph_index", "unflagged_reset", "autoreset", "time_limit" or "constant"), the
        `field` or `None`, a `message`, the `count` of rows that have it, and the `ids` of the
        first 1,000. `episodes` has the id of every episode with such a row, and `first_ids` the
        first such row in each; both are empty for "constant".
    """
    with snapshot_of(source, progress) as snapshot:
        return find_faults(snapshot)


@np.errstate(all="ignore")
def find_faults(snapshot: Snapshot, episodes: Episodes | None = None) -> list[dict[str, Any]]:
    # The returns are not needed, and would take a pass of their own.
    episodes = episodes or snapshot.index.table(snapshot.version, (), snapshot.rewards)
    return [
        *_bad_values(snapshot, episodes),
        *_unflagged_resets(snapshot, episodes),
        *_autoresets(snapshot, episodes),
        *_time_limits(snapshot, episodes),
        *constants(snapshot, episodes),
    ]


def _bad_values(snapshot: Snapshot, episodes: Episodes) -> list[dict[str, Any]]:
    """In one pass over the rows."""
    if not snapshot.rows:
        return []
    schema, sample = snapshot.schema, Sample(snapshot)
    signals = [codec for codec in schema.codecs.values() if is_signal(codec)]
    signals = [codec for codec in signals if _is_measured(schema, codec)]
    floats = [c.name for c in signals if is_float(c.field.dtype) and not is_clock(c)]
    states = _states(schema, floats)
    checks: list[Signal | Footage | _Arrays] = [
        *(Signal(sample, codec, is_state=codec.name in states) for codec in signals),
        *(_Arrays(snapshot, codec) for codec in schema.codecs.values() if _is_scanned(codec)),
    ]
    if images := [n for n in image_fields(schema) if schema.codecs[n].field.dtype != np.bool_]:
        motion = Motion(sample, states or [n for n in floats if n in schema.roles["action"]])
        footage = (Footage(sample, name, motion, episodes) for name in images)
        checks += [camera for camera in footage if camera.is_camera]
    for run in snapshot.scan("Checking values"):
        before = rows_before(run)
        for each in checks:
            each.add(run, before)
    return [finding for each in checks for finding in each.findings()]


def _is_measured(schema: Schema, codec: Codec) -> bool:
    """Other integers are counts and names, among which a large one means nothing."""
    has_role = codec.name in (*schema.roles["action"], *schema.rewards)
    return has_role or is_clock(codec) or is_float(codec.field.dtype)


def _states(schema: Schema, names: list[str]) -> list[str]:
    """Those that are observed. Where nothing is called an observation, those called a state."""
    repeats = set(schema.successors.values())
    observed = [name for name in names if name in schema.roles["obs"]]
    return observed or [name for name in names if _STATE.search(name) and name not in repeats]


def _is_scanned(codec: Codec) -> bool:
    has_floats = codec.kind not in ("str", "json", "graph") and is_float(codec.field.dtype)
    return codec.kind == "graph" or (has_floats and not is_signal(codec))


class _Arrays:
    """Numbers that are not finite in a field that is no signal, and stray indices in graphs."""

    def __init__(self, snapshot: Snapshot, codec: Codec) -> None:
        self._snapshot, self._codec = snapshot, codec
        self._found: dict[tuple[str, str], Finding] = {}

    def add(self, run: Run, before: Array) -> None:
        for ids, values in self._snapshot.pieces(self._codec.name, run.ids):
            for kind, part, rows in _bad_rows(self._codec, values):
                key = kind, self._codec.name + part
                self._found.setdefault(key, Finding(self._snapshot, *key)).add(ids[rows])

    def findings(self) -> Iterator[dict[str, Any]]:
        for (kind, name), finding in self._found.items():
            what = "NaN or infinite values" if kind == "non_finite" else "indices out of range"
            yield from finding.plain(f"{name} has {what} in {finding.rows}.")


def _bad_rows(codec: Codec, values: Any) -> Iterator[tuple[str, str, Any]]:
    for part, numbers in numbers_in(codec, values).items():
        if numbers.values.dtype.kind == "f" and (bad := ~np.isfinite(numbers.values)).any():
            yield "non_finite", part, numbers.rows_with(bad)
    if codec.kind == "graph":
        for row, graph in enumerate(values):
            for name in graphs.stray_indices(graph):
                yield "graph_index", f".{name}", [row]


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
        for ids in _breaks(snapshot):
            finding.add(ids)
        effect = "The store does not detect resets, so stacks and n-step returns run across them."
    yield from finding.plain(
        f"In {finding.rows}, obs is not the next_obs of the row before, "
        f"which has no end flag. {effect}"
    )


def _breaks(snapshot: Snapshot) -> Iterator[Array]:
    (names, laters), codecs = _observations(snapshot), snapshot.schema.codecs
    for run in snapshot.scan("Checking episodes") if names else ():
        before = rows_before(run)
        pairs = zip(names, laters, strict=True)
        same = np.all([shared_rows(run, before, codecs[a], codecs[b]) for a, b in pairs], axis=0)
        earlier = snapshot.shift(ids := run.ids[~same & (before != NO_ROW)], -1)
        ids, earlier = ids[earlier >= 0], earlier[earlier >= 0]
        yield ids[digests(snapshot, names, ids) != digests(snapshot, laters, earlier)]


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
    yield from finding.plain(
        f"An autoreset seems to be stored as a step in {finding.rows}: each "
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
    yield from finding.plain(
        f"{share} terminations fall at step {longest:,}, so they look like a time limit. If they "
        "are, flag them as truncated: a termination tells the learner that no reward can follow."
    )
