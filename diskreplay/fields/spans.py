"""Kernels that copy from spans: (address, length) pairs, checked against their heaps."""

import numpy as np

from diskreplay.storage.layout import Array
from diskreplay.storage.native import address_of, copy, kernel, zero


@kernel
def join_spans(spans: Array) -> tuple[Array, Array]:
    """The bytes end to end, and where each span starts and the last one ends."""
    starts = np.zeros(len(spans) + 1, np.int64)
    for index in range(len(spans)):
        starts[index + 1] = starts[index] + spans[index, 1]
    joined = np.empty(starts[-1], np.uint8)
    for index in range(len(spans)):
        copy(address_of(joined) + starts[index], spans[index, 0], spans[index, 1])
    return joined, starts


@kernel
def pad_spans(spans: Array, target: int, size: int) -> None:
    """Copy each span, of `size` bytes at most, to its own `size` bytes. The rest is zeros."""
    for index in range(len(spans)):
        length = min(spans[index, 1], size)
        copy(target + index * size, spans[index, 0], length)
        zero(target + index * size + length, size - length)
