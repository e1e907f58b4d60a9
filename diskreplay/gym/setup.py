"""Readies a buffer for a wrapper: its fields, and the environment in `attrs`.

The keys of those `attrs`, and the descriptions of spaces, are Minari's.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from diskreplay.buffer import ReplayBuffer
from diskreplay.common.types import Array
from diskreplay.fields.declarations import declaration
from diskreplay.fields.field import Field
from diskreplay.fields.schema import Options
from diskreplay.gym.forms import declarations

_MAX_BOUNDS = 4096


def declare(buffer: ReplayBuffer, wanted: Mapping[str, Field]) -> None:
    """Declare fields in a store that has no row yet. What its user declared comes first."""
    buffer.appender.trust()
    schema, fields = buffer.store.schema(), {}
    for name, field in wanted.items():
        own, declared = declaration(schema.options, name), schema.options.declared
        has_parts = any(key.startswith(f"{name}/") for key in declared)
        if not (schema.fixed or has_parts or own.shape is not None or isinstance(own.dtype, str)):
            keeps_dtype = own.dtype is not None and not isinstance(field.dtype, str)
            dtype = own.dtype if keeps_dtype else field.dtype
            fields[name] = Field(dtype, field.shape).stored_like(own)
    buffer.store.declare(Options(fields))  # Even with none, so that a reader is refused here.


def begin(
    buffer: ReplayBuffer,
    observation_space: spaces.Space[Any],
    action_space: spaces.Space[Any],
    spec: EnvSpec | None,
    *,
    with_spec: bool,
) -> None:
    """Ready a buffer for recording. One that has rows keeps its description of the env."""
    declare(buffer, declarations(observation_space, "obs") | declarations(action_space, "action"))
    if len(buffer) and "observation_space" in buffer.attrs:
        return
    text = None
    if spec and with_spec:
        with suppress(TypeError, ValueError):  # It holds a function or an object.
            text = spec.to_json()
    buffer.attrs.update(
        env_id=spec and spec.id,
        env_spec=text,
        observation_space=_describe(observation_space),
        action_space=_describe(action_space),
    )


def _describe(space: spaces.Space[Any] | None) -> Any:
    match space:
        case None:
            return None
        case spaces.Box():
            bounds = {"low": _bound(space.low, np.min), "high": _bound(space.high, np.max)}
            return {"type": "Box", "dtype": str(space.dtype), "shape": space.shape, **bounds}
        case spaces.Discrete():
            sizes = {"start": space.start, "n": space.n}
            return {"type": "Discrete", "dtype": str(space.dtype), **sizes}
        case spaces.MultiDiscrete():
            ranges = {"start": space.start, "nvec": space.nvec}
            return {"type": "MultiDiscrete", "dtype": str(space.dtype), **ranges}
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "n": space.n}
        case spaces.Text():
            lengths = {"min_length": space.min_length, "max_length": space.max_length}
            return {"type": "Text", "charset": space.characters, **lengths}
        case spaces.Dict():
            return {"type": "Dict", "subspaces": {k: _describe(v) for k, v in space.items()}}
        case spaces.Tuple():
            return {"type": "Tuple", "subspaces": [_describe(part) for part in space.spaces]}
        case spaces.Graph():
            nodes, edges = _describe(space.node_space), _describe(space.edge_space)
            return {"type": "Graph", "node_space": nodes, "edge_space": edges}
    return {"type": type(space).__name__}


def _bound(values: Array, widest: Any) -> Any:
    """One number where that says it all, or where `attrs` has no room for an image's bounds."""
    uniform = len(np.unique(values)) == 1
    return widest(values) if uniform or values.size > _MAX_BOUNDS else values
