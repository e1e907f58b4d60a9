"""SB3 learns from continuous actions that are scaled to [-1, 1]. This refuses others."""

import numpy as np

from diskreplay.buffer import ReplayBuffer
from diskreplay.errors import SchemaError
from diskreplay.sampling.query import Part
from diskreplay.sampling.readable import ReadableStore

_ROWS, _ROUNDING = 1024, 1e-3
_ADVICE = (
    "SB3 learns from actions that are scaled to [-1, 1]. Give the model a new store, and preload "
    "it with model.replay_buffer.store.extend(demos.map(scale)), where scale applies "
    "model.policy.scale_action; see docs/integrations.md"
)


def check_space(store: ReplayBuffer) -> None:
    """A recorded or imported store has its environment's own actions, and names their space."""
    _check_space(store.store)


def check_copy(part: Part) -> None:
    """For demonstrations that are copied in. Only a `map` can have scaled their actions."""
    if not part.transforms:
        _check_space(part.store)


def _check_space(store: ReadableStore) -> None:
    space = store.latest().attrs.get("action_space")
    if isinstance(space, dict) and space.get("type") == "Box":
        low, high = space.get("low", -1), space.get("high", 1)
        if np.any(np.not_equal(low, -1)) or np.any(np.not_equal(high, 1)):
            raise SchemaError(f"{store.folder} is for actions from {low} to {high}, but {_ADVICE}")


def check_rows(store: ReplayBuffer, start: int, end: int) -> None:
    """Rows that another wrote may name no space, so read some of their actions."""
    if start < end:
        query = store.steps(keys="action").query
        rows = query.present(np.arange(start, end, 1 + (end - start) // _ROWS))
        largest = np.abs(query.read(rows, output="numpy")["action"]).max(initial=0)
        if largest > 1 + _ROUNDING:
            raise SchemaError(f"{store.path} holds an action of size {largest:.3g}, but {_ADVICE}")
