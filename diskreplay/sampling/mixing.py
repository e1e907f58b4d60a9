"""What a mix works out from its views: which are read together, and their shares of a sample."""

from collections.abc import Container, Sequence
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from diskreplay.common.types import Array
from diskreplay.errors import SchemaError
from diskreplay.sampling.items import ItemSchema, check_agreement
from diskreplay.sampling.ops import Ops
from diskreplay.sampling.returns import Returns


class Member(NamedTuple):
    """A view's place in one of the mixes that hold it."""

    position: int
    weight: float | None
    maps: int
    """How many functions it had when it was mixed."""


def groups_of(
    items: Sequence[ItemSchema | None], mapped: Sequence[bool], own: Container[int] = ()
) -> Array:
    """A number for each view, from 0. Views that have the same can be read in one gather.

    Args:
        mapped: Whether each had any function when it was last mixed.
        own: The views that had one before they were in any mix.

    Raises:
        SchemaError: Two views that have no map would give items of different forms.
    """
    groups, firsts = np.zeros(len(items), np.int64), list[ItemSchema]()
    known = [(source, item) for source, item in enumerate(items) if item]
    plain = [(source, item) for source, item in known if not mapped[source]]
    for source, item in plain[1:]:
        _check_alike(plain[0][1], _at_offsets_of(plain[0][1], item), plain[0][0], source)
    # A group's batch is nested like its first store's, and a view's function expects its own.
    for source, item in sorted(known, key=lambda pair: pair[0] in own):
        fitting = (
            number
            for number, first in enumerate(firsts)
            if (first.tree == item.tree or source not in own) and _are_alike(first, item)
        )
        groups[source] = next(fitting, len(firsts))
        if groups[source] == len(firsts):
            firsts.append(item)
    return groups


def _check_alike(first: ItemSchema, other: ItemSchema, index: int, other_index: int) -> None:
    check_agreement(first, other, index, other_index)
    if first.spec.gamma is not None and max(i.schema.endings.count for i in (first, other)) > 1:
        Returns(Ops([first, other]))  # Only it knows whether the agents' end flags must agree.


def _are_alike(first: ItemSchema, other: ItemSchema) -> bool:
    try:
        _check_alike(first, other, 0, 0)
    except SchemaError:
        return False
    return True


def _at_offsets_of(first: ItemSchema, item: ItemSchema) -> ItemSchema:
    """The item with the other's windows if they are as long, since their batches are then alike."""
    one, other = ({n: len(s.offsets) for n, s in own.spec.windows} for own in (first, item))
    if one != other or first.spec.windows == item.spec.windows:
        return item
    alike = copy(item)
    alike.spec = replace(item.spec, windows=first.spec.windows)
    alike.outputs = {
        name: output._replace(steps=first.outputs.get(name, output).steps)
        for name, output in item.outputs.items()
    }
    return alike


class Shares:
    """Each store's share of a sample, where mixes hold mixes.

    A mix divides its own share among its views that have items: by their weights, or else by size.
    """

    def __init__(self, places: Sequence[Sequence[Member]]) -> None:
        self._levels = []
        paths = [tuple(member.position for member in own) for own in places]
        for depth in range(max(map(len, paths))):
            # A store that lies less deep stands here as a mix of itself alone.
            mixes, views = (_numbered([path[:end] for path in paths]) for end in (depth, depth + 1))
            weights = [own[depth].weight if depth < len(own) else 1 for own in places]
            self._levels.append((mixes, views, np.array(weights, np.float64)))
        self._is_drawn = np.all([weights != 0 for _, _, weights in self._levels], axis=0)
        self._known = b"", np.zeros(0)

    def of(self, totals: Array) -> Array:
        """`totals` has each store's number of items, or the sum of their priorities."""
        key, shares = self._known
        if key != totals.tobytes():
            shares = np.ones(len(totals))
            for mixes, views, weights in self._levels:
                sizes = np.bincount(views, totals * self._is_drawn)[views]
                claims = np.where(np.isnan(weights), sizes, weights * (sizes > 0))
                whole = np.bincount(mixes, claims / np.bincount(views)[views])[mixes]
                shares *= claims / np.where(whole, whole, 1)
            self._known = totals.tobytes(), shares
        return shares


def _numbered(keys: Sequence[object]) -> Array:
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])
