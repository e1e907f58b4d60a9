"""The statistics by which LeRobot normalises a feature."""

from typing import Any

import numpy as np

from diskreplay.common.types import Array
from diskreplay.stats.summaries import Moments

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_SAMPLE_VALUES = 1 << 18
_SAMPLE_SIDE = 64


class Stats:
    """Those of `rows` rows of one feature, for each place on its last axis, as LeRobot has them.

    A camera's are over a grid of its pixels, with colours from 0 to 1. Any other feature's are
    exact, but for quantiles of more than 262,144 values, which are those of a sample.
    """

    def __init__(self, rows: int, is_camera: bool) -> None:
        self._rows, self._is_camera = rows, is_camera
        self._moments = Moments()
        self._sample: list[Array] = []
        self._rng = np.random.default_rng(0)

    def add(self, values: Array) -> None:
        if self._is_camera:
            step = max(values.shape[1] // _SAMPLE_SIDE, 1)
            values = values[:, ::step, ::step] / (255 if values.dtype == np.uint8 else 1)
            values = np.nan_to_num(values, posinf=0, neginf=0)  # As sensors mark an unknown depth.
        count = self._rows * values[0].size
        values = values.astype(np.float64).reshape(-1, *(values.shape[1:][-1:] or [1]))
        self._moments += Moments.of(values)
        share = max(_SAMPLE_VALUES, 100 * values.shape[1]) / count
        self._sample.append(values[self._rng.random(len(values)) < share])

    def figures(self) -> dict[str, list[Any]]:
        own = self._moments
        found = np.quantile(np.concatenate(self._sample), list(_QUANTILES.values()), axis=0)
        figures = {"min": own.low, "max": own.high, "mean": own.mean, "std": own.std}
        figures |= dict(zip(_QUANTILES, found, strict=True))
        shape = (-1, 1, 1) if self._is_camera else (-1,)
        return {n: v.reshape(shape).tolist() for n, v in figures.items()} | {"count": [self._rows]}
