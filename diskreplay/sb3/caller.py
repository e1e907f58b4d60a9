"""Reads from the call stack what SB3 does not pass to a buffer: its model, and the file of a save.

Without the model, a buffer would ignore its `gamma` and `n_steps`. Without the file, a copied run
would write to the original's store. Only this module depends on the insides of SB3's functions.
"""

import inspect
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_pkl, save_to_pkl

_FILE_CALLS = [
    inspect.unwrap(call).__code__
    for call in (save_to_pkl, load_from_pkl, BaseAlgorithm.save, BaseAlgorithm.load)
]

# SB3 gives this warning before it makes the buffer, which does take the model's `n_steps`.
warnings.filterwarnings("ignore", r"`n_steps=\d+` is ignored .*\(`DiskReplayBuffer`\)")


class Caller(NamedTuple):
    """What SB3 is doing on this thread."""

    model: Any
    """The model that is making or loading its buffer, or `None`."""
    folder: Path
    """The folder of the file that is being saved or loaded, or else the working folder."""
    has_file: bool
    """Whether a file is being saved or loaded."""

    def setting(self, name: str, given: Any, default: Any) -> Any:
        """The model's setting, unless only the buffer was given one."""
        if not hasattr(self.model, name):
            return default if given is None else given
        own = getattr(self.model, name)
        if given is None or given == own:
            return own
        argument = inspect.signature(type(self.model)).parameters.get(name)
        unset = default if argument is None else argument.default
        # Only the default itself is the same object; after loading, only equality can tell.
        if own is unset or (self.has_file and own == unset):
            return given
        raise ValueError(
            f"the model has {name}={own!r}, but replay_buffer_kwargs has {name}={given!r}; "
            "give it to the model only"
        )


def caller() -> Caller:
    """Read the stack, from the newest call to the oldest."""
    file = model = None
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code in _FILE_CALLS and file is None:
            file = frame.f_locals["path"]
        elif model is None and frame.f_code.co_name in ("_setup_model", "load_replay_buffer"):
            model = frame.f_locals.get("self")
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    # Not the file's own target: a link to a checkpoint belongs to the run that it lies in.
    folder = Path(name).parent if isinstance(name, str | os.PathLike) else Path()
    model = model if isinstance(model, BaseAlgorithm) else None
    return Caller(model, folder.resolve(), file is not None)
