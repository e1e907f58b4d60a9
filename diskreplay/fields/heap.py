"""Values in the heap, by their spans: (address, length) pairs, checked against their heaps.

They are compressed one by one with Zstandard. A value that does not shrink is kept raw.
"""

import ctypes
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np
import zstandard

from diskreplay._native import pixels
from diskreplay._native.values import any_starts_with, copy_padded, packed_size, place_values
from diskreplay.common.threads import DECODING, SHARE_BYTES, in_runs
from diskreplay.common.types import Array
from diskreplay.fields.codec import DamagedValueError, Expanded, Reading
from diskreplay.fields.field import Compress, planes_of
from diskreplay.storage.layout import MAX_ROW_BYTES

_MAGIC = zstandard.FRAME_HEADER
_PREDICTED = b"P"
_GOOD_RATIO, _POOR_RATIO, _PHOTO_GAIN = 8, 4, 0.8
_WRONG_SIZE = "a stored value does not have the size of its array"
_NOTHING = np.empty((0, 4), np.int64)


class _Contexts(threading.local):
    """Zstandard's contexts are costly to make, and cannot be shared between threads."""

    def __init__(self) -> None:
        self.quick = zstandard.ZstdCompressor(level=-1)
        self.thorough = zstandard.ZstdCompressor(level=1)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def stored_bytes(values: Iterable[Array], compress: Compress, predict: bool = False) -> list[Array]:
    """What goes to the heap for each array. With `predict`, an image may go as its residuals."""
    arrays = [np.ascontiguousarray(value) for value in values]

    def compress_run(run: slice) -> None:
        arrays[run] = [_compressed(array, predict) for array in arrays[run]]

    if compress and arrays:
        in_runs(compress_run, len(arrays), DECODING * len(arrays) * arrays[0].nbytes)
    return arrays


def _compressed(value: Array, predict: bool) -> Array:
    """The bytes to store for a C-contiguous array: shorter than it only if compressed."""
    raw = value.reshape(-1).view(np.uint8)
    # The quick level decodes twice as fast, and on frames it gives up little.
    packed = _contexts.quick.compress(raw.data)
    residuals = _predicted(value) if predict and len(packed) > len(raw) / _POOR_RATIO else None
    if residuals and len(residuals) < _PHOTO_GAIN * len(packed):
        packed = residuals  # A photograph, whose pixels need no second try.
    elif len(packed) > len(raw) / _GOOD_RATIO:
        packed = _contexts.thorough.compress(raw.data)
        # Drawn frames, such as Atari's, are small by now, and residuals would be slower to read.
        if predict and len(packed) > len(raw) / _GOOD_RATIO:
            packed = min(packed, residuals or _predicted(value), key=len)
    return np.frombuffer(packed, np.uint8) if len(packed) < len(raw) else raw


def _predicted(image: Array) -> bytes:
    return _PREDICTED + _contexts.thorough.compress(_residuals(image).data)


def _residuals(image: Array) -> Array:
    """A photograph's bytes as small numbers, which Zstandard packs far better. Nothing is lost.

    Each channel becomes a plane. Red and blue have green subtracted, and each row the one above.
    """
    planes = planes_of(image).copy()
    if len(planes) == 3:
        planes[::2] -= planes[1]
    result = planes.copy()
    result[:, 1:] -= planes[:, :-1]
    return result


def any_predicted(spans: Array) -> bool:
    """Whether any value may be residuals, which `expand` does not undo."""
    return any_starts_with(spans, ord(_PREDICTED))


def expand_into(target: Array, address: int, length: int, predict: bool) -> None:
    """Decompress one value straight into a C-contiguous array."""
    raw = target.reshape(-1).view(np.uint8)
    if length == len(raw):
        ctypes.memmove(raw.ctypes.data, address, length)
        return
    if not 0 < length < len(raw):
        raise DamagedValueError(_WRONG_SIZE)
    stored = ctypes.string_at(address, length)
    if predicted := predict and stored.startswith(_PREDICTED):
        raw = np.empty_like(raw)
    _decompress(memoryview(stored)[predicted:], raw)
    if predicted:
        planes = planes_of(target)
        pixels.restore(raw.reshape(planes.shape), target.reshape(-1), not planes.flags.c_contiguous)


def expand(spans: Array, sizes: Array | int, reading: Reading) -> Array:
    """Spans of the raw bytes, given spans of the stored ones and the raw sizes.

    Each distinct value is decompressed once per batch, in one call for each thread.
    """
    raw = spans.reshape(-1, 2).copy()
    wanted = np.empty(len(raw), np.int64)
    wanted[:] = sizes.reshape(-1) if isinstance(sizes, np.ndarray) else sizes
    total = packed_size(raw, wanted)
    if total < 0:
        raise DamagedValueError(_WRONG_SIZE)
    if total == 0:
        return spans
    reading.guard(total)
    known = reading.expanded[-1].values if reading.expanded else _NOTHING
    values, frames, memory, sound = place_values(raw, wanted, known)
    reading.expanded.append(Expanded(values, memory))
    if not sound:
        raise DamagedValueError(_WRONG_SIZE)
    new = values[len(known) :]

    def expand_run(run: slice) -> None:
        (_, start, _, at), (_, length, _, size) = new[: run.start].sum(0), new[run].sum(0)
        _decompress(frames[start : start + length].data, memory[at : at + size])

    if len(memory) < SHARE_BYTES:
        _decompress(frames.data, memory)
    else:
        in_runs(expand_run, len(new), 2 * len(memory))  # Small values are quick to decode.
    return raw.reshape(spans.shape)


def _decompress(frames: memoryview, target: Array) -> None:
    """Frames that lie end to end must fill `target` exactly."""
    try:
        stream: Any = _contexts.decompressor.stream_reader(frames, len(frames) + 1, True)
        if stream.readinto(target) != len(target) or stream.read(1):
            raise DamagedValueError(_WRONG_SIZE)
    except zstandard.ZstdError as error:
        raise DamagedValueError(str(error)) from None


def expand_text(stored: bytes, reading: Reading) -> bytes:
    """UTF-8 text, which never starts as a Zstandard frame does."""
    if not stored.startswith(_MAGIC):
        return stored
    try:
        size = zstandard.frame_content_size(stored)
        if not 0 <= size <= MAX_ROW_BYTES:
            raise DamagedValueError("a compressed text has no usable size")
        reading.guard(size)
        return _contexts.decompressor.decompress(stored)
    except zstandard.ZstdError as error:
        raise DamagedValueError(str(error)) from None


def pad_spans(spans: Array, target: int, size: int) -> None:
    """Copy each span, of `size` bytes at most, to its own `size` bytes. The rest is zeros."""

    def pad(run: slice) -> None:
        copy_padded(spans[run], target + run.start * size, size)

    in_runs(pad, len(spans), len(spans) * size)
