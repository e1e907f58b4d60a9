"""`check`: faults in the values. Those in how episodes begin and end are in `boundaries`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from diskreplay.fields.codec import Codec
from diskreplay.fields.numbers import is_float
from diskreplay.inspection import graphs
from diskreplay.inspection.boundaries import autoresets, time_limits, unflagged_resets
from diskreplay.inspection.episode_table import Episodes
from diskreplay.inspection.findings import MAX_LISTED_IDS, Finding
from diskreplay.inspection.locating import Inspected, snapshot_of
from diskreplay.inspection.numbers import digests, numbers_in
from diskreplay.inspection.wording import counted, number
from diskreplay.snapshot import Snapshot

_FEW_ROWS = 20  # Among fewer, a field may well be constant by chance.
_LARGEST_STEP = 1 << 16


def check(source: Inspected, *, progress: bool = False) -> list[dict[str, Any]]:
    """The faults in the data. Damage to the files is for `verify` to find.

    Returns:
        A dict for each: its `kind` ("non_finite", "graph_index", "constant", "unflagged_reset",
        "autoreset" or "time_limit"), the `field` or `None`, a `message`, the `count` of rows that
        have it, and the `ids` of the first 1,000.
    """
    with snapshot_of(source, progress) as snapshot:
        return find_faults(snapshot, snapshot.episode_table())


def find_faults(snapshot: Snapshot, episodes: Episodes) -> list[dict[str, Any]]:
    return [
        *_bad_values(snapshot),
        *unflagged_resets(snapshot, episodes),
        *autoresets(snapshot, episodes),
        *time_limits(episodes),
        *_constants(snapshot),
    ]


def _bad_values(snapshot: Snapshot) -> Iterator[dict[str, Any]]:
    codecs = [
        codec
        for codec in snapshot.schema.codecs.values()
        if codec.kind == "graph"
        or (codec.kind not in ("str", "json") and is_float(codec.field.dtype))
    ]
    found: dict[tuple[str, str], Finding] = {}
    for run in snapshot.scan("Checking values"):
        for codec in codecs:
            for ids, values in snapshot.pieces(codec.name, run.ids):
                for kind, part, rows in _bad_rows(codec, values):
                    key = kind, codec.name + part
                    found.setdefault(key, Finding(*key)).add(ids[rows])
    for (kind, name), finding in found.items():
        what = "NaN or infinite values" if kind == "non_finite" else "indices out of range"
        yield finding.plain(f"{name} has {what} in {counted(finding.count, 'row')}.")


def _bad_rows(codec: Codec, values: Any) -> Iterator[tuple[str, str, Any]]:
    for part, numbers in numbers_in(codec, values).items():
        if numbers.values.dtype.kind == "f" and (bad := ~np.isfinite(numbers.values)).any():
            yield "non_finite", part, numbers.rows_with(bad)
    if codec.kind == "graph":
        for row, graph in enumerate(values):
            for name in graphs.stray_indices(graph):
                yield "graph_index", f".{name}", [row]


def _constants(snapshot: Snapshot) -> Iterator[dict[str, Any]]:
    if snapshot.rows < _FEW_ROWS:
        return
    schema, implied = snapshot.schema, set()
    for name in sorted(schema.codecs, key=lambda name: name not in schema.successors):
        value = snapshot.value(name, snapshot.first)
        if name in implied or _may_be_constant(snapshot, name, value) or _varies(snapshot, name):
            continue
        implied.add(schema.successors.get(name))
        finding = Finding("constant", name).add(
            np.arange(snapshot.first, min(snapshot.end, snapshot.first + MAX_LISTED_IDS))
        )
        finding.count = snapshot.rows
        yield finding.plain(f"{name} is {_described(value)} in all {snapshot.rows:,} rows.")


def _may_be_constant(snapshot: Snapshot, name: str, value: Any) -> bool:
    """A flag that is never set, the same reward for each step and an empty `info` are usual."""
    if name in snapshot.schema.endings.codecs:
        return not value.all()
    if name in snapshot.schema.rewards:
        return bool(value.any())
    return value.size == 0 if isinstance(value, np.ndarray | np.generic) else value in ({}, None)


def _varies(snapshot: Snapshot, name: str) -> bool:
    """In growing steps, since most fields show it at once."""
    start, step = snapshot.first, 16
    wanted = digests(snapshot, [name], np.array([start]))
    while len(ids := np.arange(start, min(start + step, snapshot.end))):
        if (digests(snapshot, [name], ids) != wanted).any():
            return True
        start, step = start + step, min(2 * step, _LARGEST_STEP)
    return False


def _described(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        low, high = value.min().item(), value.max().item()
        if low == high:
            return str(low).lower() if isinstance(low, bool) else number(low)
    return "the same"
