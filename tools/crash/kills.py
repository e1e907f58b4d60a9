"""Kills real writers with SIGKILL, at instants spread over every kind of call."""

import ctypes
import mmap
import os
import shutil
import signal
import time
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any, NoReturn

import numpy as np

from diskreplay.storage import background
from diskreplay.storage.chunkwriter import ChunkWriter
from diskreplay.storage.committer import Committer
from diskreplay.storage.logwriter import LogWriter
from diskreplay.storage.writer import Writer
from tools.crash.checks import BrokenPromiseError, check_use, recovered
from tools.crash.model import Model
from tools.crash.rows import Kind
from tools.crash.workload import CAPACITIES, WEIGHTS, Handle, Script

# The stretches within calls, or beside them, that kills are also aimed at.
PHASES = {
    "chunk change": (ChunkWriter, "_make_room"),
    "writing a commit": (Committer, "commit"),
    "saving priorities": (Writer, "_save_priorities"),
    "compacting the log": (LogWriter, "compacted"),
    "deleting files": (Committer, "delete_unused"),
}
_LEADS_TO = {"saving priorities": ["update"], "compacting the log": ["update", *["write"] * 9]}
TARGETS = ["create", "open", *WEIGHTS, *PHASES]
_KILLS_PER_STORE, _HANG_SECONDS, _UNMEASURED = 16, 300, 0.05

_librt = ctypes.CDLL("librt.so.1", use_errno=True)


def _kill_in(seconds: float) -> None:
    """Have the kernel send SIGKILL, which is far more exact than a parent that sleeps."""
    event, timer = (ctypes.c_int * 16)(0, 0, signal.SIGKILL), ctypes.c_void_p()
    when = (ctypes.c_long * 4)(0, 0, *divmod(max(int(seconds * 1e9), 1), 10**9))
    failed = _librt.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer))
    if failed or _librt.timer_settime(timer, 0, when, None):
        raise OSError(ctypes.get_errno(), "cannot set a timer")


class Killer:
    """Forks writers and kills them. They report through memory that outlives them."""

    def __init__(self, kind: Kind, random: Random) -> None:
        self.kind, self.random = kind, random
        self.hits: Counter[str] = Counter()
        shared = np.frombuffer(mmap.mmap(-1, 8 * (2 * len(TARGETS) + 2)))
        self._calls, self._inside, self._seconds = np.split(shared, [2, 2 + len(TARGETS)])
        """The calls begun and returned, the targets under way, and how long each takes."""
        self._seconds[:] = _UNMEASURED
        self._aim: tuple[str, int, float] | None = None

    def kill(self, folder: Path, model: Model) -> Model:
        """Kill one writer, check what it left, and return the model of that."""
        random, script = self.random, Script(self.kind, model, self.random)
        target = random.choice(TARGETS[1:]) if model.exists else "create"
        first, *calls = _LEADS_TO.get(target, ["extend" if target in PHASES else target])
        if target not in ("create", "open"):
            for _ in range(random.randrange(4)):
                script.plan()
            script.plan(first)
        self._aim = target, len(script.calls), random.uniform(0, 1.1)
        for name in calls:
            script.plan(name)
        script.plan("commit" if target in PHASES else None)
        self._calls[:] = self._inside[:] = 0
        eager = random.random() < 0.3
        if not (child := os.fork()):
            self._be_killed(script, Handle(self.kind, folder), eager)
        if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            raise BrokenPromiseError(f"the writer failed or hung, with status {status}")
        self.hits.update(name for name, count in zip(TARGETS, self._inside, strict=True) if count)
        # Runs that were cut short are not measured, and they are the longer ones.
        self._seconds[TARGETS.index(target)] *= 1.05
        begun, returned = map(int, self._calls)
        return recovered(self.kind, folder, script.models[returned : begun + 1], power_lost=False)

    def _be_killed(self, script: Script, handle: Handle, eager: bool) -> NoReturn:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_HANG_SECONDS)
            if eager:
                background._COMMIT_SECONDS = 0.001
            for name, (owner, method) in PHASES.items():
                setattr(owner, method, self._watched(name, getattr(owner, method)))
            for call in script.calls:
                self._calls[0] += 1
                self._watched(call.name, call.run)(handle)
                self._calls[1] += 1
            os.kill(os.getpid(), signal.SIGKILL)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _watched(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        index = TARGETS.index(name)

        def watched(*arguments: Any, **options: Any) -> Any:
            self._inside[index] += 1
            if (aim := self._aim) and aim[0] == name and self._calls[0] >= aim[1]:
                self._aim = None
                _kill_in(aim[2] * self._seconds[index])
            started = time.perf_counter()
            result = function(*arguments, **options)
            self._inside[index] -= 1
            weight = 1 if self._seconds[index] == _UNMEASURED else 0.3
            self._seconds[index] += weight * (time.perf_counter() - started - self._seconds[index])
            return result

        return watched


def run_kills(kind: Kind, folder: Path, count: int, random: Random) -> Counter[str]:
    """Each writer goes on from what the last one left. Returns where the kills landed."""
    killer, store = Killer(kind, random), folder / "store"
    for start in range(0, count, _KILLS_PER_STORE):
        model = Model(random.choice(CAPACITIES))
        for _ in range(min(_KILLS_PER_STORE, count - start)):
            model = killer.kill(store, model)
        check_use(kind, store, model, random, restores=len(model.pins))
        shutil.rmtree(store)
    return killer.hits
