"""Makes a photograph's bytes small numbers, which Zstandard packs far better. Nothing is lost.

Each channel becomes a plane. Red and blue have green subtracted, and each row the one above it.
"""

import numpy as np

from diskreplay.fields.field import planes_of
from diskreplay.storage.layout import Array
from diskreplay.storage.native import kernel


def residuals(image: Array) -> Array:
    planes = planes_of(image).copy()
    if len(planes) == 3:
        planes[::2] -= planes[1]
    result = planes.copy()
    result[:, 1:] -= planes[:, :-1]
    return result


def restore(planes: Array, image: Array) -> None:
    """Fill `image` from its residuals."""
    target = planes_of(image)
    _restore(planes.reshape(target.shape), image.reshape(-1), not target.flags.c_contiguous)


@kernel
def _restore(planes: Array, image: Array, interleaved: bool) -> None:
    channels, height, width = planes.shape
    above = np.zeros((channels, width), np.uint8)
    for y in range(height):
        for channel in range(channels):
            total, row = above[channel], planes[channel, y]
            for x in range(width):
                total[x] += row[x]
        if interleaved:
            red, green, blue, row = above[0], above[1], above[2], image[3 * y * width :]
            for x in range(width):
                one, two, three = red[x] + green[x], green[x], blue[x] + green[x]
                row[3 * x], row[3 * x + 1], row[3 * x + 2] = one, two, three
            continue
        for channel in range(channels):
            total, row = above[channel], image[(channel * height + y) * width :]
            green, weight = above[channels // 2], np.uint8(channel != channels // 2)
            for x in range(width):
                row[x] = total[x] + weight * green[x]
