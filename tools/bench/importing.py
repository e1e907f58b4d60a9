"""Importing: the time beside each format's own library, and the memory at ten times the rows."""

import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr

from diskreplay import import_dataset
from diskreplay.fields.images.video import Encoder
from tools.bench import datasets
from tools.bench.measure import private_bytes, race_afresh, show, verdict

ROWS = 1_000_000


def hdf5_arrays(source: Path | h5py.Group) -> Iterator[np.ndarray]:
    for member in (h5py.File(source) if isinstance(source, Path) else source).values():
        yield from hdf5_arrays(member) if isinstance(member, h5py.Group) else [member[:]]


def parquet_arrays(source: Path) -> Iterator[np.ndarray]:
    for chunk in (chunk for column in pq.read_table(source).columns for chunk in column.chunks):
        values = chunk.flatten() if pa.types.is_list(chunk.type) else chunk
        yield values.to_numpy(zero_copy_only=False)


def zarr_arrays(source: Path) -> Iterator[np.ndarray]:
    return (array[:] for _, array in zarr.open_group(source / "data", mode="r").arrays())


def copy(arrays: Callable[[Path], Iterator[np.ndarray]], source: Path, target: Path) -> None:
    with target.open("wb") as file:
        file.writelines(array.data for array in arrays(source))
        file.flush()
        os.fsync(file.fileno())


def transcode(source: Path, _: Path) -> None:
    """A file on each core, with the store's encoder. No colour is converted, and nothing kept."""

    def one(path: Path) -> None:
        with av.open(path) as file:
            stream = file.streams.video[0]
            stream.thread_count = 1
            encoder = Encoder((stream.height, stream.width, 3), None)
            for number, frame in enumerate(file.decode(stream)):
                encoder.encode_frame(frame, key=number % 4 == 0)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(one, source.rglob("*.mp4")))


def imported(source: Path, target: Path) -> None:
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        import_dataset(source, target, progress=False, output="numpy").close()


def peak_memory(source: Path, target: Path) -> int:
    with ThreadPoolExecutor(1) as thread:
        peak, importing = 0, thread.submit(imported, source, target)
        while not wait([importing], 0.002).done:
            peak = max(peak, private_bytes())
    importing.result()
    return peak


def main(folder: Path) -> None:
    hdf5, parquet, zarrs = (partial(copy, a) for a in (hdf5_arrays, parquet_arrays, zarr_arrays))
    # The source; the rows that are timed; those at which memory is measured, if any; and the peer.
    for title, write, rows, fewer, peer in (
        ("D4RL, gzipped", partial(datasets.d4rl, compression="gzip"), ROWS, 0, hdf5),
        ("D4RL, uncompressed", datasets.d4rl, ROWS, ROWS, hdf5),
        ("Parquet", datasets.parquet, ROWS, ROWS, parquet),
        ("HDF5 episodes of 200", partial(datasets.robomimic, length=200), 200_000, 200_000, hdf5),
        ("HDF5 episodes with frames", partial(datasets.robomimic, side=84), 10_000, 0, hdf5),
        ("Zarr, frames of 96 x 96", datasets.zarr_frames, 20_000, 4000, zarrs),
        ("LeRobot, video of 256 x 256", datasets.lerobot, 1600, 800, transcode),
    ):
        peaks = []
        for turn, count in enumerate([rows, fewer, 10 * fewer] if fewer else [rows]):
            with TemporaryDirectory(dir=folder) as scratch:
                write(source := Path(scratch, "source"), count)
                if turn:
                    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                        peaks.append(fresh.submit(peak_memory, source, Path(scratch, "t")).result())
                else:
                    calls = {"import": partial(imported, source), "its peer": partial(peer, source)}
                    show(f"{title}: {rows:,} rows", times := race_afresh(calls, folder))
                    verdict("times its peer's time", times["import"] / times["its peer"])
        if peaks:
            both = f"{peaks[0] / 1e6:.0f} MB at {fewer:,} rows; {peaks[1] / 1e6:.0f} MB"
            verdict(f"memory: {both} at ten times those", peaks[1] / peaks[0], at_most=1.1)
