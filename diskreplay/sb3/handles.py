"""`Handle`: when a buffer opens its store, whether to write, and what it accepts there."""

import errno
import threading
import uuid
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from diskreplay.buffer import ReplayBuffer
from diskreplay.errors import NoCheckpointError, ReadOnlyError, SchemaError, StoreMovedError
from diskreplay.fields.field import Field
from diskreplay.sb3 import actions
from diskreplay.sb3.places import Place, identity
from diskreplay.storage.folder import erase

Start = Literal["new", "resume", "overwrite", "read"]
_SAVE = "sb3-"
_OVERWRITE = "pass overwrite=True to delete them, or give another path"
_writers: "weakref.WeakValueDictionary[Path, ReplayBuffer]" = weakref.WeakValueDictionary()
"""SB3 loads a second buffer on a path while the first still lives, and a store has one writer."""
_lock = threading.RLock()


def _uuid(store: ReplayBuffer) -> str:
    return store.store.uuid


@dataclass
class Handle:
    """It opens the store at first use, so that loading a model to predict does not touch it."""

    place: Place
    mirror: Mapping[str, Any]
    """The arguments of `ReplayBuffer` for it, if there is one."""
    fields: Mapping[str, Field]
    rows: int
    """The least capacity. No row is dropped to make a store smaller."""
    start: Start
    saved: Mapping[str, Any] | None = None
    """A loaded save's `state_dict`. Until the first write, the store is read as it was then."""
    interrupts: bool = False
    """Whether the episodes that are open in that save will not go on."""
    replaced: "Handle | None" = None
    """The one that the model had before, kept so that its writer and its mirror carry on."""
    _store: ReplayBuffer | None = None
    _has_written: bool = False

    def store(self) -> ReplayBuffer:
        if (store := self._store) is None or store.store.closed:
            if store is not None and identity(store.path) not in (None, _uuid(store)):
                message = "This buffer's store was overwritten by another"
                raise StoreMovedError(errno.ESTALE, message, str(store.path))
            reads = self.saved or self.start == "read"
            store = self._store = self._reader(self.saved) if reads else self._writer()
        return store

    def writing(self) -> ReplayBuffer:
        """The store, taken back to a loaded save, and ready for this buffer's envs."""
        if self._has_written:
            return self.store()
        if self.start == "read":
            raise ReadOnlyError(
                f"a copy of a buffer only reads {self.place.path}, which has one writer; to train "
                "on from here later, use save_replay_buffer and load_replay_buffer"
            )
        if self.saved:
            past = self._store
            self._store, self.saved, self.replaced = self._writer(), None, None
            if past is not None:  # Or whoever holds it would go on reading the save.
                past.close()
                past.__dict__ = self._store.__dict__
        store = self.store()
        if self.interrupts:
            store.store.interrupt()
        store.store.pause()  # If it stayed open, an earlier model's episodes would seem reset.
        self._has_written, self.interrupts = True, False
        return store

    def copy(self) -> "Handle":
        """Two models that wrote to one store would train on each other's rows."""
        start = "read" if self._store is not None and not self.saved else self.start
        return replace(self, start=start, replaced=None, _store=None, _has_written=False)

    def save(self, keep: int | None) -> dict[str, Any]:
        """Pin the store's present state, and let go of the saves before the last `keep`."""
        if self.saved:
            return dict(self.saved)
        store = self.store()
        state = store.state_dict(f"{_SAVE}{store.store.latest().end}-{uuid.uuid4().hex[:8]}")
        if keep is not None:
            for name in [name for name in store.checkpoints() if name.startswith(_SAVE)][:-keep]:
                store.delete_checkpoint(name)
        return state

    def close(self) -> None:
        if self._store is not None:
            self._store.close()
        if self.replaced:
            self.replaced.close()

    def _reader(self, saved: Mapping[str, Any] | None) -> ReplayBuffer:
        path = self.place.path
        try:
            return ReplayBuffer(path, mode="r", checkpoint=saved, fields=self.fields, **self.mirror)
        except NoCheckpointError as error:
            raise NoCheckpointError(
                f"{path} no longer holds this saved replay buffer: it was deleted, was older than "
                "keep_saves allows, or is of another store"
            ) from error

    def _writer(self) -> ReplayBuffer:
        path = self.place.path
        with _lock:
            self.place.check()
            shared = _writers.get(path)
            if self.start == "overwrite":
                if shared is not None:
                    shared.close()
                erase(path)
            else:
                self._check_rows()
            self.start = "resume"
            if shared is None or not self._may_share(shared):
                if shared is not None and identity(path):
                    shared.close()
                shared = _writers[path] = ReplayBuffer(path, fields=self.fields, **self.mirror)
                shared.appender.trust()
        if self.saved:
            shared.load_state_dict(self.saved)
        capacity = shared.capacity
        if capacity != self.rows and (not len(shared) or (capacity or self.rows) < self.rows):
            shared.resize(self.rows)
        return shared

    def _may_share(self, writer: ReplayBuffer) -> bool:
        is_open = writer.store.writer is not None and not writer.store.closed
        mirrors = None, writer.mirror and writer.mirror.name
        is_there = identity(writer.path) == _uuid(writer)
        return is_open and is_there and self.mirror.get("mirror") in mirrors

    def _check_rows(self) -> None:
        """As a reader, so that a refusal leaves the store as it is."""
        try:
            store = self._reader(None)
        except FileNotFoundError:
            return
        except SchemaError as error:
            raise SchemaError(f"{error}. Those rows are of another env; {_OVERWRITE}") from None
        with store:
            actions.check_space(store)
            if self.start == "new" and len(store):
                raise FileExistsError(
                    f"{store.path} already holds {len(store)} rows, which a new model would train "
                    f"on. In replay_buffer_kwargs, pass resume=True to keep them, {_OVERWRITE}"
                )
