"""The statistics by which LeRobot normalises a feature."""

from typing import Any

import numpy as np

from diskreplay.storage.layout import Array

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_SAMPLE_VALUES = 1 << 20
_SAMPLE_SIDE = 64


def measured(values: Array, is_camera: bool) -> Array:
    """What the statistics are of: the rows, or of frames a grid of pixels, from 0 to 1."""
    if is_camera:
        step = max(values.shape[1] // _SAMPLE_SIDE, 1)
        return values[:, ::step, ::step].reshape(-1, 3, 1, 1) / 255
    return values.astype(np.float64).reshape(len(values), *(values.shape[1:] or [1]))


class Stats:
    """Exact moments of the values added. Given their `total` count, quantiles of a sample too."""

    def __init__(self, total: int = 0) -> None:
        self._total, self._count = total, 0
        self._sample: list[Array] = []
        self._rng = np.random.default_rng(0) if total else None
        self._min: Any = np.inf
        self._max: Any = -np.inf
        self._mean: Any = 0.0
        self._squares: Any = 0.0

    def add(self, values: Array) -> None:
        """Take more values, along the first axis."""
        count, share = len(values), len(values) / (self._count + len(values))
        shift = values.mean(0) - self._mean
        self._squares += values.var(0) * count + shift**2 * self._count * share
        self._mean += shift * share
        self._min = np.minimum(self._min, values.min(0))
        self._max = np.maximum(self._max, values.max(0))
        self._count += count
        if self._rng:
            wanted = max(_SAMPLE_VALUES / values[0].size, 100)
            self._sample.append(values[self._rng.random(count) < wanted / self._total])

    def result(self, rows: int) -> dict[str, list[Any]]:
        """Under LeRobot's names, for values that came from so many rows."""
        std = np.sqrt(self._squares / self._count)
        stats = {"min": self._min, "max": self._max, "mean": self._mean, "std": std}
        if self._sample:
            found = np.quantile(np.concatenate(self._sample), list(_QUANTILES.values()), axis=0)
            stats |= dict(zip(_QUANTILES, found, strict=True))
        return {name: values.tolist() for name, values in stats.items()} | {"count": [rows]}
