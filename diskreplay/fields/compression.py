"""Compresses heap values one by one with Zstandard. A value that does not shrink is kept raw."""

import threading
from typing import Any

import numpy as np
import zstandard

from diskreplay.fields.codec import DamagedValueError, Reading
from diskreplay.fields.spans import join_spans
from diskreplay.storage.layout import MAX_ROW_BYTES, Array

MAGIC = zstandard.FRAME_HEADER
_LEVEL = 1


class _Contexts(threading.local):
    """Zstandard's contexts are costly to make, and cannot be shared between threads."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=_LEVEL)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def compress(value: Array) -> Array:
    """The bytes to store for a C-contiguous array: shorter than it only if compressed."""
    raw = value.reshape(-1).view(np.uint8)
    packed = _contexts.compressor.compress(raw.data)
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
    addresses, known = flat[packed, 0].tolist(), reading.expanded
    new = {at: row for at, row in zip(addresses, packed.tolist(), strict=True) if at not in known}
    if new:
        rows = np.array(list(new.values()))
        known.update(zip(new, _decompress(flat[rows], sizes[rows], reading), strict=True))
    raw = flat.copy()
    raw[packed] = [known[address][:2] for address in addresses]
    if (raw[packed, 1] != sizes[packed]).any():
        raise DamagedValueError("a compressed value has two sizes")
    return raw.reshape(spans.shape)


def _decompress(spans: Array, sizes: Array, reading: Reading) -> list[tuple[int, int, object]]:
    if (sizes > MAX_ROW_BYTES).any() or (spans[:, 1] > sizes).any() or not spans[:, 1].all():
        raise DamagedValueError("a stored value does not have the size of its array")
    reading.guard(int(sizes.sum()))
    joined, starts = join_spans(spans)
    segments = np.stack([starts[:-1], spans[:, 1]], axis=1).astype(np.uint64)
    try:
        values: Any = _contexts.decompressor.multi_decompress_to_buffer(
            zstandard.BufferWithSegments(joined.data, segments.tobytes()),
            decompressed_sizes=sizes.astype(np.uint64).tobytes(),
        )
    except (zstandard.ZstdError, ValueError) as error:
        raise DamagedValueError(str(error)) from None
    arrays = [np.frombuffer(values[index], np.uint8) for index in range(len(sizes))]
    return [(array.ctypes.data, len(array), array) for array in arrays]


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
