"""Rows that say who wrote them, and what a store or a copy holds."""

import tempfile
from pathlib import Path

import fsspec
import numpy as np
import pytest

from diskreplay import ReplayBuffer, pull

ALSO_ON_S3 = pytest.mark.parametrize("target", ["folder", "objects", "s3"], indirect=True)


def rows(start, stop):
    x = np.arange(start, stop)
    frames = np.repeat(x[:, None], 256, 1)
    return {"x": x, "frame": frames, "score": x * 0.5, "done": x % 10 == 9}


def opened(path, capacity=None, **options):
    return ReplayBuffer(path, capacity, output="numpy", seed=0, **options)


def held(buffer):
    buffer.verify()
    everything = {"attrs": dict(buffer.attrs), "checkpoints": buffer.checkpoints()}
    everything["version"] = buffer.version
    if len(buffer):
        batch, view = buffer[:], buffer.prioritized()
        columns = {**batch, "ids": batch.ids, **buffer.episode_table()}
        everything |= {name: column.tolist() for name, column in columns.items()}
        everything["priorities"] = view.state_dict()["priorities"]
    return everything


def held_at(target):
    with tempfile.TemporaryDirectory() as folder:
        pull(target, Path(folder, "pulled"))
        with opened(Path(folder, "pulled"), mode="r") as buffer:
            return held(buffer)


def listing(target):
    """The size of each file, by a key that changes when the file does."""
    system, root = fsspec.url_to_fs(str(target), skip_instance_cache=True)
    entries = system.ls(root, detail=True)
    return {(e["name"].rpartition("/")[2], e.get("mtime")): e["size"] for e in entries}


def flip(path, pattern):
    data = path.read_bytes()
    with path.open("r+b") as file:
        file.seek(at := data.index(pattern))
        file.write(bytes([data[at] ^ 1]))
