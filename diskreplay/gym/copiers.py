"""Turns the values of Gymnasium's spaces into values of fields."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from diskreplay._native.copier import ArrayCopier
from diskreplay.common.types import Array
from diskreplay.errors import SchemaError
from diskreplay.fields.field import Field
from diskreplay.fields.numbers import as_array, cast
from diskreplay.fields.tree import is_under, join, map_leaves
from diskreplay.gym.forms import ARRAYS, is_plain_graph, nested

Copy = Callable[[Any], Any]


def copier(
    space: spaces.Space[Any], name: str, fields: Mapping[str, Field], envs: int | None = None
) -> Copy:
    """A function that copies a value of `space`, or one for each of `envs`, in the space's form.

    It is a copy because environments and agents reuse their arrays. `fields` are the store's.
    """
    if isinstance(space, ARRAYS):
        shape = space.shape or ()
        return _array_copier(np.dtype(space.dtype), shape if envs is None else (envs, *shape), name)
    if isinstance(space, spaces.Dict):
        named = {key: copier(part, join(name, key), fields, envs) for key, part in space.items()}
        return lambda value: {key: named.get(key, deepcopy)(part) for key, part in value.items()}
    if isinstance(space, spaces.Tuple):
        parts = [copier(part, join(name, i), fields, envs) for i, part in enumerate(space.spaces)]
        return lambda value: tuple(copy(part) for copy, part in zip(parts, value, strict=True))
    one: Copy = deepcopy
    if isinstance(space, spaces.Graph) and is_plain_graph(space):
        one = _graph_copier(space, name)
    elif isinstance(space, spaces.Sequence) and not space.stack:
        own = [
            field
            for key, field in fields.items()
            if is_under(key, name) and field.dtype is not None
        ]
        if own and all(None in (field.shape or ()) for field in own):
            one = partial(_columns, nested(space.feature_space))
    return one if envs is None else lambda values: [one(value) for value in values]


def _columns(item_space: Any, items: Any) -> Any:
    """The items of a `Sequence`, as a list for each of their arrays."""
    return map_leaves(lambda _, space, *values: deepcopy(list(values)), item_space, *items)


def _array_copier(dtype: np.dtype[Any], shape: tuple[int, ...], name: str) -> Copy:
    scalars = () if shape else (dtype.type, int) if dtype == np.int64 else (dtype.type,)

    def convert(value: Any) -> Any:
        if type(value) in scalars:  # They cannot change.
            return value
        array = cast(as_array(value, name), dtype, name)
        if array.squeeze().shape != tuple(size for size in shape if size != 1):
            raise SchemaError(f"{name!r} has shape {array.shape}, but its space has {shape}")
        return array.reshape(shape).copy()

    return ArrayCopier(np.empty(shape, dtype), convert)


def _graph_copier(space: spaces.Graph, name: str) -> Copy:
    import torch
    from torch_geometric.data import Data

    def features(values: Any, dtype: Any, shape: Any) -> Array:
        array = np.empty(0, dtype) if values is None else as_array(values, name)
        return cast(array, np.dtype(dtype), name).reshape(len(array), *shape)

    def copy(graph: Any) -> Any:
        nodes, edges = space.node_space, space.edge_space
        arrays = {
            "x": features(graph.nodes, nodes.dtype, nodes.shape),
            "edge_index": features(graph.edge_links, np.int64, (2,)).T,
        }
        if edges is not None:
            arrays["edge_attr"] = features(graph.edges, edges.dtype, edges.shape)
        return Data(**{key: torch.from_numpy(array.copy()) for key, array in arrays.items()})

    return copy
