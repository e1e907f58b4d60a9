"""`Handle`: opens the store of an SB3 buffer, to read or to write, and checks what it holds."""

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
from diskreplay.mirror.transfer import pull
from diskreplay.sb3 import actions
from diskreplay.sb3.places import Place
from diskreplay.store import STATE_FILE
from diskreplay.store.folders import uuid_of

Start = Literal["new", "resume", "overwrite", "read"]
_SAVE = "sb3-"
_OVERWRITE = "pass overwrite=True to delete them, or give another path"
_writers: "weakref.WeakValueDictionary[Path, ReplayBuffer]" = weakref.WeakValueDictionary()
"""SB3 loads a second buffer on a path while the first still lives, and a store has one writer."""
_lock = threading.RLock()


@dataclass
class Handle:
    """Opens the store at first use, so that loading a model to predict does not touch it."""

    place: Place
    mirror: Mapping[str, Any]
    """The arguments of `ReplayBuffer` that set up a mirror, if there is one."""
    fields: Mapping[str, Field]
    rows: int
    """The least capacity. No row is dropped to make a store smaller."""
    start: Start
    needs_scaled_actions: bool
    saved: Mapping[str, Any] | None = None
    """A loaded save's `state_dict`. Until the first write, the store is read as it was then."""
    source: Path | None = None
    """The store that has that save, if `place` does not. The first write copies it there."""
    interrupts: bool = False
    """Whether the episodes that are open in that save will not go on."""
    replaced: "Handle | None" = None
    """The model's handle from before the load, kept so that its writer and its mirror carry on."""
    _buffer: ReplayBuffer | None = None
    _has_written: bool = False

    def buffer(self) -> ReplayBuffer:
        """The open store. It is a reader while a loaded save has not been written to."""
        if (buffer := self._buffer) is None or buffer.store.closed:
            if buffer is not None and uuid_of(buffer.path) not in (None, buffer.store.uuid):
                message = "This buffer's store was overwritten by another"
                raise StoreMovedError(errno.ESTALE, message, str(buffer.path))
            reads = self.saved or self.start == "read"
            buffer = self._buffer = self._reader(self.saved) if reads else self._writer()
        return buffer

    def writing(self) -> ReplayBuffer:
        """The open store, taken back to a loaded save, and ready for this buffer's envs."""
        if self._has_written:
            return self.buffer()
        if self.start == "read":
            raise ReadOnlyError(
                f"a copy of a buffer only reads {self.place.path}, which has one writer; to train "
                "on from here later, use save_replay_buffer and load_replay_buffer"
            )
        if self.saved:
            self._copy_source()
            reader = self._buffer
            self._buffer, self.saved, self.replaced = self._writer(), None, None
            if reader is not None:  # Or whoever holds it would go on reading the save.
                reader.close()
                reader.__dict__ = self._buffer.__dict__
        buffer = self.buffer()
        if self.interrupts:
            buffer.store.interrupt()
        buffer.store.pause()  # Or the episodes that an earlier model left open would count as cut.
        self._has_written, self.interrupts = True, False
        return buffer

    def copy(self) -> "Handle":
        """A copy of a writer only reads, or two models would train on each other's rows."""
        start = "read" if self._buffer is not None and not self.saved else self.start
        return replace(self, start=start, replaced=None, _buffer=None, _has_written=False)

    def save(self, keep: int | None) -> dict[str, Any]:
        """Make a checkpoint, and delete those of all saves but the last `keep`."""
        if self.saved:
            return dict(self.saved)
        buffer = self.buffer()
        state = buffer.state_dict(f"{_SAVE}{buffer.store.latest().end}-{uuid.uuid4().hex[:8]}")
        if keep is not None:
            for name in [name for name in buffer.checkpoints() if name.startswith(_SAVE)][:-keep]:
                buffer.delete_checkpoint(name)
        return state

    def close(self) -> None:
        if self._buffer is not None:
            self._buffer.close()
        if self.replaced:
            self.replaced.close()

    def _copy_source(self) -> None:
        if not self.source:
            return
        if uuid_of(path := self.place.path) not in (None, uuid_of(self.source)):
            with ReplayBuffer(path, mode="r") as other:
                if other.store.latest().end or other.checkpoints():
                    raise FileExistsError(
                        f"this save is of {self.source}, but the model's path, {path}, holds "
                        "another store. In replay_buffer_kwargs, give a new path to go on in a "
                        "copy of the save's store, or that store's own path to take it back to "
                        "the save"
                    )
            # It never had a row: asking the model's buffer for its size is enough to make one.
            ReplayBuffer(path, mode="w").close()
            (path / STATE_FILE).unlink()
        pull(self.source, path)
        self.source = None

    def _reader(self, saved: Mapping[str, Any] | None) -> ReplayBuffer:
        path = self.source or self.place.path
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
                ReplayBuffer(path, mode="w").close()
            elif not self.saved:
                self._check_rows()
            self.start, self.place.is_pending = "resume", False
            if shared is None or not self._may_share(shared):
                if shared is not None and uuid_of(path):
                    shared.close()
                # A save's were checked as it was loaded, and the store's may have changed since.
                fields = None if self.saved else self.fields
                shared = _writers[path] = ReplayBuffer(path, fields=fields, **self.mirror)
                shared.appender.trust()
        if self.needs_scaled_actions:
            shared.appender.check_copy = actions.check_copy
        if self.saved:
            shared.load_state_dict(self.saved)
        capacity = shared.capacity
        if capacity != self.rows and (not len(shared) or (capacity or self.rows) < self.rows):
            shared.resize(self.rows)
        return shared

    def _may_share(self, writer: ReplayBuffer) -> bool:
        is_open = writer.store.writable and not writer.store.closed
        mirrors = None, writer.mirror and writer.mirror.name
        is_there = uuid_of(writer.path) == writer.store.uuid
        return is_open and is_there and self.mirror.get("mirror") in mirrors

    def _check_rows(self) -> None:
        """Check the rows that are there, as a reader, so that a refusal changes nothing."""
        try:
            buffer = self._reader(None)
        except FileNotFoundError:
            return
        except SchemaError as error:
            raise SchemaError(
                f"{error}. If a field was renamed, name it back. If those rows are of another env, "
                f"{_OVERWRITE}"
            ) from None
        with buffer:
            actions.check_space(buffer.store)
            if self.start == "new" and len(buffer):
                raise FileExistsError(
                    f"{buffer.path} already holds {len(buffer)} rows, which a new model would "
                    f"train on. In replay_buffer_kwargs, pass resume=True to keep them, "
                    f"{_OVERWRITE}"
                )
