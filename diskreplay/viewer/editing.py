"""`Editor`: labels and drops episodes, and undoes that."""

from typing import Any, NamedTuple

import numpy as np

from diskreplay.common.types import Array
from diskreplay.errors import ReadOnlyError
from diskreplay.inspection.formatting import counted
from diskreplay.inspection.opening import open_for_writing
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
    """Holds the store's lock only during an edit, so that a training run can start at any time.

    `refusal` says why nothing may be edited, or is empty.
    """

    def __init__(self, refusal: str) -> None:
        self._refusal = refusal
        self._edits: list[Edit] = []

    def state(self, catalog: Catalog) -> dict[str, Any]:
        live = catalog.snapshot.store.has_writer()
        if self._edits and self._edits[-1].rewind_count != catalog.rewind_count:
            self._edits.clear()
        return {
            "live": live,
            "read_only": "another process is writing" if live else self._refusal,
            "undo": self._edits[-1].text if self._edits else None,
        }

    def set(self, catalog: Catalog, positions: Array, column: str, value: Any) -> str:
        """Give these episodes a value of `dropped` or of a label. Returns what was done."""
        self._check(catalog)
        is_label = isinstance(column, str) and column.startswith(LABEL)
        if not is_label and not (column == "dropped" and isinstance(value, bool)):
            raise ValueError(f"only labels and drops can be edited, not {column!r}")
        table, unset = catalog.table, _UNSET.get(np.asarray(value).dtype.kind, np.nan)
        if column != "dropped" and table["dropped"][positions].any():
            raise ValueError("a dropped episode cannot be labelled; restore it first")
        before = table[column][positions] if column in table else np.full(len(positions), unset)
        which = counted(len(positions), "episode")
        which = f"episode {table['id'][positions[0]]}" if len(positions) == 1 else which
        verb = "Labelled" if column != "dropped" else "Dropped" if value else "Restored"
        text = f"{verb} {which}"
        text += f" {column.removeprefix(LABEL)} = {value}" * (column != "dropped")
        lacked = table.lacking(column)[positions]
        if not lacked.any() and np.array_equal(before, np.full(len(positions), value)):
            return f"No change to {which}"  # As after a key pressed twice; one undo is enough.
        _write(catalog, positions, column, value)
        ids = table["last_id"][positions]
        self._edits.append(Edit(text, column, ids, before, lacked, value, catalog.rewind_count))
        return text

    def undo(self, catalog: Catalog) -> dict[str, Any]:
        """Take back the last edit, but for the episodes that someone has changed since."""
        self._check(catalog)
        if not self._edits:
            raise LookupError("There is nothing to undo.")
        edit = self._edits[-1]
        positions, _ = catalog.locate(edit.ids)
        same = positions >= 0
        same[same] = catalog.table[edit.column][positions[same]] == edit.after
        if edit.column != "dropped":
            same[same] = ~catalog.table["dropped"][positions[same]]
        if same.any():
            _write(catalog, positions[same], edit.column, edit.before[same])
        self._edits.pop()
        text = f"Undone: {edit.text}"
        if not same.all():
            text += f", but for {counted(int((~same).sum()), 'episode')} changed or evicted since"
        if edit.before.dtype == np.bool_ and (stuck := int(edit.lacked[same].sum())):
            text += f"; a bool label cannot be unset, so it is false in {counted(stuck, 'episode')}"
        only = catalog.table["id"][positions[same]].tolist() if same.sum() == 1 else [None]
        return {"text": text, "episode": only[0]}

    def _check(self, catalog: Catalog) -> None:
        if reason := self.state(catalog)["read_only"]:
            raise ReadOnlyError(f"The store is read-only: {reason}.")


def _write(catalog: Catalog, positions: Array, column: str, values: Any) -> None:
    ids, snapshot = catalog.table["last_id"][positions], catalog.snapshot
    with open_for_writing(snapshot.folder) as buffer:
        store = buffer.store
        if store.uuid != snapshot.store.uuid or store.rewind_count != catalog.rewind_count:
            raise ValueError("the store has just been wound back or replaced, so nothing was done")
        if column != "dropped":
            return buffer.label(ids, **{column.removeprefix(LABEL): values})
        drops = np.broadcast_to(values, ids.shape)
        buffer.drop_episodes(ids[drops])
        if (restored := ~drops & catalog.table["dropped"][positions]).any():
            buffer.undrop_episodes(ids[restored])
