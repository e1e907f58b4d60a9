"""Serves torch's and PyG's own loaders, which ask for a list of items and then collate it."""

from collections import UserList
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import torch

from diskreplay.batch import Batch, as_item, unbatch
from diskreplay.errors import SchemaError
from diskreplay.fields.numbers import as_tensor
from diskreplay.fields.tree import flatten
from diskreplay.loader.torch_internals import collate, default_collate_fn_map


class _First(dict[str, Any]):
    """The first item, by whose type `default_collate` chooses how to collate."""


class _Uncut:
    """Stands for the first item of a batch that cannot be cut, which is still collated whole."""

    def __init__(self, error: SchemaError) -> None:
        self._error = error

    def __getitem__(self, key: Any) -> NoReturn:
        raise self._error


class Items(UserList[Any]):
    """A list of items that is made only if it is looked into, since it is a batch already."""

    def __init__(self, items: Iterable[Any] | None = None, batch: Batch | None = None) -> None:
        self.batch = batch
        self._first: _First | None = None
        self._given: dict[str, Any] = {}
        if batch is None:
            super().__init__(items)

    @cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        batch, self.batch = self.batch, None
        assert batch is not None
        items = unbatch(batch, len(batch.ids))
        return items if self._first is None else [self._first, *items[1:]]

    def __len__(self) -> int:
        return len(self.data if self.batch is None else self.batch.ids)

    def __iter__(self) -> Any:
        return iter(self.data)

    def __getitem__(self, index: Any) -> Any:
        if self.batch is None or not (isinstance(index, int) and index == 0 < len(self)):
            return super().__getitem__(index)
        if self._first is None:
            try:
                self._first = _First(unbatch(self.batch[:1], 1)[0])
            except SchemaError as error:
                return _Uncut(error)
            self._given = flatten(self._first)
        return self._first

    def untouched(self) -> Batch | None:
        """The batch, unless a `collate_fn` may have changed an item."""
        now = flatten(self._first or {})
        same = now.keys() == self._given.keys() and all(now[n] is self._given[n] for n in now)
        return self.batch if same else None


def items_of(batch: Any, count: int) -> Any:
    """The items of a batch, or of what `map` made of one."""
    if isinstance(batch, Batch) and "ids" in vars(batch):
        values = flatten(as_item(batch)).values()
        if all(isinstance(value, np.ndarray | torch.Tensor) for value in values):
            return Items(batch=batch)
    return unbatch(batch, count)


def _collated(value: Any) -> Any:
    """What `default_collate` would make of a value's items."""
    if isinstance(value, dict):
        return {key: _collated(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return [_collated(part) for part in value]
    return as_tensor(value) if isinstance(value, np.ndarray) else value


def _collate(items: Any, *, collate_fn_map: Any = None) -> Any:
    if isinstance(items, Items) and (batch := items.untouched()) is not None:
        return _collated(as_item(batch))
    return collate([dict(item) for item in items], collate_fn_map=collate_fn_map)


default_collate_fn_map[_First] = default_collate_fn_map[_Uncut] = _collate
