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
from diskreplay.datasets.checks import is_json_list, listed, skip_advice
from diskreplay.datasets.columns import TEXT, Column, Columns, top
from diskreplay.datasets.job import OWN_KEY, Job
from diskreplay.datasets.lists import with_fields_joined
from diskreplay.datasets.readers import flat
from diskreplay.datasets.roles import COUNTER_ROLES, unknown_key
from diskreplay.datasets.segments import END_FLAGS, Segment
from diskreplay.datasets.tables.arrow import joined
from diskreplay.datasets.tables.loading import load
from diskreplay.errors import DatasetError
from diskreplay.fields.roles import ROLE_KEYS, ROLES, STATE_ROLE_KEYS, plain_name

_NUMBERED = re.compile(r"(?P<stem>.*?[^\d_. /\[(-])[_. /\[(-]?(?P<number>\d{1,6})[\])]?")
_INDEX = re.compile(r"Unnamed: 0|__index_level_0__")
_OWN = (*COUNTER_ROLES, *END_FLAGS)
"""The columns that every exported table has."""
_LABELS = ("task", "split")


def read(path: Path, job: Job) -> Iterator[Segment]:
    """The steps of this file, and of the others that make up one table with it."""
    shards = job.shards.get(path, [path])
    lists = [shard for shard in shards if is_json_list(shard)]
    if lists and len(lists) < len(shards):  # Beside tables, a list is likely their index.
        job.note(f"skipped {listed([file.name for file in lists])}, beside the other tables")
        shards = [shard for shard in shards if shard not in lists]
    table = job.once(path, load, shards, job, job.root if job.root.is_dir() else None)
    if len(shards) > 1:
        job.current_file = None
    columns: Columns = {}
    about = job.describe({OWN_KEY: table.metadata.get(OWN_KEY.encode(), {})})
    forms = about.get("forms", {})
    for key, column in with_fields_joined(table.columns, forms, table.edges[-1]).items():
        if _INDEX.fullmatch(key) and key not in job.roles.values():
            job.note(f"skipped {key!r}, which is the index of a data frame")
        elif not (job.skips(key) and (column.problem or key in table.gaps)):
            columns[key] = column
    if list(columns) == ["item"]:
        raise DatasetError(
            "these look like RLlib's packed episodes; record with output_write_episodes=False "
            "and output_compress_columns=[]"
        )
    edges = np.array(table.edges)
    if "fields" in about and not job.roles and set(_OWN) <= columns.keys():
        yield from _exported(path.name, columns, about, job, edges)
        return
    if gaps := [key for key in table.gaps if key in columns]:
        job.note(f"the missing values of {listed(gaps)} are stored as NaN")
    if ragged := [n for n, c in columns.items() if c.varies and not (n in forms or job.skips(n))]:
        job.note(f"the lists of {listed(ragged)} vary in length, and any that is missing is empty")
    for rename in (_lift_outcomes, _join_named, _join_numbered, _nest_prefixed):
        rename(columns, job)
    for segment in flat.read_columns(path.name, columns, job, {}, edges) if columns else ():
        for key, column in segment.columns.items():
            if plain_name(key) in _LABELS and column.shape == (segment.length,):
                segment.labels[plain_name(key)] = column
            if top(key) in ROLES and column.shape == (segment.length,) and column.dtype == TEXT:
                _check_text(key, column, job)
            if key == "reward" and column.name in ragged:
                raise DatasetError(
                    f"{column.name!r} holds lists of varying length, as if each row were an "
                    "episode; give each step a row, as with pandas' DataFrame.explode"
                )
        yield segment


def _check_text(name: str, column: Column, job: Job) -> None:
    """Numbers in a form that is not understood, such as 50%, come out as text."""
    cells, key = column.read(0, min(column.length, 100)).tolist(), column.name
    if name == "reward" and not job.skips(name, column):
        raise DatasetError(f"{key!r} holds text, such as {cells[0][:40]!r}; {skip_advice(key)}")
    if cell := next((cell for cell in cells if re.search(r"\d", cell)), None):
        job.note(f"{key!r} is stored as text, since {cell[:40]!r} is no plain number")


def _exported(
    name: str, columns: Columns, about: dict[str, Any], job: Job, edges: Array
) -> Iterator[Segment]:
    """A file from `export_dataset`. Its names are exact; its rows may be filtered or sorted."""
    fields, labels, kinds = (about.get(key, {}) for key in ("fields", "labels", "kinds"))
    # Under these names, no column is taken for a role or for an episode's id.
    keys = {key if key in _OWN else f"#{key.replace('/', '#')}#": key for key in columns}
    hidden = {alias: columns[key] for alias, key in keys.items()}
    for segment in flat.read_columns(name, hidden, job, {}, edges):
        found, segment.columns = segment.columns, {}
        for key, column in ((keys[alias], found[alias]) for alias in found if alias[0] == "#"):
            if key not in labels:
                column = replace(column, is_json=kinds.get(key) == "json")
                segment.columns[str(fields.get(key, key))] = column
            elif not column.problem:  # A bool that some episodes lack is read as a float.
                dtype = np.dtype(bool) if kinds.get(key) == "bool" else column.dtype
                segment.labels[str(labels[key])] = replace(column, dtype=dtype)
        yield segment


def _lift_outcomes(columns: Columns, job: Job) -> None:
    """Rename `next.done` to `done`. In LeRobot and TorchRL, a plain `done` is the step before's."""
    for key in list(columns):
        match = re.fullmatch(r"next[./](reward|done|terminated|truncated|success)", key)
        if match and match[1] not in job.roles and key not in job.roles.values():
            if match[1] in columns:
                columns[f"raw_{match[1]}"] = columns[match[1]]
            columns[match[1]] = columns.pop(key)


def _join_named(columns: Columns, job: Job) -> None:
    """Join the columns that `roles` lists for one role, as in "x,y"."""
    for role, key in job.roles.items():
        if key is not None and key not in columns and "," in key:
            names = [name.strip() for name in key.split(",")]
            if missing := [name for name in names if name not in columns]:
                raise unknown_key(missing[0], columns)
            columns[key] = joined(key, [columns.pop(name) for name in dict.fromkeys(names)])
            job.attrs.setdefault("names", {})[role] = list(dict.fromkeys(names))


def _join_numbered(columns: Columns, job: Job) -> None:
    """Join `obs_0`, `obs_1`, ... into `obs`."""
    groups: dict[str, list[tuple[int, str]]] = defaultdict(list)
    stems: dict[str, str] = {}
    for name in columns:
        match = _NUMBERED.fullmatch(name)
        if match and name not in job.roles.values() and not job.skips(name):
            stem = stems.setdefault(match["stem"].lower(), match["stem"])
            groups[stem].append((int(match["number"]), name))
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


def _follow(pairs: Column) -> bool:
    """Whether each row's second value is the next row's first, but for a few resets."""
    values = pairs.read(0, min(pairs.length, 1000))
    follows = values[:-1, 1] == values[1:, 0]
    return bool(follows[values[:-1, 0] != values[:-1, 1]].sum() * 2 > len(values))


def _nest_prefixed(columns: Columns, job: Job) -> None:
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
            columns |= {f"{role}/{n[match.end() :]}": columns.pop(n) for n, match in found.items()}
            free = [name for name in free if name not in found]
