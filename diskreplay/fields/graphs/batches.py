"""PyG batches that can give back their graphs with the rules that each was stored with."""

from collections.abc import Iterable
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch_geometric.data import Batch, Data, Dataset, HeteroData

from diskreplay.common.types import Array
from diskreplay.errors import SchemaError
from diskreplay.fields.graphs import pyg
from diskreplay.fields.graphs.layout import CUSTOM, Leaf, fill
from diskreplay.fields.graphs.stored import Remembering, Rules, graph_class, rules_for
from diskreplay.fields.graphs.unpacking import increments


def _before_each(values: Array) -> torch.Tensor:
    """For each value, the sum of the values before it; and last, the sum of all."""
    sums = np.zeros((len(values) + 1, *values.shape[1:]), values.dtype)
    sums[1:] = values
    return torch.from_numpy(sums).cumsum_(0)


def slices(leaf: Leaf, numbers: Array) -> torch.Tensor:
    """Where each graph's value starts in a batch, and where the last ends."""
    if leaf.kind == "tensor" and leaf.varying:
        return _before_each(numbers[:, leaf.own.start])
    return torch.arange(len(numbers) + 1)


def shifts(leaf: Leaf, numbers: Array) -> torch.Tensor | None:
    """What a batch adds to each graph's value."""
    return None if leaf.inc_dtype is None else _before_each(increments(leaf, numbers))[:-1]


def _assignment(starts: Any, value: Any) -> tuple[Any, Any]:
    """`<key>_batch` and `<key>_ptr`, on the device of the value."""
    if isinstance(starts, dict):
        pairs = {key: _assignment(part, value[key]) for key, part in starts.items()}
        return {k: pair[0] for k, pair in pairs.items()}, {k: pair[1] for k, pair in pairs.items()}
    if isinstance(starts, list):
        batch, ptr = _assignment(dict(enumerate(starts)), value)
        return list(batch.values()), list(ptr.values())
    ptr = starts.to(getattr(value, "device", None), copy=True)
    return torch.repeat_interleave(ptr.diff(), output_size=int(starts[-1])), ptr


class _Joined(Remembering, pyg.LazyBookkeeping):
    """Has the layout and numbers of its graphs in `_source`, unless PyG made it from batches."""

    num_graphs: int

    def follow_batch(self, keys: str | Iterable[str]) -> Self:
        """Add `<key>_batch` and `<key>_ptr` for these attributes, as PyG's loader option does.

        Raises:
            KeyError: No store has one of the attributes.
        """
        for key in [keys] if isinstance(keys, str) else keys:
            found = False
            for store in self.stores:
                known = pyg.slices_of(self, store)
                if key in store and key in known:
                    store[f"{key}_batch"], store[f"{key}_ptr"] = _assignment(known[key], store[key])
                    found = True
            if not found:
                raise KeyError(f"the graphs have no attribute {key!r} to follow")
        return self

    def get_example(self, idx: int) -> Any:
        """One graph, which batches as the original did."""
        idx = range(self.num_graphs)[idx]
        source = vars(self).get("_source")
        custom = bool(source[1][idx, CUSTOM] if source else self.__rules__())
        kind = graph_class(isinstance(self, HeteroData), custom)
        graph = pyg.graph_at(self, idx, kind)
        if source and custom:
            vars(graph)["_rules"] = rules_for(source[0], source[1][idx, None])[0]
        return graph

    def __inc__(self, key: str, value: Any, *args: Any, **more: Any) -> Any:
        # PyG's own rule overlooks graphs with no nodes at the end.
        return self.num_graphs if key == "batch" else super().__inc__(key, value, *args, **more)

    def __reduce__(self) -> tuple[Any, ...]:
        return pyg.blank, (type(self),), vars(self).copy()

    def __rules__(self) -> Rules:
        own = vars(self)
        if "_rules" not in own and "_source" in own:
            layout, numbers = own["_source"]
            custom = numbers[:, CUSTOM].any()
            own["_rules"] = rules_for(layout, numbers, joined=True)[0] if custom else {}
        return super().__rules__()

    def _bookkeeping(self, of_increments: bool) -> dict[Any, Any] | None:
        if "_source" not in vars(self):
            return None
        layout, numbers = vars(self)["_source"]
        made: dict[Any, Any] = {}
        for store in layout.stores:
            own = fill(
                store.attributes, partial(shifts if of_increments else slices, numbers=numbers)
            )
            own.pop("ptr", None)
            made |= own if store.key is None else {store.key: own}
        return made


class _Meta(type(Batch), type(Data)):  # type: ignore[misc]
    pass


class DataBatch(_Joined, Batch, Data, metaclass=_Meta):  # type: ignore[misc]
    """A PyG `Batch` of `Data`."""


class HeteroDataBatch(_Joined, Batch, HeteroData, metaclass=_Meta):  # type: ignore[misc]
    """A PyG `Batch` of `HeteroData`."""


def one_of(graphs: Any, position: int, name: str) -> Any:
    """A graph of a PyG dataset, or of a batch even if its class requires arguments."""
    if isinstance(graphs, _Joined):
        return graphs.get_example(position)
    if isinstance(graphs, Dataset):
        return graphs[position]
    if not isinstance(graphs, Batch) or not pyg.can_separate(graphs):
        raise SchemaError(
            f"extend takes a list of graphs for field {name!r}, a PyG dataset, or a Batch made by "
            f"from_data_list, got {type(graphs).__name__}; to store one row, use add()"
        )
    return pyg.graph_at(graphs, position, type(graphs).__bases__[-1])
