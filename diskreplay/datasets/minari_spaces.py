"""Gymnasium spaces in Minari's JSON form, handled without Gymnasium."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

Space = dict[str, Any]


def leaves(space: Space, name: str) -> Iterator[tuple[str, Space]]:
    """Each innermost space, with the name of its dataset."""
    if space["type"] == "Dict":
        for key, subspace in space["subspaces"].items():
            yield from leaves(subspace, f"{name}/{key}")
    elif space["type"] == "Tuple":
        for index, subspace in enumerate(space["subspaces"]):
            yield from leaves(subspace, f"{name}/_index_{index}")
    else:
        yield name, space


def compact(space: Space) -> Space:
    """Make each uniform bound one number, in place: an image's bounds would not fit in `attrs`."""
    for _, leaf in leaves(space, ""):
        if leaf["type"] == "Box":
            for bound in ("low", "high"):
                values = np.unique(leaf[bound])
                if len(values) == 1:
                    leaf[bound] = values.item()
    return space


def expanded(space: Space) -> Space:
    """The reverse of `compact`."""
    for _, leaf in leaves(space, ""):
        if leaf["type"] == "Box":
            for bound in ("low", "high"):
                leaf[bound] = np.broadcast_to(leaf[bound], leaf["shape"]).tolist()
    return space


def shape_of(leaf: Space) -> tuple[int, ...]:
    """The shape of one value of an innermost space."""
    if leaf["type"] == "MultiDiscrete":
        return np.shape(leaf["nvec"])
    if leaf["type"] == "MultiBinary":
        return tuple(np.atleast_1d(leaf["n"]).tolist())
    if leaf["type"] not in ("Box", "Discrete", "Text"):
        raise ValueError(f"Minari has no {leaf['type']} space")
    return tuple(leaf.get("shape", ()))


def widest_box(dtype: np.dtype[Any], shape: tuple[int, ...]) -> Space:
    """The space of every value that has this dtype and shape."""
    low: float
    high: float
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    else:
        low, high = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    return {"type": "Box", "dtype": dtype.name, "shape": list(shape), "low": low, "high": high}


def composed(nested: Any) -> Space:
    """One space from dicts and tuples whose leaves have a `space()`."""
    if isinstance(nested, tuple):
        return {"type": "Tuple", "subspaces": [composed(item) for item in nested]}
    if isinstance(nested, Mapping):
        return {"type": "Dict", "subspaces": {key: composed(v) for key, v in nested.items()}}
    space: Space = nested.space()
    return space
