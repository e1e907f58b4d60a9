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
    offsets: Any = offsets_of(batch)
    if not offsets or not isinstance(batch, Batch) or (other := _with_more(batch)) is None:
        return function(batch)
    count, given = len(batch.ids), dict(offsets)
    origins = {int(other.offsets[name][-1]): own for name, own in given.items()}
    before, after = flatten(batch), flatten(result := function(batch))
    offsets, changed = (
        offsets_of(result) or offsets,
        [
            name
            for name, value in after.items()
            if value is not before.get(name) and getattr(value, "shape", ())[:1] == (count,)
        ],
    )
    again = flatten(function(other)) if changed else {}
    for name in changed:
        if name in again and offsets.get(name) is given.get(name):
            if len(again[name]) != count and len(again[name]) in origins:
                offsets[name] = origins[len(again[name])]
            elif name in given:  # It was packed, and now has an entry for each item.
                offsets[name] = packing.like(np.arange(count + 1), given[name])
    return result


def _with_more(batch: Batch) -> Any:
    """If a packed field's length is in doubt: the batch with its longest item for an empty one."""
    positions = np.arange(len(batch.ids))
    for name, edges in batch.offsets.items():
        if getattr(batch.get(name), "shape", ())[:1] == positions.shape:
            lengths = np.diff(as_array(edges, name))
            if lengths.max(initial=0) > 1:
                positions[lengths.argmin()] = lengths.argmax()
                try:
                    return batch[positions]
                except SchemaError:  # Then what the function makes of it cannot be cut either.
                    break
    return None
