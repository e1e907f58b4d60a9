"""Takes graphs or an attribute out of a batch, with the values and the device it has now."""

from functools import partial, reduce
from operator import getitem
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Batch

from diskreplay._native.gather import allocate_plain
from diskreplay._native.values import ranges
from diskreplay.common.types import Array
from diskreplay.errors import SchemaError
from diskreplay.fields.graphs import pyg
from diskreplay.fields.graphs.building import added, count_nodes, new_batch, spread, stores_of
from diskreplay.fields.graphs.layout import GraphLayout, Leaf, fill
from diskreplay.fields.graphs.unpacking import kernel_shifts


class _Taken:
    """Some graphs of a batch that a view made."""

    def __init__(self, batch: Any, positions: Array) -> None:
        self.layout: GraphLayout
        self.layout, self._all = vars(batch)["_source"]
        self._positions, self.numbers = positions, self._all[positions]
        listed = positions.tolist()
        run = range(listed[0], listed[-1] + 1) if listed else None
        self._run = run if run and list(run) == listed else None
        self._edges = np.zeros((self.layout.width, len(self._all) + 1), np.int64)
        self._all.T.cumsum(axis=1, out=self._edges[:, 1:])

    def value(self, attributes: Any, leaf: Leaf, joined: bool = True) -> Any:
        """Without `joined`, indices count within their own graphs."""
        value = reduce(getitem, leaf.path, attributes)
        varies = leaf.kind == "tensor" and leaf.varying
        edges = self._edges[leaf.own.start] if varies else np.arange(len(self._all) + 1)
        is_tensor = leaf.inc_dtype is not None
        sizes = getattr(value, "shape", ())[leaf.axis :] if is_tensor else (len(value or ()),)
        if sizes[:1] != (edges[-1],):
            raise SchemaError(
                f"{leaf.label!r} has changed its size since the graphs were read, so nothing tells "
                "which graph has which part; make the new ones with Batch.from_data_list"
            )
        if not is_tensor:
            return [value[position] for position in self._positions]
        if run := self._run:
            start, stop = edges.item(run.start), edges.item(run.stop)
            value = value.narrow(leaf.axis, start, stop - start).clone()
        else:
            index = torch.from_numpy(ranges(edges, self._positions))
            value = value.index_select(leaf.axis, index.to(value.device))
        if not np.count_nonzero(sums := self._edges[leaf.inc]):
            return value
        if joined and run and kernel_shifts(leaf):  # All its graphs move by the same step.
            step = sums[:, run.start].reshape(leaf.inc_shape)
            return value - torch.from_numpy(step).to(value) if run.start else value
        steps = added(leaf, self._all)[self._positions]
        steps -= added(leaf, self.numbers) if joined else 0
        return value - spread(leaf, steps, self.numbers, value).to(value) if steps.any() else value


def take(batch: Any, positions: Array) -> Any:
    """A batch of the graphs at these positions. As in PyG, it lacks attributes added since."""
    if "_source" not in vars(batch):
        graphs = batch.to_data_list()
        return Batch.from_data_list([graphs[p] for p in positions]) if len(positions) else Batch()
    taken = _Taken(batch, positions)
    result, sources = new_batch(taken.layout, taken.numbers), _attributes(batch)
    for store, target in stores_of(taken.layout, result):
        if (source := sources.get(store.key)) is None:
            continue
        made = ("ptr", "batch") if store.counted else ("ptr",)
        kept = {k: node for k, node in store.attributes.items() if k in source and k not in made}
        attributes = pyg.attributes_of(target)
        attributes.update(fill(kept, partial(taken.value, source)))
        if store.counted:
            count_nodes(taken.numbers, store.nodes, target, allocate_plain)
            if (ptr := source.get("ptr")) is not None and not ptr.is_cpu:
                attributes.update({name: attributes[name].to(ptr.device) for name in made})
    return result


def attribute(batch: Any, positions: Array, label: str) -> Any:
    """The numbers of one attribute in these graphs, with the axis that varies first."""
    if "_source" not in vars(batch):
        raise SchemaError("map must change the batch of graphs that it is given, not make another")
    taken, sources = _Taken(batch, positions), _attributes(batch)
    kept = (leaf for leaf in taken.layout.leaves if leaf.path[0] in sources.get(leaf.store, ()))
    leaves = {leaf.label: leaf for leaf in kept if leaf.kind != "json"}
    if not (leaf := leaves.get(label)):
        raise SchemaError(
            f"a graph is not real numbers; add a dot and one of its attributes {list(leaves)} to "
            "its name, as in 'obs.x'. sizes() counts its nodes"
        )
    value = taken.value(sources[leaf.store], leaf, joined=False)
    if leaf.kind == "array":
        return np.concatenate([np.zeros(0, leaf.dtype), *map(np.ravel, value)])
    return value.double() if leaf.kind == "number" else value.movedim(leaf.axis, 0)


def _attributes(batch: Any) -> dict[Any, dict[str, Any]]:
    return {pyg.key_of(store): pyg.attributes_of(store) for store in batch.stores}
