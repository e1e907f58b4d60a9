"""What a source's store will hold, decided over all its episodes before any row is stored."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from diskreplay.common.advice import option
from diskreplay.datasets.cache import Cache
from diskreplay.datasets.checks import skip_advice
from diskreplay.datasets.columns import MISFIT, TEXT, VARIES, Column, Columns, top
from diskreplay.datasets.episodes import Episodes
from diskreplay.datasets.job import Job
from diskreplay.datasets.reading import read_segments
from diskreplay.datasets.segments import END_FLAGS
from diskreplay.errors import DatasetError
from diskreplay.fields.field import LOSSY, Field, check_compress, compressed, is_image

_ESSENTIAL = ("obs", "action", "reward")
_FRAME_SIDE = 16
COMPACT = "compact"
"""A `compress` for temporary stores: JPEG and video as by default, and the rest as by `True`."""


@dataclass
class Plan:
    fields: dict[str, Field]
    keys: dict[str, str]
    """Each field's key in the source."""
    episodes: Episodes


def make_plan(parts: list[Path], job: Job, cache: Cache | None = None) -> Plan:
    """The fields that every step has, the labels and the endings. Raises if too much is lost."""
    episodes, columns, first = Episodes(job), Columns(), None
    lacking: dict[str, str] = {}  # For each field, a segment that does not have it.
    for segment in read_segments(parts, job):
        where = job.place(segment.name)
        for name, column in segment.columns.items():
            column = column.squeezed() if name == "reward" else column
            if name not in columns:  # Without its `read`, which may hold a whole episode.
                columns[name] = replace(column, read=lambda a, b: np.empty(0), transcode=None)
                lacking |= {name: first} if first else {}
            _widen(columns[name], column, segment.length, where, job)
        for name in columns.keys() - segment.columns.keys():
            lacking.setdefault(name, where)
        episodes.add(segment)
        if cache:
            cache.add(segment)
        first = first or where
    if not first:
        why = next(iter(job.left_out.values()), None)
        raise DatasetError(f"no episode is whole: {why}" if why else "the source holds no steps")
    columns = _usable({name: c for name, c in columns.items() if not c.is_spare}, lacking, job)
    fields = {name: _field(name, column, job) for name, column in columns.items()}
    episodes.settle()
    keys = {name: column.name for name, column in columns.items()} | job.flag_keys
    return Plan(fields | dict.fromkeys(END_FLAGS, Field(bool, ())), keys, episodes)


def _widen(known: Column, column: Column, steps: int, where: str, job: Job) -> None:
    """Have the description of a field's rows so far cover a segment's too, or say why it cannot."""
    known.compress = known.compress or column.compress
    known.is_spare &= column.is_spare
    before, shape = known.shape[1:], column.shape[1:]
    if known.problem or column.problem:
        known.problem = known.problem or column.problem
    elif column.length != steps:
        known.problem = f"has shape {column.shape} in {where}, which has {steps} steps"
    elif shape != before and len(shape) == len(before) and (known.varies or column.varies):
        known.shape = (steps, *np.where(np.equal(shape, before), shape, VARIES).tolist())
    elif shape != before:
        known.problem = f"has rows of shape {shape} in {where}, but {before} before"
    if column.dtype != known.dtype and not known.problem:
        wider = np.promote_types(known.dtype, column.dtype)
        rounds = wider.kind == "f" and {known.dtype.kind, column.dtype.kind} == {"i", "u"}
        if wider == TEXT or rounds:
            known.problem = f"is {column.dtype} in {where}, but {known.dtype} before"
        else:
            job.note(f"{known.name!r} changes dtype between episodes, and is stored in the wider")
            known.dtype = wider


def _usable(columns: Columns, lacking: dict[str, str], job: Job) -> Columns:
    """Leave out the fields that some segment lacks or cannot give."""
    kept = {n: column for n, column in columns.items() if n not in lacking and not column.problem}
    for name, column in columns.items():
        key, problem = column.name, column.problem or ""
        if name in lacking:
            reason = f"{key!r} is missing from {lacking[name]}"
            if top(name) in _ESSENTIAL and top(name) not in map(top, kept):
                raise DatasetError(f"{reason}; {skip_advice(key)}")
            job.note(f"skipped {name!r} in every episode, since {reason}")
        elif MISFIT in problem or (problem and top(name) in (*_ESSENTIAL, "next_obs")):
            raise DatasetError(f"{key!r} {problem}; {skip_advice(key)}")
        elif problem:
            job.note(f"skipped {key!r}, which {problem}")
    if not kept:
        raise DatasetError("no array is left to import")
    for role in (role for role in _ESSENTIAL if role not in map(top, kept)):
        job.note(f"the store has no {role!r}; if a key holds it, name it with {option('roles')}")
    return kept


def _field(name: str, column: Column, job: Job) -> Field:
    """A field that is compressed as the user asked; by default, as the source holds its frames."""
    if column.dtype == TEXT and not column.varies:
        return Field("json" if column.is_json else str)
    shape = tuple(None if size == VARIES else size for size in column.shape[1:])
    asked = job.compress
    field = Field("graph") if column.dtype == TEXT else Field(column.dtype, shape)
    if asked in (None, COMPACT) and column.compress in LOSSY and is_image(field):
        field = replace(field, compress=column.compress)
    else:
        is_frame = sum(side >= _FRAME_SIDE for side in column.shape[1:]) >= 2
        is_lossless = asked == COMPACT or (asked is None and is_frame and bool(column.compress))
        field = compressed(field, is_lossless or check_compress(asked), name)
    if column.compress == "video" and field.compress in LOSSY:
        job.note(
            f"video was decoded and encoded again; {option('compress', True)} keeps it as decoded"
        )
    if asked in LOSSY and field.compress is True and len(column.shape) == 4:
        job.note(
            f"{column.name!r} is {field.brief()}, and only uint8 images can be {asked!r}, and of "
            "those no mask or depth, so it is compressed without loss; merge can convert it"
        )
    return field
