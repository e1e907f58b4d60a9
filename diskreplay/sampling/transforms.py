"""The functions of `map`, applied to the batches of one store or of a mix."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from diskreplay.batch import Batch, interleave, new_batch
from diskreplay.errors import SchemaError
from diskreplay.fields.numbers import as_array
from diskreplay.fields.tree import flatten

Functions = tuple[Callable[[Any], Any], ...]


def apply(functions: Functions, batch: Any) -> Any:
    for function in functions:
        if (batch := function(batch)) is None:
            raise TypeError(f"map's function must return the batch, and {function!r} gave None")
    return batch


class Transforms:
    """Each view of a mix has its own functions. Last ones that all share get the whole batch."""

    def __init__(self, functions: Sequence[Functions]) -> None:
        self._shared: Functions = ()
        while all(own and own[-1] == functions[0][-1] for own in functions):
            self._shared = (functions[0][-1], *self._shared)
            functions = [own[:-1] for own in functions]
        self._own = functions if any(functions) else []
        self._groups = np.array([self._own.index(own) for own in self._own], np.int64)

    def __call__(self, batch: Batch) -> Any:
        return apply(self._shared, self._apart(batch) if self._own and len(batch.ids) else batch)

    def _apart(self, batch: Batch) -> Batch:
        groups = self._groups[as_array(batch.source, "source")]
        places = {group: np.flatnonzero(groups == group) for group in np.unique(groups).tolist()}
        parts = [_mapped(self._own[group], batch[own]) for group, own in places.items()]
        first, *others = map(_forms, parts)
        for other in others:
            if odd := [name for name in first | other if first.get(name) != other.get(name)]:
                raise SchemaError(f"the views cannot be mixed: after map they disagree on {odd}")
        return interleave(parts, list(places.values()))


def _mapped(functions: Functions, batch: Batch) -> Batch:
    fields = apply(functions, batch.copy())
    if not isinstance(fields, Mapping):
        raise SchemaError(
            f"a view that is mixed after map must give a mapping, not a {type(fields).__name__}"
        )
    mapped = new_batch(fields)
    vars(mapped).update(vars(batch) | (vars(fields) if isinstance(fields, Batch) else {}))
    return mapped


def _forms(batch: Batch) -> dict[str, object]:
    return {
        name: (value.dtype, value.shape[1:]) if hasattr(value, "dtype") else type(value)
        for name, value in flatten(batch).items()
    }
