"""What a source says of each episode, as the labels that a store can hold."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from diskreplay.buffer import ReplayBuffer
from diskreplay.datasets.columns import TEXT, Column, top
from diskreplay.datasets.segments import ROLE_KEYS, Job, Segment
from diskreplay.episodes.index import COLUMNS
from diskreplay.storage.layout import Array

_KINDS = (bool, float, str)
"""A label whose values are of several kinds takes the last of them."""
_MAX_TEXT = 4096
_MAX_LABELS = 1000
_HELD = 10_000


_OUTCOMES = [
    f"{group}{key}"
    for group in ("", "next_infos/", "next_info/", "infos/", "info/")
    for key in ("success", "is_success")
]


def with_usual_labels(segment: Segment, facts: dict[str, Any]) -> Segment:
    """Add `facts`, `success` and the scalars among the columns, unless the reader gave them."""
    if scalars := [name for name, column in segment.columns.items() if _is_fact(name, column)]:
        columns = dict(segment.columns)
        facts = facts | {name: columns.pop(name).load() for name in scalars}
        segment = replace(segment, columns=columns)
    for column in filter(None, map(segment.columns.get, _OUTCOMES)):
        flag = column.squeezed()
        if flag.shape == (segment.length,) and flag.dtype.kind in "biuf":
            facts = facts | {"success": _positive(flag)}
            break
    return replace(segment, labels=facts | dict(segment.labels)) if facts else segment


def _is_fact(name: str, column: Column) -> bool:
    return not column.shape and not column.problem and top(name) not in ROLE_KEYS


def _positive(flag: Column) -> Column:
    return replace(flag, dtype=np.dtype(bool), read=lambda a, b: flag.read(a, b) > 0)


class Labels:
    """`learn` from every segment first, since a label has one type; then `add` and `flush`."""

    def __init__(self, job: Job) -> None:
        self.kinds: dict[str, type] = {}
        self._job = job
        self._refused: set[str] = set()
        self._held: dict[str, tuple[list[int], list[Any]]] = defaultdict(lambda: ([], []))

    def learn(self, segment: Segment) -> None:
        for name, value in _flat(segment.labels):
            if value is None or name in self._refused or self._job.skips(name):
                continue
            kind = _kind(value)
            is_full = name not in self.kinds and len(self.kinds) >= _MAX_LABELS
            if kind is None or is_full or not (0 < len(name) < 250 and name.isprintable()):
                self._job.note(
                    f"skipped each episode's {name!r}; a store takes {_MAX_LABELS} labels, each a "
                    f"bool, a number or up to {_MAX_TEXT} characters"
                )
                self._refused.add(name)
                self.kinds.pop(name, None)
                continue
            self.kinds[name] = max(kind, self.kinds.get(name, kind), key=_KINDS.index)
            if name in COLUMNS:
                self._job.note(f"the label {name!r} is stored as 'raw_{name}'; its name is taken")

    def add(self, segment: Segment, rows: Array, first_id: int) -> None:
        """Label the episodes that have these rows of the segment, whose row 0 has `first_id`."""
        for name, value in _flat(segment.labels):
            if len(rows) and value is not None and name in self.kinds:
                ids, values = self._held[name]
                ids.extend((first_id + rows).tolist())
                if isinstance(value, Column):
                    values.extend(value.read(rows[0], rows[-1] + 1)[rows - rows[0]].tolist())
                else:
                    values.extend([value] * len(rows))

    def flush(self, buffer: ReplayBuffer, at_least: int = _HELD) -> None:
        """One call labels many episodes for little more than the cost of one."""
        for name, (ids, values) in self._held.items():
            if ids and len(ids) >= at_least:
                kind = self.kinds[name]
                lasts = np.flatnonzero(np.diff(buffer.locate(ids)["episode"], append=-1)).tolist()
                cast = [
                    str(values[n]).rstrip("\0") if kind is str else kind(values[n]) for n in lasts
                ]
                buffer.label(
                    np.array(ids)[lasts], **{f"raw_{name}" if name in COLUMNS else name: cast}
                )
                ids.clear()
                values.clear()


def _flat(labels: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in labels.items():
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value[0] if isinstance(value, list) and len(value) == 1 else value


def _kind(value: Any) -> type | None:
    if isinstance(value, Column):
        return str if value.dtype == TEXT else bool if value.dtype == np.bool_ else float
    if isinstance(value, int) and not isinstance(value, bool):
        return float if abs(value) <= 2**53 else str  # Rounded, a seed would be of no use.
    if isinstance(value, str) and len(value) > _MAX_TEXT:
        return None
    return type(value) if type(value) in _KINDS else None
