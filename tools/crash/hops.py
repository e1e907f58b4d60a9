"""A run that hops between machines by its mirror, while its pushes and pulls are killed.

Each job must start from all that the mirror holds, and a machine that comes back after a restore
elsewhere must keep its rows.
"""

import shutil
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from random import Random

from diskreplay import ReplayBuffer
from diskreplay.storage.state import PULLED
from tools.crash.checks import BrokenPromiseError, Seen, look, match
from tools.crash.model import Model, Notes
from tools.crash.rows import Kind
from tools.crash.workload import CAPACITIES, Handle, Script

_VISITS = 12
Killer = Callable[[Callable[[], None], float], bool]


def without_pulled(kind: Kind, buffer: ReplayBuffer) -> Seen:
    """A store without the checkpoints that pulls have made in it."""
    seen = look(kind, buffer)
    pins = zip(seen.pins, buffer.checkpoints(), strict=True)
    return seen._replace(pins=[pin for pin, name in pins if not name.startswith(PULLED)])


def _match_reopened(seen: Seen, *models: Model) -> Model:
    """As `match`, but with every open episode paused, as the next writer will have it.

    That writer also forgets those that have no row left. A job that did no more than this has
    changed nothing, so a pull may leave it out.
    """
    paused = partial(Notes.reopened, first=seen.first)
    alike = [replace(model, notes=tuple(map(paused, model.notes))) for model in models]
    return match(seen._replace(notes=paused(seen.notes)), alike)


@dataclass
class Machine:
    folder: Path
    left: Model | None = None
    """What it held when the run last left it."""
    calls: int = 0
    """How many calls the run had made by then."""
    kept: tuple[str, ...] = ()


class Hops:
    def __init__(self, kind: Kind, folder: Path, random: Random, kill: Killer) -> None:
        self.kind, self.random, self._kill, self.hits = kind, random, kill, Counter[str]()
        self.mirror = random.choice(("", "objects://")) + str(folder / "mirror")
        self.machines = [Machine(folder / name) for name in "abc"]
        self.model = Model(random.choice(CAPACITIES))
        self.calls: list[tuple[str, Model, Model]] = []
        """Those that the mirror has, each with the models before and after it."""
        self._seconds = {"push": 0.02, "pull": 0.02}

    def _reader(self, machine: Machine, **options: object) -> ReplayBuffer:
        return ReplayBuffer(machine.folder, mode="r", **self.kind.options(), **options)

    def _killed(self, name: str, transfer: Callable[[], None]) -> bool:
        started = time.perf_counter()
        killed = self._kill(transfer, self.random.uniform(0.1, 1.5) * self._seconds[name])
        taken = time.perf_counter() - started
        self._seconds[name] = 1.05 * self._seconds[name] if killed else taken
        self.hits[f"kills of a {name} between machines"] += killed
        return killed

    def _arrive(self, machine: Machine, *models: Model) -> Model:
        """Which of `models` a machine finds in the mirror."""

        def pull() -> None:
            with suppress(FileNotFoundError):
                self._reader(machine, mirror=self.mirror).close()

        self._killed("pull", pull)
        try:
            reader = self._reader(machine, mirror=self.mirror)
        except FileNotFoundError:
            if models[0].exists or (machine.folder.parent / ".mirror.incoming" / "state").exists():
                raise BrokenPromiseError("a job would start from less than its mirror") from None
            return models[0]
        with reader:
            reader.verify()
            model = _match_reopened(without_pulled(self.kind, reader), *models)
            names = reader.checkpoints()
        self._check_kept(machine, model, names)
        return model

    def _check_kept(self, machine: Machine, model: Model, names: list[str]) -> None:
        kept, left = tuple(name for name in names if name.startswith(PULLED)), machine.left
        if not model.capacity and set(machine.kept) - set(kept):
            raise BrokenPromiseError("a pull dropped what an earlier one had kept")
        for name in set(kept) - set(machine.kept):
            with self._reader(machine, checkpoint=name) as reader:
                _match_reopened(look(self.kind, reader)._replace(pins=_pins(left)), left)
        machine.kept = kept
        if left and left.rows and self._is_owed(machine, model):
            newest = left.rows[-1].row
            held = [model, *(pin.model for pin in model.pins)]
            if not (kept or any(_has(each, newest) for each in held)):
                raise BrokenPromiseError("a pull discarded rows that no checkpoint holds")

    def _is_owed(self, machine: Machine, model: Model) -> bool:
        """Whether a restore took the machine's newest row, which its ring would still hold."""
        left, calls = machine.left, self.calls[machine.calls :]
        newest = left.rows[-1].row
        restores = [(old, new) for name, old, new in calls if name == "restore"]
        # Restores that go back by one row each look like pops.
        if sum(old.end - new.end for old, new in restores) == len(restores):
            return False
        has_turned = model.capacity and model.total - left.total >= model.capacity
        return not has_turned and any(
            _has(old, newest) > _has(new, newest) for old, new in restores
        )

    def visit(self, machine: Machine) -> None:
        self.model = self._arrive(machine, self.model)
        if not self.model.exists or self.random.random() < 0.75:
            self._work(machine)
        if machine.folder.exists():
            machine.left, machine.calls = self.model, len(self.calls)

    def _work(self, machine: Machine) -> None:
        script, handle = (
            Script(self.kind, self.model, self.random, has_copies=True),
            Handle(self.kind, machine.folder),
        )
        for _ in range(self.random.randrange(1, 5)):
            script.plan(self.random.choice((None, None, "extend", "checkpoint", "restore")))
            if script.calls[-1].name == "restore" and self.random.random() < 0.5:
                script.plan("delete_checkpoint")
        script.plan("close")
        for call in script.calls:
            call.run(handle)
            for name in machine.kept:  # The model numbers the checkpoints without these.
                handle.buffer.delete_checkpoint(name)
            machine.kept = ()

        def push() -> None:
            with self._reader(machine) as reader:
                reader.push(self.mirror)

        if self._killed("push", push) and self.random.random() < 0.3:
            shutil.rmtree(machine.folder)  # The machine is lost, and another takes its place.
            machine.left = None
            before, self.model = self.model, self._arrive(machine, self.model, script.model)
            if (self.model.total, _pins(self.model)) == (before.total, _pins(before)):
                return  # The push had not arrived, or had no restore that matters.
        else:
            push()
            self.model = script.model
        names = (call.name for call in script.calls)
        self.calls += zip(names, script.models, script.models[1:], strict=False)


def _has(model: Model, row: object) -> bool:
    return any(stored.row == row for stored in model.rows)


def _pins(model: Model) -> list[tuple[str | None, int]]:
    return [pin[:2] for pin in model.pins]


def hop(kind: Kind, folder: Path, random: Random, kill: Killer) -> Counter[str]:
    """One run. `kill(action, seconds)` says whether the action was cut short."""
    folder.mkdir()
    run = Hops(kind, folder, random, kill)
    for _ in range(_VISITS):
        run.visit(random.choice(run.machines))
    shutil.rmtree(folder)
    return run.hits
