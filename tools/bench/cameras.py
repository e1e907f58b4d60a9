"""Camera frames: video, JPEG and lossless beside LeRobot's AV1, Lance and PNG, and recording."""

import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import simplejpeg

import diskreplay
from diskreplay import Field, ReplayBuffer
from tools.bench import footage
from tools.bench.footage import ACTIONS, Read
from tools.bench.measure import duration, folder_bytes, race, verdict

BATCH, APART = 32, 8
SIZES = {(256, 256): 1600, (480, 640): 400}


class Contender(NamedTuple):
    read: Read
    bytes: int


class Result(NamedTuple):
    seconds: float
    bytes: int
    psnr: float


def actions_for(count: int) -> np.ndarray:
    return np.random.default_rng(0).random((count, 14), np.float32)


def ours(path: Path, compress: bool | str, frames: np.ndarray | list[bytes]) -> Contender:
    """Its bytes are the whole folder's: actions, headers and unused room too."""
    with ReplayBuffer(path, fields={"obs": Field(compress=compress)}) as buffer:
        for frame, action in zip(frames, actions_for(len(frames)), strict=True):
            buffer.add(obs=frame, action=action)
    buffer = ReplayBuffer(path, mode="r", output="numpy")
    view = buffer.windows({"obs": [-1, 0], "action": range(ACTIONS)})
    return Contender(lambda rows: view.read(rows)["obs"], folder_bytes(path))


def on_threads(contender: Contender, count: int) -> Contender:
    def read(rows: np.ndarray) -> np.ndarray:
        diskreplay.set_num_threads(count)
        return contender.read(rows)

    return contender._replace(read=read)


def psnr(read: Read, frames: np.ndarray) -> float:
    """Over pairs from all parts of the film."""
    rows = np.random.default_rng(0).integers(1, len(frames), 64)
    pairs = zip(read(rows), frames[rows[:, None] + [-1, 0]], strict=True)
    error = np.mean([np.square(got.astype(np.float32) - given).mean() for got, given in pairs])
    return float(10 * np.log10(255**2 / error)) if error else np.inf


def compare(frames: np.ndarray, contenders: dict[str, Contender]) -> list[Result]:
    def drawing(read: Read) -> Callable[[], object]:
        """As in a large store, no two windows share a group of frames, which would save work."""
        random, places = np.random.default_rng(0), len(frames) // APART
        return lambda: read(
            APART * random.choice(places, BATCH, replace=False) + random.integers(1, 5, BATCH)
        )

    times = race({name: drawing(own.read) for name, own in contenders.items()}, rounds=5)
    results = []
    for name, own in contenders.items():
        results.append(result := Result(times[name], own.bytes, psnr(own.read, frames)))
        size = f"{own.bytes / len(frames) / 1000:.1f} kB a frame"
        print(f"  {name:<30}{duration(result.seconds):>10}{size:>20}{result.psnr:8.1f} dB")
    return results


def one_and_two(name: str, contender: Contender) -> dict[str, Contender]:
    return {name: on_threads(contender, 1), f"{name}, two threads": on_threads(contender, 2)}


def video(folder: Path, frames: np.ndarray) -> None:
    footage.write_av1(path := folder / "av1.mp4", frames)
    size = path.stat().st_size + actions_for(len(frames)).nbytes
    peers = {"PyAV": footage.pyav(path), "torchcodec": footage.torchcodec(path)}
    contenders = one_and_two('"video"', ours(folder / "video", "video", frames))
    contenders |= {f"AV1, {name}": Contender(read, size) for name, read in peers.items() if read}
    one, two, *others = compare(frames, contenders)
    if not peers["torchcodec"]:
        print("  torchcodec does not load here")
    verdict("times AV1's speed", min(others).seconds / one.seconds, at_least=2)
    verdict("times its bytes", one.bytes / size, at_most=1.1)
    verdict("dB above it", one.psnr - max(other.psnr for other in others), at_least=-0.3)
    verdict("two threads, times one", one.seconds / two.seconds, at_least=1.7)


def jpeg(folder: Path, frames: np.ndarray) -> None:
    files = [simplejpeg.encode_jpeg(frame, 90, colorsubsampling="420") for frame in frames]
    read = footage.lance_jpeg(folder / "lance", files, actions_for(len(frames)))
    size = sum(file.stat().st_size for file in (folder / "lance").rglob("*") if file.is_file())
    contenders = one_and_two('"jpeg"', ours(folder / "jpeg", "jpeg", files))
    one, two, lance = compare(frames, contenders | {"Lance": Contender(read, size)})
    verdict("times Lance's speed", lance.seconds / one.seconds, at_least=1)
    verdict("two threads, times one", one.seconds / two.seconds, at_least=1.7)


def lossless(folder: Path, frames: np.ndarray) -> None:
    frames = frames[np.linspace(0, len(frames) - 1, BATCH * APART, dtype=int)]
    contenders = one_and_two("True", ours(folder / "lossless", True, frames))
    contenders |= one_and_two("False", ours(folder / "raw", False, frames))
    one, *_, png = compare(frames, contenders | {"PNG level 1": Contender(*footage.png(frames))})
    verdict("times PNG's speed", png.seconds / one.seconds, at_least=5)
    verdict("times its bytes", one.bytes / png.bytes, at_most=1.05)


def recording(folder: Path, frames: np.ndarray) -> None:
    print("\nRecording two cameras at that size, on one core")
    cores, half = os.sched_getaffinity(0), len(frames) // 2
    os.sched_setaffinity(0, [min(cores)])
    for scheme in ("video", "jpeg"):
        times = []
        with ReplayBuffer(
            folder / f"two-{scheme}", fields={"obs": Field(compress=scheme)}
        ) as store:
            add = partial(store.add, action=actions_for(1)[0])
            for left, right in zip(frames[:half], frames[half:], strict=True):
                started = time.perf_counter()
                add(obs={"left": left, "right": right})
                times.append(time.perf_counter() - started)
        slowest = f"{duration(times[0])}, and the slowest after it {duration(max(times[1:]))}"
        print(f'  "{scheme}": the first add takes {slowest}')
        verdict("steps a second", half / sum(times), at_least=30)
    os.sched_setaffinity(0, cores)


def main(folder: Path) -> None:
    for (height, width), count in SIZES.items():
        frames, own = footage.load(count, height, width), folder / str(height)
        own.mkdir()
        for benchmark in (video, jpeg, lossless):
            print(f"\n{BATCH} windows of 2 frames and {ACTIONS} actions, at {height} x {width}")
            benchmark(own, frames)
    recording(folder, frames)
