"""Random calls on a store, each with the model that it leads to."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Literal, NamedTuple
from unittest.mock import patch

from diskreplay import Field, ReplayBuffer
from diskreplay.sampling import priorities
from diskreplay.storage import allocator, logwriter
from diskreplay.storage.entries import FILE_SHIFT, next_file
from diskreplay.storage.log import Log
from tools.crash.model import FILL, Model
from tools.crash.rows import EXTRA, Kind, Row, columns_of, fields_of, scored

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
    "rename_field": 0.7,
    "remove_field": 0.5,
    "label": 2,
    "remove_label": 0.5,
    "drop_episodes": 0.7,
    "undrop_episodes": 0.4,
    "pop": 1,
    "clear": 0.5,
    "resize": 0.7,
    "commit": 2,
    "close": 0.7,
    "checkpoint": 2,
    "restore": 1.5,
    "delete_checkpoint": 1,
    "start_afresh": 0.2,
}
_UNCOMMITTED = ("add", "extend", "copy", "end_episode", "attrs", "update")
_UNCOMMITTED += ("write", "label", "remove_label", "drop_episodes", "undrop_episodes")
_NEEDING_ROWS = ("copy", "pop", "update", "write", "label", "drop_episodes")
_NEEDING_ROWS += ("add_field", "rename_field", "remove_field")
_UNDOES = {"remove_label": "label", "undrop_episodes": "drop_episodes"}
_STREAMS, _MOST_COPIED = (0, 0, 1, 2, 9), 50


class Handle:
    """A store's folder, and its writer while one is open."""

    def __init__(self, kind: Kind, folder: Path) -> None:
        self.kind, self.folder = kind, folder
        self.buffer: ReplayBuffer

    def open(self, capacity: int | None, mode: Literal["a", "w"] = "a") -> None:
        self.buffer = ReplayBuffer(self.folder, capacity, mode=mode, **self.kind.options())


Action = Callable[[Handle], object]


class Call(NamedTuple):
    name: str
    run: Action
    after: Model

    @property
    def commits(self) -> bool:
        return self.name not in _UNCOMMITTED


def _any_file(log: Log, *_: int) -> int:
    """Have compaction keep any number of files. Of so small a log, it would keep none."""
    choices = [*sorted(log.files)[1:], next_file(log.cursor) >> FILE_SHIFT]
    return Random(log.cursor).choice(choices)


@contextmanager
def small_log_files() -> Iterator[None]:
    """Have the log change files, and be compacted, every few calls."""
    with patch.multiple(logwriter, SMALLEST_FILE=1, SLOW_FILE=1, SLACK=0, first_kept=_any_file):
        yield


@contextmanager
def small_chunks() -> Iterator[None]:
    """Have chunks and log files change every few calls, and silence random rows' warnings."""
    with (
        patch.object(allocator, "plan_chunk", lambda *_: (1, 12_000)),
        small_log_files(),
        patch.object(priorities, "PIECE", 8),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", UserWarning)
        yield


class Script:
    """Plans calls on a store that is closed at first. Planning touches no file."""

    def __init__(
        self, kind: Kind, model: Model, random: Random, *, has_copies: bool = False
    ) -> None:
        """A store that `has_copies` never starts afresh, since they would then refuse it."""
        self.kind, self.model, self.random = kind, model, random
        self._weights = WEIGHTS | {"start_afresh": 0} if has_copies else WEIGHTS
        self.calls: list[Call] = []
        self.models = [model]
        """What the store holds after each number of calls."""
        self._plan("open" if model.exists else "create")

    def plan(self, name: str | None = None) -> None:
        """Add this call, or a random one, after whatever calls it needs."""
        name = name or self.random.choices(list(self._weights), list(self._weights.values()))[0]
        if self.calls[-1].name == "close":
            self._plan("open")
        if name == "copy" and len(self.model.rows) > _MOST_COPIED:
            name = "extend"
        if name == "add_field" and self.model.fields.has_extra:
            name = "write"
        if name == "remove_field" and not (
            self.model.fields.has_extra or self.model.fields.has_proof
        ):
            self.plan("add_field")
        if name in _UNDOES:
            self.plan(_UNDOES[name])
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
        gives = model.fields.has_extra and random.random() < 0.6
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

    def _start_afresh(self) -> tuple[Action, Model]:
        model = Model(self.random.choice(CAPACITIES)).committed()
        return lambda handle: handle.open(model.capacity, "w"), model

    def _close(self) -> tuple[Action, Model]:
        return lambda handle: handle.buffer.close(), self.model.committed()

    def _commit(self) -> tuple[Action, Model]:
        return lambda handle: handle.buffer.commit(), self.model.committed()

    def _add(self) -> tuple[Action, Model]:
        (row,), gives, model = self._rows(1)
        fields = model.fields.nested(fields_of(self.kind, row))
        fields |= {"more": {"extra": self.kind.extra(-row.key)}} if gives else {}
        return lambda handle: handle.buffer.add(fields, stream=row.stream), model

    def _extend(self) -> tuple[Action, Model]:
        rows, gives, model = self._rows(self.random.choice((2, 5, 12, 40)))
        columns = model.fields.nested(columns_of(self.kind, rows))
        columns |= {"more": {"extra": [self.kind.extra(-row.key) for row in rows]}} if gives else {}
        streams = [row.stream for row in rows]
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
        chosen = self.random.choices(self.model.shown(), k=self.random.choice((1, 4, 25)))
        ids = [shown.id for shown in chosen]
        values = [scored(self.kind, shown.row, self.random.getrandbits(60)) for shown in chosen]
        columns = {name: [each[name] for each in values] for name in values[0]}
        model = self.model.revised(scores=dict(zip(ids, columns["score"], strict=True)))
        return lambda handle: handle.buffer.write(ids, model.fields.named(columns)), model

    def _add_field(self) -> tuple[Action, Model]:
        fill, model = self.kind.extra(FILL), self.model.with_fields(has_extra=True)
        field = Field("int64", (None,) if isinstance(fill, list) else ())
        return lambda handle: handle.buffer.add_field(EXTRA, field, fill=fill), model

    def _rename_field(self) -> tuple[Action, Model]:
        fields = self.model.fields
        model = self.model.with_fields(is_renamed=not fields.is_renamed)
        return lambda handle: handle.buffer.rename_field(fields.score, model.fields.score), model

    def _remove_field(self) -> tuple[Action, Model]:
        if self.model.fields.has_extra:
            name, model = "more", self.model.with_fields(has_extra=False)
        else:
            name, model = "proof", self.model.with_fields(has_proof=False)
        return lambda handle: handle.buffer.remove_field(name), model

    def _label(self) -> tuple[Action, Model]:
        ids, text = self._some_ids(3), f"task {self.random.getrandbits(20)}"
        model = self.model.revised(labels={self.model.episodes[id]: text for id in ids})
        return lambda handle: handle.buffer.label(ids, task=text), model

    def _remove_label(self) -> tuple[Action, Model]:
        ids = self._some_ids(3) if self.random.random() < 0.7 else None
        model = self.model.unlabelled({self.model.episodes[id] for id in ids} if ids else None)
        return lambda handle: handle.buffer.remove_label("task", ids), model

    def _undrop_episodes(self) -> tuple[Action, Model]:
        model, shown = self.model, {shown.id for shown in self.model.shown()}
        ids = self.random.choices([i for i in range(model.first, model.end) if i not in shown], k=2)
        model = model.undropped({model.episodes[id] for id in ids})
        return lambda handle: handle.buffer.undrop_episodes(ids), model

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
