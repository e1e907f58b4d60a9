"""What every picture and plot shares: colours, ranges, samples and data URLs."""

from base64 import b64encode

import numpy as np

from diskreplay.common.types import Array

COLOURS = ("#2f6fde", "#e8862e", "#2a9d73", "#d1495b", "#8a63c9", "#12a5b8", "#b99a1c", "#77808f")
_LARGEST = 1e100  # Matplotlib's arithmetic overflows near the limit of float64.


def data_url(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{b64encode(data).decode()}"


def drawable(values: Array) -> Array:
    """As float64, with NaN for what is not finite."""
    values = values.astype(np.float64)
    return np.where(np.isfinite(values), values.clip(-_LARGEST, _LARGEST), np.nan)


def span(values: Array) -> tuple[float, float]:
    """The range of drawable values, widened if it has next to no width."""
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)
    if high - low > max(1e-9 * abs(low), 1 / _LARGEST):
        return low, high
    return low - max(abs(low) / 20, 0.5), high + max(abs(low) / 20, 0.5)


def evenly(count: int, most: int) -> Array:
    """Up to `most` of `count` positions, with the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)
