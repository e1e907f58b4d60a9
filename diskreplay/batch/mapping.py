"""Calls a function of `map`, and finds out which of the fields that it gives are packed."""

from collections.abc import Callable
from typing import Any

import numpy as np

from diskreplay.batch import Batch, offsets_of, packing
from diskreplay.errors import SchemaError
from diskreplay.fields.numbers import as_array
from diskreplay.fields.tree import flatten


def mapped(function: Callable[[Any], Any], batch: Any) -> Any:
    """`function(batch)`, with the `offsets` that cutting it would otherwise get wrong.

    An array's length tells whether it is packed, unless a packed field happens to have as many
    entries as there are items. The function is then also run on a batch in which it has more.
    """
    if not isinstance(batch, Batch) or (other := _with_more(batch)) is None:
        return function(batch)
    count, given, before = len(batch.ids), dict(batch.offsets), flatten(batch)
    result = function(batch)
    in_doubt = [
        name
        for name, value in flatten(result).items()
        if value is not before.get(name) and getattr(value, "shape", ())[:1] == (count,)
    ]
    if not in_doubt:
        return result
    # A mix keeps the batch's own offsets for a plain dict.
    offsets: Any = offsets_of(result) or batch.offsets
    by_total = {int(other.offsets[name][-1]): offsets[name] for name in given if name in offsets}
    again = flatten(function(other))
    for name in in_doubt:
        if name in again and offsets.get(name) is given.get(name):  # The function set none.
            if (size := len(again[name])) != count and size in by_total:
                offsets[name] = by_total[size]
            elif name in given:  # It was packed, and now has an entry for each item.
                offsets[name] = packing.like(np.arange(count + 1), given[name])
    return result


def _with_more(batch: Batch) -> Any:
    """If a packed field's length is in doubt: the batch with its longest item for an empty one."""
    for name, edges in offsets_of(batch).items():
        if getattr(batch.get(name), "shape", ())[:1] == (len(edges) - 1,):
            positions, lengths = np.arange(len(edges) - 1), np.diff(as_array(edges, name))
            if lengths.max(initial=0) > 1:
                positions[lengths.argmin()] = lengths.argmax()
                try:
                    return batch[positions]
                except SchemaError:  # Then what the function makes of it cannot be cut either.
                    break
    return None
