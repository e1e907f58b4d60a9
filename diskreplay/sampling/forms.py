"""What the views of a mix must agree on after their maps: the form of each value."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from diskreplay.errors import SchemaError
from diskreplay.fields.inference import is_graph
from diskreplay.fields.numbers import is_tensor


class ArrayForm(NamedTuple):
    """Any other value's form is a description of it."""

    dtype: Any
    device: Any
    packed: bool
    shape: tuple[int, ...]
    """Without the first axis."""

    def anywhere(self) -> "ArrayForm":
        """The same for an array and for the tensor that a loader makes of it."""
        return self._replace(dtype=str(self.dtype).removeprefix("torch."), device=None)

    def __str__(self) -> str:
        shape = ", ".join(["packed" if self.packed else "B", *map(str, self.shape)])
        return f"{self.dtype} [{shape}]" + (f" on {self.device}" if self.device else "")


class Constant(str):
    """The form of one value for the whole batch, which may change from batch to batch."""


class Opaque(str):
    """That of an object that cannot be taken apart, and so cannot be joined."""


def form_of(value: Any, packed: bool = False, has_steps: bool = False) -> object:
    if isinstance(value, np.ndarray) and value.ndim:
        dtype = "text" if value.dtype.kind == "U" else value.dtype  # Its width follows the values.
        return ArrayForm(dtype, None, packed, value.shape[1:])
    if is_tensor(value) and value.ndim:
        return ArrayForm(value.dtype, value.device, packed, value.shape[1:])
    if isinstance(value, list):
        return "a list"
    if is_graph(value):
        kind = "a series of graphs" if has_steps else "a graph"
        return f"{kind} of {sorted(_graph_tensors(value))}"
    if isinstance(value, np.ndarray | np.generic) or is_tensor(value):
        value = value.item()
    if value is None or isinstance(value, str | bytes | int | float | complex):
        return Constant(f"the one value {value!r} for the whole batch")
    return Opaque(f"a {type(value).__name__}")


def _graph_tensors(graph: Any) -> Iterator[str]:
    """The form of each tensor in a batch of graphs."""
    kinds = [*getattr(graph, "node_types", ()), *getattr(graph, "edge_types", ())]
    for kind, store in [("", graph.stores[0]), *((f"{k} ", graph[k]) for k in kinds)]:
        for key, value in store.items():
            if is_tensor(value) and not key.endswith(("batch", "ptr")):
                shape = list(value.shape)
                del shape[graph.__cat_dim__(key, value, store) or 0]
                yield f"{kind}{key}: {value.dtype} {shape}"


class Forms(NamedTuple):
    """Those of what one view gave, by flat name."""

    view: int
    fields: Mapping[str, object]
    padded: bool
    """Whether its shapes may follow from the batch's longest episode or ragged value."""

    def check(self, other: "Forms", *, same_batch: bool) -> None:
        """Raise unless they agree.

        From one batch to the next, padding and constants may change, and so may the device.
        """
        if self.fields == other.fields:
            return
        one, other = sorted((self, other), key=lambda forms: forms.view)

        def agree(first: object, second: object) -> bool:
            if same_batch or type(first) is not type(second):
                return first == second
            if not (isinstance(first, ArrayForm) and isinstance(second, ArrayForm)):
                return isinstance(first, Constant) or first == second
            if one.padded and other.padded and len(first.shape) == len(second.shape):
                first = first._replace(shape=second.shape)
            return first.anywhere() == second.anywhere()

        names = {**one.fields, **other.fields}
        if odd := [n for n in names if not agree(one.fields.get(n), other.fields.get(n))]:
            first, second = (f"{own.fields.get(odd[0], 'missing')!s:.400}" for own in (one, other))
            raise SchemaError(
                f"views {one.view} and {other.view} cannot be mixed: after map they disagree on "
                f"{odd}, since {odd[0]!r} is {first} in view {one.view}, and {second} in view "
                f"{other.view}"
            )
