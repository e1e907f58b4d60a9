"""Minari's Arrow and Parquet storages: a folder for each episode, with a row more than steps."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from diskreplay.datasets.checks import natural_key, needing, read_json
from diskreplay.datasets.columns import Column, top
from diskreplay.datasets.minari_spaces import shape_of
from diskreplay.datasets.readers.groups import NO_LABELS, read_metadata
from diskreplay.datasets.roles import with_roles
from diskreplay.datasets.segments import Job, Segment, episode, number_label
from diskreplay.errors import DatasetError


def matches(path: Path) -> bool:
    """Whether this is the `data` folder of such a dataset."""
    try:
        return read_json(path / "metadata.json").get("data_format") in ("arrow", "parquet")
    except DatasetError:
        return False


def read(path: Path, job: Job) -> Iterator[Segment]:
    """One segment for each episode."""
    with needing("tables"):
        from diskreplay.datasets.tables.loading import load
    metadata = read_json(path / "metadata.json")
    folders = sorted((p for p in path.iterdir() if p.name.isdecimal()), key=natural_key)
    files = [folder / f"part-0.{metadata['data_format']}" for folder in folders]
    spaces = read_metadata(metadata, len(files), job)
    if path not in job.tables:
        job.tables[path] = load(files, job, path)
    table, columns = job.tables[path], {}
    # A tuple's items are only numbered here.
    keys = {key.replace("/_index_", "/"): key for key in spaces}
    for name, column in table.columns.items():
        key = keys.get(name, name)
        is_flat = key in spaces and not column.problem
        columns[key] = _reshaped(column, shape_of(spaces[key])) if is_flat else column
    for file, (start, stop) in zip(files, pairwise(table.edges), strict=True):
        if start == stop:
            continue  # It was left out as incomplete.
        rows = {
            name: column.rows(start, stop - (top(name) not in ("observations", "infos")))
            for name, column in columns.items()
        }
        own = read_json(file.with_name("metadata.json"))
        labels = {key: value for key, value in own.items() if key not in NO_LABELS}
        labels = number_label(file.parent.name) | labels
        yield episode(f"episode {file.parent.name}", with_roles(rows, job), job, labels)


def _reshaped(column: Column, shape: tuple[int, ...]) -> Column:
    if math.prod(shape) != math.prod(column.shape[1:]):
        return column.misfit(f"its space has {shape}")
    if column.compress != "jpeg":  # Those frames are read as bytes, which have no shape.
        read = column.read
        column = replace(column, read=lambda a, b: read(a, b).reshape(b - a, *shape))
    return replace(column, shape=(column.length, *shape))
