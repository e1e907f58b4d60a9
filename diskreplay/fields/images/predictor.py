"""Makes a photograph's bytes small numbers, which Zstandard packs far better. Nothing is lost.

Each channel becomes a plane. Red and blue have green subtracted, and each row the one above it.
"""

from diskreplay._native import pixels
from diskreplay.common.types import Array
from diskreplay.fields.field import planes_of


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
    pixels.restore(planes.reshape(target.shape), image.reshape(-1), not target.flags.c_contiguous)
