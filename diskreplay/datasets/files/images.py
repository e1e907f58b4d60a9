"""Frames that a source holds as JPEG, PNG or TIFF bytes."""

import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from diskreplay.common.types import Array
from diskreplay.datasets.checks import IncompleteError, needing, skip_advice
from diskreplay.datasets.columns import TEXT, Column

_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
_CHANNELS = {"L": 1, "LA": 2, "RGB": 3, "RGBA": 4}
_DEPTHS = {"I;16": "uint16", "I;16B": "uint16", "I": "int32", "F": "float32"}
_CONVERTED = {"1": "L", "P": "RGB"}


class _BadFrameError(IncompleteError):
    def __init__(self, name: str, cause: Exception) -> None:
        super().__init__(f"a frame of {name!r} cannot be read ({cause}); {skip_advice(name)}")


def padded_frames(name: str, count: int, read: Callable[[int, int], Array]) -> Column | None:
    """Frames, if the first of these rows of bytes is an image, perhaps with zeros after it."""

    def fetch(start: int, stop: int) -> list[bytes]:
        return [bytes(row).rstrip(b"\0") for row in read(start, stop)]

    first = fetch(0, 1)[0]
    if not first.startswith(_PNG) and not (first.startswith(_JPEG) and b"\xff\xd9" in first):
        return None
    frames = encoded_frames(name, count, fetch)
    return None if frames.problem else frames


def encoded_frames(name: str, count: int, fetch: Callable[[int, int], Sequence[bytes]]) -> Column:
    """A column of frames shaped like the first that is whole, given a way to fetch their bytes."""
    # A few rows are tried, so that a bad frame spoils only its own episode.
    for row in [0, *(count - 1 >> shift for shift in (3, 2, 1, 0))] if count else ():
        with suppress(IncompleteError):
            shape, dtype = _with_image(name, first := fetch(row, row + 1)[0], _form)
            break
    else:
        return Column.unreadable(name, "holds no JPEG, PNG or TIFF frames that can be read")

    def pixels(image: Any) -> Array:
        if _form(image) != (shape, dtype):
            raise ValueError(f"it is {_form(image)}, where the first is {shape, dtype}")
        mode = _CONVERTED.get(image.mode)
        return np.asarray(image.convert(mode) if mode else image, dtype).reshape(shape)

    def read(start: int, stop: int) -> Array:
        frames = fetch(start, stop)
        if first.startswith(_JPEG) and all(data.startswith(_JPEG) for data in frames):
            return np.array(frames, dtype=TEXT)
        return np.stack([_with_image(name, data, pixels) for data in frames])

    column = Column.stored(name, (count, *shape), np.dtype(dtype), read)
    return replace(column, compress="jpeg" if first.startswith(_JPEG) else True)


def _form(image: Any) -> tuple[tuple[int, int, int], str]:
    mode = _CONVERTED.get(image.mode, image.mode)
    if (mode, image.format) == ("I", "PNG"):  # As Pillow 10.0 calls a 16-bit PNG.
        mode = "I;16"
    if mode not in _CHANNELS | _DEPTHS:
        raise ValueError(f"its colours are {mode}")
    return (image.height, image.width, _CHANNELS.get(mode, 1)), _DEPTHS.get(mode, "uint8")


def _with_image(name: str, data: bytes, use: Callable[[Any], Any]) -> Any:
    """Pillow reads the header at once, and the pixels only when asked."""
    with needing("images"):
        from PIL import Image
    try:
        return use(Image.open(io.BytesIO(data), formats=["JPEG", "PNG", "TIFF"]))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise _BadFrameError(name, error) from error


def decoded_jpegs(column: Column, files: Array) -> Array:
    """The pixels of a column's JPEG bytes, as a "jpeg" field would give them."""
    with needing("images"):
        from diskreplay.fields.images import jpeg
    frames = np.empty((len(files), *column.shape[1:]), np.uint8)
    try:
        for data, frame in zip(files, frames, strict=True):
            jpeg.check(data)
            jpeg.decode((data,), np.atleast_3d(frame))
    except ValueError as error:
        raise _BadFrameError(column.name, error) from error
    return frames


def as_pixels(column: Column) -> Column:
    """The column, with a `read` that never gives JPEG bytes."""

    def read(start: int, stop: int) -> Array:
        frames = column.read(start, stop)
        return decoded_jpegs(column, frames) if frames.dtype == TEXT else frames

    return replace(column, read=read) if column.compress == "jpeg" else column


def from_opencv(column: Column) -> Column:
    """JPEG frames whose colours are right as OpenCV decodes them, with red and blue exchanged."""
    with needing("images"):
        from diskreplay.fields.images.jpeg import SWAPPED

    def read(start: int, stop: int) -> Array:
        frames = column.read(start, stop)
        if frames.dtype != TEXT:
            return frames[..., ::-1]
        return np.array([data + SWAPPED for data in frames], dtype=TEXT)

    return replace(column, read=read)


def as_image_file(frame: Array) -> bytes:
    """A frame with its channels last, without loss: as a PNG, or a TIFF if it is not uint8."""
    from PIL import Image

    file, image = io.BytesIO(), Image.fromarray(frame[..., 0] if frame.shape[2] == 1 else frame)
    if frame.dtype == np.uint8:
        image.save(file, "PNG", compress_level=1)
    else:
        image.save(file, "TIFF", compression="tiff_adobe_deflate")
    return file.getvalue()
