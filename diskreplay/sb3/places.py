"""Finds the store of a saved run, whose folder may have been copied or moved since."""

import os
import warnings
from pathlib import Path
from typing import Any

from diskreplay.common import urls
from diskreplay.errors import DiskReplayError
from diskreplay.sb3.caller import caller
from diskreplay.store.folders import uuid_of

_ADVICE = "to choose, pass replay_buffer_kwargs={'path': ...} to load()"


class Place:
    """A store's path. Saved with a model, it finds the store again from wherever that file is."""

    def __init__(self, given: str | os.PathLike[str]) -> None:
        self._given = urls.local_path(given)
        self.path = self._given.resolve()
        self._uuid: str | None = None
        """The UUID of the store that a loaded model was trained with, until it is checked."""
        self.is_pending = False
        """Whether a new model has yet to use it, so that a store there is an earlier run's."""

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return repr(str(self.path))

    __str__ = __fspath__

    def __getstate__(self) -> tuple[Any, ...]:
        paths = str(self._given), str(self.path)
        return *paths, uuid_of(self.path), str(caller().folder), self.is_pending

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        given, path, uuid, saved_in, was_pending = state
        self._uuid = None if was_pending else uuid
        self._given = Path(given)
        named = self._given.resolve()  # A relative path goes by the present working folder.
        self.path = find(self._uuid, beside_save(path, saved_in), named, Path(path)) or named
        self.is_pending = was_pending and find(uuid, self.path) is not None

    def check(self) -> None:
        """At a loaded model's first use: raise or warn if this is not the store it trained with."""
        if self._uuid is None:
            return
        found, named = uuid_of(self.path), self._given.resolve()
        if found is None:
            warnings.warn(
                f"this model was trained with a store at {self.path}, which is gone, so it goes "
                f"on with a new, empty one there; {_ADVICE}",
                stacklevel=5,
            )
        elif found != self._uuid:
            raise DiskReplayError(
                f"{self.path} holds another store than this model was trained with; {_ADVICE}"
            )
        elif named != self.path and uuid_of(named) == found:
            warnings.warn(
                f"this model was trained with the store at {named}, and goes on with the copy "
                f"that moved with its file, {self.path}; {_ADVICE}",
                stacklevel=5,
            )
        self._given, self._uuid = self._given if named == self.path else self.path, None


def beside_save(store: str | Path, saved_in: str) -> Path:
    """Where a store is, if it moved with the file that is being loaded."""
    return (caller().folder / os.path.relpath(store, saved_in)).resolve()


def find(uuid: str | None, *folders: Path) -> Path | None:
    """The first of these folders that holds the store with this UUID, or a copy of it."""
    return next((folder for folder in folders if uuid and uuid_of(folder) == uuid), None)
