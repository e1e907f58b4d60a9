"""Tables with a row for each step: Parquet, Arrow, CSV, JSON and RLlib's files."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.common.advice import option
from diskreplay.common.types import Array
from diskreplay.datasets.checks import listed, needing
from diskreplay.datasets.columns import TEXT, Column, Columns, top
from diskreplay.datasets.job import OWN_KEY, Job
from diskreplay.datasets.lists import with_fields_joined
from diskreplay.datasets.readers import flat
from diskreplay.datasets.roles import COUNTER_ROLES, unknown_key
from diskreplay.datasets.segments import END_FLAGS, Segment
from diskreplay.errors import DatasetError
from diskreplay.fields.roles import ROLE_KEYS, ROLES, STATE_ROLE_KEYS, plain_name

_NAME = re.compile(
    r".*\.(parquet|pq|arrow|feather|(csv|tsv|jsonl|ndjson)(\.gz|\.bz2|\.zst)?)", re.I
)
_NUMBERED = re.compile(r"(?P<stem>.*?[^\d_. /\[(-])[_. /\[(-]?(?P<number>\d{1,6})[\])]?")
_INDEX = re.compile(r"Unnamed: 0|__index_level_0__")
_OWN = (*COUNTER_ROLES, *END_FLAGS)
"""The columns that every exported table has."""
_LABELS = ("task", "split")


def matches(path: Path) -> bool:
    """Whether this is a table's file, by how it starts or, even if it is absent, by its name."""
    if _NAME.fullmatch(path.name):
        return not path.is_dir()
    return _starts_with(path, rb'PAR1|\{"type": ?"(Sample|MultiAgent)Batch"') or _is_list(path)


def _is_list(path: Path) -> bool:
    """Whether this is a JSON list of objects or of lists, in any of Unicode's encodings."""
    return path.suffix.lower() == ".json" and _starts_with(path, rb"[\s\0\xbb-\xff]*\[[\s\0]*[\[{]")


def _starts_with(path: Path, pattern: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.match(pattern, file.read(200)))


def read(path: Path, job: Job) -> Iterator[Segment]:
    """The steps of this file, and of the others that make up one table with it."""
    with needing("tables"):
        from diskreplay.datasets.tables.loading import load
    shards = job.shards.get(path, [path])
    lists = [shard for shard in shards if _is_list(shard)]
    if lists and len(lists) < len(shards):  # Beside tables, a list is likely their index.
        job.note(f"skipped {listed([file.name for file in lists])}, beside the other tables")
        shards = [shard for shard in shards if shard not in lists]
    table = job.once(path, load, shards, job, job.root if job.root.is_dir() else None)
    if len(shards) > 1:
        job.current_file = None
    return _segments(path.name, table, job)


def _segments(name: str, table: Any, job: Job) -> Iterator[Segment]:
    columns: Columns = {}
    about = job.describe({OWN_KEY: table.metadata.get(OWN_KEY.encode(), {})})
    forms = about.get("forms", {})
    for key, column in with_fields_joined(table.columns, forms, table.edges[-1]).items():
        if _INDEX.fullmatch(key) and key not in job.roles.values():
            job.note(f"skipped {key!r}, which is the index of a data frame")
        elif not (job.skips(key) and (column.problem or key in table.gaps)):
            columns[key] = column
    if not columns:
        return
    if list(columns) == ["item"]:
        raise DatasetError(
            "these look like RLlib's packed episodes; record with output_write_episodes=False "
            "and output_compress_columns=[]"
        )
    edges = np.array(table.edges)
    if "fields" in about and not job.roles and set(_OWN) <= columns.keys():
        yield from _exported(name, columns, about, job, edges)
        return
    if gaps := [key for key in table.gaps if key in columns]:
        job.note(f"the missing values of {listed(gaps)} are stored as NaN")
    if ragged := [n for n, c in columns.items() if c.varies and not (n in forms or job.skips(n))]:
        job.note(f"the lists of {listed(ragged)} vary in length, and any that is missing is empty")
    for rename in (_lift_outcomes, _join_named, _join_numbered, _nest_prefixed):
        columns = rename(columns, job)
    for segment in flat.segments(name, columns, job, {}, edges):
        labels = {
            plain_name(key): column
            for key, column in segment.columns.items()
            if plain_name(key) in _LABELS and column.shape == (segment.length,)
        }
        _check_text(segment.columns, job)
        yield replace(segment, labels=labels | dict(segment.labels))


def _check_text(columns: Columns, job: Job) -> None:
    """Numbers in a form that is not understood, such as 50%, come out as text."""
    for name, column in columns.items():
        if top(name) not in ROLES or column.problem or column.dtype != TEXT or column.varies:
            continue
        cells = column.read(0, min(column.length, 100)).tolist()
        if name == "reward" and not job.skips(name, column):
            raise DatasetError(
                f"{column.name!r} holds text, such as {cells[0][:40]!r}; save it as plain numbers, "
                f"or pass {option('skip', [column.name])}"
            )
        if cell := next((cell for cell in cells if re.search(r"\d", cell)), None):
            job.note(f"{column.name!r} is stored as text, since {cell[:40]!r} is no plain number")


def _exported(
    name: str, columns: Columns, about: dict[str, Any], job: Job, edges: Array
) -> Iterator[Segment]:
    """A file from `export_dataset`. Its names are exact; its rows may be filtered or sorted."""
    fields, labels, kinds = (about.get(key, {}) for key in ("fields", "labels", "kinds"))
    # Under these names, no column is taken for a role or for an episode's id.
    keys = {key if key in _OWN else f"#{key.replace('/', '#')}#": key for key in columns}
    hidden = {alias: columns[key] for alias, key in keys.items()}
    for segment in flat.segments(name, hidden, job, {}, edges):
        found = {
            keys.get(k, k): c for k, c in segment.columns.items() if not (k in _OWN or c.is_spare)
        }
        rows, own_labels = Columns(), dict(segment.labels)
        for key, column in found.items():
            if key not in labels:
                rows[str(fields.get(key, key))] = replace(column, is_json=kinds.get(key) == "json")
            elif not column.problem:  # A bool that some episodes lack is read as a float.
                dtype = np.dtype(bool) if kinds.get(key) == "bool" else column.dtype
                own_labels[str(labels[key])] = replace(column, dtype=dtype)
        yield replace(segment, columns=rows, labels=own_labels)


def _lift_outcomes(columns: Columns, job: Job) -> Columns:
    """Rename `next.done` to `done`. In LeRobot and TorchRL, a plain `done` is the step before's."""
    columns = dict(columns)
    for key in list(columns):
        match = re.fullmatch(r"next[./](reward|done|terminated|truncated|success)", key)
        if match and match[1] not in job.roles and key not in job.roles.values():
            if match[1] in columns:
                columns[f"raw_{match[1]}"] = columns[match[1]]
            columns[match[1]] = columns.pop(key)
    return columns


def _join_named(columns: Columns, job: Job) -> Columns:
    """Join the columns that `roles` lists for one role, as in "x,y"."""
    from diskreplay.datasets.tables.arrow import joined

    columns = dict(columns)
    for role, key in job.roles.items():
        if key is not None and key not in columns and "," in key:
            names = [name.strip() for name in key.split(",")]
            if missing := [name for name in names if name not in columns]:
                raise unknown_key(missing[0], columns)
            columns[key] = joined(key, [columns.pop(name) for name in dict.fromkeys(names)])
            job.attrs.setdefault("names", {})[role] = list(dict.fromkeys(names))
    return columns


def _join_numbered(columns: Columns, job: Job) -> Columns:
    """Join `obs_0`, `obs_1`, ... into `obs`."""
    from diskreplay.datasets.tables.arrow import joined

    groups: dict[str, list[tuple[int, str]]] = defaultdict(list)
    stems: dict[str, str] = {}
    for name in columns:
        match = _NUMBERED.fullmatch(name)
        if match and name not in job.roles.values() and not job.skips(name):
            stem = stems.setdefault(match["stem"].lower(), match["stem"])
            groups[stem].append((int(match["number"]), name))
    columns = dict(columns)
    for stem, members in groups.items():
        numbers, names = zip(*sorted(members), strict=True)
        parts = [columns[name] for name in names]
        is_text = {part.dtype == TEXT for part in parts if not part.problem} == {True}
        is_vector = len(set(numbers)) == len(numbers) and (len(numbers) > 1 or numbers == (0,))
        if is_text or not is_vector or any(p.shape[1:] for p in parts) or stem in map(top, columns):
            continue
        vector = joined(stem, [columns.pop(name) for name in names])
        # Spinning Up calls the observation and the next one `obs1` and `obs2`.
        if names == ("obs1", "obs2") and not vector.problem and _follow(vector):
            columns |= {"obs": parts[0], "next_obs": parts[1]}
            continue
        columns[stem] = vector
        if numbers[-1] - numbers[0] >= len(numbers):
            job.note(
                f"{listed(names)} were joined into the vector {stem!r}; "
                f"a column that {option('roles')} names is kept apart"
            )
    return columns


def _follow(pairs: Column) -> bool:
    """Whether each row's second value is the next row's first, but for a few resets."""
    values = pairs.read(0, min(pairs.length, 1000))
    follows = values[:-1, 1] == values[1:, 0]
    return bool(follows[values[:-1, 0] != values[:-1, 1]].sum() * 2 > len(values))


def _nest_prefixed(columns: Columns, job: Job) -> Columns:
    """Put `obs_x` and `obs.y` under `obs`, unless a column has that role by itself."""
    taken = {key for keys in (*ROLE_KEYS.values(), *STATE_ROLE_KEYS.values()) for key in keys}
    free = [n for n in columns if plain_name(top(n)) not in taken and n not in job.roles.values()]
    for role in ("next_obs", "obs", "action"):
        usual = {*ROLE_KEYS[role], *STATE_ROLE_KEYS[role]}
        if role in job.roles or any(plain_name(top(name)) in usual for name in columns):
            continue
        stems = "|".join(sorted(usual, key=len, reverse=True))
        if found := {n: m for n in free if (m := re.match(rf"({stems})_(?=.)", plain_name(n)))}:
            advice = option("roles", {role: ...})
            job.note(f"{role!r} was made of {listed(found)}; {advice} chooses others")
            names = {name: f"{role}/{name[match.end() :]}" for name, match in found.items()}
            columns = {names.get(name, name): column for name, column in columns.items()}
            free = [name for name in free if name not in found]
    return columns
