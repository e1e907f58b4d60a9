"""Compresses heap values one by one with Zstandard. A value that does not shrink is kept raw."""

import threading
from typing import Any

import numpy as np
import zstandard

from diskreplay.fields.codec import DamagedValueError, Expanded, Reading
from diskreplay.fields.spans import join_spans
from diskreplay.storage.layout import MAX_ROW_BYTES, Array

MAGIC = zstandard.FRAME_HEADER
_GOOD_RATIO = 8


class _Contexts(threading.local):
    """Zstandard's contexts are costly to make, and cannot be shared between threads."""

    def __init__(self) -> None:
        self.quick = zstandard.ZstdCompressor(level=-1)
        self.thorough = zstandard.ZstdCompressor(level=1)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def compress(value: Array) -> Array:
    """The bytes to store for a C-contiguous array: shorter than it only if compressed."""
    raw = value.reshape(-1).view(np.uint8)
    # The quick level decodes twice as fast, and on frames it gives up little.
    packed = _contexts.quick.compress(raw.data)
    if len(packed) > len(raw) / _GOOD_RATIO:
        packed = _contexts.thorough.compress(raw.data)
    return np.frombuffer(packed, np.uint8) if len(packed) < len(raw) else raw


def expand(spans: Array, sizes: Array | int, reading: Reading) -> Array:
    """Spans of the raw bytes, given spans of the stored ones and the raw sizes.

    Each distinct value is decompressed once per batch, all in one call outside the GIL.
    """
    flat = spans.reshape(-1, 2)
    packed = np.flatnonzero((flat[:, 1] != np.reshape(sizes, -1)) & (flat[:, 0] != 0))
    if not len(packed):
        return spans
    sizes = np.broadcast_to(np.reshape(sizes, -1), len(flat))
    raw, new = flat.copy(), packed
    for known in reading.expanded:
        new = _look_up(raw, new, known)
    if len(new):
        distinct = new[np.unique(flat[new, 0], return_index=True)[1]]
        reading.expanded.append(_decompress(flat[distinct], sizes[distinct], reading))
        _look_up(raw, new, reading.expanded[-1])
    if (raw[packed, 1] != sizes[packed]).any():
        raise DamagedValueError("a compressed value has two sizes")
    return raw.reshape(spans.shape)


def _look_up(spans: Array, rows: Array, known: Expanded) -> Array:
    """Point these rows' spans at their raw bytes, where known. Returns the other rows."""
    places = np.searchsorted(known.addresses[:-1], spans[rows, 0])
    found = known.addresses[places] == spans[rows, 0]
    spans[rows[found]] = known.spans[places[found]]
    others: Array = rows[~found]
    return others


def _decompress(spans: Array, sizes: Array, reading: Reading) -> Expanded:
    if (sizes > MAX_ROW_BYTES).any() or (spans[:, 1] > sizes).any() or not spans[:, 1].all():
        raise DamagedValueError("a stored value does not have the size of its array")
    ends = np.cumsum(sizes)
    reading.guard(int(ends[-1]))
    frames = join_spans(spans)[0]
    memory = np.empty(ends[-1] + 1, np.uint8)  # One byte more, to show if they hold too much.
    try:
        stream: Any = _contexts.decompressor.stream_reader(frames.data, len(frames), True)
        filled = stream.readinto(memory)
    except zstandard.ZstdError as error:
        raise DamagedValueError(str(error)) from None
    if filled != ends[-1]:
        raise DamagedValueError("a compressed value does not have the size of its array")
    raw = np.empty_like(spans)
    raw[:, 0], raw[:, 1] = ends - sizes + memory.ctypes.data, sizes
    return Expanded(spans[:, 0].copy(), raw, memory)


def expand_text(stored: bytes, reading: Reading) -> bytes:
    """UTF-8 text, which never starts as a Zstandard frame does."""
    if not stored.startswith(MAGIC):
        return stored
    try:
        size = zstandard.frame_content_size(stored)
        if not 0 <= size <= MAX_ROW_BYTES:
            raise DamagedValueError("a compressed text has no usable size")
        reading.guard(size)
        return _contexts.decompressor.decompress(stored)
    except zstandard.ZstdError as error:
        raise DamagedValueError(str(error)) from None
