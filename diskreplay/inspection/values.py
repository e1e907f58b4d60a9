"""Reads a field for the statistics and the checks: as numbers, in place, or as digests."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard

import numpy as np
from xxhash import xxh3_64_intdigest

from diskreplay.common.types import Array
from diskreplay.fields.arrays import FixedArray
from diskreplay.fields.codec import Codec, Form
from diskreplay.fields.field import LOSSY
from diskreplay.fields.schema import Schema
from diskreplay.fields.tree import map_leaves
from diskreplay.inspection import graphs
from diskreplay.inspection.formatting import MAX_DIMENSIONS
from diskreplay.inspection.images import is_image
from diskreplay.stats.summaries import real_numbers
from diskreplay.store.snapshot import Run, Snapshot

GRAPH_SIZES = {"nodes": " (nodes)", "edges": " (edges)"}
_SAMPLED_ROWS = 2048
_CLOCK = re.compile(r"timestamps?(_[mun]?s)?$", re.IGNORECASE)


class Sample:
    """Some rows at random, always the same, that show what is usual."""

    def __init__(self, snapshot: Snapshot) -> None:
        rng, count = np.random.default_rng(0), min(snapshot.rows, _SAMPLED_ROWS)
        self.snapshot = snapshot
        self.ids = snapshot.at(np.sort(rng.choice(snapshot.rows, count, replace=False)))
        self.previous = snapshot.shift(self.ids, -1)
        """The row before each in its episode, or -1."""

    def pairs(self, most: int = _SAMPLED_ROWS) -> tuple[Array, Array]:
        """Some ids, and the id before each in its episode. If none has one, a row and itself."""
        (linked,) = np.nonzero(self.previous >= 0)
        if not len(linked):
            return self.ids[:1], self.ids[:1]
        linked = linked[:: len(linked) // (most + 1) + 1]
        return self.ids[linked], self.previous[linked]


def has_dimensions(codec: Codec) -> TypeGuard[FixedArray]:
    """Whether each of its numbers is looked at alone. Images and large arrays count as a whole."""
    if not isinstance(codec, FixedArray) or is_image(codec) or codec.dtype.kind == "c":
        return False
    return 0 < math.prod(codec.shape) <= MAX_DIMENSIONS


def is_signal(codec: Codec) -> TypeGuard[FixedArray]:
    return has_dimensions(codec) and codec.dtype.itemsize > 1


def is_clock(codec: Codec) -> bool:
    """A timestamp. Its plot would only be a straight line."""
    return is_signal(codec) and bool(_CLOCK.search(codec.name))


def shown_fields(schema: Schema, roles: Sequence[str]) -> list[str]:
    """Those with these roles first. End flags and each `next_X` would only repeat other things."""
    skipped = {*schema.successors.values(), *schema.endings.codecs}
    leading = [name for role in roles for name in schema.roles[role]]
    return [name for name in dict.fromkeys([*leading, *schema.codecs]) if name not in skipped]


def matrix(snapshot: Snapshot, names: Sequence[str], ids: Array) -> Array:
    """Fields of real numbers side by side, as float64 `[rows, dimensions]`."""
    widths = [math.prod(snapshot.schema.require_numbers(name).shape) for name in names]
    table, start = np.empty((len(ids), sum(widths))), 0
    for own, rows in snapshot.batches(ids, names, Form.RAW) if names else ():
        columns = [rows[name].reshape(len(own), -1).astype(np.float64) for name in names]
        table[start : start + len(own)] = np.hstack(columns)
        start += len(own)
    return table


def shared_rows(run: Run, before: Array, codec: Codec, later: Codec) -> Array:
    """Whether each row's `codec` is stored as the same bytes as `later` in the row `before` it."""
    same = before >= 0
    for own, other in zip(codec.columns(), later.columns(), strict=True):
        if size := run.records.dtype[own.name].itemsize:
            word = "u8" if size % 8 == 0 else "u1"
            now, then = (run.records[c.name].reshape(len(same), -1) for c in (own, other))
            same &= (now.view(word) == then.view(word).take(before, 0, mode="clip")).all(axis=1)
    return same


def in_heap(snapshot: Snapshot, run: Run, codec: Codec) -> Array | None:
    """Where each row's value starts in the heap, if it lies there as a plain array."""
    if not (isinstance(codec, FixedArray) and codec.heap):
        return None
    if codec.field.compress or snapshot.is_revised(codec.name):
        return None
    starts = run.records[codec.name][:, 0].astype(np.int64)
    return starts if starts.max() + codec.size <= len(run.heap) else None


def in_place(snapshot: Snapshot, run: Run, codec: FixedArray) -> Iterator[tuple[Array, Array]]:
    """A run's values in pieces, each as `table[rows]`. Plain floats are not copied."""
    name, count = codec.name, math.prod(codec.shape)
    is_in_log = name in snapshot.schema.added or snapshot.is_revised(name)
    if codec.dtype.char in "fd" and (starts := in_heap(snapshot, run, codec)) is not None:
        shape, strides = (len(run.heap) - codec.size + 1, count), (1, codec.dtype.itemsize)
        yield np.ndarray(shape, codec.dtype, run.heap, strides=strides), starts
        return
    is_apart = is_in_log or codec.heap
    pieces = snapshot.pieces(name, run.ids) if is_apart else [(run.ids, run.records[name])]
    for _, values in pieces:
        values = values.view(codec.dtype)
        table = values if codec.dtype.char in "fd" else values.astype(np.float64)
        yield table.reshape(-1, count), np.arange(len(table))


def numbers_in(codec: Codec, rows: Any, sizes: bool = True) -> dict[str, Array]:
    """Some rows' numbers, by suffix: `""` for an array; a graph's `".x"`, and `GRAPH_SIZES`."""
    if codec.kind != "graph":
        flat = np.concatenate([row.ravel() for row in rows]) if codec.kind == "ragged" else rows
        return {"": real_numbers(flat)}
    parts: dict[str, list[Array]] = defaultdict(list)
    if sizes:
        counts = np.array([graphs.sizes(graph) for graph in rows]).T
        parts |= {part: [own] for part, own in zip(GRAPH_SIZES.values(), counts, strict=True)}
    for graph in rows:
        for name, value in graphs.attributes(graph).items():
            is_numeric = isinstance(value, np.ndarray | np.generic | int | float)
            if is_numeric and (array := np.asarray(value)).dtype.kind not in "OSU":
                parts[f".{name}"].append(real_numbers(array))
    return {part: np.concatenate(arrays) for part, arrays in parts.items()}


def digests(snapshot: Snapshot, names: Sequence[str], ids: Array) -> Array:
    """A number for each row, the same wherever these fields hold the same bytes."""
    found = np.zeros(len(ids), np.uint64)
    for name in names:
        if snapshot.schema.codecs[name].field.compress in LOSSY:  # Of the frames as given.
            batches = snapshot.batches(ids, [name], Form.STORED)
            own = [frame.digest for _, rows in batches for frame in rows[name]]
        else:
            own = [each for _, values in snapshot.pieces(name, ids) for each in _digests(values)]
        found = found * np.uint64(31) + np.array(own, np.uint64)
    return found


def _digests(values: Any) -> Iterator[int]:
    if isinstance(values, np.ndarray):
        rows: Any = values.reshape(len(values), -1).view(np.uint8)
        return map(xxh3_64_intdigest, rows)
    return (
        xxh3_64_intdigest(repr(map_leaves(_digest_of_array, value)).encode()) for value in values
    )


def _digest_of_array(name: str, value: Any) -> Any:
    is_array = isinstance(value, np.ndarray)
    return (value.shape, xxh3_64_intdigest(value.tobytes())) if is_array else value
