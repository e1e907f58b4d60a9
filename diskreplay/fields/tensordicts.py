"""Refuses a TorchRL rollout that would be stored with the wrong rows or episodes."""

import sys
from collections.abc import Mapping
from typing import Any

from diskreplay.errors import SchemaError
from diskreplay.fields.roles import FLAGS
from diskreplay.fields.schema import Schema


def check_rollout(schema: Schema, rows: Any, axes: int) -> None:
    """`axes` is 0 for `add` and 1 for `extend`."""
    if isinstance(rows, list) and rows:
        rows, axes = rows[0], 0
    tensordict = sys.modules.get("tensordict")  # Whoever has one has imported it.
    later = rows.get("next") if tensordict and isinstance(rows, Mapping) else None
    if not isinstance(later, getattr(tensordict, "TensorDictBase", ())):
        return
    if not any(f"next/{flag}" in schema.codecs for flag in FLAGS):
        return
    flags = schema.endings.codecs
    if not flags or not all(name.startswith("next/") for name in flags):
        fault = "its episodes end by the flags under 'next'"
    elif later.ndim > axes:  # type: ignore[union-attr]
        fault = f"its steps lie along the axes {list(later.shape)}"  # type: ignore[union-attr]
    else:
        return
    raise SchemaError(
        f"this TensorDict is a TorchRL rollout, and {fault}; store it with "
        "diskreplay.torchrl.DiskReplayBuffer, which keeps its episodes and streams"
    )
