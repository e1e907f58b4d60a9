"""Runs the GPU tests, and times the loader beside a bare pinned copy: `python -m tools.gpu`.

It needs no network and ends within five minutes. It fails if a test does, or with no GPU.
"""

import faulthandler
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from diskreplay import ReplayBuffer, View
from tools.bench.measure import race, show, verdict

TESTS = [
    "tests/devices",
    "tests/loader/test_devices.py",
    "tests/fields/test_graphs_views.py::test_graphs_on_a_gpu",
]
TEST_SECONDS, ALL_SECONDS = 200, 285
CALLS = 20


def finished(call: Callable[[], object]) -> Callable[[], None]:
    """Copies are only queued, so each turn waits for its last."""

    def turn() -> None:
        for _ in range(CALLS):
            call()
        torch.cuda.current_stream().synchronize()

    return turn


def compare(title: str, view: View, size: int) -> None:
    sample = view.sample(size).as_dict()
    pinned = torch.ones(sum(own.nbytes for own in sample.values()), dtype=torch.uint8).pin_memory()
    batches = iter(view.loader(size, steps=10**9, device="cuda"))
    contenders = {
        "loader": lambda: next(batches),
        "bare pinned copy": lambda: pinned.to("cuda", non_blocking=True),
        "sample().to('cuda')": lambda: view.sample(size).to("cuda"),
        "sample, on the host alone": lambda: view.sample(size),
    }
    turns = race({name: finished(call) for name, call in contenders.items()}, rounds=5)
    times = {name: seconds / CALLS for name, seconds in turns.items()}
    show(f"{title}, {len(pinned) / 1e6:.2f} MB a batch", times)
    share = times["bare pinned copy"] / times["loader"]
    verdict("the loader's share of the bare copy's rate", share, at_least=0.9)


def benchmark(folder: Path) -> None:
    random = np.random.default_rng(0)
    for name, rows, obs, stack, size in (
        ("Atari transitions, stack 4", 20_000, np.zeros((84, 84), np.uint8), 4, 512),
        ("small transitions", 200_000, np.zeros(48, np.float32), 1, 256),
    ):
        with ReplayBuffer(folder / str(size)) as buffer:
            buffer.extend(
                obs=random.integers(0, 256, (rows, *obs.shape), np.uint8).astype(obs.dtype),
                action=random.integers(0, 6, rows),
                reward=np.ones(rows, np.float32),
                terminated=np.arange(rows) % 1000 == 999,
            )
            buffer.commit()
            compare(f"{size} {name}", buffer.transitions(stack=stack), size)


def run() -> int:
    if not torch.cuda.is_available():
        print(f"No CUDA GPU: torch {torch.__version__} finds none. Nothing was tested or timed.")
        return 1
    faulthandler.dump_traceback_later(ALL_SECONDS, exit=True)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    command, root = [sys.executable, "-m", "pytest", "-q", *TESTS], Path(__file__).parent.parent
    try:
        failed = subprocess.run(command, cwd=root, timeout=TEST_SECONDS).returncode != 0
    except subprocess.TimeoutExpired:
        print(f"\nThe tests were stopped after {TEST_SECONDS} s.")
        failed = True
    with tempfile.TemporaryDirectory() as folder:
        benchmark(Path(folder))
    print(f"\nThe tests {'FAILED' if failed else 'passed'}.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(run())
