"""Copies runs into a store, a slab at a time, while a thread reads the next."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor

import numpy as np

from diskreplay.buffer import ReplayBuffer
from diskreplay.datasets.columns import MAX_ROW_BYTES, SLAB_BYTES, TEXT
from diskreplay.datasets.nesting import nest
from diskreplay.datasets.plan import Plan
from diskreplay.datasets.runs import Job, Run
from diskreplay.storage.layout import Array

Slab = dict[str, Array]


def store(
    runs: Iterator[Run], plan: Plan, job: Job, buffer: ReplayBuffer, advance: Callable[[int], None]
) -> None:
    """Append every run's planned fields, and close the episodes that no flag ends."""
    open_steps = 0
    with ThreadPoolExecutor(1) as thread:
        for run in runs:
            if open_steps and not run.resumes:
                _cut(buffer, job)
                open_steps = 0
            for slab in _slabs(run, plan, thread):
                open_steps = _append(buffer, slab, open_steps, job.max_episode_steps)
                advance(len(slab["terminated"]))
    if open_steps:
        _cut(buffer, job)


def _append(buffer: ReplayBuffer, slab: Slab, open_steps: int, limit: int | None) -> int:
    """Store rows that follow `open_steps` of an episode; return how many are open after them."""
    if limit is not None:
        at_limit = _steps_into_episode(slab, open_steps) % limit == 0
        slab["truncated"] = slab["truncated"] | (at_limit & ~slab["terminated"])
    buffer.extend(nest({name: v.tolist() if v.dtype == TEXT else v for name, v in slab.items()}))
    ends = np.flatnonzero(slab["terminated"] | slab["truncated"])
    count = len(slab["terminated"])
    return count - 1 - int(ends[-1]) if len(ends) else open_steps + count


def _cut(buffer: ReplayBuffer, job: Job) -> None:
    job.note("the data stops in the middle of an episode; its last step has neither flag set")
    buffer.end_episode()


def _steps_into_episode(slab: Slab, open_steps: int) -> Array:
    """1 for the first row of an episode, 2 for the second, and so on."""
    ends = slab["terminated"] | slab["truncated"]
    rows = np.arange(len(ends))
    starts = np.where(np.append(False, ends[:-1]), rows, -open_steps)
    steps: Array = rows - np.maximum.accumulate(starts) + 1
    return steps


def _slabs(run: Run, plan: Plan, thread: Executor) -> Iterator[Slab]:
    columns = {name: run.columns[name] for name in plan.forms}
    row_bytes = sum(column.row_bytes for column in columns.values())
    step = max(SLAB_BYTES // row_bytes, 1)
    # A compressed chunk that two slabs share is unpacked twice.
    block = max(columns.values(), key=lambda column: column.row_bytes).block
    if block * row_bytes <= MAX_ROW_BYTES:
        step = max(step // block, 1) * block

    def read(start: int) -> Slab:
        stop = min(start + step, run.length)
        return {
            name: columns[name]
            .read(start, stop)
            .astype(form.dtype, copy=False)
            .reshape(stop - start, *form.shape)
            for name, form in plan.forms.items()
        }

    slab = read(0)
    for start in range(step, run.length, step):
        following = thread.submit(read, start)
        yield slab
        slab = following.result()
    yield slab
