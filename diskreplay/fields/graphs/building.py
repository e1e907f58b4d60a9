"""Makes PyG objects of unpacked graphs: one by one, or one batch with no object for each."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from diskreplay._native.graphs import assign
from diskreplay.common.types import Array
from diskreplay.fields.codec import Allocate
from diskreplay.fields.graphs import pyg
from diskreplay.fields.graphs.layout import (
    CUSTOM,
    NUMBER_TYPES,
    GraphLayout,
    Leaf,
    Storage,
    fill,
)
from diskreplay.fields.graphs.subclasses import DataBatch, HeteroDataBatch, graph_class, rules_for
from diskreplay.fields.graphs.unpacking import Unpacked
from diskreplay.fields.numbers import as_array, as_tensor

_FLOAT = NUMBER_TYPES.index(float)


def stores_of(layout: GraphLayout, graph: Any) -> Iterator[tuple[Storage, Any]]:
    """Each store, and its counterpart in an empty graph."""
    for store in layout.stores:
        if store.key is None:
            yield store, graph.stores[0]
        elif isinstance(store.key, str):
            yield store, graph.get_node_store(store.key)
        else:
            yield store, graph.get_edge_store(*store.key)


def _each(unpacked: Unpacked, leaf: Leaf) -> list[Any]:
    values = unpacked.each(leaf)
    return list(map(as_tensor, values)) if leaf.kind == "tensor" else values


def build_graphs(unpacked: Unpacked) -> list[Any]:
    layout, graphs = unpacked.layout, []
    columns = [_each(unpacked, leaf) for leaf in layout.leaves]
    rules = rules_for(layout, unpacked.numbers) if unpacked.highest[CUSTOM] else []
    for at, numbers in enumerate(unpacked.numbers.tolist()):
        graphs.append(graph := pyg.blank(graph_class(layout.hetero, numbers[CUSTOM])))
        for store, target in stores_of(layout, graph):
            attributes = pyg.attributes_of(target)
            attributes.update(fill(store.attributes, lambda leaf: columns[leaf.index][at]))  # noqa: B023
            if store.counted and numbers[store.nodes + 1]:
                attributes["num_nodes"] = numbers[store.nodes]
        if numbers[CUSTOM]:
            vars(graph)["_rules"] = rules[at]
    return graphs


def _numbers(unpacked: Unpacked, leaf: Leaf) -> torch.Tensor:
    """A number attribute of all graphs, in the dtype that `torch.tensor` would give the list."""
    kinds, stored = unpacked.numbers[:, leaf.own].T
    widest = unpacked.highest[leaf.own.start]
    if widest >= _FLOAT:
        stored = np.where(kinds >= _FLOAT, stored.view(np.float64), stored)
    dtype = (torch.bool, torch.int64, torch.get_default_dtype(), torch.float64)[widest]
    return _empty(unpacked, stored.shape, dtype).copy_(torch.from_numpy(stored))


def _empty(unpacked: Unpacked, shape: Any, dtype: torch.dtype) -> torch.Tensor:
    return as_tensor(unpacked.reading.empty(shape, str(dtype).removeprefix("torch.")))  # type: ignore[no-any-return]


def spread(leaf: Leaf, steps: Array, numbers: Array, value: torch.Tensor) -> torch.Tensor:
    """A step for each graph, to add to their joined `value`, in the dtype of PyG's sum."""
    dtype = torch.result_type(value, as_tensor(steps[0, ...]))
    steps = steps.reshape(len(steps), *[1] * (value.ndim - len(leaf.inc_shape)), *leaf.inc_shape)
    steps = steps.swapaxes(0, leaf.axis + 1)[0]
    return as_tensor(steps.repeat(leaf.lengths(numbers), leaf.axis)).to(dtype)  # type: ignore[no-any-return]


def _joined(unpacked: Unpacked, leaf: Leaf) -> Any:
    """The compiled loop has shifted a usual index. Any other is shifted here, as by PyG."""
    if leaf.inc_dtype is None:
        return unpacked.each(leaf)
    numbers = unpacked.numbers
    value = as_tensor(unpacked.tensor(leaf)) if leaf.kind == "tensor" else _numbers(unpacked, leaf)
    if leaf.is_usual_index or not (leaf.inc_shape or unpacked.highest[leaf.inc.start]):
        return value
    if not len(numbers) or not ((shifts := leaf.shifts(numbers)).any() or leaf.inc_shape):
        return value
    unpacked.reading.guard(value.shape[leaf.axis] * 8)
    steps = spread(leaf, shifts, numbers, value)
    if steps.dtype != value.dtype:
        value = _empty(unpacked, value.shape, steps.dtype).copy_(value)
    target = as_array(value, leaf.label)
    target += as_array(steps, leaf.label)  # Torch cannot add the wider unsigned integers.
    return value


def count_nodes(numbers: Array, place: int, target: Any, allocate: Allocate) -> None:
    """Give a batch's store its `batch` and `ptr`, and `num_nodes` if its graphs set that."""
    counts, attributes = numbers[:, place].tolist(), pyg.attributes_of(target)
    total = sum(counts)
    if np.count_nonzero(numbers[:, place + 1]):
        pyg.set_node_counts(target, counts)
        attributes["num_nodes"] = total
    batch, ptr = allocate(8 * total).view(np.int64), allocate(8 * len(counts) + 8).view(np.int64)
    assign(numbers, place, batch, ptr)
    attributes.update(batch=torch.from_numpy(batch), ptr=torch.from_numpy(ptr))


def new_batch(layout: GraphLayout, numbers: Array) -> Any:
    """A batch of the graphs with these numbers, which has no attributes yet."""
    batch = pyg.blank(HeteroDataBatch if layout.hetero else DataBatch)
    vars(batch)["_source"] = layout, numbers
    pyg.set_graph_count(batch, len(numbers))
    return batch


def build_batch(unpacked: Unpacked) -> Any:
    layout, numbers, reading = unpacked.layout, unpacked.numbers, unpacked.reading
    batch = new_batch(layout, numbers)
    for store, target in stores_of(layout, batch):
        attributes = pyg.attributes_of(target)
        attributes.update(fill(store.attributes, lambda leaf: _joined(unpacked, leaf)))
        attributes.pop("ptr", None)  # PyG does not batch it.
        if store.counted:
            reading.guard(8 * unpacked.totals[store.nodes])
            count_nodes(numbers, store.nodes, target, reading.allocate)
    return batch
