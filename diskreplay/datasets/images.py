"""Frames that a source holds as JPEG or PNG bytes."""

import io
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from diskreplay.datasets.columns import TEXT, Series, stored_column
from diskreplay.datasets.extras import needing
from diskreplay.errors import DatasetError
from diskreplay.storage.layout import Array

_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
_CHANNELS = {"L": 1, "I;16": 1, "LA": 2, "RGB": 3, "RGBA": 4}
_CONVERTED = {"1": "L", "P": "RGB"}


def is_image(data: bytes) -> bool:
    """Whether these bytes are a JPEG or a PNG."""
    return data.startswith(_PNG) or (data.startswith(_JPEG) and b"\xff\xd9" in data)


def encoded_frames(name: str, count: int, fetch: Callable[[int, int], Sequence[bytes]]) -> Series:
    """A column of frames shaped like the first, given a way to fetch their bytes."""
    first = fetch(0, 1)[0] if count else b""
    if not first.startswith((_JPEG, _PNG)):
        return Series.unreadable(name, "does not start with a JPEG or PNG frame")
    shape, dtype = _with_image(name, first, _form)

    def pixels(image: Any) -> Array:
        if _form(image) != (shape, dtype):
            raise ValueError(f"it is {_form(image)}, where the first is {shape, dtype}")
        mode = _CONVERTED.get(image.mode)
        return np.asarray(image.convert(mode) if mode else image).reshape(shape)

    def read(start: int, stop: int) -> Array:
        frames = fetch(start, stop)
        if first.startswith(_JPEG) and all(data.startswith(_JPEG) for data in frames):
            return np.array(frames, dtype=TEXT)
        return np.stack([_with_image(name, data, pixels) for data in frames])

    column = stored_column(name, (count, *shape), np.dtype(dtype), read)
    return replace(column, compress="jpeg") if first.startswith(_JPEG) else column


def _form(image: Any) -> tuple[tuple[int, int, int], str]:
    mode = _CONVERTED.get(image.mode, image.mode)
    if mode not in _CHANNELS:
        raise ValueError(f"its colours are {mode}")
    return (image.height, image.width, _CHANNELS[mode]), "uint16" if mode == "I;16" else "uint8"


def _with_image(name: str, data: bytes, use: Callable[[Any], Any]) -> Any:
    """Pillow reads the header at once, and the pixels only when asked."""
    with needing("images"):
        from PIL import Image
    try:
        return use(Image.open(io.BytesIO(data), formats=["JPEG", "PNG"]))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DatasetError(
            f"a frame of {name!r} cannot be read ({error}); "
            f"to import the rest without it, pass skip=[{name!r}]"
        ) from error


def as_png(frame: Array) -> bytes:
    """An RGB frame's bytes."""
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(frame).save(file, "PNG", compress_level=1)
    return file.getvalue()
