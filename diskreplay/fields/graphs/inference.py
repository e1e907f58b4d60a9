"""Works out a field's anatomy from its first graph, by the cases of PyG's own collation."""

import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.data.storage import NodeStorage

from diskreplay.errors import SchemaError
from diskreplay.fields.field import DTYPES
from diskreplay.fields.graphs.anatomy import (
    MAX_DEPTH,
    Anatomy,
    Leaf,
    Node,
    Path,
    Store,
    is_name,
    label,
)
from diskreplay.fields.numbers import as_array
from diskreplay.storage.layout import Array


def refusal(name: str, attribute: str, reason: object) -> SchemaError:
    return SchemaError(f"attribute {attribute!r} of field {name!r} cannot be stored: {reason}")


@contextmanager
def _blaming(name: str, attribute: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The user's `__inc__` and `__cat_dim__` may raise anything.
        raise refusal(name, attribute, error) from error


def check_graph(name: str, graph: Any) -> None:
    if isinstance(graph, Batch):
        raise SchemaError(
            f"field {name!r} takes one graph for each row, got a PyG Batch; store its graphs "
            "with extend(), or one of them with batch[i]"
        )
    if not isinstance(graph, Data | HeteroData):
        raise SchemaError(f"field {name!r} holds PyG graphs, got {type(graph).__name__}")


def tensor_array(tensor: Any) -> Array:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError("it is a sparse or nested tensor; store its indices and values")
    if type(tensor) is not torch.Tensor:
        tensor = tensor.as_subclass(torch.Tensor)
    return as_array(tensor, "") if tensor.dtype is torch.bfloat16 else tensor.numpy(force=True)


def increment_array(answer: Any) -> Array:
    """What `__inc__` answered, in the dtype that PyG would give it."""
    array = tensor_array(answer if isinstance(answer, torch.Tensor) else torch.tensor(answer))
    if array.dtype.kind not in "iuf":
        raise TypeError(f"its __inc__ is of dtype {array.dtype}")
    return array


def _tensor(graph: Any, store: Any, path: Path, key: str, value: Any) -> Leaf:
    array, cat_dim = tensor_array(value), graph.__cat_dim__(key, value, store)
    dtype, shape = array.dtype, list[int | None](array.shape)
    if key == "edge_index" and not array.size:  # What an empty list of edges makes.
        dtype = dtype if dtype.kind == "i" else DTYPES["int64"]
        shape = [2, 0] if shape == [0] else shape
    if cat_dim is not None and shape:
        if not -len(shape) <= operator.index(cat_dim) < len(shape):
            raise ValueError(f"its __cat_dim__ is {cat_dim}, and its shape {array.shape}")
        shape[cat_dim] = None
    inc = increment_array(graph.__inc__(key, value, store))
    stacked = cat_dim is None
    return Leaf(store._key, path, key, "tensor", dtype, tuple(shape), stacked, inc.dtype, inc.shape)


def _leaf(graph: Any, store: Any, path: Path, key: str, value: Any) -> Leaf:
    if isinstance(value, torch.Tensor):
        return _tensor(graph, store, path, key, value)
    if isinstance(value, int | float):
        inc = increment_array(graph.__inc__(key, value, store))
        return Leaf(store._key, path, key, "number", inc_dtype=inc.dtype, inc_shape=inc.shape)
    if isinstance(value, np.ndarray) and value.dtype.name in DTYPES:
        return Leaf(store._key, path, key, "array", DTYPES[value.dtype.name], (None,) * value.ndim)
    return Leaf(store._key, path, key, "json", shape=(None,))


def _node(name: str, graph: Any, store: Any, path: Path, key: str, value: Any) -> Node:
    with _blaming(name, label(store._key, path)):
        if len(path) > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        if not (is_name(path[-1]) or (type(path[-1]) is int and len(path) > 1)):
            raise ValueError("names must be printable strings, and keys those or integers")
        listed = isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor)
        if not listed and not isinstance(value, Mapping):
            leaf = _leaf(graph, store, path, key, value)
            if not leaf.increment_fits():
                raise ValueError(f"its __inc__, of shape {leaf.inc_shape}, does not fit its shape")
            return leaf
    if listed:
        return [_node(name, graph, store, (*path, i), key, part) for i, part in enumerate(value)]
    return {k: _node(name, graph, store, (*path, k), str(k), part) for k, part in value.items()}


def infer(name: str, graph: Any) -> Anatomy:
    check_graph(name, graph)
    stores = [
        Store(
            store._key,
            isinstance(store, NodeStorage) and store.can_infer_num_nodes,
            {
                k: _node(name, graph, store, (k,), k, v)
                for k, v in store.items()
                if k != "num_nodes"
            },
        )
        for store in graph.stores
    ]
    try:
        # What is written must be readable, so it goes through the reader's checks.
        return Anatomy.parse(Anatomy(isinstance(graph, HeteroData), stores).describe())
    except ValueError as error:
        raise SchemaError(f"the graph in field {name!r} cannot be stored: {error}") from None
