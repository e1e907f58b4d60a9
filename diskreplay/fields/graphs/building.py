"""Makes PyG objects of unpacked graphs: one by one, or one batch with no object for each."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from diskreplay.fields.graphs.anatomy import CUSTOM, NUMBER_TYPES, Anatomy, Leaf, Storage, fill
from diskreplay.fields.graphs.batches import DataBatch, HeteroDataBatch, shifts, slices
from diskreplay.fields.graphs.stored import blank, graph_class, rules_for
from diskreplay.fields.graphs.unpacking import Unpacked, assign, kernel_shifts
from diskreplay.fields.numbers import as_array, as_tensor

_FLOAT = NUMBER_TYPES.index(float)


def _stores(anatomy: Anatomy, graph: Any) -> Iterator[tuple[Storage, Any]]:
    """Each store, and its counterpart in an empty graph."""
    for store in anatomy.stores:
        if store.key is None:
            yield store, graph.stores[0]
        elif isinstance(store.key, str):
            yield store, graph.get_node_store(store.key)
        else:
            yield store, graph.get_edge_store(*store.key)


def build_graphs(unpacked: Unpacked) -> list[Any]:
    anatomy, graphs = unpacked.anatomy, []
    columns = [
        list(map(as_tensor, unpacked.each(leaf))) if leaf.kind == "tensor" else unpacked.each(leaf)
        for leaf in anatomy.leaves
    ]
    for position, numbers in enumerate(unpacked.numbers.tolist()):
        graph = blank(graph_class(anatomy.hetero, numbers[CUSTOM]))
        for store, target in _stores(anatomy, graph):
            target._mapping.update(fill(store.attributes, lambda x: columns[x.index][position]))  # noqa: B023
            if store.counted and numbers[store.nodes + 1]:
                target.num_nodes = numbers[store.nodes]
        if numbers[CUSTOM]:
            vars(graph)["_rules"] = rules_for(anatomy, unpacked.numbers[position, None])
        graphs.append(graph)
    return graphs


def _numbers(unpacked: Unpacked, leaf: Leaf) -> torch.Tensor:
    """As `torch.tensor` of the list of them."""
    kinds, stored = unpacked.numbers[:, leaf.own].T
    widest = unpacked.highest[leaf.own.start]
    if widest >= _FLOAT:
        stored = np.where(kinds >= _FLOAT, stored.view(np.float64), stored)
    dtype = (torch.bool, torch.int64, torch.get_default_dtype(), torch.float64)[widest]
    return _empty(unpacked, stored.shape, dtype).copy_(torch.from_numpy(stored))


def _empty(unpacked: Unpacked, shape: Any, dtype: torch.dtype) -> torch.Tensor:
    return as_tensor(unpacked.reading.empty(shape, str(dtype).removeprefix("torch.")))  # type: ignore[no-any-return]


def _shifted(unpacked: Unpacked, leaf: Leaf, value: torch.Tensor) -> torch.Tensor:
    """Adds increments of any dtype and shape, widening the dtype where PyG's sum would."""
    steps = shifts(leaf, unpacked.numbers)
    if steps is None or not len(steps) or not (leaf.inc_shape or steps[-1].trunc()):
        return value
    dtype = torch.result_type(value, steps[0])
    steps = steps.to(dtype).reshape(
        len(steps), *[1] * (value.ndim - len(leaf.inc_shape)), *leaf.inc_shape
    )
    steps = steps.squeeze(leaf.axis + 1).movedim(0, leaf.axis)
    unpacked.reading.guard(value.shape[leaf.axis] * 8)
    steps = steps.repeat_interleave(slices(leaf, unpacked.numbers).diff(), dim=leaf.axis)
    if dtype != value.dtype:
        value = _empty(unpacked, value.shape, dtype).copy_(value)
    target = as_array(value, leaf.label)
    target += as_array(steps, leaf.label)  # Torch cannot add the wider unsigned integers.
    return value


def _joined(unpacked: Unpacked, leaf: Leaf) -> Any:
    if leaf.inc_dtype is None:
        return unpacked.each(leaf)
    value = as_tensor(unpacked.tensor(leaf)) if leaf.kind == "tensor" else _numbers(unpacked, leaf)
    if (leaf.inc_shape or unpacked.highest[leaf.inc.start]) and not kernel_shifts(leaf):
        return _shifted(unpacked, leaf, value)
    return value


def _count_nodes(unpacked: Unpacked, place: int, target: Any) -> None:
    numbers, reading, total = unpacked.numbers, unpacked.reading, unpacked.totals[place]
    if unpacked.highest[place + 1]:
        target._num_nodes, target._mapping["num_nodes"] = numbers[:, place].tolist(), total
    reading.guard(8 * total)
    batch, ptr = reading.empty([total], np.int64), reading.empty([len(numbers) + 1], np.int64)
    assign(numbers, place, batch, ptr)
    target._mapping.update(batch=torch.from_numpy(batch), ptr=torch.from_numpy(ptr))


def build_batch(unpacked: Unpacked) -> Any:
    anatomy = unpacked.anatomy
    batch = blank(HeteroDataBatch if anatomy.hetero else DataBatch)
    for store, target in _stores(anatomy, batch):
        target._mapping.update(fill(store.attributes, lambda leaf: _joined(unpacked, leaf)))
        target._mapping.pop("ptr", None)  # PyG does not batch it.
        if store.counted:
            _count_nodes(unpacked, store.nodes, target)
    vars(batch)["_source"] = anatomy, unpacked.numbers
    vars(batch.stores[0])["_num_graphs"] = len(unpacked.numbers)
    return batch
