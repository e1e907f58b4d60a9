"""Faults in how episodes begin and end: resets with no flag, autoresets and time limits."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from diskreplay._native.statistics import NO_ROW, rows_before
from diskreplay.common.types import Array
from diskreplay.inspection.checks.findings import Finding
from diskreplay.inspection.episode_table import Episodes, only
from diskreplay.inspection.values import digests, shared_rows
from diskreplay.store.snapshot import Snapshot

_FLAGGED = ("terminated", "truncated")
_FEW_EPISODES = 3
# Where some episodes do terminate early, a limit shows as a spike at a length that is not small.
_SPIKE, _SHORT = 10, 20


def _observations(snapshot: Snapshot) -> tuple[list[str], list[str]]:
    """The fields of `obs` that have a twin in `next_obs`, and those twins."""
    successors = snapshot.schema.base.successors  # An added pair shows no reset.
    names = [name for name in snapshot.schema.roles["obs"] if name in successors]
    return names, [successors[name] for name in names]


class Neighbours(NamedTuple):
    """Pairs of episodes that follow each other in one stream, with no dropped one between."""

    before: Episodes
    after: Episodes

    @classmethod
    def of(cls, snapshot: Snapshot, episodes: Episodes) -> "Neighbours":
        if snapshot.table.has_drops:
            every = Snapshot(snapshot.store, snapshot.row_range, with_dropped=True)
            episodes = every.episode_table(returns=False)
        order = np.argsort(episodes["stream"], kind="stable")
        is_kept = snapshot.has(episodes["id"])[order]
        (pairs,) = np.nonzero(
            (np.diff(episodes["stream"][order]) == 0) & is_kept[:-1] & is_kept[1:]
        )
        pairs = pairs[np.argsort(order[pairs + 1])]
        return cls(only(episodes, order[pairs]), only(episodes, order[pairs + 1]))


def unflagged_resets(snapshot: Snapshot, pairs: Neighbours) -> Iterator[dict[str, Any]]:
    finding = Finding(snapshot, "unflagged_reset")
    if snapshot.schema.options.detect_resets:
        finding.add(pairs.after["id"][pairs.before["ending"] == "reset"])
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
    """The ids of the rows whose `obs` is not the `next_obs` of the row before."""
    (names, laters), codecs = _observations(snapshot), snapshot.schema.codecs
    for run in snapshot.scan("Checking episodes") if names else ():
        before = rows_before(run.ids, run.records)
        pairs = zip(names, laters, strict=True)
        same = np.all([shared_rows(run, before, codecs[a], codecs[b]) for a, b in pairs], axis=0)
        earlier = snapshot.shift(ids := run.ids[~same & (before != NO_ROW)], -1)
        ids, earlier = ids[earlier >= 0], earlier[earlier >= 0]
        yield ids[digests(snapshot, names, ids) != digests(snapshot, laters, earlier)]


def autoresets(snapshot: Snapshot, pairs: Neighbours) -> Iterator[dict[str, Any]]:
    """Rows that lead from an episode's final observation to another, with no reward or flag."""
    names, laters = _observations(snapshot)
    if not names:
        return
    before, after = pairs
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
    found = snapshot.index.episodes()[1]
    starts = digests(snapshot, names, np.setdiff1d(found["head"][found["whole"]], ids[suspect]))
    finding = Finding(snapshot, "autoreset").add(ids[suspect & ~np.isin(seen, starts)])
    yield from finding.plain(
        f"An autoreset seems to be stored as a step in {finding.rows}: each "
        "starts at the final observation of the episode before, and has no reward. Leave them "
        "out with extend(..., where=), or record with diskreplay.gym.RecordVector."
    )


def time_limits(snapshot: Snapshot, episodes: Episodes) -> Iterator[dict[str, Any]]:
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
