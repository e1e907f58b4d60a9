"""SB3 learns from continuous actions that are scaled to [-1, 1]. These checks refuse others."""

import numpy as np

from diskreplay.errors import SchemaError
from diskreplay.sampling.query import Part
from diskreplay.sampling.readable import ReadableStore
from diskreplay.store.snapshot import Snapshot

_CHECKED_ROWS, _ROUNDING = 1024, 1e-3
_ADVICE = (
    "SB3 learns from actions that are scaled to [-1, 1]. Give the model a new store, and preload "
    "it with model.replay_buffer.store.extend(demos.map(scale)), where scale applies "
    "model.policy.scale_action; see docs/integrations.md"
)


def check_space(store: ReadableStore) -> None:
    """A recorded or imported store has its environment's own actions, and names their space."""
    space = store.latest().attrs.get("action_space")
    if isinstance(space, dict) and space.get("type") == "Box":
        low, high = space.get("low", -1), space.get("high", 1)
        if np.any(np.not_equal(low, -1)) or np.any(np.not_equal(high, 1)):
            raise SchemaError(f"{store.folder} is for actions from {low} to {high}, but {_ADVICE}")


def check_copy(part: Part) -> None:
    """For demonstrations that are copied in. Only a `map` can have scaled their actions."""
    if not part.transforms:
        check_space(part.store)


def check_rows(store: ReadableStore, start: int) -> None:
    """Read some of the actions from id `start` on, since the store may name no action space."""
    row_range = store.latest()
    start, end = max(start, row_range.first), row_range.end
    if start < end:
        ids = np.arange(start, end, 1 + (end - start) // _CHECKED_ROWS)
        snapshot = Snapshot(store, row_range)
        actions = store.read(row_range, ids[snapshot.has(ids)], ["action"])["action"]
        if (largest := np.abs(actions).max(initial=0)) > 1 + _ROUNDING:
            raise SchemaError(f"{store.folder} has an action of size {largest:.3g}, but {_ADVICE}")
