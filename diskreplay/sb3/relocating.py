"""Finds the store of a saved run, whose folder may have been copied or moved since.

SB3 tells a buffer neither which file it is in nor which model it is for. Only the calls that are
under way show that, so they are read from the stack.
"""

import inspect
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_pkl, save_to_pkl

from diskreplay.storage.reader import Reader
from diskreplay.storage.statefile import STATE_FILE

_FILE_CALLS = [inspect.unwrap(f).__code__ for f in (save_to_pkl, load_from_pkl, BaseAlgorithm.load)]


class Caller(NamedTuple):
    """What SB3 is doing on this thread."""

    folder: Path
    """That of the file which is being saved or loaded, or else the working folder."""
    model: Any
    names_path: bool
    """Whether `load` was given `replay_buffer_kwargs` of its own."""


def caller() -> Caller:
    """Read the stack, from the newest call to the oldest."""
    file, model, overrides = None, None, {}
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code in _FILE_CALLS and file is None:
            given = frame.f_locals
            file = given["path"]
            overrides = given.get("kwargs", {}) | (given.get("custom_objects") or {})
        elif model is None and frame.f_code.co_name in ("_setup_model", "load_replay_buffer"):
            model = frame.f_locals.get("self")
    file = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    # Not the file's own target: a link to a checkpoint belongs to the run that it lies in.
    folder = Path(file).parent if isinstance(file, str | os.PathLike) else Path()
    return Caller(folder.resolve(), model, "replay_buffer_kwargs" in overrides)


def identity(folder: Path) -> str | None:
    """The UUID, which a store shares with its copies. `None` if there is no store."""
    return Reader(folder).current.table.state.uuid if os.path.exists(folder / STATE_FILE) else None


def store_of_model(path: Path, start: Path, *, search: bool) -> Path:
    """The store for a model that was trained with `path`, and loaded from the folder `start`."""
    store, advice = identity(path), "to choose, pass replay_buffer_kwargs={'path': ...} to load()"
    if store is None:
        warnings.warn(
            f"this model was trained with a store at {path}, which is gone, so it goes on "
            f"with a new, empty one there; {advice}",
            stacklevel=4,
        )
    elif search and (copy := nearest_copy(path, store, start)) != path:
        warnings.warn(
            f"this model was trained with the store at {path}, and goes on with the copy "
            f"that is nearer to its file, {copy}; {advice}",
            stacklevel=4,
        )
        return copy
    return path


def nearest_copy(path: Path, store: str, start: Path) -> Path:
    """The copy of the store at `path` that is nearest to the folder `start`, or else `path`.

    A copied run keeps its layout, so the copy's path ends as the original's does.
    """
    for folder in (start, *start.parents):
        for depth in range(1, len(path.parts)):
            if identity(candidate := folder.joinpath(*path.parts[-depth:])) == store:
                return candidate.resolve()
    return path
