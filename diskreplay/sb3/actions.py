"""SB3 learns from continuous actions that are scaled to [-1, 1]. This finds rows that are not."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from diskreplay.buffer import ReplayBuffer
from diskreplay.errors import SchemaError
from diskreplay.storage.statefile import STATE_FILE

_ROWS, _ROUNDING = 1024, 1e-3
_ADVICE = (
    "SB3 learns from actions that are scaled to [-1, 1]. Give the model a new store, and preload "
    "it with model.replay_buffer.store.extend(demos.map(scale)), where scale applies "
    "model.policy.scale_action; see docs/integrations.md"
)


def refuse_unscaled(folder: Path) -> None:
    """A recorded or imported store has its environment's own actions, and names their space."""
    if not (folder / STATE_FILE).exists():
        return
    with ReplayBuffer(folder, mode="r") as store:
        space = store.attrs.get("action_space")
    if isinstance(space, dict) and space.get("type") == "Box":
        low, high = space.get("low", -1), space.get("high", 1)
        if np.any(np.not_equal(low, -1)) or np.any(np.not_equal(high, 1)):
            raise SchemaError(f"{folder} is for actions from {low} to {high}, but {_ADVICE}")


def warn_of_unscaled(store: ReplayBuffer, space: spaces.Space[Any]) -> None:
    """For a store that names no space: read some of its actions, and warn if one is beyond 1."""
    _, first, end = store.store.reader.latest()
    if isinstance(space, spaces.Box) and first < end:
        query = store.steps(keys="action").query
        rows = query.present(np.arange(first, end, 1 + (end - first) // _ROWS))
        largest = np.abs(query.read(rows, output="numpy")["action"]).max(initial=0)
        if largest > 1 + _ROUNDING:
            warnings.warn(
                f"{store.path} holds an action of size {largest:.3g}, but {_ADVICE}", stacklevel=3
            )
