"""Finds the tensors in what a user gives, and fetches those on a device with one wait."""

from collections.abc import Iterable, Mapping
from copy import copy
from functools import partial
from typing import Any

import numpy as np

from diskreplay.batch import Batch
from diskreplay.batch.transfers import Change, all_at_once, download
from diskreplay.batch.unpadding import Episode
from diskreplay.fields.inference import is_graph
from diskreplay.fields.numbers import as_tensor, is_tensor

_ON_HOST = frozenset({np.ndarray, int, float, bool, str, range, type(None)})


def map_nested(value: Any, change: Change, *, arrays: bool = False) -> Any:
    """A copy of any nested value with each tensor changed.

    With `arrays`, so is each array of numbers, and whatever moves itself, as a `TensorDict` does.
    """
    if is_tensor(value):
        return change(value)
    if arrays and isinstance(value, np.ndarray) and value.dtype.kind not in "OSU":
        return change(as_tensor(np.asarray(value, order="C")))
    if is_graph(value):
        return value.__copy__().apply(change)
    if arrays and callable(getattr(type(value), "to", None)) and not isinstance(value, dict):
        return change(value)
    walk = partial(map_nested, change=change, arrays=arrays)
    if isinstance(value, Batch | Episode):
        own = value.copy() if isinstance(value, Batch) else copy(value)
        dict.update(own, walk(dict(value)))
        vars(own).update(walk(vars(value)))
        return own
    if isinstance(value, Mapping):
        return {key: walk(part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(map(walk, value))
    return value


def on_device(values: Iterable[Any]) -> bool:
    """Whether any holds a tensor that is not on the host. A list is judged by its first item."""
    for value in values:  # Every `extend` pays for this loop, so it makes few calls.
        if type(value) in _ON_HOST:
            continue
        if isinstance(value, dict):
            found = value and on_device(value.values())
        elif is_tensor(value):
            found = not value.is_cpu
        elif isinstance(value, tuple | list):
            found = on_device(value[:1] if isinstance(value, list) else value)
        else:
            found = is_graph(value) and any(on_device(own.values()) for own in value.stores)
        if found:
            return True
    return False


def fetched(*values: Any) -> tuple[Any, ...]:
    """The values, with their tensors on the host.

    If that fails, as on a full device, they are left for `as_array` to fetch or to refuse.
    """
    try:
        return tuple(all_at_once(map_nested, values, download)) if on_device(values) else values
    except RuntimeError:
        return values
