"""Simulates a power loss before each sync and after each call, and checks what it leaves."""

import shutil
from collections import Counter
from pathlib import Path
from random import Random
from typing import NamedTuple

from tools.crash.checks import check_use, recovered
from tools.crash.disk import Disk, History, write_image
from tools.crash.model import Model
from tools.crash.rows import Kind
from tools.crash.workload import CAPACITIES, Handle, Script

_CALLS, _LIVES_PER_STORE = 12, 5


class Moment(NamedTuple):
    """An instant at which power may go, and the states that the store may then be in."""

    labels: list[str]
    history: History
    models: list[Model]


class Start(NamedTuple):
    """How a writer finds the store, and what may be left if power goes before it commits."""

    model: Model
    label: str = "while creating"
    history: History | None = None
    earlier: tuple[Model, ...] = ()


def _live(
    kind: Kind, store: Path, start: Start, random: Random, without: str | None
) -> list[Moment]:
    """Run one writer from opening to closing."""
    script, handle = Script(kind, start.model, random), Handle(kind, store)
    for _ in range(_CALLS):
        script.plan()
    script.plan("close")
    disk, moments = Disk(store, without, start.history), []
    committed = returned = begun = 0

    def note(label: str, history: History, oldest: int) -> None:
        models = [*(() if oldest else start.earlier), *script.models[oldest : begun + 1]]
        labels = [label] if returned else [label, start.label]
        moments.append(Moment(labels, history, models))

    # A commit returns only after its syncs, so none can do so between the look and the note.
    with disk.watching(lambda sync, history: note(f"before a {sync} sync", history, committed)):
        for call in script.calls:
            begun += 1
            call.run(handle)
            returned += 1
            committed = returned if call.commits else committed
            note("after a call", disk.look(), committed)
    return moments


def _lose_power(kind: Kind, store: Path, moment: Moment, random: Random) -> Model:
    shutil.rmtree(store, ignore_errors=True)
    write_image(store, moment.history.after_power_loss(random))
    return recovered(kind, store, moment.models, power_lost=True)


def _crash(kind: Kind, store: Path, moment: Moment, random: Random) -> Start:
    """End a writer at this moment, for the next one to recover from."""
    if random.random() < 0.5:
        return Start(_lose_power(kind, store, moment, random), "while recovering from a loss")
    shutil.rmtree(store, ignore_errors=True)
    write_image(store, moment.history.after_kill())
    model = recovered(kind, store, moment.models, power_lost=True)
    return Start(model, "while recovering from a kill", moment.history, tuple(moment.models))


def run_losses(
    kind: Kind, folder: Path, count: int, random: Random, without: str | None = None
) -> Counter[str]:
    """Each writer goes on from a crash of the last one. Returns when the power went."""
    store, hits, lives = folder / "store", Counter[str](), 0
    while count > 0:
        if lives % _LIVES_PER_STORE == 0:
            shutil.rmtree(store, ignore_errors=True)
            start = Start(Model(random.choice(CAPACITIES)))
        moments = _live(kind, store, start, random, without)
        for moment in moments[:count]:
            model = _lose_power(kind, store, moment, random)
            check_use(kind, store, model, random, restores=1)
            hits.update(moment.labels)
        start = _crash(kind, store, random.choice(moments), random)
        count, lives = count - len(moments), lives + 1
    shutil.rmtree(store, ignore_errors=True)
    return hits
