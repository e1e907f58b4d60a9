"""`Editor`: makes the page's edits, and keeps what undoes them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from diskreplay.common.types import Array
from diskreplay.errors import ReadOnlyError
from diskreplay.inspection.formatting import counted
from diskreplay.inspection.opening import open_for_writing
from diskreplay.viewer.catalog import Catalog

if TYPE_CHECKING:
    from diskreplay.buffer import ReplayBuffer


class Edit(NamedTuple):
    text: str
    noun: str = "episode"
    ids: Array | None = None
    """A row for each `noun` that it changed. An episode's is its last, the last to be evicted."""
    undo: Callable[[Catalog, Array], Array] | None = None
    """Takes it back for the `ids` that nobody has changed since, and returns which those are."""


class Editor:
    """`refusal` says why nothing may be edited, or is empty."""

    def __init__(self, refusal: str) -> None:
        self._refusal, self._history = refusal, ""
        self._edits: list[Edit] = []

    def state(self, catalog: Catalog) -> dict[str, Any]:
        live = catalog.snapshot.store.has_writer()
        if self._history != catalog.history:
            self._history, self._edits = catalog.history, []
        return {
            "live": live,
            "editable": not self._refusal,
            "read_only": "another process is writing" if live else self._refusal,
            "undo": self._edits[-1].text if self._edits else None,
        }

    def do(self, catalog: Catalog, make: Callable[..., Edit], *arguments: Any) -> dict[str, Any]:
        """An edit that changes nothing, as after a key pressed twice, needs no undo of its own."""
        self._check(catalog)
        edit = make(catalog, *arguments)
        if edit.undo:
            self._edits.append(edit)
        return {"text": edit.text}

    def undo(self, catalog: Catalog) -> dict[str, Any]:
        """Take back the last edit. If that was of one episode, the answer names it."""
        self._check(catalog)
        if not self._edits:
            raise LookupError("There is nothing to undo.")
        text, noun, ids, undo = self._edits[-1]
        assert undo and ids is not None
        undone = undo(catalog, ids)
        self._edits.pop()
        if left := int((~undone).sum()):
            text += f", but for {counted(left, noun)} changed, dropped or evicted since"
        episodes = set(catalog.table["id"][catalog.locate(ids[undone])[0]].tolist())
        return {"text": f"Undone: {text}", "episode": min(episodes) if len(episodes) == 1 else None}

    def _check(self, catalog: Catalog) -> None:
        if reason := self.state(catalog)["read_only"]:
            raise ReadOnlyError(f"The store is read-only: {reason}.")


@contextmanager
def writing(catalog: Catalog) -> Iterator["ReplayBuffer"]:
    """The store is locked only during an edit, so that a training run can start at any time."""
    with open_for_writing(catalog.snapshot.folder) as buffer:
        if buffer.version != catalog.version:
            raise ValueError("the store has just changed, so nothing was done")
        yield buffer
