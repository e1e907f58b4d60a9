"""The values of a camera or a depth map, as pictures."""

import io
from typing import NamedTuple

import numpy as np
from PIL import Image

from diskreplay.common.types import Array
from diskreplay.inspection.drawing.scales import drawable, evenly, span
from diskreplay.inspection.images import MASK_LABELS, is_depth, newest_frames
from diskreplay.store.snapshot import Snapshot

_SAMPLED_FRAMES = 8
_NEAR_TO_FAR = np.array([(255, 236, 140), (240, 130, 50), (170, 50, 120), (40, 40, 130)])
_DEPTH_COLOURS = np.stack(
    [np.interp(np.linspace(0, 3, 256), range(4), channel) for channel in _NEAR_TO_FAR.T], axis=1
).astype(np.uint8)


class Camera(NamedTuple):
    """Draws the values of one image field, all on one scale."""

    is_depth: bool
    limits: tuple[float, float] | None
    """The values at the two ends of the scale, or `None` for bytes that are shown as they are."""

    @classmethod
    def of(cls, snapshot: Snapshot, name: str, ids: Array | None = None) -> "Camera":
        """Its scale is the range of a few of these rows, by default of the whole store."""
        if ids is None:
            ids = snapshot.at(evenly(snapshot.rows, _SAMPLED_FRAMES))
        depth, ends = is_depth(snapshot.schema.codecs[name]), [np.zeros(0)]
        for _, values in snapshot.pieces(name, ids[evenly(len(ids), _SAMPLED_FRAMES)]):
            if not depth and values.dtype == np.uint8 and values.max() >= MASK_LABELS:
                return cls(False, None)
            numbers = drawable(newest_frames(values))
            ends.append(np.array(span(numbers[numbers != 0] if depth else numbers)))
        return cls(depth, span(np.concatenate(ends)))

    def picture(self, value: Array, side: int | None = None) -> Image.Image:
        """In RGB, at most `side` pixels wide and high. A depth of zero or NaN is black."""
        pixels = _channels(newest_frames(value[None])[0])
        is_photo = pixels.dtype == np.uint8 and not (
            self.is_depth or 0 < pixels.max() < MASK_LABELS
        )
        if self.limits and not is_photo:
            (low, high), numbers = self.limits, drawable(pixels)
            pixels = np.nan_to_num((numbers - low) / (high - low) * 255).round().clip(0, 255)
            if self.is_depth and pixels.ndim == 2:
                known = np.nan_to_num(numbers) != 0
                pixels = _DEPTH_COLOURS[pixels.astype(np.uint8)] * known[..., None]
        picture = Image.fromarray(pixels.astype(np.uint8)).convert("RGB")
        if side:
            picture.thumbnail((side, side))
        return picture


def _channels(frame: Array) -> Array:
    """`[height, width]` or `[height, width, 3]`. Of frames stacked as channels, the newest."""
    if frame.shape[-1] == 4 and (frame[..., 3] == 255).all():
        return frame[..., :3]
    return frame[..., -3:] if frame.shape[-1] % 3 == 0 else frame[..., -1]


def encoded(picture: Image.Image, kind: str) -> bytes:
    """As a "png" or a "jpeg" file."""
    file = io.BytesIO()
    picture.save(file, kind, quality=85)
    return file.getvalue()
