"""Gymnasium spaces in Minari's JSON form, handled without Gymnasium."""

from collections.abc import Iterator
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
    for box, bound in bounds(space):
        if len(values := np.unique(box[bound])) == 1:
            box[bound] = values.item()
    return space


def bounds(space: Space) -> list[tuple[Space, str]]:
    """Each Box in a space, with the key of each of its bounds."""
    boxes = (leaf for _, leaf in leaves(space, "") if leaf["type"] == "Box")
    return [(box, bound) for box in boxes for bound in ("low", "high")]


def shape_of(leaf: Space) -> tuple[int, ...]:
    """The shape of one value of an innermost space."""
    if leaf["type"] == "MultiDiscrete":
        return np.shape(leaf["nvec"])
    if leaf["type"] == "MultiBinary":
        return tuple(np.atleast_1d(leaf["n"]).tolist())
    if leaf["type"] not in ("Box", "Discrete", "Text"):
        raise ValueError(f"Minari has no {leaf['type']} space")
    return tuple(leaf.get("shape", ()))
