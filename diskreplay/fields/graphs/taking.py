"""Takes graphs or an attribute out of a batch, with the values and the device it has now."""

import math
from functools import partial, reduce
from operator import getitem
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Batch, Data, Dataset, HeteroData

from diskreplay._native.gather import allocate_plain
from diskreplay._native.values import ranges
from diskreplay.common.types import Array
from diskreplay.errors import SchemaError
from diskreplay.fields.graphs import pyg
from diskreplay.fields.graphs.building import count_nodes, new_batch, spread, stores_of
from diskreplay.fields.graphs.layout import GraphLayout, Leaf, Storage, fill
from diskreplay.fields.graphs.subclasses import DataBatch, HeteroDataBatch
from diskreplay.fields.numbers import as_array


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
            raise _changed(leaf.label)
        if not is_tensor:
            return [value[position] for position in self._positions]
        if run := self._run:
            start, stop = edges.item(run.start), edges.item(run.stop)
            value = value.narrow(leaf.axis, start, stop - start).clone()
        else:
            index = torch.from_numpy(ranges(edges, self._positions))
            value = value.index_select(leaf.axis, index.to(value.device))
        if not np.count_nonzero(sums := self._edges[leaf.inc]) or not value.numel():
            return value
        if joined and run and leaf.is_usual_index:  # All its graphs move by the same step.
            step, stop = (sums[:, at].reshape(leaf.inc_shape) for at in (run.start, run.stop))
            if _links_nodes(leaf.key):
                _check_within(leaf, value, step, stop)
            return value.sub_(torch.from_numpy(step).to(value.device)) if run.start else value
        steps = leaf.shifts(self._all)[self._positions]
        if _links_nodes(leaf.key):
            bounds = steps, steps + leaf.increments(self.numbers)
            _check_within(leaf, value, *(spread(leaf, own, self.numbers, value) for own in bounds))
        steps -= leaf.shifts(self.numbers) if joined else 0
        return value - spread(leaf, steps, self.numbers, value).to(value) if steps.any() else value

    def added_since(self, store: Storage, name: str, value: Any) -> Any:
        """An attribute that was not stored. Its size, and then its name, says what it is of."""
        if not (isinstance(value, list) or getattr(value, "ndim", 0) > 0):
            return value
        choices = {"": np.arange(len(self._all) + 1)}
        if store.counted:
            choices["node"] = self._edges[store.nodes]
        if isinstance(index := store.attributes.get("edge_index"), Leaf) and index.varying:
            choices["edge"] = self._edges[index.own.start]
        fitting = {part: edges for part, edges in choices.items() if edges[-1] == len(value)}
        hint = "node" if name in ("x", "pos") else name  # PyG counts nodes by those.
        found = [fitting[part] for part in fitting if part and part in hint] or [*fitting.values()]
        if not found or "index" in name or not all(np.array_equal(found[0], own) for own in found):
            raise _changed(name)
        taken = ranges(found[0], self._positions)
        return [value[n] for n in taken] if isinstance(value, list) else value[taken]


def _changed(name: str) -> SchemaError:
    return SchemaError(
        f"{name!r} was added or has changed its size since the graphs were read, so nothing tells "
        "which graph has which part. Have 'node' or 'edge' in a new attribute's name; or change "
        "each of to_data_list(), and use Batch.from_data_list"
    )


def _links_nodes(name: str) -> bool:
    """PyG shifts anything named like an index, which need not be one of nodes."""
    return "edge_index" in name or name == "face"


def _check_within(leaf: Leaf, links: torch.Tensor, low: Any, high: Any) -> None:
    nodes = as_array(links, leaf.label)
    if np.count_nonzero((nodes < np.asarray(low)) | (nodes >= np.asarray(high))):
        raise _moved(leaf.label)


def _moved(name: str, fault: str = "are not among their own graph's nodes") -> SchemaError:
    return SchemaError(
        f"{name!r} has entries that {fault}, so the batch cannot be cut. If a map moves them, "
        "change each of to_data_list(), and use Batch.from_data_list"
    )


def _check_order(attributes: dict[str, Any]) -> None:
    if isinstance(graphs := attributes.get("batch"), torch.Tensor) and graphs.ndim == 1:
        graphs = as_array(graphs, "batch")
        if np.count_nonzero(graphs[1:] < graphs[:-1]):
            raise _moved("batch", "are not in the order of their graphs")


def separate(batch: Any) -> list[Any]:
    """As `to_data_list`, which cuts by the batch's first sizes, whatever a map has done since."""
    if isinstance(batch, DataBatch | HeteroDataBatch):
        graphs = batch.to_data_list()
    else:  # The graphs' own class may require arguments.
        graphs = [pyg.graph_at(batch, n, type(batch).__bases__[-1]) for n in range(len(batch))]
    each = list(map(_attributes, graphs))
    for key, attributes in _attributes(batch).items():
        _check_order(attributes)
        for name, value in attributes.items():
            if isinstance(value, torch.Tensor) and not name.endswith(("batch", "ptr")):
                parts = [own.get(key, {}).get(name, ()) for own in each]
                if sum(math.prod(np.shape(part)) for part in parts) != value.numel():
                    if len(graphs) != 1:
                        raise _changed(name)
                    (graphs[0] if key is None else graphs[0][key])[name] = value
                # Any move across graphs gives some graph an edge of an earlier one.
                elif _links_nodes(name) and any((part < 0).any() for part in parts):
                    raise _moved(name)
    return list(graphs)


def listed(graphs: Any, name: str) -> Any:
    """The graphs of a PyG dataset or batch. Any other value stays as it is."""
    if not isinstance(graphs, Data | HeteroData):
        return list(graphs) if isinstance(graphs, Dataset) else graphs
    if not isinstance(graphs, Batch) or not ("_source" in vars(graphs) or pyg.can_separate(graphs)):
        raise SchemaError(
            f"extend takes a list of graphs for field {name!r}, a PyG dataset, or a Batch made by "
            f"from_data_list, got {type(graphs).__name__}; to store one row, use add()"
        )
    return separate(graphs)


def take(batch: Any, positions: Array) -> Any:
    """A batch of the graphs at these positions."""
    if "_source" not in vars(batch):
        graphs = separate(batch)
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
        for name, value in source.items():
            if name not in kept and name not in (*made, "num_nodes"):
                attributes[name] = taken.added_since(store, name, value)
        if store.counted:
            _check_order(source)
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
