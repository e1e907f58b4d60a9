"""Which fields are cameras or depth maps, and where the picture lies in a value."""

import numpy as np

from diskreplay.common.types import Array
from diskreplay.fields.arrays import FixedArray
from diskreplay.fields.codec import Codec
from diskreplay.fields.schema import Schema

MASK_LABELS = 32
"""An image whose bytes are all below this is taken for a mask or a map of labels, not a photo."""
_LEAST_SIDE, _MOST_CHANNELS = 16, 15


def _is_picture(sides: tuple[int, ...]) -> bool:
    return len(sides) == 2 and min(sides) >= _LEAST_SIDE


def _has_channels_last(shape: tuple[int, ...]) -> bool:
    return _is_picture(shape[-3:-1]) and shape[-1] <= _MOST_CHANNELS


def is_image(codec: Codec) -> bool:
    """Whether it has a height and a width, with any channels before or after, perhaps stacked."""
    if not isinstance(codec, FixedArray) or codec.dtype.kind == "c" or not codec.size:
        return False
    return _has_channels_last(codec.shape) or _is_picture(codec.shape[-2:])


def is_depth(codec: Codec) -> bool:
    """An image that is named so, or holds 16-bit integers as depth sensors give them."""
    return is_image(codec) and ("depth" in codec.name.lower() or codec.field.dtype == np.uint16)


def image_fields(schema: Schema) -> list[str]:
    """Cameras and depth maps. A `next_X` would only repeat its `X`."""
    repeats = set(schema.successors.values())
    return [n for n, codec in schema.codecs.items() if is_image(codec) and n not in repeats]


def newest_frames(values: Array) -> Array:
    """A view of some rows as `[rows, height, width, channels]`. Of a stack, the last frame."""
    frames = values
    while frames.ndim > 4:
        frames = frames[:, -1]
    if frames.ndim == 3:
        return frames[..., None]
    return frames if _has_channels_last(frames.shape[1:]) else np.moveaxis(frames, 1, -1)
