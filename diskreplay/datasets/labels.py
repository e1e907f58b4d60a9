"""What a source says of each episode, as the labels that a store can hold."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from diskreplay.buffer import ReplayBuffer
from diskreplay.common.types import Array
from diskreplay.datasets.columns import TEXT, Column, top
from diskreplay.datasets.segments import NO_START, Job, Segment
from diskreplay.fields.roles import ROLES
from diskreplay.sampling.episodes import COLUMNS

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


TASKS = [
    f"{group}{kind}instruction"
    for group in ("", "obs/")
    for kind in ("language_", "natural_language_", "")
]
"""The keys that have an episode's task."""


def with_usual_labels(segment: Segment, labels: dict[str, Any], job: Job) -> Segment:
    """Add `labels`, `success`, `task` and the columns' scalars, unless the reader gave them."""
    kept = {name: c for name, c in segment.columns.items() if not job.skips(name, c)}
    scalars = {name: c.load() for name, c in kept.items() if _is_label(name, c, segment.length)}
    labels = labels | scalars | dict(segment.labels)
    for column in filter(None, map(segment.columns.get, _OUTCOMES)):
        flag = column.squeezed()
        if flag.shape == (segment.length,) and flag.dtype.kind in "biuf":
            labels.setdefault("success", _positive(flag))
    for key in TASKS:
        if key in kept and kept[key].shape == (segment.length,) and kept[key].dtype == TEXT:
            labels.setdefault("task", kept[key])
        elif key in labels:
            labels.setdefault("task", labels[key])
    columns = {name: column for name, column in segment.columns.items() if name not in scalars}
    return replace(segment, columns=columns, labels=labels)


def _is_label(name: str, column: Column, length: int) -> bool:
    is_one = not column.shape or (name in TASKS and column.shape == (1,) and length > 1)
    return is_one and not column.problem and top(name) not in ROLES


def _positive(flag: Column) -> Column:
    """Its rows are 0 and 1, or NaN where the source has no value."""
    return replace(
        flag, dtype=np.dtype(bool), read=lambda a, b: np.sign(flag.read(a, b).clip(0) * 1.0)
    )


class Labels:
    """`learn` every segment first, since a label has one type; then `read`, `add` and `flush`."""

    def __init__(self, job: Job) -> None:
        self.kinds: dict[str, type] = {}
        self._job = job
        self._refused: set[str] = set()
        self._held: dict[str, tuple[list[int], list[Any]]] = defaultdict(lambda: ([], []))

    def learn(self, segment: Segment) -> None:
        for name, value in _flat(segment.labels):
            is_own = name in NO_START and _tells_completeness(segment)
            if value is None or is_own or name in self._refused or self._job.skips(name):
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

    def read(self, segment: Segment, start: int, stop: int) -> dict[str, Any]:
        """Each label at these rows of a segment: one value, or an array with one for each row."""
        own = NO_START if _tells_completeness(segment) else {}
        return {
            name: value.read(start, stop) if isinstance(value, Column) else value
            for name, value in _flat(segment.labels)
            if value is not None and (name in self.kinds or name in own)
        }

    def add(self, labels: dict[str, Any], rows: Array, first_id: int) -> None:
        """Hold what `read` gave, for the episodes of some of its rows. Row 0 has `first_id`."""
        for name, value in labels.items():
            ids, values = self._held[name]
            ids += (first_id + rows).tolist()
            values += value[rows].tolist() if isinstance(value, np.ndarray) else [value] * len(rows)

    def flush(self, buffer: ReplayBuffer, at_least: int = _HELD) -> None:
        """Write the labels that have so many values held. One call for many episodes is quick."""
        for name, (ids, values) in self._held.items():
            if ids and len(ids) >= at_least:
                # Of an episode's values, the last counts.
                lasts = np.flatnonzero(np.diff(buffer.locate(ids)["episode"], append=-1)).tolist()
                lasts = [n for n in lasts if values[n] == values[n] and values[n] != ""]  # Blanks.
                cast = _text if self.kinds[name] is str else self.kinds[name]
                label = f"raw_{name}" if name in COLUMNS else name
                if lasts:
                    buffer.label(np.array(ids)[lasts], **{label: [cast(values[n]) for n in lasts]})
                ids.clear()
                values.clear()


def _tells_completeness(segment: Segment) -> bool:
    return NO_START.keys() <= segment.labels.keys()


def _text(value: Any) -> str:
    return str(value).rstrip("\0")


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
        if value.dtype.kind in "iu" and any(abs(v * 1.0).max() >= 2**53 for _, v in value.slabs()):
            return str
        return str if value.dtype == TEXT else bool if value.dtype == np.bool_ else float
    if isinstance(value, int) and not isinstance(value, bool):
        return float if abs(value) <= 2**53 else str  # Rounded, a seed would be of no use.
    if isinstance(value, str) and len(value) > _MAX_TEXT:
        return None
    return type(value) if type(value) in _KINDS else None
