"""Timing and printing for the benchmarks."""

import os
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory


def race(
    contenders: Mapping[str, Callable[[], object]], *, seconds: float = 0.15, rounds: int = 9
) -> dict[str, float]:
    """Seconds per call for each: the median over rounds in which they take turns, once warm."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, call in contenders.items():
            calls, started = 0, time.perf_counter()
            while (spent := time.perf_counter() - started) < seconds or not calls:
                call()
                calls += 1
            times[name].append(spent / calls)
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}


def paced(
    contenders: Mapping[str, Callable[[], object]], seconds: float, count: int
) -> dict[str, float]:
    """The mean seconds per call for each, when all are called once in so many `seconds`."""
    spent = dict.fromkeys(contenders, 0.0)
    for _ in range(count):
        due = time.perf_counter() + seconds
        for name, call in contenders.items():
            spent[name] += timed(call)
        while time.perf_counter() < due:
            time.sleep(0)  # A core that has gone idle is slow to wake.
    return {name: total / count for name, total in spent.items()}


def timed(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e3)):
        if seconds * scale >= 1:
            return f"{seconds * scale:.2f} {unit}"
    return f"{seconds * 1e6:.1f} µs"


def show(title: str, times: Mapping[str, float]) -> None:
    print(f"\n{title}")
    for name, seconds in times.items():
        print(f"  {name:<44}{duration(seconds):>12}", flush=True)


def verdict(
    what: str, ratio: float, *, at_least: float | None = None, at_most: float | None = None
) -> None:
    """Print a measured ratio, beside its target if it has one."""
    line = f"  {what}: {ratio:.2f}"
    if at_least is not None:
        line += f" (target: at least {at_least}) {'met' if ratio >= at_least else 'MISSED'}"
    if at_most is not None:
        line += f" (target: at most {at_most}) {'met' if ratio <= at_most else 'MISSED'}"
    print(line, flush=True)


def speedup(times: Mapping[str, float], peer: str, *, at_least: float | None = None) -> None:
    """The `verdict` on how many times as fast as `peer` the first contender is."""
    ours = next(iter(times.values()))
    verdict(f"times the speed of {peer}", times[peer] / ours, at_least=at_least)


def compare(
    title: str,
    times: Mapping[str, float],
    *,
    as_fast: float | None = None,
    within: float | None = None,
) -> None:
    """`show`, and the first contender's ratio to the second, beside any target for it."""
    show(title, times)
    ours, peer, *_ = times
    if within is None:
        speedup(times, peer, at_least=as_fast)
    else:
        verdict(f"times the time of {peer}", times[ours] / times[peer], at_most=within)


def race_afresh(
    contenders: Mapping[str, Callable[[Path], object]], scratch: Path
) -> dict[str, float]:
    """`race` for calls that each make a file or folder. Deleting that is not timed."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for name, call in [*contenders.items()] * 4:
        with TemporaryDirectory(dir=scratch) as folder:
            os.sync()
            times[name].append(timed(partial(call, Path(folder, "made"))))
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}


def private_bytes() -> int:
    """This process's memory that no file backs."""
    return 1024 * int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])


def folder_bytes(folder: Path) -> int:
    total = 0
    for file in folder.iterdir():
        with suppress(FileNotFoundError):  # A writer's threads rename and delete files.
            total += file.stat().st_size
    return total
