"""Writes the datasets that are imported, each with a given number of rows."""

import json
import os
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr

from tools.bench import footage

SLAB, EPISODE = 100_000, 100


def _hopper() -> dict[str, np.ndarray]:
    """Rows with the keys and shapes of D4RL's Hopper sets, in episodes of 1,000."""
    random = np.random.default_rng(0)
    states = random.standard_normal((SLAB // 1000, 1001, 11), np.float32)
    return {
        "observations": states[:, :-1].reshape(SLAB, -1),
        "next_observations": states[:, 1:].reshape(SLAB, -1),
        "actions": random.standard_normal((SLAB, 3), np.float32),
        "rewards": random.standard_normal(SLAB, np.float32),
        "terminals": np.zeros(SLAB, bool),
        "timeouts": np.arange(SLAB) % 1000 == 999,
    }


def d4rl(path: Path, rows: int, compression: str | None = None) -> None:
    with h5py.File(path, "w") as file:
        for key, array in _hopper().items():
            file.create_dataset(
                key, data=np.concatenate([array] * (rows // SLAB)), compression=compression
            )


def parquet(path: Path, rows: int) -> None:
    """Vectors as lists, and an episode column, with pyarrow's defaults."""
    table = pa.table({k: list(v) if v.ndim > 1 else v for k, v in _hopper().items()})
    table = pa.concat_tables([table] * (rows // SLAB))
    pq.write_table(table.append_column("episode", [np.arange(rows) // 1000]), path)


def robomimic(path: Path, rows: int, length: int = EPISODE, side: int = 0) -> None:
    """With a camera of `side` pixels square, or with none."""
    state, _, actions, rewards, *_ = (values[:length] for values in _hopper().values())
    arrays = {"obs/state": state, "obs/gripper": actions, "actions": actions, "rewards": rewards}
    if side:
        shape = (length, side, side, 3)
        arrays["obs/camera"] = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    with h5py.File(path, "w") as file:
        for number in range(rows // length):
            group = file.create_group(f"data/demo_{number}")
            group.attrs.update(num_samples=length, success=number % 2 == 0)
            group.update(arrays, dones=np.arange(length) == length - 1)


def zarr_frames(root: Path, rows: int) -> None:
    """With the chunks and the codec of Diffusion Policy's PushT set."""
    group, frames = zarr.create_group(root, zarr_format=2), footage.load(EPISODE, 96, 96)
    codec = {"id": "blosc", "cname": "zstd", "clevel": 5, "shuffle": 2}
    actions = np.random.default_rng(0).random((EPISODE, 2), np.float32)
    for key, values in (("img", frames), ("state", actions), ("action", actions)):
        form = {"shape": (rows, *values.shape[1:]), "chunks": values.shape, "dtype": values.dtype}
        group.create_array(f"data/{key}", **form, compressors=codec)[:EPISODE] = values
        (chunk,) = (root / "data" / key).glob("0*")
        for number in range(1, rows // EPISODE):
            os.link(chunk, chunk.with_name(f"{number}{chunk.name[1:]}"))
    group.create_array("meta/episode_ends", data=np.arange(EPISODE, rows + 1, EPISODE))


def lerobot(root: Path, rows: int) -> None:
    """A v2 dataset, in which every episode has the same video."""
    key, episodes = "observation.images.front", range(rows // EPISODE)
    meta, data, videos = root / "meta", root / "data/chunk-000", root / "videos/chunk-000" / key
    for folder in (meta, data, videos):
        folder.mkdir(parents=True)
    info = {"codebase_version": "v2.1", "fps": footage.FPS, "features": {key: {"dtype": "video"}}}
    (meta / "info.json").write_text(json.dumps(info))
    (meta / "tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": "pick"}))
    lines = (json.dumps({"episode_index": number, "length": EPISODE}) for number in episodes)
    (meta / "episodes.jsonl").write_text("\n".join(lines))
    joints = list(np.random.default_rng(0).random((EPISODE, 14), np.float32))
    steps = pa.table({"observation.state": joints, "action": joints, "task_index": [0] * EPISODE})
    footage.write_av1(video := root.with_name("video.mp4"), footage.load(EPISODE, 256, 256))
    for number in episodes:
        pq.write_table(steps, data / f"episode_{number:06}.parquet")
        os.link(video, videos / f"episode_{number:06}.mp4")
