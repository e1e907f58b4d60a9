"""Importing LeRobot and zarr: time beside their own libraries, and memory at ten times the size."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr

from diskreplay.fields.images.video import Encoder
from tools.bench import footage
from tools.bench.importing import compare, memory

EPISODE = 100
CORES = os.cpu_count() or 1


def write_lerobot(root: Path, video: Path, episodes: int, cameras: int) -> None:
    """A v2 dataset, in which every camera of every episode has this video."""
    keys = [f"observation.images.{number}" for number in range(cameras)]
    (root / "meta").mkdir(parents=True)
    (root / "data/chunk-000").mkdir(parents=True)
    features = {key: {"dtype": "video"} for key in keys}
    info = {"codebase_version": "v2.1", "fps": footage.FPS, "features": features}
    (root / "meta/info.json").write_text(json.dumps(info))
    (root / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": "pick"}))
    lines = (json.dumps({"episode_index": n, "length": EPISODE}) for n in range(episodes))
    (root / "meta/episodes.jsonl").write_text("\n".join(lines))
    joints = list(np.random.default_rng(0).random((EPISODE, 14), np.float32))
    steps = pa.table({"observation.state": joints, "action": joints, "task_index": [0] * EPISODE})
    for number in range(episodes):
        pq.write_table(steps, root / f"data/chunk-000/episode_{number:06}.parquet")
        for key in keys:
            (root / "videos/chunk-000" / key).mkdir(parents=True, exist_ok=True)
            os.link(video, root / f"videos/chunk-000/{key}/episode_{number:06}.mp4")


def write_zarr(root: Path, frames: np.ndarray, episodes: int) -> None:
    """With the chunks and the codec of Diffusion Policy's PushT set."""
    group = zarr.create_group(root, zarr_format=2)
    codec = {"id": "blosc", "cname": "zstd", "clevel": 5, "shuffle": 2}
    actions = np.random.default_rng(0).random((EPISODE, 2), np.float32)
    for key, values in (("img", frames), ("state", actions), ("action", actions)):
        shape = (EPISODE * episodes, *values.shape[1:])
        array = group.create_array(
            f"data/{key}", shape=shape, chunks=values.shape, dtype=values.dtype, compressors=codec
        )
        array[:EPISODE] = values
        (chunk,) = (root / "data" / key).glob("0*")
        for number in range(1, episodes):
            os.link(chunk, chunk.with_name(f"{number}{chunk.name[1:]}"))
    group.create_array("meta/episode_ends", data=EPISODE * np.arange(1, episodes + 1))


def transcode(root: Path, _: Path) -> None:
    """A file on each core, with the store's encoder. No colour is converted, and nothing kept."""

    def one(path: Path) -> None:
        with av.open(path) as file:
            stream = file.streams.video[0]
            stream.thread_count = 1
            encoder = Encoder((stream.height, stream.width, 3), None)
            for number, frame in enumerate(file.decode(stream)):
                encoder.encode_frame(frame, key=number % 4 == 0)

    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(one, root.rglob("*.mp4")))


def copy_zarr(root: Path, target: Path) -> None:
    with target.open("wb") as file:
        for _, array in zarr.open_group(root / "data", mode="r").arrays():
            file.write(array[:].data)
        os.fsync(file.fileno())


def main(folder: Path) -> None:
    source = folder / "source"
    for height, width, episodes, cameras in ((480, 640, 3, 2), (256, 256, 16, 1)):
        video = folder / f"{height}.mp4"
        footage.write_av1(video, footage.load(EPISODE, height, width))
        write_lerobot(source, video, episodes * max(CORES // 2, 1), cameras)
        title = f"LeRobot: {cameras} AV1 cameras of {height} x {width}, on {CORES} cores"
        compare(title, source, {"PyAV: decode, encode": transcode}, 1.5)
    memory("LeRobot", source, lambda at, rows: write_lerobot(at, video, rows // EPISODE, 1), 800)

    frames = footage.load(EPISODE, 96, 96)
    write_zarr(source, frames, 200)
    compare("Zarr: 20,000 frames of 96 x 96", source, {"zarr: read, write, sync": copy_zarr})
    memory("zarr", source, lambda at, rows: write_zarr(at, frames, rows // EPISODE), 4000)
