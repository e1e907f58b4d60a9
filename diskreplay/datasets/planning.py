"""What a source's store will hold, decided over all its episodes before any row is stored."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from diskreplay.common.advice import option
from diskreplay.datasets.columns import DERIVED, TEXT, VARIES, Column, Columns, skip_advice, top
from diskreplay.datasets.episodes import Endings, Labels
from diskreplay.datasets.segments import END_FLAGS, RAW_FLAGS, Job, Segment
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
    labels: Labels
    endings: Endings


def make_plan(segments: Iterable[Segment], job: Job) -> Plan:
    """The fields that every step has, the labels and the endings. Raises if too much is lost."""
    labels, endings = Labels(job), Endings(job)
    columns: Columns = {}
    lacking: dict[str, str] = {}  # For each field, a segment that does not have it.
    first, early_flags = None, False
    for segment in segments:
        first_row, where = endings.rows, job.place(segment.name)
        endings.add(segment)
        if not segment.length:
            continue
        for name, column in segment.columns.items():
            if column.error:
                raise column.error
            column = column.squeezed() if name == "reward" else column
            if name not in columns:  # Without its `read`, which may hold a whole episode.
                columns[name] = replace(column, read=lambda a, b: np.empty(0), read_packets=None)
                lacking |= {name: first} if first else {}
            columns[name] = _joined(columns[name], column, segment.length, where, job)
        for name in columns.keys() - segment.columns.keys():
            lacking.setdefault(name, where)
        labels.add(segment, first_row)
        first, early_flags = first or where, early_flags or segment.early_flags
    if not first:
        why = next(iter(job.left_out.values()), None)
        raise DatasetError(f"no episode is whole: {why}" if why else "the source holds no steps")
    if early_flags:
        job.note(
            "some episodes go on after a step that is terminated or truncated; the flags are kept "
            "on last steps only, and in full as 'raw_terminated' and 'raw_truncated'"
        )
    else:
        columns = {n: c for n, c in columns.items() if n not in RAW_FLAGS or c.name != DERIVED}
    columns = _usable({name: c for name, c in columns.items() if not c.is_spare}, lacking, job)
    if job.detect_resets:
        _match_next_obs(columns, job)
    fields = {name: _field(name, column, job) for name, column in columns.items()}
    endings.settle(labels)
    return Plan(fields, {name: column.name for name, column in columns.items()}, labels, endings)


def _joined(known: Column, column: Column, steps: int, where: str, job: Job) -> Column:
    """A column that describes both a field's rows so far and a segment's, or why none can."""
    shape, problem = column.shape[1:], None
    if known.problem or column.problem:
        problem = known.problem or column.problem
    elif column.length != steps:
        problem = f"has shape {column.shape} in {where}, which has {steps} steps"
    elif (common := _common_shape(known, column)) is None:
        problem = f"has rows of shape {shape} in {where}, but {known.shape[1:]} before"
    elif column.dtype != known.dtype:
        wider = np.promote_types(known.dtype, column.dtype)
        rounds = wider.kind == "f" and {known.dtype.kind, column.dtype.kind} == {"i", "u"}
        if wider == TEXT or rounds:
            problem = f"is {column.dtype} in {where}, but {known.dtype} before"
        else:
            job.note(
                f"{known.name!r} changes dtype between episodes, and is stored in the wider one"
            )
            known = replace(known, dtype=wider)
    if not problem and common != known.shape[1:]:
        known = replace(known, shape=(known.length, *(common or ())))
    compress, is_spare = known.compress or column.compress, known.is_spare and column.is_spare
    if (problem, compress, is_spare) == (known.problem, known.compress, known.is_spare):
        return known
    return replace(known, problem=problem, compress=compress, is_spare=is_spare)


def _common_shape(one: Column, two: Column) -> tuple[int, ...] | None:
    """That of the rows of both, if any. Sizes may differ only if those of either already vary."""
    if one.shape[1:] == two.shape[1:]:
        return one.shape[1:]
    if len(one.shape) != len(two.shape) or not (one.varies or two.varies):
        return None
    return tuple(a if a == b else VARIES for a, b in zip(one.shape, two.shape, strict=True))[1:]


def _match_next_obs(columns: Columns, job: Job) -> None:
    """Give a ragged `obs` and its `next_obs` one form, or the store could not compare them."""
    for name, obs in list(columns.items()):
        later = columns.get(f"next_{name}") if top(name) == "obs" else None
        if later and (obs.varies or later.varies):
            both = _joined(obs, later, later.length, "next_obs", job)
            if not both.problem:
                columns[name], columns[f"next_{name}"] = both, replace(both, name=later.name)


def _usable(columns: Columns, lacking: dict[str, str], job: Job) -> Columns:
    """Leave out the fields that some segment lacks or cannot give."""
    kept = {n: column for n, column in columns.items() if n not in lacking and not column.problem}
    for name, column in columns.items():
        if name in lacking:
            reason = f"{column.name!r} is missing from {lacking[name]}"
            if top(name) in _ESSENTIAL and top(name) not in map(top, kept):
                raise DatasetError(f"{reason}; {skip_advice(column.name)}")
            job.note(f"skipped {name!r} in every episode, since {reason}")
        elif column.problem and top(name) in (*_ESSENTIAL, "next_obs"):
            raise DatasetError(f"{column.name!r} {column.problem}; {skip_advice(column.name)}")
        elif column.problem:
            job.note(f"skipped {column.name!r}, which {column.problem}")
    if kept.keys() <= {*END_FLAGS, *RAW_FLAGS}:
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
