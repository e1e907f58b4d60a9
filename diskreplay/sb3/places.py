"""Finds the store of a saved run, whose folder may have been copied or moved since."""

import os
import warnings
from pathlib import Path
from typing import Any

from diskreplay.common import urls
from diskreplay.errors import CorruptStoreError, DiskReplayError
from diskreplay.sb3.calls import caller
from diskreplay.storage.statefile import STATE_FILE, read_state_file

_ADVICE = "to choose, pass replay_buffer_kwargs={'path': ...} to load()"


class Place:
    """A store's path. Saved with a model, it finds the store again from wherever that file is."""

    def __init__(self, given: str | os.PathLike[str]) -> None:
        self._given = urls.local_path(given)
        self.path = self._given.resolve()
        self._store: str | None = None
        """The UUID of the store that a loaded model was trained with, until it is checked."""

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return repr(str(self.path))

    __str__ = __fspath__

    def __getstate__(self) -> tuple[Any, ...]:
        return str(self._given), str(self.path), identity(self.path), str(caller().folder)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        given, path, self._store, saved_in = state
        self._given = Path(given)
        named = self._given.resolve()  # A relative path goes by the present working folder.
        self.path = find(self._store, beside_save(path, saved_in), named, Path(path)) or named

    def check(self) -> None:
        """At a loaded model's first use of the store."""
        if self._store is None:
            return
        found, named = identity(self.path), self._given.resolve()
        if found is None:
            warnings.warn(
                f"this model was trained with a store at {self.path}, which is gone, so it goes "
                f"on with a new, empty one there; {_ADVICE}",
                stacklevel=5,
            )
        elif found != self._store:
            raise DiskReplayError(
                f"{self.path} holds another store than this model was trained with; {_ADVICE}"
            )
        elif named != self.path and identity(named) == found:
            warnings.warn(
                f"this model was trained with the store at {named}, and goes on with the copy "
                f"that moved with its file, {self.path}; {_ADVICE}",
                stacklevel=5,
            )
        self._given, self._store = self._given if named == self.path else self.path, None


def identity(folder: Path) -> str | None:
    """The UUID, which a store shares with its copies. `None` if no store can be read there."""
    try:
        return read_state_file(folder).state.uuid if (folder / STATE_FILE).is_file() else None
    except (OSError, CorruptStoreError):
        return None


def beside_save(path: str | Path, saved_in: str) -> Path:
    """Where a store is if it moved with the file that is being loaded."""
    return (caller().folder / os.path.relpath(path, saved_in)).resolve()


def find(store: str | None, *folders: Path) -> Path | None:
    """The first of these that holds the store with this UUID, or a copy of it."""
    return next((folder for folder in folders if store and identity(folder) == store), None)
