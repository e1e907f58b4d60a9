"""JPEG, through libjpeg-turbo. Pixels are `[height, width, 1 or 3]`."""

import numpy as np
import simplejpeg

from diskreplay.common.types import Array

SWAPPED = b"diskreplay:BGR"
"""Follows a JPEG that has red and blue exchanged, as when RGB pixels are given to OpenCV.

Exchanging them back would mean encoding again. The tag is on each frame, not on the field, so that
such frames can be merged with others as they are; decoders ignore what follows a JPEG's end.
"""
_QUALITY, _END = 90, b"\xff\xd9"


class Encoder:
    """It has the interface of `video.Encoder`, but every JPEG is a key frame."""

    def __init__(self, shape: tuple[int, ...], quality: int | None) -> None:
        self._settings = (
            quality or _QUALITY,
            *(("GRAY", "Gray") if shape[2] == 1 else ("RGB", "420")),
        )

    def encode(self, pixels: Array, key: bool) -> bytes:
        return bytes(simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), *self._settings))


def shape_of(data: bytes) -> tuple[int, int, int]:
    """Raises `ValueError` if the header is not that of a grey or colour JPEG."""
    if not data.startswith(b"\xff\xd8"):
        raise ValueError("it does not start as a JPEG file does")
    try:
        height, width, colors, _ = simplejpeg.decode_jpeg_header(data, strict=False)
    except KeyError:
        raise ValueError("its header is not understood") from None
    if colors in ("CMYK", "YCCK"):
        raise ValueError("it is CMYK")
    return int(height), int(width), 1 if colors == "Gray" else 3


def check(data: bytes) -> None:
    """Raises `ValueError` if it is cut short or garbled. Decoding it small shows that soonest."""
    try:
        simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1)
    except ValueError as error:
        # Many webcams pad the end of a frame. That warning hides any later one.
        if "extraneous bytes" not in str(error) or _END not in data:
            raise
        simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1, strict=False)


def decode(packets: tuple[bytes, ...], pixels: Array) -> None:
    """Fill `pixels` from one JPEG. A header that claims a larger picture is refused."""
    # Strict decoding would refuse padded frames, and lenient decoding fills what is missing.
    if packets[0].rfind(_END) < 0:
        raise ValueError("it is cut short")
    order = "BGR" if packets[0].endswith(SWAPPED) else "RGB"
    colors, direct = "GRAY" if pixels.shape[2] == 1 else order, pixels.flags.c_contiguous
    memory = pixels if direct else np.empty(pixels.shape, np.uint8)
    decoded = simplejpeg.decode_jpeg(packets[0], colors, buffer=memory, strict=False)
    if decoded.shape != pixels.shape:
        raise ValueError(f"it has the shape {decoded.shape}")
    if not direct:
        pixels.transpose(2, 0, 1)[...] = decoded.transpose(2, 0, 1)
