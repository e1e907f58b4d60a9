"""Which fields a source gives, decided over all its episodes before any row is stored."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from diskreplay.datasets.columns import DERIVED, TEXT, Column, top
from diskreplay.datasets.labels import Labels
from diskreplay.datasets.segments import RAW_FLAGS, Job, Segment
from diskreplay.errors import DatasetError
from diskreplay.fields.field import Compress

_ESSENTIAL = ("obs", "action", "reward")
_FLAGS = ("terminated", "truncated")


@dataclass
class PlannedField:
    """The dtype and row shape of a field, over the segments seen so far."""

    key: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    lacking: str | None
    """A segment that does not have it."""
    problem: str | None = None
    compress: Compress = False


@dataclass
class Plan:
    """What a source holds."""

    fields: dict[str, PlannedField]
    labels: Labels
    rows: int


def make_plan(segments: Iterable[Segment], job: Job) -> Plan:
    """The fields that every step has. Raises if an essential one is lost."""
    labels = Labels(job)
    fields: dict[str, PlannedField] = {}
    first = None
    rows = 0
    early_flags = False
    for segment in segments:
        early_flags |= segment.early_flags
        labels.learn(segment)
        for name, column in segment.columns.items():
            if name in _FLAGS or not job.skips(name, column):
                shape = (column.squeezed() if name == "reward" else column).shape[1:]
                planned = fields.setdefault(name, PlannedField(column.name, column.dtype, shape, first))
                planned.problem = planned.problem or _misfit(planned, column, shape, segment, job)
                planned.compress = planned.compress or column.compress or False
        for name in fields.keys() - segment.columns.keys():
            fields[name].lacking = fields[name].lacking or segment.name
        first = first or segment.name
        rows += segment.length
    if not rows:
        raise DatasetError("the source holds no steps")
    if early_flags:
        job.note(
            "some episodes go on after a step that is terminated or truncated; the flags are kept "
            "on last steps only, and in full as 'raw_terminated' and 'raw_truncated'"
        )
    else:
        fields = {n: f for n, f in fields.items() if n not in RAW_FLAGS or f.key != DERIVED}
    return Plan(_usable(fields, job), labels, rows)


def _misfit(
    planned: PlannedField, column: Column, shape: tuple[int, ...], segment: Segment, job: Job
) -> str | None:
    """Why a column does not fit its field. One that only needs a wider dtype gets it."""
    if column.problem:
        return column.problem
    if column.length != segment.length:
        return f"has shape {column.shape} in {segment.name}, which has {segment.length} steps"
    if shape != planned.shape:
        return f"has rows of shape {shape} in {segment.name}, but {planned.shape} before"
    if column.dtype != planned.dtype:
        wider = np.promote_types(planned.dtype, column.dtype)
        rounds = wider.kind == "f" and {planned.dtype.kind, column.dtype.kind} == {"i", "u"}
        if wider == TEXT or rounds:
            return f"is {column.dtype} in {segment.name}, but {planned.dtype} before"
        planned.dtype = wider
        job.note(f"{planned.key!r} changes dtype between episodes, and is stored in the wider one")
    return None


def _usable(fields: dict[str, PlannedField], job: Job) -> dict[str, PlannedField]:
    kept = {}
    partial = {}
    for name, planned in fields.items():
        if planned.lacking:
            partial[name] = f"{planned.key!r} is missing from {planned.lacking}"
        elif planned.problem is None:
            kept[name] = planned
        elif top(name) in (*_ESSENTIAL, "next_obs"):
            raise DatasetError(f"{planned.key!r} {planned.problem}; {_way_out(planned)}")
        else:
            job.note(f"skipped {planned.key!r}, which {planned.problem}")
    for name, reason in partial.items():
        if top(name) in _ESSENTIAL and top(name) not in map(top, kept):
            raise DatasetError(f"{reason}; {_way_out(fields[name])}")
        job.note(f"skipped {name!r} in every episode, since {reason}")
    if kept.keys() <= {*_FLAGS, *RAW_FLAGS}:
        raise DatasetError("no array is left to import")
    for role in _ESSENTIAL:
        if role not in map(top, fields):
            job.note(f"the store has no {role!r}; if a key holds it, name that key with roles=")
    return kept


def _way_out(planned: PlannedField) -> str:
    return f"to import the rest without it, pass skip=[{planned.key!r}]"
