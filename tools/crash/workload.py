"""Random calls on a store, each with the model that it leads to."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import NamedTuple
from unittest.mock import patch

from diskreplay import Field, ReplayBuffer
from diskreplay.sampling import priorities
from diskreplay.storage import allocator, logwriter
from tools.crash.model import FILL, Model
from tools.crash.rows import Kind, Row, columns_of, fields_of, scored

CAPACITIES = (None, 1, 7, 30, 30, 60)
WEIGHTS = {
    "add": 6,
    "extend": 6,
    "copy": 1,
    "end_episode": 2,
    "attrs": 2,
    "update": 3,
    "write": 5,
    "add_field": 1,
    "label": 2,
    "drop_episodes": 0.7,
    "pop": 1,
    "clear": 0.5,
    "resize": 0.7,
    "commit": 2,
    "close": 0.7,
    "checkpoint": 2,
    "restore": 1.5,
    "delete_checkpoint": 1,
}
_UNCOMMITTED = ("add", "extend", "copy", "end_episode", "attrs", "update")
_UNCOMMITTED += ("write", "label", "drop_episodes")
_NEEDING_ROWS = ("copy", "pop", "update", "write", "add_field", "label", "drop_episodes")
_STREAMS, _MOST_COPIED = (0, 0, 1, 2, 9), 50


class Handle:
    """A store's folder, and its writer while one is open."""

    def __init__(self, kind: Kind, folder: Path) -> None:
        self.kind, self.folder = kind, folder
        self.buffer: ReplayBuffer

    def open(self, capacity: int | None) -> None:
        self.buffer = ReplayBuffer(self.folder, capacity, **self.kind.options())


Action = Callable[[Handle], object]


class Call(NamedTuple):
    name: str
    run: Action
    after: Model

    @property
    def commits(self) -> bool:
        return self.name not in _UNCOMMITTED


@contextmanager
def small_chunks() -> Iterator[None]:
    """Have chunks and log files change every few calls, and silence random rows' warnings."""
    with (
        patch.object(allocator, "plan_chunk", lambda *_: (1, 12_000)),
        patch.multiple(logwriter, SMALLEST_FILE=1, SLOW_FILE=1, SLACK=0),
        patch.object(priorities, "PIECE", 8),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", UserWarning)
        yield


class Script:
    """Plans calls on a store that is closed at first. Planning touches no file."""

    def __init__(self, kind: Kind, model: Model, random: Random) -> None:
        self.kind, self.model, self.random = kind, model, random
        self.calls: list[Call] = []
        self.models = [model]
        """What the store holds after each number of calls."""
        self._plan("open" if model.exists else "create")

    def plan(self, name: str | None = None) -> None:
        """Add this call, or a random one, after whatever calls it needs."""
        name = name or self.random.choices(list(WEIGHTS), list(WEIGHTS.values()))[0]
        if self.calls[-1].name == "close":
            self._plan("open")
        if name == "copy" and len(self.model.rows) > _MOST_COPIED:
            name = "extend"
        if name == "add_field" and self.model.has_extra:
            name = "write"
        while name in _NEEDING_ROWS and not self._shows_newest():
            self._plan("extend")
        while name in ("restore", "delete_checkpoint") and not self.model.pins:
            self._plan("checkpoint")
            self._plan("extend")
        if name == "restore" and self.calls[-1].name != "checkpoint":
            self._plan("attrs")  # So that the model knows whether a checkpoint holds the store.
        self._plan(name)

    def _shows_newest(self) -> bool:
        model = self.model
        return bool(model.rows) and model.episodes[-1] not in model.revisions[-1].dropped

    def _plan(self, name: str) -> None:
        run, self.model = getattr(self, f"_{name}")()
        self.calls.append(Call(name, run, self.model))
        self.models.append(self.model)

    def _rows(self, count: int) -> tuple[list[Row], bool, Model]:
        """New rows, whether their call gives the added field, and the model with them."""
        random, model, rows = self.random, self.model, []
        gives = model.has_extra and random.random() < 0.6
        nonce, keys = random.getrandbits(40), {row.stream: row.key for row, *_ in model.rows}
        for _ in range(count):
            stream, key = random.choice(_STREAMS), nonce << 20 | model.end
            before = keys.get(stream, key + 1) if random.random() < 0.9 else key + 1
            rows.append(Row(key, before, stream, random.random() < 0.15))
            model = model.added(
                rows[-1], key, -key if gives else FILL, detect_reset=self.kind.has_next_obs
            )
            keys[stream] = key
        return rows, gives, model

    def _open(self) -> tuple[Action, Model]:
        model = self.model.committed()
        return lambda handle: handle.open(model.capacity), model.paused()

    _create = _open

    def _close(self) -> tuple[Action, Model]:
        return lambda handle: handle.buffer.close(), self.model.committed()

    def _commit(self) -> tuple[Action, Model]:
        return lambda handle: handle.buffer.commit(), self.model.committed()

    def _add(self) -> tuple[Action, Model]:
        (row,), gives, model = self._rows(1)
        fields = fields_of(self.kind, row) | ({"extra": -row.key} if gives else {})
        return lambda handle: handle.buffer.add(fields, stream=row.stream), model

    def _extend(self) -> tuple[Action, Model]:
        rows, gives, model = self._rows(self.random.choice((2, 5, 12, 40)))
        columns, streams = columns_of(self.kind, rows), [row.stream for row in rows]
        columns |= {"extra": [-row.key for row in rows]} if gives else {}
        steps = [True] * len(rows)  # Or a random row might be taken for an autoreset.
        return lambda handle: handle.buffer.extend(columns, stream=streams, where=steps), model

    def _copy(self) -> tuple[Action, Model]:
        model, rows, lasts = self.model, self.model.shown(), self.model.notes[-1].open.values()
        firsts = {shown.row.stream: shown.id for shown in reversed(rows)}
        for shown in rows:
            model = model.copied(shown, shown.id in firsts.values())
        left_open = {s.row.stream for s in rows if s.id in lasts and self.kind.has_next_obs}
        model = model.ended({shown.row.stream for shown in rows} - left_open)
        return lambda handle: handle.buffer.extend(handle.buffer), model

    def _end_episode(self) -> tuple[Action, Model]:
        stream = self.random.choice((None, *_STREAMS))
        model = self.model.ended(None if stream is None else {stream})
        return lambda handle: handle.buffer.end_episode(stream), model

    def _attrs(self) -> tuple[Action, Model]:
        # Some are long enough to make the state file grow, and its slots span pages.
        text = f"{self.random.getrandbits(32):08x}" * self.random.choice((1, 1, 600, 1500))
        attrs = {self.random.choice("xy"): text}
        return lambda handle: handle.buffer.attrs.update(attrs), self.model.with_attrs(attrs)

    def _update(self) -> tuple[Action, Model]:
        ids = sorted({self.random.randrange(self.model.first, self.model.end) for _ in range(4)})
        values = [self.random.uniform(0.1, 9) for _ in ids]
        model = self.model.updated(dict(zip(ids, values, strict=True)))
        return lambda handle: handle.buffer.prioritized().update(ids, values), model

    def _some_ids(self, count: int) -> list[int]:
        return [shown.id for shown in self.random.choices(self.model.shown(), k=count)]

    def _write(self) -> tuple[Action, Model]:
        ids = self._some_ids(self.random.choice((1, 4, 25)))
        values = [scored(self.random.getrandbits(60)) for _ in ids]
        columns = {name: [each[name] for each in values] for name in values[0]}
        model = self.model.revised(scores=dict(zip(ids, columns["score"], strict=True)))
        return lambda handle: handle.buffer.write(ids, columns), model

    def _add_field(self) -> tuple[Action, Model]:
        model = replace(self.model.committed(), has_extra=True)
        return lambda handle: handle.buffer.add_field("extra", Field("int64"), fill=FILL), model

    def _label(self) -> tuple[Action, Model]:
        ids, text = self._some_ids(3), f"task {self.random.getrandbits(20)}"
        model = self.model.revised(labels={self.model.episodes[id]: text for id in ids})
        return lambda handle: handle.buffer.label(ids, task=text), model

    def _drop_episodes(self) -> tuple[Action, Model]:
        ids = self._some_ids(2)
        model = self.model.revised(dropped={self.model.episodes[id] for id in ids})
        # Those that were not saved are worked out again after a crash, without these rows.
        model = replace(model, priorities=((None,) * len(model.rows),))
        return lambda handle: handle.buffer.drop_episodes(ids), model

    def _pop(self) -> tuple[Action, Model]:
        return lambda handle: handle.buffer.pop(), self.model.popped()

    def _clear(self) -> tuple[Action, Model]:
        return lambda handle: handle.buffer.clear(), self.model.cleared()

    def _resize(self) -> tuple[Action, Model]:
        capacity = self.random.choice(CAPACITIES)
        return lambda handle: handle.buffer.resize(capacity), self.model.resized(capacity)

    def _checkpoint(self) -> tuple[Action, Model]:
        name, tag = self.random.choice(("a", "b", None, None)), self.random.getrandbits(60)

        def run(handle: Handle) -> None:
            handle.buffer.store.generator.state = tag
            handle.buffer.checkpoint(name)

        return run, self.model.pinned(name, tag)

    def _restore(self) -> tuple[Action, Model]:
        index, go_on = self.random.randrange(len(self.model.pins)), self.random.random() < 0.5
        tag = None if self.calls[-1].name == "checkpoint" else 1 + self.random.getrandbits(60)

        def run(handle: Handle) -> None:
            handle.buffer.store.generator.state = tag or 0
            handle.buffer.restore(handle.buffer.checkpoints()[index], continue_episodes=go_on)

        return run, self.model.restored(index, tag, keep_open=go_on)

    def _delete_checkpoint(self) -> tuple[Action, Model]:
        index = self.random.randrange(len(self.model.pins))

        def run(handle: Handle) -> None:
            handle.buffer.delete_checkpoint(handle.buffer.checkpoints()[index])

        return run, self.model.unpinned(index)
