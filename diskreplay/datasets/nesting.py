"""Nested values and the flat names they have in files.

A tuple's items are `_index_0`, `_index_1`, ... as in Minari, so they come back as a tuple.
"""

from collections.abc import Mapping
from typing import Any

from diskreplay.common.advice import option
from diskreplay.errors import DatasetError


def nest(leaves: Mapping[str, Any]) -> dict[str, Any]:
    """Values by their flat names, as nested dicts and tuples."""
    groups: dict[str, dict[str, Any]] = {}
    for name, leaf in leaves.items():
        head, _, rest = name.partition("/")
        groups.setdefault(head, {})[rest] = leaf
    return {head: _node(head, group) for head, group in groups.items()}


def _node(name: str, group: dict[str, Any]) -> Any:
    if "" in group:
        if len(group) > 1:
            raise DatasetError(
                f"{name!r} is both an array and a group; leave one out with {option('skip')}"
            )
        return group[""]
    children = nest(group)
    items = [f"_index_{index}" for index in range(len(children))]
    return tuple(children[item] for item in items) if children.keys() == set(items) else children
