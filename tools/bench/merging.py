"""`merge` of a video store, beside `cp` of its files. A merge ends with a sync."""

import shutil
import subprocess
from functools import partial
from pathlib import Path

import numpy as np

from diskreplay import Field, ReplayBuffer, merge
from tools.bench import footage
from tools.bench.measure import compare, folder_bytes, race_afresh, verdict

BYTES, EPISODE = 10**9, 400


def cp(source: Path, target: Path, sync: bool = False) -> None:
    subprocess.run(["cp", "-r", "--reflink=never", source, target], check=True)
    if sync:
        subprocess.run(["sync", *target.iterdir(), target], check=True)


def merged(sources: Path | list[Path], target: Path) -> None:
    merge(sources, target, progress=False, output="numpy").close()


def main(folder: Path) -> None:
    for height, width in ((256, 256), (480, 640)):
        episode, source = folder / str(height), folder / "source"
        with ReplayBuffer(episode, fields={"obs": Field(compress="video")}) as buffer:
            frames, done = footage.load(EPISODE, height, width), np.arange(EPISODE) == EPISODE - 1
            buffer.extend(obs=frames, action=np.zeros((EPISODE, 14), np.float32), done=done)
        merged([episode] * (BYTES // folder_bytes(episode)), source)
        calls = {
            "merge": partial(merged, source),
            "cp and a sync": partial(cp, source, sync=True),
            "cp": partial(cp, source),
        }
        times, size = race_afresh(calls, folder), folder_bytes(source) / 1e9
        compare(f"`merge` of {size:.1f} GB of {height} x {width} video, cached", times, within=2)
        verdict("times the time of cp", times["merge"] / times["cp"])
        shutil.rmtree(source)
