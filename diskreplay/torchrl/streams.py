"""Follows trajectories from batch to batch: by a collector's ids, or by a sampler's keys."""

from itertools import count, pairwise
from typing import Any

import numpy as np
import torch

from diskreplay.buffer import ReplayBuffer
from diskreplay.common.types import Array
from diskreplay.fields.numbers import as_array
from diskreplay.store import FIRST

TRAJECTORY = "collector/traj_ids"
_TRAJECTORY_KEY, _DONE_KEY = ("collector", "traj_ids"), ("next", "done")
_SPARE_STREAMS = 4096


class Streams:
    """The streams of the trajectories that are open, least recently used first.

    Their ids are all that tells envs apart once a script has flattened its batch.
    """

    def __init__(self, buffer: ReplayBuffer) -> None:
        self._buffer, self._open = buffer, dict[int, int]()
        row_range = buffer.store.latest()
        last_ids = row_range.open_episodes().items()
        lasts = sorted((id, stream) for stream, id in last_ids if id >= row_range.first)
        if lasts and TRAJECTORY in buffer.schema:
            ids, streams = zip(*lasts, strict=True)
            # Not through a view, which has no dropped rows.
            stored = buffer.store.read(row_range, np.array(ids), [TRAJECTORY])[TRAJECTORY]
            self._open = dict(zip(stored.ravel().tolist(), streams, strict=True))
        self._most = len(self._open)

    def of(self, envs: Array, trajectories: Array, ended: Array) -> Array:
        """The stream of each row, given its env's place in the batch, its id and its `done`."""
        known, changes = self._open, (np.diff(trajectories) != 0) | (np.diff(envs) != 0)
        self._forget_abandoned(set(trajectories.tolist()))
        used = set(known.values())
        free = (stream for stream in count() if stream not in used)
        streams, vacant = np.empty(len(envs), np.int64), None
        for start, stop in pairwise([0, *(np.flatnonzero(changes) + 1).tolist(), len(envs)]):
            trajectory = int(trajectories[start])
            stream = known.pop(trajectory, None)
            if stream is None:
                stream = next(free) if vacant is None or envs[start - 1] != envs[start] else vacant
            streams[start:stop], vacant = stream, stream if ended[stop - 1] else None
            if vacant is None:
                known[trajectory] = stream
        return streams

    def _forget_abandoned(self, present: set[int]) -> None:
        """A collector may drop a trajectory with no `done`, as `reset_at_each_iter` does."""
        self._most = max(self._most, len(present))
        if len(self._open) > 2 * (kept := _SPARE_STREAMS + self._most):
            stale = [key for key in list(self._open)[:-kept] if key not in present]
            self._buffer.store.interrupt([self._open.pop(key) for key in stale])


class Boundaries:
    """Where a `SliceSampler` sees a trajectory end, by keys other than those of a collector."""

    def __init__(self, sampler: Any) -> None:
        self._id_key = getattr(sampler, "traj_key", None)
        ends = getattr(sampler, "end_keys", None) or [getattr(sampler, "end_key", None)]
        self.end_keys = [key for key in ends if key]
        self.last: dict[int, Array] = {}
        """The `after` tag of each stream's newest row."""

    def tags(self, rows: Any) -> tuple[Array, Array] | None:
        """Each row's trajectory id with `False`, and with its end flag: `before` and `after`.

        A row goes on from another if its `before` equals the other's `after`.
        """
        key = self._id_key or _TRAJECTORY_KEY
        if not self._id_key and rows.get(key, None) is None:
            key = "episode"  # As TorchRL chooses.
        found = {
            own: as_array(values, str(own)).reshape(len(values), -1)
            for own in (key, *self.end_keys)
            if own not in (_TRAJECTORY_KEY, _DONE_KEY)
            and torch.is_tensor(values := rows.get(own, None))
        }
        if not found:
            return None
        none = np.zeros((len(rows), 1), np.bool_)
        ids = found.pop(key, none)
        ended = np.any([none, *(flags.all(1, keepdims=True) for flags in found.values())], axis=0)
        return np.hstack([ids, none]), np.hstack([ids, ended])

    def flags(self, rows: Any, streams: Array) -> tuple[Array | None, dict[int, Array]]:
        """`FIRST` where a trajectory starts, and what to add to `last` once rows are stored."""
        if (tags := self.tags(rows)) is None:
            return None, {}
        order = np.argsort(streams, kind="stable")
        before, after, streams = tags[0][order], tags[1][order], streams[order]
        previous, last = np.roll(after, 1, axis=0), {}
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(streams)) + 1), len(streams)]):
            stream = int(streams[start])
            previous[start] = self.last.get(stream, before[start])
            last[stream] = after[stop - 1].copy()
        firsts = np.empty(len(order), np.bool_)
        firsts[order] = (before != previous).any(axis=1)
        return np.where(firsts, FIRST, 0), last
