"""The fields of Gymnasium's spaces, where a first row cannot show them."""

from typing import Any

import numpy as np
from gymnasium import spaces

from diskreplay.fields.field import Field
from diskreplay.fields.tree import flatten, join

ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_JSON = Field("json")


def nested(space: spaces.Space[Any]) -> Any:
    """The space with every `Dict` as a dict and every `Tuple` as a tuple, as its values nest."""
    if isinstance(space, spaces.Dict):
        return {key: nested(part) for key, part in space.items()}
    return tuple(map(nested, space.spaces)) if isinstance(space, spaces.Tuple) else space


def leaves(space: spaces.Space[Any], name: str) -> dict[str, Any]:
    """The spaces inside every `Dict` and `Tuple`, by flat name."""
    return flatten(nested(space), name)


def is_plain_graph(space: spaces.Graph) -> bool:
    """Whether its nodes and edges are arrays, as PyG needs."""
    return isinstance(space.node_space, ARRAYS) and isinstance(
        space.edge_space, (*ARRAYS, type(None))
    )


def declarations(space: spaces.Space[Any], name: str) -> dict[str, Field]:
    """The fields of a space whose form varies: ragged arrays where they will do, or else JSON."""
    fields: dict[str, Field] = {}
    for flat, leaf in leaves(space, name).items():
        if isinstance(leaf, spaces.OneOf):
            fields |= _any_of(list(leaf.spaces), join(flat, 1))
        elif isinstance(leaf, spaces.Sequence):
            parts = leaves(leaf.feature_space, flat)
            if all(isinstance(part, ARRAYS) for part in parts.values()):
                fields |= {key: Field(p.dtype, (None, *p.shape)) for key, p in parts.items()}
            else:
                fields[flat] = _JSON
        elif isinstance(leaf, spaces.Graph) and not is_plain_graph(leaf):
            fields[flat] = _JSON
    return fields


def _any_of(choices: list[spaces.Space[Any]], name: str) -> dict[str, Field]:
    """Fields that hold a value of any of these spaces."""
    flat = [leaves(choice, name) for choice in choices]
    if any(own.keys() != flat[0].keys() for own in flat):
        return {name: _JSON}
    fields = {}
    for key in flat[0]:
        parts = [own[key] for own in flat]
        if all(isinstance(part, spaces.Text) for part in parts):
            continue
        are_arrays = all(isinstance(part, ARRAYS) for part in parts)
        if not are_arrays or len({len(part.shape) for part in parts}) > 1:
            return {name: _JSON}
        axes = zip(*(part.shape for part in parts), strict=True)
        shape = tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in axes)
        fields[key] = Field(np.result_type(*(part.dtype for part in parts)), shape)
    return fields
