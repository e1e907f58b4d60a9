"""The frames of an episode, tiled into one picture that the page plays."""

import io
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from diskreplay.fields.arrays import FixedArray
from diskreplay.report import plots
from diskreplay.snapshot import Snapshot
from diskreplay.storage.layout import Array

_LEAST_SIDE, _LARGEST_SIDE, _MOST_CHANNELS = 16, 256, 15
_SHEET_PIXELS = 12_000_000  # Phones refuse pictures that are much larger.


class Film(NamedTuple):
    url: str
    width: int
    height: int
    steps: list[int]
    """The step in the episode that each frame shows."""
    lossy: bool


def _is_picture(sides: tuple[int, ...]) -> bool:
    return len(sides) == 2 and min(sides) >= _LEAST_SIDE


def _has_channels_last(shape: tuple[int, ...]) -> bool:
    return _is_picture(shape[-3:-1]) and shape[-1] <= _MOST_CHANNELS


def is_image(codec: FixedArray) -> bool:
    """Whether it has a height and a width, with any channels before or after, perhaps stacked."""
    shape = codec.shape
    return codec.dtype.kind != "c" and (_has_channels_last(shape) or _is_picture(shape[-2:]))


def _pixels(stack: Array) -> Array:
    """`[height, width]` or `[height, width, 3]`. Of a stack, the newest frame."""
    value: Array = stack[(-1,) * max(stack.ndim - 3, 0)]
    if value.ndim == 2:
        return value
    value = value if _has_channels_last(value.shape) else np.moveaxis(value, 0, -1)
    channels = value.shape[-1]
    if channels == 4 and (value[..., 3] == 255).all():
        return value[..., :3]
    return value[..., -3:] if channels % 3 == 0 else value[..., -1]


def _picture(value: Array, figures: Mapping[str, Any]) -> Image.Image:
    """Bytes are shown as they are. Other numbers, and small labels, span the field's range."""
    pixels = _pixels(value)
    if pixels.dtype != np.uint8 or figures["max"] < 32:
        low, high = plots.span(plots.drawable(np.array([figures["min"], figures["max"]], float)))
        pixels = np.nan_to_num((plots.drawable(pixels) - low) / (high - low) * 255).round()
    picture = Image.fromarray(pixels.astype(np.uint8)).convert("RGB")
    picture.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    return picture


def make_film(
    snapshot: Snapshot,
    codec: FixedArray,
    steps: Array,
    ids: Array,
    figures: Mapping[str, Any],
    budget: int,
) -> Film:
    """Lossless if that fits `budget` bytes; if not, JPEG, with as many frames as fit."""
    width, height = _picture(snapshot.value(codec.name, ids[0]), figures).size
    some = plots.evenly(len(ids), _SHEET_PIXELS // (width * height))
    pieces = snapshot.pieces(codec.name, ids[some])
    frames = [_picture(value, figures) for _, values in pieces for value in values]
    kind, kept = "png", np.arange(len(frames))
    while len(data := _sheet([frames[i] for i in kept], kind)) > budget:
        if kind == "jpeg":
            kept = plots.evenly(len(frames), int(0.9 * len(kept) * budget / len(data)) or 1)
        kind = "jpeg"
    shown = steps[some][kept].tolist()
    return Film(plots.data_url(kind, data), width, height, shown, kind == "jpeg")


def _sheet(frames: list[Image.Image], kind: str) -> bytes:
    """Row by row, in a grid that is about square."""
    width, height = frames[0].size
    columns = min(math.isqrt(len(frames) * height // width) + 1, len(frames))
    sheet = Image.new("RGB", (columns * width, -(-len(frames) // columns) * height))
    for index, frame in enumerate(frames):
        sheet.paste(frame, (index % columns * width, index // columns * height))
    file = io.BytesIO()
    sheet.save(file, kind, quality=85)
    return file.getvalue()
