"""The threads that share the reading or compressing of one large batch, and a pool for others."""

import numbers
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")
SHARE_BYTES = 2 << 20
"""Copying less than this takes little longer than waking a thread does."""
DECODING = 8
"""Decoding a byte takes at least this many times as long as copying it."""
_DEFAULT_MOST, _MOST = 8, 256
_limit: tuple[int, int] | None = None
"""What `set_num_threads` was given, and in which process."""
_pools: dict[int, ThreadPoolExecutor] = {}
"""By process: a forked child has none of its parent's threads."""


class Pool(ThreadPoolExecutor):
    """Once the main thread has ended, no pool takes work. This one then does it on the caller's."""

    def submit(self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        try:
            return super().submit(function, *arguments, **options)
        except RuntimeError:
            self.shutdown()  # The work may have been queued, and must not run twice at once.
        done: Future[T] = Future()
        done.set_result(function(*arguments, **options))
        return done


def set_num_threads(n: int | None) -> None:
    """Limit the threads that read or compress one large batch. The results do not change.

    Args:
        n: The most threads, the caller's included. `None` is the default: this process's share
            of the cores, up to 8. A `DataLoader`'s worker uses one, unless it makes this call.

    Raises:
        ValueError: `n` is not a whole number from 1.
    """
    global _limit
    is_whole = isinstance(n, numbers.Integral) and not isinstance(n, bool)
    if n is not None and not (is_whole and n >= 1):
        raise ValueError(f"the number of threads must be a whole number from 1, got {n!r}")
    _limit = None if n is None else (min(int(n), _MOST), os.getpid())


def threads_for(size: int) -> int:
    """How many threads should do work that costs as much as copying `size` bytes."""
    if size < 2 * SHARE_BYTES:
        return 1
    limit, loading = _limit, sys.modules.get("torch.utils.data")
    if loading and loading.get_worker_info() and not (limit and limit[1] == os.getpid()):
        return 1
    most = limit[0] if limit else min(max(_cores() // _ranks(), 1), _DEFAULT_MOST)
    return min(most, size // SHARE_BYTES)


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _ranks() -> int:
    """Those on this machine if the launcher says, as `torchrun` does, and otherwise all."""
    if (local := os.environ.get("LOCAL_WORLD_SIZE", "")).isdecimal():
        return max(int(local), 1)
    dist = sys.modules.get("torch.distributed")
    return dist.get_world_size() if dist and dist.is_available() and dist.is_initialized() else 1


def spread(function: Callable[[T], object], jobs: Iterable[T], threads: int) -> None:
    """Call `function` on each job. No thread is still at work when this returns or raises."""
    # `work` must not hold `function`. A helper that is called off stays in the pool's queue, where
    # a forked child would keep its maps for ever.
    waiting = deque(partial(function, job) for job in jobs)

    def work() -> None:
        try:
            while True:
                try:
                    job = waiting.popleft()
                except IndexError:
                    return
                job()
        finally:
            waiting.clear()

    helpers: list[Future[None]] = []
    try:
        with suppress(RuntimeError):  # No thread starts while the interpreter is exiting.
            for _ in range(min(threads, len(waiting)) - 1):
                helpers.append(_pool().submit(work))
        work()
    finally:
        if started := [helper for helper in helpers if not helper.cancel()]:
            wait(started)
    for helper in started:
        helper.result()


def in_runs(function: Callable[[slice], object], count: int, size: int) -> None:
    """Call `function` on runs of `count` items, one for each thread. `size` is their whole cost."""
    if (threads := min(threads_for(size), count)) <= 1:
        function(slice(0, count))
    else:
        edges = [count * index // threads for index in range(threads + 1)]
        spread(function, map(slice, edges, edges[1:]), threads)


def _pool() -> ThreadPoolExecutor:
    if (pid := os.getpid()) not in _pools:
        _pools[pid] = ThreadPoolExecutor(_MOST, "diskreplay-read")
    return _pools[pid]
