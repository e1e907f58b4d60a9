"""What a source says of each episode, as the labels that a store can hold."""

from array import array
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from diskreplay._native.lookup import ENDINGS
from diskreplay.buffer import ReplayBuffer
from diskreplay.common.types import Array
from diskreplay.datasets.columns import TEXT, Column, top
from diskreplay.datasets.segments import END_FLAGS, Job, Segment
from diskreplay.fields.roles import ROLES
from diskreplay.fields.tree import flatten
from diskreplay.sampling.episodes import COLUMNS

TASKS = [
    f"{group}{kind}instruction"
    for group in ("", "obs/")
    for kind in ("language_", "natural_language_", "")
]
"""The keys that have an episode's task."""
_SUCCESSES = [
    f"{group}{key}"
    for group in ("", "next_infos/", "next_info/", "infos/", "info/")
    for key in ("success", "is_success")
]
_COMPLETENESS = {"complete", "ending"}
_MAX_TEXT = 4096
_MAX_LABELS = 1000


def with_usual_labels(segment: Segment, labels: dict[str, Any], job: Job) -> Segment:
    """Add `labels`, `success`, `task` and the scalars as labels, and drop the skipped columns."""
    columns, labels = {}, dict(labels)
    for name, column in segment.columns.items():
        is_one = not column.shape or (name in TASKS and column.shape == (1,) and segment.length > 1)
        if job.skips(name, column) and name not in END_FLAGS:
            continue
        if is_one and not column.problem and top(name) not in ROLES:
            labels[name] = column.load()
        else:
            columns[name] = column
    labels |= segment.labels
    for column in filter(None, map(segment.columns.get, _SUCCESSES)):
        if column.squeezed().shape == (segment.length,) and column.dtype.kind in "biuf":
            labels.setdefault("success", _positive(column.squeezed()))
    for key in TASKS:
        if key in columns and (columns[key].shape, columns[key].dtype) == ((segment.length,), TEXT):
            labels.setdefault("task", columns[key])
        elif key in labels:
            labels.setdefault("task", labels[key])
    return replace(segment, columns=columns, labels=labels)


def _positive(flag: Column) -> Column:
    """Its rows are 0 and 1, or NaN where the source has no value."""
    return replace(
        flag, dtype=np.dtype(bool), read=lambda a, b: np.sign(flag.read(a, b).clip(0) * 1.0)
    )


class Labels:
    """Each label as runs of rows with one value, since only the store knows where it cuts episodes.

    An episode has the value at its last row. None is no value.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._refused: set[str] = set()
        self.runs: dict[str, tuple[array[int], list[Any]]] = defaultdict(lambda: (array("q"), []))
        """The first row and the value of each run, by the label's name."""

    def add(self, segment: Segment, first_row: int) -> None:
        own = _COMPLETENESS if segment.labels.keys() >= _COMPLETENESS else ()  # Perhaps ours.
        labels = flatten(segment.labels)
        labels = {n: value for n, value in labels.items() if n in own or not self._job.skips(n)}
        for name in labels.keys() & set(COLUMNS).difference(own):
            self._rename(labels, name)
        for name, label in labels.items():
            if label is None or name in self._refused:
                continue
            starts, values = _runs(label)
            self.runs[name][0].extend(first_row + start for start in (*starts, segment.length))
            self.runs[name][1].extend((*values, None))
            is_name = 0 < len(name) < 250 and name.isprintable()
            if not (is_name and len(self.runs) <= _MAX_LABELS and all(map(_is_storable, values))):
                self._job.note(
                    f"skipped each episode's {name!r}; a store takes {_MAX_LABELS} labels, each a "
                    f"bool, a number or up to {_MAX_TEXT} characters"
                )
                self._refused.add(name)
                del self.runs[name]

    def pop_completeness(self, lasts: Array) -> tuple[Array, Array]:
        """Whether the labels call each episode incomplete, and the ending that they give it."""
        if not {*self.runs.get("ending", ((), [0]))[1]} <= {*ENDINGS, "", None}:  # Not an export's.
            for name in sorted(_COMPLETENESS.intersection(self.runs)):
                self._rename(self.runs, name)
        complete, ending = self._pop("complete", lasts), self._pop("ending", lasts)
        return np.isin(complete, [False]), ending

    def store(self, buffer: ReplayBuffer, lasts: Array) -> None:
        """Label the episodes that end at these rows, and any others that the store has found."""
        if self.runs and self._job.detect_resets:
            lasts = buffer.episode_table()["last_id"]
        for name in list(self.runs):
            values = self._pop(name, lasts)
            given = np.flatnonzero([value not in (None, "") for value in values])
            if len(given):
                buffer.label(lasts[given], **{name: _of_one_type(values[given].tolist())})

    def _rename(self, labels: dict[str, Any], name: str) -> None:
        label = labels.pop(name)
        if not self._job.skips(name):
            self._job.note(f"the label {name!r} is stored as 'raw_{name}'; its name is taken")
            labels[f"raw_{name}"] = label

    def _pop(self, name: str, rows: Array) -> Array:
        starts, values = self.runs.pop(name, ([], []))
        found: Array = np.array([None, *values], object)[np.searchsorted(starts, rows, "right")]
        return found


def _runs(label: Any) -> tuple[list[int], list[Any]]:
    """The rows of a segment at which a label takes a new value, and those values."""
    if not isinstance(label, Column):
        value = label.tolist() if isinstance(label, np.ndarray | np.generic) else label
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        return [0], [value if value == value else None]
    starts, values = [], []
    for start, slab in label.slabs():
        rows = np.append(0, Column.of(label.name, slab).changes())
        starts += (start + rows).tolist()
        values += slab[rows].tolist()
    return starts, [None if v != v else bool(v) if label.dtype == bool else v for v in values]


def _is_storable(value: Any) -> bool:
    is_text = isinstance(value, str) and len(value) <= _MAX_TEXT
    return is_text or value is None or isinstance(value, int | float)


def _of_one_type(values: list[Any]) -> list[Any]:
    """Bools, or else floats, or else text. Rounded to a float, a seed would be of no use."""
    if any(isinstance(v, str) or (isinstance(v, int) and abs(v) > 2**53) for v in values):
        return [str(value).rstrip("\0") for value in values]
    return values if all(isinstance(value, bool) for value in values) else [*map(float, values)]
