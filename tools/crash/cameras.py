"""The rig's lossy frames: flat tiles, which a codec keeps to within a few levels."""

import numpy as np

from diskreplay import Field

FIELDS = {"obs": Field(compress="video"), "photo": Field(compress="jpeg")}
TILES = 16
_TOLERANCE = 20


def picture(noise: np.ndarray) -> np.ndarray:
    """Half of the tiles are as in any other picture, so that video refers to the frame before."""
    levels = np.where(noise & 1, noise, 16 * np.arange(TILES, dtype=np.uint8))
    return levels.reshape(4, 4, 1).repeat(8, 0).repeat(8, 1).repeat(3, 2)


def look_alike(got: np.ndarray, pictures: list[np.ndarray]) -> bool:
    errors = np.abs(got.astype(int) - pictures).reshape(-1, 4, 8, 4, 8, 3)
    return bool(errors.mean(axis=(2, 4, 5)).max() < _TOLERANCE)
