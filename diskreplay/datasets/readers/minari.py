"""Minari's Arrow and Parquet storages: a folder for each episode, with a row more than steps."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from diskreplay.datasets.checks import natural_key, read_json
from diskreplay.datasets.columns import top
from diskreplay.datasets.job import Job
from diskreplay.datasets.readers.groups import NO_LABELS, as_in_space, read_spaces
from diskreplay.datasets.roles import with_roles
from diskreplay.datasets.segments import Segment, episode, number_label
from diskreplay.datasets.tables.loading import load


def read(path: Path, job: Job) -> Iterator[Segment]:
    """One segment for each episode."""
    metadata = read_json(path / "metadata.json")
    folders = sorted((p for p in path.iterdir() if p.name.isdecimal()), key=natural_key)
    files = [folder / f"part-0.{metadata['data_format']}" for folder in folders]
    job.describe(metadata)
    shapes = read_spaces(len(files), job)
    table, columns = job.once(path, load, files, job, path), {}
    # A tuple's items are only numbered here.
    keys = {key.replace("/_index_", "/"): key for key in shapes}
    for name, column in table.columns.items():
        key = keys.get(name, name)
        columns[key] = as_in_space(column, shapes[key]) if key in shapes else column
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
