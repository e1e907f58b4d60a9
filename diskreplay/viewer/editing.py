"""`Editor`: labels and drops episodes, and undoes that."""

from typing import Any, NamedTuple

import numpy as np

from diskreplay.common.types import Array
from diskreplay.errors import ReadOnlyError
from diskreplay.inspection.formatting import counted
from diskreplay.storage.lock import has_writer
from diskreplay.store.revising import undrop_episodes
from diskreplay.viewer.catalog import LABEL, Catalog

_UNSET = {"b": False, "U": ""}


class Edit(NamedTuple):
    text: str
    column: str
    ids: Array
    """The last row of each episode, which is the last to be evicted."""
    before: Array
    lacked: Array
    """Whether each had no value before."""
    after: Any
    rewind_count: int


class Editor:
    """It is the store's writer only during an edit, so it never keeps a run from starting.

    `refusal` says why nothing may be edited, or is empty.
    """

    def __init__(self, refusal: str) -> None:
        self._refusal = refusal
        self._edits: list[Edit] = []

    def state(self, catalog: Catalog) -> dict[str, Any]:
        live = not catalog.store.reader.checkpoint and has_writer(catalog.store.folder)
        if self._edits and self._edits[-1].rewind_count != catalog.rewind_count:
            self._edits.clear()
        return {
            "live": live,
            "read_only": "another process is writing" if live else self._refusal,
            "undo": self._edits[-1].text if self._edits else None,
        }

    def set(self, catalog: Catalog, places: Array, column: str, value: Any) -> str:
        """Give these episodes a value of `dropped` or of a label. Returns what was done."""
        self._check(catalog)
        is_label = isinstance(column, str) and column.startswith(LABEL)
        if not is_label and not (column == "dropped" and isinstance(value, bool)):
            raise ValueError(f"only labels and drops can be edited, not {column!r}")
        table, unset = catalog.table, _UNSET.get(np.asarray(value).dtype.kind, np.nan)
        if column != "dropped" and table["dropped"][places].any():
            raise ValueError("a dropped episode cannot be labelled; restore it first")
        before = table[column][places] if column in table else np.full(len(places), unset)
        which = counted(len(places), "episode")
        which = f"episode {table['id'][places[0]]}" if len(places) == 1 else which
        verb = "Labelled" if column != "dropped" else "Dropped" if value else "Restored"
        text = f"{verb} {which}"
        text += f" {column.removeprefix(LABEL)} = {value}" * (column != "dropped")
        lacked = catalog.unset.get(column, np.full(len(table["id"]), column not in table))[places]
        if not lacked.any() and np.array_equal(before, np.full(len(places), value)):
            return f"No change to {which}"  # As after a key pressed twice; one undo is enough.
        _write(catalog, places, column, value)
        ids = table["last_id"][places]
        self._edits.append(Edit(text, column, ids, before, lacked, value, catalog.rewind_count))
        return text

    def undo(self, catalog: Catalog) -> dict[str, Any]:
        """Take back the last edit, but for the episodes that someone has changed since."""
        self._check(catalog)
        if not self._edits:
            raise LookupError("There is nothing to undo.")
        edit = self._edits[-1]
        places, _ = catalog.locate(edit.ids)
        same = places >= 0
        same[same] = catalog.table[edit.column][places[same]] == edit.after
        if edit.column != "dropped":
            same[same] = ~catalog.table["dropped"][places[same]]
        if same.any():
            _write(catalog, places[same], edit.column, edit.before[same])
        self._edits.pop()
        text = f"Undone: {edit.text}"
        if not same.all():
            text += f", but for {counted(int((~same).sum()), 'episode')} changed or evicted since"
        if edit.before.dtype == np.bool_ and (stuck := int(edit.lacked[same].sum())):
            text += f"; a bool label cannot be unset, so it is false in {counted(stuck, 'episode')}"
        only = catalog.table["id"][places[same]].tolist() if same.sum() == 1 else [None]
        return {"text": text, "episode": only[0]}

    def _check(self, catalog: Catalog) -> None:
        if reason := self.state(catalog)["read_only"]:
            raise ReadOnlyError(f"The store is read-only: {reason}.")


def _write(catalog: Catalog, places: Array, column: str, values: Any) -> None:
    from diskreplay.buffer import ReplayBuffer  # The first page need not wait for it.

    ids = catalog.table["last_id"][places]
    catalog.store.reader.load()  # It raises if the store is gone; a writer would make another.
    with ReplayBuffer(catalog.store.folder, output="numpy") as buffer:
        state = buffer.store.latest().table.state
        if (state.uuid, state.rewind_count) != (
            catalog.row_range.table.state.uuid,
            catalog.rewind_count,
        ):
            raise ValueError("the store has just been wound back or replaced, so nothing was done")
        if column != "dropped":
            return buffer.label(ids, **{column.removeprefix(LABEL): values})
        drops = np.broadcast_to(values, ids.shape)
        buffer.drop_episodes(ids[drops])
        if (restored := ~drops & catalog.table["dropped"][places]).any():
            undrop_episodes(buffer.store, catalog.keys[places[restored]])
