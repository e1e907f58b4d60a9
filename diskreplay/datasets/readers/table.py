"""Tables with a row for each step: Parquet, Arrow, CSV and JSON Lines, and RLlib's files."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.datasets.columns import TEXT, Columns, Column, top
from diskreplay.datasets.extras import needing
from diskreplay.datasets.files.opening import parse_json
from diskreplay.datasets.readers import flat
from diskreplay.datasets.segments import ROLE_KEYS, STATE_ROLE_KEYS, Job, Segment, listed, plain_name
from diskreplay.errors import DatasetError
from diskreplay.storage.layout import Array

METADATA_KEY = b"diskreplay"
_NAME = re.compile(
    r".*\.(parquet|pq|arrow|feather|(csv|tsv|jsonl|ndjson)(\.gz|\.bz2|\.zst)?)", re.I
)
_NUMBERED = re.compile(r"(?P<stem>.*?[^\d_. /\[(-])[_. /\[(-]?(?P<number>\d{1,6})[\])]?")
_INDEX = re.compile(r"Unnamed: 0|__index_level_0__")
_OWN = ("episode", "step", "terminated", "truncated")
_LABELS = ("task", "split")


def matches(path: Path) -> bool:
    """Whether this is a table's file, by its name or, for Parquet and RLlib, by how it starts."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(40)
    is_rllib = re.match(rb'\{"type": ?"(Sample|MultiAgent)Batch"', head)
    return bool(_NAME.fullmatch(path.name) or head.startswith(b"PAR1") or is_rllib)


def read(path: Path, job: Job) -> Iterator[Segment]:
    """The steps of this file, and of the others that make up one table with it."""
    with needing("tables"):
        from diskreplay.datasets.tables.loading import load
    if path not in job.tables:
        job.tables[path] = load(
            job.shards.get(path, [path]), job, job.root if job.root.is_dir() else None
        )
    table = job.tables[path]
    if len(job.shards.get(path, ())) > 1:
        job.current_file = None
    columns = {name: c for name, c in table.columns.items() if not _INDEX.fullmatch(name)}
    if not columns:
        return
    if list(columns) == ["item"]:
        raise DatasetError(
            "these look like RLlib's packed episodes; record with output_write_episodes=False "
            "and output_compress_columns=[]"
        )
    files = np.unique(table.edges[table.edges < table.edges[-1]])
    if METADATA_KEY in table.metadata and not job.roles and set(_OWN) <= columns.keys():
        about = parse_json(table.metadata[METADATA_KEY], "the table's metadata")
        yield from _exported(path.name, columns, about, job, files)
        return
    columns = _nested(_vectors(_chosen(_outcomes(columns, job), job), job), job)
    for segment in flat.segments(path.name, columns, job, {}, files):
        labels = {
            plain_name(name): column
            for name, column in segment.columns.items()
            if plain_name(name) in _LABELS and column.shape == (segment.length,)
        }
        _check_text(segment.columns, job)
        yield replace(segment, labels=labels | dict(segment.labels))


def _check_text(columns: Columns, job: Job) -> None:
    """Numbers in a form that is not understood, such as 50%, come out as text."""
    for name, column in columns.items():
        if top(name) not in ROLE_KEYS or column.problem or column.dtype != TEXT:
            continue
        cells = column.read(0, min(column.length, 100)).tolist()
        if name == "reward" and not job.skips(name, column):
            raise DatasetError(
                f"{column.name!r} holds text, such as {cells[0][:40]!r}; save it as plain numbers, "
                f"or pass skip=[{column.name!r}]"
            )
        if cell := next((cell for cell in cells if re.search(r"\d", cell)), None):
            job.note(f"{column.name!r} is stored as text, since {cell[:40]!r} is no plain number")


def _exported(
    name: str, columns: Columns, about: dict[str, Any], job: Job, files: Array
) -> Iterator[Segment]:
    """A file of ours. Its names are exact, but its rows may have been filtered or sorted since."""
    fields, labels = about.get("fields"), about.get("labels")
    if not (isinstance(fields, dict) and isinstance(labels, dict)):
        raise DatasetError("the table's metadata does not list its fields and labels")
    job.attrs.update({key: about[key] for key in ("fps", "names") if about.get(key)})
    # Under these names, no column is taken for a role or a mark.
    hidden = {key if key in _OWN else f"#{key.replace('/', '#')}#": key for key in columns}
    for segment in flat.segments(name, {h: columns[hidden[h]] for h in hidden}, job, {}, files):
        found = {hidden.get(h, h): c for h, c in segment.columns.items() if h not in _OWN[:2]}
        yield replace(
            segment,
            columns={str(fields.get(k, k)): c for k, c in found.items() if k not in labels},
            labels={str(labels[k]): c for k, c in found.items() if k in labels and not c.problem},
        )


def _outcomes(columns: Columns, job: Job) -> Columns:
    """LeRobot and TorchRL have a step's outcome under `next`; a `done` beside it is the last's."""
    columns = dict(columns)
    for key in list(columns):
        match = re.fullmatch(r"next[./](reward|done|terminated|truncated|success)", key)
        if match and match[1] not in job.roles and key not in job.roles.values():
            if match[1] in columns:
                columns[f"raw_{match[1]}"] = columns[match[1]]
            columns[match[1]] = columns.pop(key)
    return columns


def _chosen(columns: Columns, job: Job) -> Columns:
    """Join the columns that `roles` lists for one role, as in "x,y"."""
    columns = dict(columns)
    for role, key in job.roles.items():
        if key is not None and key not in columns and "," in key:
            names = [name.strip() for name in key.split(",")]
            if missing := [name for name in names if name not in columns]:
                raise DatasetError(
                    f"roles= names {missing[0]!r}, but the keys are {listed(columns)}"
                )
            columns[key] = _vector(key, [columns.pop(name) for name in dict.fromkeys(names)])
            job.attrs.setdefault("names", {})[role] = list(dict.fromkeys(names))
    return columns


def _vectors(columns: Columns, job: Job) -> Columns:
    """Join `obs_0`, `obs_1`, ... into `obs`."""
    groups: dict[str, list[tuple[int, str]]] = defaultdict(list)
    stems: dict[str, str] = {}
    for name, column in columns.items():
        match = _NUMBERED.fullmatch(name)
        is_number = column.problem or (len(column.shape) == 1 and column.dtype != TEXT)
        if match and is_number and name not in job.roles.values() and not job.skips(name):
            groups[stems.setdefault(match["stem"].lower(), match["stem"])].append(
                (int(match["number"]), name)
            )
    columns = dict(columns)
    for stem, members in groups.items():
        numbers, names = zip(*sorted(members), strict=True)
        is_vector = len(set(numbers)) == len(numbers) and (len(numbers) > 1 or numbers == (0,))
        if is_vector and stem not in map(top, columns):
            columns[stem] = _vector(stem, [columns.pop(name) for name in names])
            # Spinning Up calls the observation and the next one `obs1` and `obs2`.
            if numbers[-1] - numbers[0] >= len(numbers) or names == ("obs1", "obs2"):
                job.note(
                    f"{listed(names)} were joined into the vector {stem!r}; "
                    "a column that roles= names is kept apart"
                )
    return columns


def _vector(name: str, parts: list[Column]) -> Column:
    for part in parts:
        if part.problem or part.dtype == TEXT or len(part.shape) > 1:
            problem = part.problem or "is not one number for each step"
            return Column.unreadable(name, f"has the column {part.name!r}, which {problem}")
    dtype = np.result_type(*{part.dtype for part in parts})

    def read(start: int, stop: int) -> Array:
        return np.stack([part.read(start, stop) for part in parts], axis=1, dtype=dtype)

    return Column(name, (parts[0].length, len(parts)), dtype, read)


def _nested(columns: Columns, job: Job) -> Columns:
    """Put `obs_x` and `obs.y` under `obs`, unless a column has that role by itself."""
    usual = {name for names in (ROLE_KEYS, STATE_ROLE_KEYS) for role in names.values() for name in role}
    free = [n for n in columns if plain_name(top(n)) not in usual and n not in job.roles.values()]
    for role in ("next_obs", "obs", "action"):
        if role in job.roles or any(plain_name(top(name)) in ROLE_KEYS[role] for name in columns):
            continue
        stems = "|".join(sorted({*ROLE_KEYS[role], *STATE_ROLE_KEYS[role]}, key=len, reverse=True))
        found = {n: m for n in free if (m := re.match(rf"({stems})_(?=.)", plain_name(n)))}
        if found and not any(plain_name(top(name)) in STATE_ROLE_KEYS[role] for name in columns):
            job.note(
                f"{role!r} was made of {listed(found)}; roles={{{role!r}: ...}} chooses others"
            )
            names = {name: f"{role}/{name[match.end() :]}" for name, match in found.items()}
            columns = {names.get(name, name): column for name, column in columns.items()}
            free = [name for name in free if name not in found]
    return columns
