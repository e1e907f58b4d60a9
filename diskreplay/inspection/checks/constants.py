"""Faults of a whole field: one that should vary, and is the same in every row."""

import re
from collections.abc import Container, Iterator
from typing import Any

import numpy as np

from diskreplay.inspection.checks.findings import MAX_LISTED_IDS, Finding
from diskreplay.inspection.formatting import number
from diskreplay.inspection.images import image_fields
from diskreplay.inspection.values import digests
from diskreplay.store.snapshot import Snapshot

_FEW_ROWS = 20  # Among fewer, a field may well be constant by chance.
_LARGEST_STEP = 1 << 16
_SETTINGS = re.compile(
    r"task|instruction|language|embedding|goal|base|trinsic|discount|weight|index|(\b|_)ids?$"
)


def constants(snapshot: Snapshot, labels: Container[str]) -> Iterator[dict[str, Any]]:
    if snapshot.rows < _FEW_ROWS:
        return
    schema = snapshot.schema
    # A part of `obs` or `action` may stand still, as a robot's base does, but not the whole.
    wholes = [schema.roles[role] for role in ("obs", "action")]
    names = [n for whole in wholes if not any(_varies(snapshot, n) for n in whole) for n in whole]
    for name in schema.codecs:
        value = snapshot.value(name, snapshot.ids[0])
        is_suspect = _should_vary(snapshot, name, value, labels)
        if name in names or (is_suspect and not _varies(snapshot, name)):
            finding = Finding(snapshot, "constant", name)
            finding.count, finding.ids = snapshot.rows, [*map(int, snapshot.ids[:MAX_LISTED_IDS])]
            yield from finding.plain(f"{name} is {_described(value)} in all {finding.rows}.")


def _should_vary(snapshot: Snapshot, name: str, value: Any, labels: Container[str]) -> bool:
    """Text, booleans, settings and the parts of a nested value often hold for a whole dataset."""
    schema = snapshot.schema
    if name in schema.endings.codecs:
        return bool(value.all())
    if name in schema.rewards:  # Demonstrations of a task often have zeros in a reward's place.
        return not value.any() and "task" not in labels
    if name in image_fields(schema):
        return bool(np.ptp(value.astype(np.float32)))  # If not, it is blank, or only padding.
    if "/" in name or name in schema.successors.values() or _SETTINGS.search(name):
        return False
    return isinstance(value, np.ndarray | np.generic) and value.dtype != bool and value.size > 0


def _varies(snapshot: Snapshot, name: str) -> bool:
    """In growing steps, since most fields show it at once."""
    start, step = 0, 16
    wanted = digests(snapshot, [name], np.array(snapshot.ids[:1]))
    while len(ids := snapshot.at(np.arange(start, min(start + step, snapshot.rows)))):
        if (digests(snapshot, [name], ids) != wanted).any():
            return True
        start, step = start + step, min(2 * step, _LARGEST_STEP)
    return False


def _described(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf" and value.size:
        low, high = value.min().item(), value.max().item()
        if low == high:
            return str(low).lower() if isinstance(low, bool) else number(low)
    return "the same"
