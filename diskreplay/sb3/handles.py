"""One writing handle for each store in a process, and the checkpoints that SB3's saves refer to.

SB3 makes a second buffer on a path while the first still lives, in `load` and in
`load_replay_buffer`, and a store has one writer.
"""

import threading
import uuid
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from diskreplay.buffer import ReplayBuffer
from diskreplay.fields.field import Field
from diskreplay.fields.inference import merge_options
from diskreplay.fields.schema import Options
from diskreplay.mirroring.mirror import Mirror
from diskreplay.storage.statefile import STATE_FILE

_SAVE = "sb3-"
_handles: "weakref.WeakValueDictionary[Path, ReplayBuffer]" = weakref.WeakValueDictionary()
_lock = threading.Lock()


def is_writing(store: ReplayBuffer) -> bool:
    """False once it is closed, and in a forked child."""
    return store.store.writer is not None and not store.store.reader.closed


def writer_for(
    folder: Path, rows: int, fields: Mapping[str, Field], mirror: Mirror | None
) -> ReplayBuffer:
    """The store's handle, with room for at least `rows`. No row is dropped to make it smaller."""
    with _lock:
        store, exists = _handles.get(folder), (folder / STATE_FILE).exists()
        if store is not None and is_writing(store) and exists:
            merge_options(store.store.schema(), Options(dict(fields), {}, True))
        else:
            store = _handles[folder] = ReplayBuffer(folder, None if exists else rows, fields=fields)
            store.appender.warnings.silence()
        if mirror and not (store.mirror and store.mirror.name == mirror.name):
            replaced, store.mirror = store.mirror, mirror.start(store.store)
            if replaced:
                replaced.close()
    capacity = store.capacity
    if capacity != rows and (not len(store) or (capacity is not None and capacity < rows)):
        store.resize(rows)
    return store


def save(store: ReplayBuffer, keep: int | None) -> dict[str, Any]:
    """Pin the store's present state, and let go of the saves before the last `keep`."""
    state = store.state_dict(f"{_SAVE}{store.store.reader.latest().end}-{uuid.uuid4().hex[:8]}")
    if keep is not None:
        for name in [name for name in store.checkpoints() if name.startswith(_SAVE)][:-keep]:
            store.delete_checkpoint(name)
    return state


def load(store: ReplayBuffer, state: Mapping[str, Any]) -> None:
    """Go back to a save. An unnamed checkpoint keeps what was there, in case that was a mistake."""
    if state["checkpoint"] not in store.checkpoints():
        raise KeyError(
            f"{store.path} no longer holds the saved replay buffer {state['checkpoint']!r}: it was "
            "deleted, was older than keep_saves allows, or is of another store"
        )
    if len(store):
        store.checkpoint()
    store.load_state_dict(state)
