"""The statistics by which LeRobot normalises a feature."""

from typing import Any

import numpy as np

from diskreplay.moments import Moments
from diskreplay.storage.layout import Array

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_SAMPLE_VALUES = 1 << 20
_SAMPLE_SIDE = 64


class Stats:
    """Those of one feature of `rows` rows, for each episode and for the whole dataset.

    A camera's are by channel, from 0 to 1, over a grid of its pixels. Any other feature's are
    exact, and the whole dataset's also have the quantiles of a sample.
    """

    def __init__(self, rows: int, is_camera: bool) -> None:
        self._rows, self._is_camera = rows, is_camera
        self._episode = self._dataset = Moments()
        self._sample: list[Array] = []
        self._rng = np.random.default_rng(0)

    def add(self, values: Array) -> None:
        if self._is_camera:
            step = max(values.shape[1] // _SAMPLE_SIDE, 1)
            values = values[:, ::step, ::step].reshape(-1, 3, 1, 1) / 255
        else:
            values = values.astype(np.float64).reshape(len(values), *(values.shape[1:] or [1]))
            wanted = max(_SAMPLE_VALUES / values[0].size, 100)
            self._sample.append(values[self._rng.random(len(values)) < wanted / self._rows])
        self._episode += Moments.of(values)

    def end_episode(self, rows: int) -> dict[str, list[Any]]:
        episode, self._episode = self._episode, Moments()
        self._dataset += episode
        return _named(episode, rows)

    def of_dataset(self) -> dict[str, list[Any]]:
        stats = _named(self._dataset, self._rows)
        if self._sample:
            found = np.quantile(np.concatenate(self._sample), list(_QUANTILES.values()), axis=0)
            stats |= dict(zip(_QUANTILES, found.tolist(), strict=True))
        return stats


def _named(moments: Moments, rows: int) -> dict[str, list[Any]]:
    stats = {"min": moments.low, "max": moments.high, "mean": moments.mean, "std": moments.std}
    return {name: values.tolist() for name, values in stats.items()} | {"count": [rows]}
