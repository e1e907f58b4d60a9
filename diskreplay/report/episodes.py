"""Episodes side by side, step by step: their signals as plots, and their cameras as films."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from diskreplay.common.types import Array
from diskreplay.fields.arrays import FixedArray
from diskreplay.inspection.drawing.lines import as_lines, moving_dimensions
from diskreplay.inspection.drawing.pictures import Camera, encoded
from diskreplay.inspection.drawing.scales import data_url, drawable, evenly, span
from diskreplay.inspection.episode_table import EpisodeTable
from diskreplay.inspection.formatting import dimension_names, spelled
from diskreplay.inspection.images import is_image
from diskreplay.report import plots
from diskreplay.report.histograms import plotted_fields
from diskreplay.store.attrs import frame_rate
from diskreplay.store.snapshot import Snapshot

_SAMPLED_STEPS, _PLOTTED_STEPS = 1000, 400
_SIGNALS = 6
_CAMERAS, _FILM_BYTES, _FPS = 8, 3_300_000, 20
_LARGE_SIDE, _SMALL_SIDE, _LARGE_FILM_BYTES = 256, 160, 500_000
_SHEET_PIXELS = 12_000_000  # Phones refuse pictures that are much larger.


class Trace(NamedTuple):
    """An even sample of an episode's rows."""

    steps: Array
    ids: Array
    returns: Array
    """The return up to and including each."""


class Strip(NamedTuple):
    """One signal, with a plot for each episode."""

    name: str
    remark: str
    urls: list[str]
    legend: Sequence[str] = ()


def side_by_side(snapshot: Snapshot, table: EpisodeTable, places: dict[str, int]) -> dict[str, Any]:
    """What the templates need to show the episodes at these places in the table, by title."""
    has_reward = bool(snapshot.schema.rewards)
    episodes = [_described(snapshot, table, at) | {"title": title} for title, at in places.items()]
    traces = [_trace(snapshot, episode) for episode in episodes]
    codecs = plotted_fields(snapshot) if traces else []
    arrays = [codec for codec in codecs if isinstance(codec, FixedArray) and codec.size]
    images = [codec.name for codec in arrays if is_image(codec)]
    signals = [codec for codec in arrays if not is_image(codec)]
    returns = [_returns(traces)] if has_reward and traces else []
    budget = _FILM_BYTES // max(len(images[:_CAMERAS]) * len(traces), 1)
    side = _LARGE_SIDE if budget >= _LARGE_FILM_BYTES else _SMALL_SIDE
    return {
        "episodes": episodes,
        "has_reward": has_reward,
        "sampled": any(len(trace.steps) > _PLOTTED_STEPS for trace in traces),
        "fps": frame_rate(snapshot.attrs) or _FPS,
        "films": {
            name: [_make_film(snapshot, name, trace, side, budget) for trace in traces]
            for name in images[:_CAMERAS]
        },
        "strips": returns + [_signal(snapshot, codec, traces) for codec in signals[:_SIGNALS]],
        "left_out": images[_CAMERAS:] + [codec.name for codec in signals[_SIGNALS:]],
    }


def best_median_worst(episodes: EpisodeTable) -> dict[str, int]:
    """By return or, if all have the same, by length. Of the complete ones, if there are any."""
    by_return = "return" in episodes
    if by_return and len(returns := episodes["return"][episodes["complete"]]) > 1:
        by_return = not (returns == returns[0]).all()
    values = episodes["return" if by_return else "length"]
    ranked = np.argsort(values, kind="stable")
    for preferred in (episodes["complete"], np.isfinite(values)):
        ranked = ranked[preferred[ranked]] if preferred[ranked].any() else ranked
    top, bottom = ("Best", "Worst") if by_return else ("Longest", "Shortest")
    places = {top: -1, "Median": len(ranked) // 2, bottom: 0}
    if len(ranked) < 3:
        places = ({}, {"Episode": 0}, {top: 1, bottom: 0})[len(ranked)]
    return {title: int(ranked[at]) for title, at in places.items()}


def _described(snapshot: Snapshot, table: EpisodeTable, position: int) -> dict[str, Any]:
    """Its row of the table, with its labels and the text fields of its first step as `texts`."""
    row = table.row(position)
    texts = [(name, spelled(row[name])) for name in table.labels() if row[name] is not None]
    for name, codec in snapshot.schema.codecs.items():
        if codec.kind == "str" and name not in snapshot.schema.successors.values():
            text = snapshot.value(name, row["id"])
            if text and text not in (known for _, known in texts):
                texts.append((f"{name}, at the first step", text))
    return row | {"texts": texts, "whole": snapshot.index.episodes()[1]["whole"][position]}


def _trace(snapshot: Snapshot, episode: dict[str, Any]) -> Trace:
    steps = evenly(episode["length"], _SAMPLED_STEPS)
    ids = snapshot.episode_ids(episode["id"])
    with np.errstate(all="ignore"):
        return Trace(steps, ids[steps], np.cumsum(snapshot.rewards(ids))[steps])


def _returns(traces: list[Trace]) -> Strip:
    limits = span(drawable(np.concatenate([trace.returns for trace in traces])))
    urls = [plots.lines(trace.steps, drawable(trace.returns), limits) for trace in traces]
    return Strip("return so far", "", urls)


def _signal(snapshot: Snapshot, codec: FixedArray, traces: list[Trace]) -> Strip:
    """Of many dimensions, the same ones for each episode: those that move most."""
    count = math.prod(codec.shape)
    dotted = count == 1 and codec.dtype.kind in "iu"
    most = _SAMPLED_STEPS if count == 1 and not dotted else _PLOTTED_STEPS
    steps, lines = [], []
    for trace in traces:
        some = evenly(len(trace.ids), most)
        steps.append(trace.steps[some])
        lines.append(as_lines(own for _, own in snapshot.pieces(codec.name, trace.ids[some])))
    chosen = moving_dimensions(every := np.concatenate(lines))
    limits = span(every[:, chosen])
    urls = [plots.lines(x, y[:, chosen], limits, dotted) for x, y in zip(steps, lines, strict=True)]
    names = dimension_names(snapshot.attrs, codec.name, codec.shape)
    among = "the first " * (len(names) < count) + f"{(width := every.shape[1]):,}"
    remark = f"the {len(chosen)} of {among} dimensions that move most" * (len(chosen) < width)
    legend = [names[index] for index in chosen] if count > 1 and codec.dtype.kind != "c" else []
    return Strip(codec.name, remark, urls, legend)


class Film(NamedTuple):
    """The frames of an episode, tiled into one picture that the page plays."""

    url: str
    width: int
    height: int
    steps: list[int]
    """The step in the episode that each frame shows."""
    lossy: bool
    is_sampled: bool


def _make_film(snapshot: Snapshot, name: str, trace: Trace, side: int, budget: int) -> Film:
    """Lossless if that fits `budget` bytes; if not, JPEG, with as many frames as fit."""
    camera, (steps, ids, _) = Camera.of(snapshot, name), trace
    width, height = camera.picture(snapshot.value(name, ids[0]), side).size
    some = evenly(len(ids), _SHEET_PIXELS // (width * height))
    pieces = snapshot.pieces(name, ids[some])
    frames = [camera.picture(value, side) for _, values in pieces for value in values]
    kind, kept = "png", np.arange(len(frames))
    while len(data := _sheet([frames[i] for i in kept], kind)) > budget:
        if kind == "jpeg":
            kept = evenly(len(frames), int(0.9 * len(kept) * budget / len(data)) or 1)
        kind = "jpeg"
    shown = steps[some][kept].tolist()
    return Film(data_url(kind, data), width, height, shown, kind == "jpeg", len(shown) <= steps[-1])


def _sheet(frames: list[Image.Image], kind: str) -> bytes:
    """Row by row, in a grid that is about square."""
    width, height = frames[0].size
    columns = min(math.isqrt(len(frames) * height // width) + 1, len(frames))
    sheet = Image.new("RGB", (columns * width, -(-len(frames) // columns) * height))
    for index, frame in enumerate(frames):
        sheet.paste(frame, (index % columns * width, index // columns * height))
    return encoded(sheet, kind)
