"""The dimensions of a field of numbers, as the lines of a chart."""

from collections.abc import Iterable

import numpy as np

from diskreplay.common.types import Array
from diskreplay.inspection.drawing.scales import drawable
from diskreplay.inspection.formatting import MAX_DIMENSIONS
from diskreplay.stats.summaries import real_numbers

_LINES, _STILL = 8, 1e-6


def as_lines(pieces: Iterable[Array], dimensions: list[int] | None = None) -> Array:
    """Some rows as drawable `[rows, dimensions]`, by default with all that may be drawn."""
    chosen = slice(MAX_DIMENSIONS) if dimensions is None else dimensions
    tables = (real_numbers(rows).reshape(len(rows), -1) for rows in pieces)
    return np.concatenate([drawable(table[:, chosen]) for table in tables])


def moving_dimensions(lines: Array, most: int = _LINES) -> list[int]:
    """Which to draw: all if they fit, or those that move most. Still ones only if none moves."""
    if lines.shape[1] <= most:
        return list(range(lines.shape[1]))
    ranges = np.nan_to_num(np.fmax.reduce(lines) - np.fmin.reduce(lines))
    widest = np.argsort(-ranges, kind="stable")[:most]
    return sorted(widest[ranges[widest] >= _STILL * ranges.max()].tolist())
