"""Which fields a source gives, decided over all its episodes before any row is stored."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from diskreplay.common.advice import option
from diskreplay.datasets.columns import DERIVED, TEXT, Column, skip_advice, top
from diskreplay.datasets.endings import Lengths, TimeLimit
from diskreplay.datasets.labels import Labels
from diskreplay.datasets.nesting import nest
from diskreplay.datasets.segments import END_FLAGS, RAW_FLAGS, Job, Segment
from diskreplay.errors import DatasetError
from diskreplay.fields.field import LOSSY, Compress, Field, check_compress, compressed, is_image
from diskreplay.fields.tree import flatten

_ESSENTIAL = ("obs", "action", "reward")
_FRAME_SIDE = 16
COMPACT = "compact"
"""A `compress` for temporary stores: JPEG and video as by default, and the rest as by `True`."""


@dataclass
class PlannedField:
    """The dtype and row shape of a field, over the segments seen so far."""

    key: str
    """Its name in the source."""
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    lacking: str | None
    """A segment that does not have it."""
    is_json: bool
    problem: str | None = None
    compress: Compress = False
    """How the source holds its frames, until `make_plan` ends; then how the store will."""

    def field(self) -> Field:
        if self.is_json:
            return Field("json")
        return Field(str) if self.dtype == TEXT else Field(self.dtype, self.shape, self.compress)


@dataclass
class Plan:
    """What the new store will hold."""

    fields: dict[str, PlannedField]
    labels: Labels
    rows: int
    episodes: int
    time_limit: TimeLimit | None

    def declarations(self) -> dict[str, Field]:
        """What a store would infer otherwise: `info` arrays, JSON, compression, unlike `obs`."""
        fields = {name: own.field() for name, own in flatten(nest(self.fields)).items()}
        return {
            name: own
            for name, own in fields.items()
            if own.compress or own.dtype == "json" or top(name) in ("info", "obs", "next_obs")
        }


def make_plan(segments: Iterable[Segment], job: Job) -> Plan:
    """The fields that every step has. Raises if an essential one is lost."""
    labels, lengths = Labels(job), Lengths(job)
    fields: dict[str, PlannedField] = {}
    first = None
    early_flags, needed = False, set[str]()
    for segment in segments:
        early_flags |= segment.early_flags
        labels.learn(segment)
        lengths.add(segment)
        for name, column in segment.columns.items():
            if name in END_FLAGS or not job.skips(name, column):
                shape = (column.squeezed() if name == "reward" else column).shape[1:]
                if name not in fields:
                    fields[name] = PlannedField(
                        column.name, column.dtype, shape, first, column.is_json
                    )
                planned = fields[name]
                planned.problem = planned.problem or _misfit(planned, column, shape, segment, job)
                planned.compress = planned.compress or column.compress or False
        needed |= {name for name, column in segment.columns.items() if not column.is_spare}
        for name in fields.keys() - segment.columns.keys():
            fields[name].lacking = fields[name].lacking or segment.name
        first = first or segment.name
    if not lengths.rows:
        why = next(iter(job.left_out.values()), None)
        raise DatasetError(f"no episode is whole: {why}" if why else "the source holds no steps")
    if early_flags:
        job.note(
            "some episodes go on after a step that is terminated or truncated; the flags are kept "
            "on last steps only, and in full as 'raw_terminated' and 'raw_truncated'"
        )
    else:
        fields = {n: f for n, f in fields.items() if n not in RAW_FLAGS or f.key != DERIVED}
    fields = _usable({name: own for name, own in fields.items() if name in needed}, job)
    for name, planned in fields.items():
        planned.compress = _compression(name, planned, job)
    return Plan(fields, labels, lengths.rows, lengths.episodes, lengths.time_limit())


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
    """Leave out the fields that some segment lacks or cannot give."""
    kept = {}
    partial = {}
    for name, planned in fields.items():
        if planned.lacking:
            partial[name] = f"{planned.key!r} is missing from {planned.lacking}"
        elif planned.problem is None:
            kept[name] = planned
        elif top(name) in (*_ESSENTIAL, "next_obs"):
            raise DatasetError(f"{planned.key!r} {planned.problem}; {skip_advice(planned.key)}")
        else:
            job.note(f"skipped {planned.key!r}, which {planned.problem}")
    for name, reason in partial.items():
        if top(name) in _ESSENTIAL and top(name) not in map(top, kept):
            raise DatasetError(f"{reason}; {skip_advice(fields[name].key)}")
        job.note(f"skipped {name!r} in every episode, since {reason}")
    if kept.keys() <= {*END_FLAGS, *RAW_FLAGS}:
        raise DatasetError("no array is left to import")
    for role in _ESSENTIAL:
        if role not in map(top, fields):
            job.note(
                f"the store has no {role!r}; if a key holds it, name it with {option('roles')}"
            )
    return kept


def _compression(name: str, planned: PlannedField, job: Job) -> Compress:
    """As the user asked; by default, as the source holds its frames."""
    asked, field = job.compress, replace(planned.field(), compress=False)
    if asked in (None, COMPACT) and planned.compress in LOSSY and is_image(field):
        chosen: Compress = planned.compress
    else:
        is_frame = sum(side >= _FRAME_SIDE for side in planned.shape) >= 2
        is_lossless = asked == COMPACT or (asked is None and is_frame and bool(planned.compress))
        chosen = compressed(field, is_lossless or check_compress(asked), name).compress
    if planned.compress == "video" and chosen in LOSSY:
        job.note(
            f"video was decoded and encoded again; {option('compress', True)} keeps it as decoded"
        )
    if asked in LOSSY and chosen is True and len(planned.shape) == 3:
        job.note(
            f"{planned.key!r} is {field.brief()}, and only uint8 images can be {asked!r}, and of "
            "those no mask or depth, so it is compressed without loss; merge can convert it"
        )
    return chosen
