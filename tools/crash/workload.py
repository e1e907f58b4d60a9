"""Random calls on a store, each with the model that it leads to."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from random import Random
from typing import NamedTuple
from unittest.mock import patch

from diskreplay import ReplayBuffer
from diskreplay.storage import allocator
from tools.crash.model import Model
from tools.crash.rows import Kind, Row, columns_of, fields_of

CAPACITIES = (None, 1, 7, 30, 30, 60)
WEIGHTS = {
    "add": 6,
    "extend": 6,
    "copy": 1,
    "end_episode": 2,
    "attrs": 2,
    "update": 3,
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
    """Have chunks change every few calls, and silence the warnings that random rows earn."""
    with patch.object(allocator, "plan_chunk", lambda *_: (1, 12_000)), warnings.catch_warnings():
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
        if name in ("copy", "pop", "update") and not self.model.rows:
            self._plan("extend")
        if name in ("restore", "delete_checkpoint") and not self.model.pins:
            self._plan("checkpoint")
            self._plan("extend")
        self._plan(name)

    def _plan(self, name: str) -> None:
        run, self.model = getattr(self, f"_{name}")()
        self.calls.append(Call(name, run, self.model))
        self.models.append(self.model)

    def _rows(self, count: int) -> tuple[list[Row], Model]:
        random, model, rows = self.random, self.model, []
        nonce, keys = random.getrandbits(40), {row.stream: row.key for row, _, _ in model.rows}
        for _ in range(count):
            stream, key = random.choice(_STREAMS), nonce << 20 | model.end
            before = keys.get(stream, key + 1) if random.random() < 0.9 else key + 1
            rows.append(Row(key, before, stream, random.random() < 0.15))
            model = model.added(rows[-1], detect_reset=self.kind.has_next_obs)
            keys[stream] = key
        return rows, model

    def _open(self) -> tuple[Action, Model]:
        model = self.model.committed()
        after = model if self.kind.has_next_obs else model.ended()
        return lambda handle: handle.open(model.capacity), after

    _create = _open

    def _close(self) -> tuple[Action, Model]:
        return lambda handle: handle.buffer.close(), self.model.committed()

    def _commit(self) -> tuple[Action, Model]:
        return lambda handle: handle.buffer.commit(), self.model.committed()

    def _add(self) -> tuple[Action, Model]:
        (row,), model = self._rows(1)
        fields = fields_of(self.kind, row)
        return lambda handle: handle.buffer.add(fields, stream=row.stream), model

    def _extend(self) -> tuple[Action, Model]:
        rows, model = self._rows(self.random.choice((2, 5, 12, 40)))
        columns, streams = columns_of(self.kind, rows), [row.stream for row in rows]
        return lambda handle: handle.buffer.extend(columns, stream=streams), model

    def _copy(self) -> tuple[Action, Model]:
        source = model = self.model
        for (row, _, _), previous in zip(source.rows, source.previous(), strict=True):
            model = model.added(row, detect_reset=False, starts=previous < 0)
        left_open = set(source.notes[-1].open) if self.kind.has_next_obs else set()
        model = model.ended({row.stream for row, _, _ in source.rows} - left_open)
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

        def run(handle: Handle) -> None:
            handle.buffer.restore(handle.buffer.checkpoints()[index], continue_episodes=go_on)

        return run, self.model.restored(index, keep_open=go_on or self.kind.has_next_obs)

    def _delete_checkpoint(self) -> tuple[Action, Model]:
        index = self.random.randrange(len(self.model.pins))

        def run(handle: Handle) -> None:
            handle.buffer.delete_checkpoint(handle.buffer.checkpoints()[index])

        return run, self.model.unpinned(index)
