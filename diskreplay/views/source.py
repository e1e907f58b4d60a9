"""A store as its views see it: rows, schema, indexes, priorities and a sampling generator."""

import itertools
import os
import threading
import weakref
from pathlib import Path
from typing import Any

from diskreplay.errors import CorruptStoreError
from diskreplay.fields.schema import Schema
from diskreplay.storage.reader import Reader
from diskreplay.storage.statefile import STATE_FILE
from diskreplay.storage.writer import Writer
from diskreplay.views.generator import Generator
from diskreplay.views.items import Items, Rule, items_for
from diskreplay.views.pressure import Pressure
from diskreplay.views.priorities import Priorities

_MAX_INDEXES = 16
_sources: "weakref.WeakSet[Source]" = weakref.WeakSet()


class Source:
    """What the views of one handle share. It pickles by path, as a reader."""

    def __init__(self, reader: Reader, seed: int | None, output: str) -> None:
        self.reader = reader
        self.writer: Writer | None = None
        self.output = output
        self.generator = Generator() if seed is None else Generator(seed)
        self.priorities = Priorities(reader)
        self.pressure = Pressure()
        self.lock = threading.RLock()
        """Held while an index is used."""
        self._seeded = seed is not None
        self._copies = itertools.count()
        self._child_seed: int | None = None
        self._indexes: dict[Rule | None, Items] = {}
        self._schema = self._parse()
        _sources.add(self)

    def _parse(self) -> Schema:
        self._plain = self.reader.current.table.state.schema
        return Schema.parse(self._plain, self.reader.folder / STATE_FILE)

    def schema(self) -> Schema:
        """As of the reader's last look. Only a schema that no row has fixed can change."""
        if not self._schema.fixed and self.reader.current.table.state.schema != self._plain:
            self._schema = self._parse()
        return self._schema

    def items(self, rule: Rule | None) -> Items:
        """The items of a rule, not yet caught up. The caller holds `lock`."""
        if rule not in self._indexes:
            if len(self._indexes) >= _MAX_INDEXES:
                del self._indexes[next(iter(self._indexes))]
            self._indexes[rule] = items_for(rule)
        return self._indexes[rule]

    def _seed_for_copy(self) -> int | None:
        """Copies in other processes must not repeat each other's draws, or this handle's."""
        return Generator(self.generator.state, next(self._copies)).state if self._seeded else None

    def __reduce__(self) -> tuple[Any, ...]:
        uuid = self.reader.current.table.state.uuid
        return _reopen, (str(self.reader.folder), uuid, self._seed_for_copy(), self.output)

    def before_fork(self) -> None:
        self._child_seed = self._seed_for_copy()

    def after_fork(self) -> None:
        """The child is a reader. What another thread was changing is built again."""
        self.writer = None
        self.reader.resume_following()
        seed = self._child_seed
        self.generator = Generator() if seed is None else Generator(seed)
        if not self.lock.acquire(blocking=False):
            self._indexes = {}
        if not self.priorities.lock.acquire(blocking=False):
            self.priorities = Priorities(self.reader)
        self.lock, self.priorities.lock = threading.RLock(), threading.RLock()
        self.priorities.writing = False


def _reopen(folder: str, uuid: str, seed: int | None, output: str) -> Source:
    reader = Reader(Path(folder))
    if reader.current.table.state.uuid != uuid:
        raise CorruptStoreError(f"{folder} is not the store that this view was made from")
    return Source(reader, seed, output)


def _each(method: str) -> None:
    for source in list(_sources):
        getattr(source, method)()


os.register_at_fork(before=lambda: _each("before_fork"), after_in_child=lambda: _each("after_fork"))
