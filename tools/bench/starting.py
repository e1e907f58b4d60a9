"""A new process's time to its first batch, with an empty cache of kernels and with a full one."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from tools.bench.measure import show, verdict

_ROUNDS = 3
_PROGRAM = """
import sys, time
import numpy as np, torch
started = time.perf_counter()
from diskreplay import ReplayBuffer
with ReplayBuffer(sys.argv[1], 1000) as buffer:
    for step in range(100):
        obs = np.full(17, step, np.float32)
        buffer.add(obs=obs, action=obs[:6], reward=1.0, next_obs=obs + 1, terminated=step == 99)
    view = buffer.transitions()
    if sys.argv[2] == "True":
        view = view.prioritized()
        view.update(view.sample(32).ids, np.ones(32))
    else:
        view.sample(32)
    print(time.perf_counter() - started)
"""


def _start(folder: Path, cache: str, priorities: bool, package: Path) -> float:
    store = Path(tempfile.mkdtemp(dir=folder), "store")
    caches = dict.fromkeys(("DISKREPLAY_CACHE_DIR", "NUMBA_CACHE_DIR"), cache)
    command = [sys.executable, "-c", _PROGRAM, str(store), str(priorities)]
    done = subprocess.run(
        command, env=os.environ | caches, cwd=package, capture_output=True, check=True
    )
    return float(done.stdout)


def main(folder: Path) -> None:
    """`BENCH_RELEASE` may name a checkout of an earlier release to compare with."""
    packages = {"diskreplay": Path(__file__).parents[2]}
    if release := os.environ.get("BENCH_RELEASE"):
        packages["the release"] = Path(release)
    for priorities in False, True:
        taken = defaultdict[str, list[float]](list)
        for name, package in [*packages.items()] * _ROUNDS:
            cache = tempfile.mkdtemp(dir=folder)
            for run in "first run", "later runs":
                taken[f"{name}, {run}"].append(_start(folder, cache, priorities, package))
        times = {name: statistics.median(seconds) for name, seconds in taken.items()}
        kind = "prioritized batch and its update" if priorities else "batch"
        show(f"From `import diskreplay`, through 100 adds, to the first {kind}", times)
        if release:
            ratio = times["diskreplay, first run"] / times["the release, first run"]
            verdict("first run, over the release's", ratio, at_most=0.5)
