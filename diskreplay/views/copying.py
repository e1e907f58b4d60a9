"""Reads a store's rows in the form that another store takes them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from diskreplay.fields.arguments import check_streams
from diskreplay.fields.codec import Form
from diskreplay.storage.layout import FIRST, LINKED, Array
from diskreplay.storage.table import Version
from diskreplay.storage.verify import raise_faults, row_faults
from diskreplay.views.view import View

_COPY_BYTES = 8 << 20


def pieces_of(view: View, window: Version) -> Iterator[tuple[Any, Array, Array]]:
    """A window's rows in pieces of bounded size, with their streams and their staging flags."""
    table, first, end = window
    scene, count = view._scene([window], "numpy"), 16
    start = first
    while start < end:
        start, run = next(table.headers(start, min(start + count, end)))
        ids = np.arange(start, start + len(run))
        # A copy gets checksums of its own, which would hide any damage for good.
        raise_faults(row_faults(table.chunks, table.clip(start, start + len(run))))
        starts = (run["flags"] & FIRST != 0) | (ids - run["back"] < first)
        rows = scene.read(ids, Form.ROWS)
        yield rows, check_streams(run["stream"]), np.where(starts, FIRST, LINKED).astype(np.uint8)
        size = size_of(rows) / len(run) + view._source.schema().layout.size
        start, count = start + len(run), max(1, min(4 * count, int(_COPY_BYTES / size)))


def size_of(value: Any) -> int:
    """Roughly how many bytes of memory some rows take."""
    if hasattr(value, "nbytes"):
        return int(value.nbytes)
    if hasattr(value, "stores"):
        return sum(size_of(dict(store)) for store in value.stores)
    if isinstance(value, dict | list | tuple):
        return sum(map(size_of, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 8
