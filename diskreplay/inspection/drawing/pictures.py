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
    is_stack: bool
    """Whether four channels are four grey frames, and not RGBA or RGB-D."""

    @classmethod
    def of(cls, snapshot: Snapshot, name: str, ids: Array | None = None) -> "Camera":
        """Its scale is the range of a few of these rows, by default of the whole store."""
        if ids is None:
            ids = snapshot.at(evenly(snapshot.rows, _SAMPLED_FRAMES))
        depth, ends = is_depth(snapshot.schema.codecs[name]), [np.zeros(0)]
        is_stack = _is_stack(snapshot, name)
        for _, values in snapshot.pieces(name, ids[evenly(len(ids), _SAMPLED_FRAMES)]):
            pixels = _channels(newest_frames(values), is_stack)
            if not depth and pixels.dtype == np.uint8 and pixels.max() >= MASK_LABELS:
                return cls(False, None, is_stack)
            numbers = drawable(pixels)
            ends.append(np.array(span(numbers[numbers != 0] if depth else numbers)))
        return cls(depth, span(np.concatenate(ends)), is_stack)

    def picture(self, value: Array, side: int | None = None) -> Image.Image:
        """In RGB, at most `side` pixels wide and high. A depth of zero or NaN is black."""
        pixels = _channels(newest_frames(value[None])[0], self.is_stack)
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


def _is_stack(snapshot: Snapshot, name: str) -> bool:
    """Whether it has four channels, which move down by one from each step to the next."""
    shape = [axis or 0 for axis in snapshot.schema.codecs[name].field.shape or ()]
    if newest_frames(np.empty((0, *shape))).shape[-1] != 4:
        return False
    ids = snapshot.at(evenly(snapshot.rows, _SAMPLED_FRAMES))
    moves = []
    for pair in np.stack([ids, snapshot.shift(ids, 1)], axis=1).tolist():
        if pair[1] >= 0:
            now, later = newest_frames(np.stack([snapshot.value(name, id) for id in pair]))
            moves.append(np.array_equal(now[..., 1:], later[..., :-1], equal_nan=True))
    return sum(moves) > len(moves) / 2 if moves else shape[-1] != 4  # As Atari stacks come first.


def _channels(frames: Array, is_stack: bool) -> Array:
    """Three colours, or one grey with no axis. Of frames stacked as channels, the newest."""
    if frames.shape[-1] == 4 and not is_stack:
        return frames[..., :3]
    return frames[..., -3:] if frames.shape[-1] % 3 == 0 else frames[..., -1]


def encoded(picture: Image.Image, kind: str) -> bytes:
    """As a "png" or a "jpeg" file."""
    file = io.BytesIO()
    picture.save(file, kind, quality=85)
    return file.getvalue()
