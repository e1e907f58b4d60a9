"""Matplotlib figures as data URLs. No text from a store goes into one."""

import io
import math
from typing import Any, cast

import matplotlib
import matplotlib.rcsetup
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from diskreplay.common.types import Array
from diskreplay.inspection.drawing.scales import COLOURS, data_url, drawable, evenly, span

WIDE, TALL, SMALL, STRIP = (7.2, 2.1), (3.6, 2.1), (2.7, 1.3), (3.6, 1.35)
_MARGINS = (0.56, 0.2, 0.26, 0.08)  # Left, right, bottom and top, in inches.
_BINS, _POINTS, _LEAST_AVERAGED = 40, 600, 5
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "diskreplay",
    "font.family": "sans-serif",
    "font.size": 8,
    "text.usetex": False,
    "axes.edgecolor": "#c9ced6",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.prop_cycle": matplotlib.rcsetup.cycler(color=COLOURS),
    "grid.color": "#edf0f4",
    "xtick.color": "#c9ced6",
    "ytick.color": "#c9ced6",
    "xtick.labelcolor": "#5b6472",
    "ytick.labelcolor": "#5b6472",
}


def _axes(size: tuple[float, float]) -> Axes:
    (width, height), (left, right, bottom, top) = size, _MARGINS
    box = left / width, bottom / height, 1 - (left + right) / width, 1 - (bottom + top) / height
    axes = Figure(figsize=size).add_axes(box)
    for axis, ticks in ((axes.xaxis, 1.4 * width), (axes.yaxis, 3 * height)):
        axis.set_major_locator(_ticks(round(ticks)))
        axis.set_major_formatter(FuncFormatter(lambda value, _: _label(value)))
    return axes


def _url(axes: Axes) -> str:
    file, metadata = io.BytesIO(), dict.fromkeys(["Date", "Creator", "Format", "Type"])
    cast(Figure, axes.figure).savefig(file, format="svg", transparent=True, metadata=metadata)
    return data_url("svg+xml", file.getvalue())


def _ticks(most: int, whole: bool = False) -> MaxNLocator:
    return MaxNLocator(most, steps=[1, 2, 5, 10], integer=whole, min_n_ticks=1 if whole else 2)


def _label(value: float) -> str:
    for suffix, scale in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if scale <= abs(value) < 1e12:
            return f"{value / scale:.5g}{suffix}"
    return f"{value:.6g}"


@matplotlib.rc_context(_STYLE)
def histogram(values: Array, size: tuple[float, float]) -> str:
    """The share of the values in each bin. Whole numbers get bins of a whole width."""
    values = drawable(values)
    values = values[np.isfinite(values)]
    low, high = span(values)
    is_whole = len(values) > 0 and max(-low, high) < 1e8 and bool((values % 1 == 0).all())
    bins = min(_BINS, 2 * math.isqrt(len(values)) + 4)
    if is_whole:
        width = -(-(np.ptp(values) + 1) // bins)
        edges = np.arange(values.min() - 0.5, values.max() + width, width)
    else:
        edges = np.linspace(low, high, bins + 1)
    shares = np.histogram(values, edges)[0] / max(len(values), 1)
    axes, widths = _axes(size), np.diff(edges)
    axes.bar(edges[:-1] + widths / 2, shares, 0.88 * widths)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:.3g}%"))
    axes.xaxis.set_major_locator(_ticks(5, whole=is_whole))
    if len(edges) < 4:
        axes.set_xlim(edges[0] - 0.4, edges[-1] + 0.4)
    axes.grid(axis="y")
    return _url(axes)


@matplotlib.rc_context(_STYLE)
def over_time(ids: Array, values: Array) -> str:
    """A dot for each episode, or for an even sample of them, and their moving average."""
    values = drawable(values)
    ids, values = ids[np.isfinite(values)], values[np.isfinite(values)]
    axes, some = _axes(WIDE), evenly(len(ids), _POINTS)
    axes.plot(ids[some], values[some], "o", ms=3 if len(some) > 100 else 4.5, mew=0, alpha=0.55)
    if len(ids) > 2 * _LEAST_AVERAGED:
        width = max(_LEAST_AVERAGED, len(ids) // 50, min(len(ids) // 6, 30))
        starts = evenly(len(ids) - width + 1, 200)
        means = ([v[start : start + width].mean() for start in starts] for v in (ids, values))
        axes.plot(*means, color="#16233a", linewidth=1.3)
    axes.grid(axis="y")
    return _url(axes)


@matplotlib.rc_context(_STYLE)
def lines(steps: Array, values: Array, limits: tuple[float, float], dotted: bool = False) -> str:
    """A line for each column of `values`. Dots suit choices, which have nothing in between."""
    axes, (low, high) = _axes(STRIP), limits
    style = "o" if dotted else "-o" if len(steps) < 10 else "-"
    axes.plot(steps, values, style, linewidth=0.9, ms=2.5, mew=0, clip_on=False)
    if dotted:
        axes.yaxis.set_major_locator(_ticks(4, whole=True))
    axes.set_ylim(low - (high - low) / 20, high + (high - low) / 20)
    axes.margins(x=0)
    axes.xaxis.set_major_locator(_ticks(6, whole=True))
    axes.grid(axis="y")
    return _url(axes)
