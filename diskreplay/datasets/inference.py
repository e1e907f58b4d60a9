"""Which fields a source gives, decided over all its episodes before any row is stored."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from diskreplay.datasets.columns import DERIVED, TEXT, Series, top
from diskreplay.datasets.labels import Labels
from diskreplay.datasets.segments import RAW_FLAGS, Job, Segment
from diskreplay.errors import DatasetError
from diskreplay.fields.field import Compress

_ESSENTIAL = ("obs", "action", "reward")
_FLAGS = ("terminated", "truncated")


@dataclass
class Candidate:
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

    forms: dict[str, Candidate]
    labels: Labels
    rows: int


def find_fields(segments: Iterable[Segment], job: Job) -> Plan:
    """The fields that every step has. Raises if an essential one is lost."""
    labels = Labels(job)
    forms: dict[str, Candidate] = {}
    first = None
    rows = 0
    early_flags = False
    for segment in segments:
        early_flags |= segment.early_flags
        labels.learn(segment)
        for name, column in segment.columns.items():
            if name in _FLAGS or not job.skips(name, column):
                shape = (column.squeezed() if name == "reward" else column).shape[1:]
                form = forms.setdefault(name, Candidate(column.name, column.dtype, shape, first))
                form.problem = form.problem or _misfit(form, column, shape, segment, job)
                form.compress = form.compress or column.compress or False
        for name in forms.keys() - segment.columns.keys():
            forms[name].lacking = forms[name].lacking or segment.name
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
        forms = {n: f for n, f in forms.items() if n not in RAW_FLAGS or f.key != DERIVED}
    return Plan(_usable(forms, job), labels, rows)


def _misfit(
    form: Candidate, column: Series, shape: tuple[int, ...], segment: Segment, job: Job
) -> str | None:
    """Why a column does not fit its field. One that only needs a wider dtype gets it."""
    if column.problem:
        return column.problem
    if column.length != segment.length:
        return f"has shape {column.shape} in {segment.name}, which has {segment.length} steps"
    if shape != form.shape:
        return f"has rows of shape {shape} in {segment.name}, but {form.shape} before"
    if column.dtype != form.dtype:
        wider = np.promote_types(form.dtype, column.dtype)
        rounds = wider.kind == "f" and {form.dtype.kind, column.dtype.kind} == {"i", "u"}
        if wider == TEXT or rounds:
            return f"is {column.dtype} in {segment.name}, but {form.dtype} before"
        form.dtype = wider
        job.note(f"{form.key!r} changes dtype between episodes, and is stored in the wider one")
    return None


def _usable(forms: dict[str, Candidate], job: Job) -> dict[str, Candidate]:
    kept = {}
    partial = {}
    for name, form in forms.items():
        if form.lacking:
            partial[name] = f"{form.key!r} is missing from {form.lacking}"
        elif form.problem is None:
            kept[name] = form
        elif top(name) in (*_ESSENTIAL, "next_obs"):
            raise DatasetError(f"{form.key!r} {form.problem}; {_way_out(form)}")
        else:
            job.note(f"skipped {form.key!r}, which {form.problem}")
    for name, reason in partial.items():
        if top(name) in _ESSENTIAL and top(name) not in map(top, kept):
            raise DatasetError(f"{reason}; {_way_out(forms[name])}")
        job.note(f"skipped {name!r} in every episode, since {reason}")
    if kept.keys() <= {*_FLAGS, *RAW_FLAGS}:
        raise DatasetError("no array is left to import")
    for role in _ESSENTIAL:
        if role not in map(top, forms):
            job.note(f"the store has no {role!r}; if a key holds it, name that key with roles=")
    return kept


def _way_out(form: Candidate) -> str:
    return f"to import the rest without it, pass skip=[{form.key!r}]"
