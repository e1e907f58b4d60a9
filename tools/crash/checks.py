"""Compares what is on disk with the models that a crash may have left."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np

from diskreplay import ReplayBuffer
from diskreplay.sampling.priorities import parse
from diskreplay.storage import checkpoints
from diskreplay.storage.extents import RowRange
from diskreplay.storage.log import DROPPED
from tools.crash.model import FILL, Model, Notes, Revisions, Shown
from tools.crash.rows import EXTRA, Fields, Kind, Row, extras_in, wrong_fields
from tools.crash.workload import Handle, Script


class BrokenPromiseError(Exception):
    """A store is not as the rig's model says it must be."""


class Seen(NamedTuple):
    capacity: int | None
    end: int
    first: int
    rows: list[Shown]
    fields: Fields
    pins: list[tuple[str | None, int]]
    notes: Notes
    priorities: tuple[float, ...]
    complete: set[int]
    """The last ids of the complete episodes."""
    evicted: dict[int, tuple[str, bool]]
    """By last id, the label of each open episode that has no row left, and if it is dropped."""

    def has(self, model: Model, revisions: Revisions) -> bool:
        episodes = {id: model.episodes[id] for id in self.evicted if id < model.end}
        labels, dropped = revisions.labels, revisions.dropped
        evicted = {id: (labels.get(e, ""), e in dropped) for id, e in episodes.items()}
        return self.evicted == evicted and self.rows == model.shown(revisions)

    def has_priorities(self, wanted: tuple[float | None, ...]) -> bool:
        pairs = zip(self.priorities, wanted, strict=False)
        return len(wanted) == len(self.priorities) and all(w in (None, own) for own, w in pairs)


def _evicted(version: RowRange, lasts: dict[int, int]) -> dict[int, tuple[str, bool]]:
    """No call shows these until the episode goes on, so a model could not be chosen without."""
    table, first, _ = version
    labels, starts = table.log.newest().labels if table.log else {}, table.starts(first)

    def value(name: str, stream: int, default: Any) -> Any:
        key = np.array([starts.get(stream, -1 - stream)])
        return labels[name].of(key).item() if name in labels else default

    gone = {stream: id for stream, id in lasts.items() if id < first}
    return {id: (value("task", s, ""), value(DROPPED, s, False)) for s, id in gone.items()}


def look(kind: Kind, buffer: ReplayBuffer) -> Seen:
    """Read a whole store. Each row must hold the bytes that its keys stand for."""
    table, first, end = buffer.store.latest()
    shown, priorities, complete, names = [], [], set(), buffer.schema
    fields = Fields(EXTRA in names, "grade" in names, "proof" in names or "key" not in names)
    if len(buffer):
        batch, episodes = buffer[:], buffer.episode_table()
        ids, complete = np.asarray(batch.ids), set(episodes["last_id"][episodes["complete"]])
        columns = batch["key"], batch["before"], buffer.locate(ids)["stream"], batch["done"]
        rows = list(map(Row, *(column.tolist() for column in columns)))
        if wrong := wrong_fields(kind, rows, batch, fields):
            raise BrokenPromiseError(f"torn rows: {wrong} do not match their keys")
        scores = batch[fields.score].tolist()
        if scores != batch["key"].tolist() and not buffer.store.schema().corrected:
            raise BrokenPromiseError("twins were written, and the schema does not say so")
        places = episodes["id"].searchsorted(buffer.locate(ids)["episode"])
        labels = episodes["task"][places] if "task" in episodes else np.full(len(ids), "")
        if not (extras := extras_in(kind, batch) if fields.has_extra else [FILL] * len(ids)):
            raise BrokenPromiseError("torn values of the added field")
        previous = buffer.shift(ids, -1).tolist()
        shown = list(map(Shown, ids.tolist(), rows, previous, scores, extras, labels.tolist()))
    if first < end:
        priorities = parse(buffer.prioritized().state_dict()["priorities"][0])[1].tolist()
    pins = [
        (pin.name if pin.named else None, checkpoints.read(buffer.path, table.state, pin)[1])
        for pin in checkpoints.listed(RowRange(table, first, end))
    ]
    lasts = table.open_episodes(end)
    paused = frozenset(s for s, id in lasts.items() if id in table.state.contents.paused)
    notes = Notes(dict(buffer.attrs), lasts, paused)
    return Seen(
        buffer.capacity,
        end,
        first,
        shown,
        fields,
        pins,
        notes,
        tuple(priorities),
        complete,
        _evicted(RowRange(table, first, end), notes.open),
    )


def differences(seen: Seen, model: Model, *, power_lost: bool = False) -> list[str]:
    """Priorities may be as at any time since the last explicit commit; on a loss, more may."""
    since = 0 if power_lost else -1
    agreements = {
        "capacity": seen.capacity == model.capacity,
        "ids": (seen.first, seen.end) == (model.first, model.end),
        "rows, episodes or revisions": any(seen.has(model, r) for r in model.revisions[since:]),
        "fields": seen.fields == model.fields,
        "checkpoints": seen.pins == [pin[:2] for pin in model.pins],
        "attrs or open episodes": seen.notes in model.notes[since:],
        "completeness": not seen.complete & model.unfinished(seen.notes),
        "priorities": any(map(seen.has_priorities, model.priorities)),
    }
    return [name for name, agrees in agreements.items() if not agrees]


def match(seen: Seen, models: Sequence[Model], *, power_lost: bool = False) -> Model:
    """The one of `models` that a store is in."""
    found = []
    for model in reversed(models):
        found.append(differences(seen, model, power_lost=power_lost))
        if not found[-1]:
            kept = [each for each in model.revisions if seen.has(model, each)][-1:]
            priorities = [each for each in model.priorities if seen.has_priorities(each)]
            model = replace(model, revisions=tuple(kept), priorities=tuple(priorities))
            return replace(model, exists=True, notes=(seen.notes,))
    raise BrokenPromiseError(
        f"the store ends at id {seen.end}, and is none of the states that end at "
        f"{[model.end for model in models]}; from the nearest it differs in {min(found, key=len)}"
    )


def recovered(kind: Kind, folder: Path, models: Sequence[Model], *, power_lost: bool) -> Model:
    """Open a store after a crash, verify it, and find which of `models` it is in."""
    try:
        buffer = ReplayBuffer(folder, mode="r", **kind.options())
    except FileNotFoundError:
        if models[0].exists:
            raise
        return models[0]
    with buffer:
        buffer.verify()
        return match(look(kind, buffer), models, power_lost=power_lost)


def check_use(kind: Kind, folder: Path, model: Model, random: Random, restores: int) -> None:
    """Some checkpoints read as they were made, writing goes on, and one restores."""
    for index in random.sample(range(len(model.pins)), min(restores, len(model.pins))):
        with ReplayBuffer(folder, mode="r", **kind.options()) as buffer:
            name = buffer.checkpoints()[index]
        with ReplayBuffer(folder, mode="r", checkpoint=name, **kind.options()) as buffer:
            match(look(kind, buffer)._replace(pins=[]), [model.pins[index].model])
    script, handle = Script(kind, model, random), Handle(kind, folder)
    script.plan("add")
    if restores and script.model.pins:
        script.plan("restore")
    for call in script.calls:
        call.run(handle)
    with handle.buffer as buffer:
        match(look(kind, buffer), [script.model])
