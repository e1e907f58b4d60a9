"""Importing D4RL, Parquet and HDF5 episodes: time beside their own libraries, and memory."""

import itertools
import multiprocessing
import os
import shutil
import statistics
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from diskreplay import import_dataset
from tools.bench.measure import private_bytes, show, timed, verdict

ROWS = 1_000_000
EPISODE = 1000


SLAB = 100 * EPISODE


def hopper() -> dict[str, np.ndarray]:
    """Rows with the keys and shapes of D4RL's Hopper sets."""
    rng, slab = np.random.default_rng(0), SLAB
    states = rng.standard_normal((slab // EPISODE, EPISODE + 1, 11), np.float32)
    return {
        "observations": states[:, :-1].reshape(slab, -1),
        "next_observations": states[:, 1:].reshape(slab, -1),
        "actions": rng.standard_normal((slab, 3), np.float32),
        "rewards": rng.standard_normal(slab, np.float32),
        "terminals": np.zeros(slab, bool),
        "timeouts": np.arange(slab) % EPISODE == EPISODE - 1,
    }


def write_hopper(path: Path, rows: int, compression: str | None = None) -> None:
    with h5py.File(path, "w") as file:
        for key, array in hopper().items():
            shape = (rows, *array.shape[1:])
            dataset = file.create_dataset(key, shape, array.dtype, compression=compression)
            for start in range(0, rows, SLAB):
                dataset[start : start + SLAB] = array
    sync(path)


def write_parquet(path: Path, rows: int) -> None:
    """Vectors as lists, and an episode column, with pyarrow's defaults."""
    table = pa.table({k: list(v) if v.ndim > 1 else v for k, v in hopper().items()})
    episodes = np.arange(rows) // EPISODE
    table = pa.concat_tables([table] * (rows // SLAB)).append_column("episode", [episodes])
    pq.write_table(table, path)
    sync(path)


def write_episodes(path: Path, rows: int, length: int, frame: int = 0) -> None:
    """robomimic's layout, with a camera of `frame` pixels square or with none."""
    arrays = {key: values[:length] for key, values in hopper().items()}
    arrays = {
        "obs/state": arrays["observations"],
        "obs/gripper": arrays["actions"],
        "actions": arrays["actions"],
        "rewards": arrays["rewards"],
        "dones": np.arange(length) == length - 1,
    }
    if frame:
        shape = (length, frame, frame, 3)
        arrays["obs/camera"] = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    with h5py.File(path, "w") as file:
        for number in range(rows // length):
            group = file.create_group(f"data/demo_{number}")
            group.attrs.update(num_samples=length, success=number % 2 == 0)
            group.update(arrays)
    sync(path)


def sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def copy(source: Path, target: Path, durable: bool) -> None:
    with h5py.File(source) as old, h5py.File(target, "w") as new:
        for key in old:
            new[key] = old[key][:]
    if durable:
        sync(target)


def copy_parquet(source: Path, target: Path) -> None:
    with target.open("wb") as file:
        for column in pq.read_table(source).columns:
            for chunk in column.chunks:
                values = chunk.flatten() if pa.types.is_list(chunk.type) else chunk
                file.write(values.to_numpy(zero_copy_only=False).data)
        os.fsync(file.fileno())


def copy_episodes(source: Path, target: Path) -> None:
    def write(group: h5py.Group) -> None:
        for member in group.values():
            write(member) if isinstance(member, h5py.Group) else file.write(member[:].data)

    with h5py.File(source) as old, target.open("wb") as file:
        write(old)
        file.flush()
        os.fsync(file.fileno())


def imported(source: Path, target: Path) -> None:
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        import_dataset(source, target, progress=False, output="numpy").close()


def compare(title: str, source: Path, peers: dict[str, Callable], at_most: float = 2) -> None:
    """Medians, once warm. Deleting the copies, and at last the source, is not timed."""
    scratch = source.with_name("copies")
    contenders = {"import_dataset (ends with a sync)": imported, **peers}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _, (name, call) in itertools.product(range(4), contenders.items()):
        scratch.mkdir()
        times[name].append(timed(partial(call, source, scratch / "copy")))
        shutil.rmtree(scratch)
    medians = {name: statistics.median(taken[1:]) for name, taken in times.items()}
    show(title, medians)
    for name in peers:
        verdict(
            f"import over {name}", next(iter(medians.values())) / medians[name], at_most=at_most
        )
    remove(source)


def remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def peak_private_bytes(source: Path, target: Path) -> int:
    peak, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            peak[0] = max(peak[0], private_bytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        imported(source, target)
    finally:
        done.set()
        watcher.join()
    return peak[0]


def memory(title: str, source: Path, write: Callable[[Path, int], None], rows: int) -> None:
    print(f"\nPeak private memory of a process that imports {title}")
    peaks, target = [], source.with_name("copy")
    for count in (rows, 10 * rows):
        write(source, count)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            peaks.append(fresh.submit(peak_private_bytes, source, target).result())
        remove(source)
        remove(target)
        print(f"  {count:>10,} rows: {peaks[-1] / 1e6:.0f} MB")
    verdict("ten times the rows", peaks[1] / peaks[0], at_most=1.1)


def times(folder: Path) -> None:
    source = folder / "source"
    peers = {
        "h5py: read, write": partial(copy, durable=False),
        "h5py: read, write, sync": partial(copy, durable=True),
    }
    for compression, kind in (("gzip", "gzipped, as D4RL's are"), (None, "uncompressed")):
        write_hopper(source, ROWS, compression)
        compare(f"Import of {ROWS:,} Hopper rows, {kind}", source, peers)
    write_parquet(source, ROWS)
    compare("The same rows in Parquet", source, {"pyarrow: read, write, sync": copy_parquet})
    for count, length, frame in ((1000, 200, 0), (100, 100, 84)):
        write_episodes(source, count * length, length, frame)
        title = (
            f"{count:,} HDF5 episodes of {length} steps, {'with' if frame else 'without'} frames"
        )
        compare(title, source, {"h5py: read, write, sync": copy_episodes})


def main(folder: Path) -> None:
    times(folder)
    memory("D4RL", folder / "source", write_hopper, ROWS)
    memory("Parquet", folder / "source", write_parquet, ROWS)
    memory("HDF5 episodes", folder / "source", partial(write_episodes, length=200), ROWS // 5)
