"""Gives each of a collector's trajectories a stream, so that it goes on from batch to batch."""

from itertools import count, pairwise

import numpy as np

from diskreplay.buffer import ReplayBuffer
from diskreplay.storage.layout import Array

TRAJECTORY = "collector/traj_ids"
_SPARE_STREAMS = 4096


class Streams:
    """The streams of the trajectories that are open, least recently used first.

    Their ids are all that tells envs apart once a script has flattened its batch.
    """

    def __init__(self, buffer: ReplayBuffer) -> None:
        self._buffer, self._open = buffer, dict[int, int]()
        version = table, first, end = buffer.store.reader.latest()
        lasts = sorted((id, stream) for stream, id in table.open_episodes(end).items())
        if (lasts := [pair for pair in lasts if pair[0] >= first]) and TRAJECTORY in buffer.schema:
            ids, streams = zip(*lasts, strict=True)
            # Not through a view, which has no dropped rows.
            stored = buffer.store.read(version, np.array(ids), [TRAJECTORY])[TRAJECTORY]
            self._open = dict(zip(stored.tolist(), streams, strict=True))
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
            self._buffer.appender.end_episode([self._open.pop(key) for key in stale])
