"""Takes PyG graphs apart into numbers and arrays, by the cases of PyG's own collation.

A field's first graph fixes its layout, and every graph is checked against that.
"""

import operator
import struct
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch_geometric import EdgeIndex, Index
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.data.storage import NodeStorage

from diskreplay.common.types import Array
from diskreplay.errors import SchemaError
from diskreplay.fields.field import DTYPES, dtype_named
from diskreplay.fields.graphs import pyg, values
from diskreplay.fields.graphs.layout import (
    CUSTOM,
    MAX_COUNT,
    NUMBER_TYPES,
    GraphLayout,
    Leaf,
    Node,
    Path,
    Storage,
    check_path,
    label,
)
from diskreplay.fields.numbers import as_array, cast

_INT64 = dtype_named("int64")
_TENSOR_TYPES = {
    torch.bool: bool,
    torch.int64: int,
    torch.float32: float,
    torch.float64: np.float64,
}


def _refusal(name: str, attribute: str, reason: object) -> SchemaError:
    return SchemaError(f"attribute {attribute!r} of field {name!r} cannot be stored: {reason}")


def _check_graph(name: str, graph: Any) -> None:
    if isinstance(graph, Batch):
        raise SchemaError(
            f"field {name!r} takes one graph for each row, got a PyG Batch; store its graphs "
            "with extend(), or one of them with batch[i]"
        )
    if not isinstance(graph, Data | HeteroData):
        raise SchemaError(f"field {name!r} holds PyG graphs, got {type(graph).__name__}")


def _tensor_array(tensor: Any) -> Array:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError("it is a sparse or nested tensor; store its indices and values")
    if type(tensor) is not torch.Tensor:
        wraps = isinstance(tensor, EdgeIndex | Index)  # These hold no memory of their own.
        tensor = tensor.as_tensor() if wraps else tensor.as_subclass(torch.Tensor)
    return as_array(tensor, "") if tensor.dtype is torch.bfloat16 else tensor.numpy(force=True)


def _increment_array(answer: Any) -> Array:
    """What `__inc__` answered, in the dtype that PyG would give it."""
    array = _tensor_array(answer if isinstance(answer, torch.Tensor) else torch.tensor(answer))
    if array.dtype.kind not in "iuf":
        raise TypeError(f"its __inc__ is of dtype {array.dtype}")
    return array


def _infer_leaf(graph: Any, store: Any, path: Path, key: str, value: Any) -> Leaf:
    leaf = partial(Leaf, pyg.key_of(store), path, key)
    if isinstance(value, np.ndarray) and value.dtype.name in DTYPES:
        return leaf("array", dtype_named(value.dtype.name), (None,) * value.ndim)
    if isinstance(value, int | float):
        inc = _increment_array(graph.__inc__(key, value, store))
        return leaf("number", inc_dtype=inc.dtype, inc_shape=inc.shape)
    if not isinstance(value, torch.Tensor):
        return leaf("json", shape=(None,))
    array, cat_dim = _tensor_array(value), graph.__cat_dim__(key, value, store)
    dtype, shape = array.dtype, list[int | None](array.shape)
    if key == "edge_index" and not array.size:  # What an empty list of edges makes.
        dtype = dtype if dtype.kind == "i" else _INT64
        shape = [2, 0] if shape == [0] else shape
    if cat_dim is not None and shape:
        if not -len(shape) <= operator.index(cat_dim) < len(shape):
            raise ValueError(f"its __cat_dim__ is {cat_dim}, and its shape {array.shape}")
        shape[cat_dim] = None
    inc = _increment_array(graph.__inc__(key, value, store))
    return leaf("tensor", dtype, tuple(shape), cat_dim is None, inc.dtype, inc.shape)


def _node(name: str, graph: Any, store: Any, path: Path, key: str, value: Any) -> Node:
    try:
        check_path(path)
        listed = isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor)
        if not listed and not isinstance(value, Mapping):
            return _infer_leaf(graph, store, path, key, value)
    except Exception as error:  # The user's `__inc__` and `__cat_dim__` may raise anything.
        raise _refusal(name, label(pyg.key_of(store), path), error) from error
    if listed:
        return [_node(name, graph, store, (*path, i), key, part) for i, part in enumerate(value)]
    return {k: _node(name, graph, store, (*path, k), str(k), part) for k, part in value.items()}


def infer(name: str, graph: Any) -> GraphLayout:
    _check_graph(name, graph)
    stores = []
    for store in graph.stores:
        counted = isinstance(store, NodeStorage) and store.can_infer_num_nodes
        given = {key: value for key, value in store.items() if key != "num_nodes"}
        nodes = {key: _node(name, graph, store, (key,), key, value) for key, value in given.items()}
        stores.append(Storage(pyg.key_of(store), counted, nodes))
    try:
        # What is written must be readable, so it goes through the reader's checks.
        return GraphLayout.parse(GraphLayout(isinstance(graph, HeteroData), stores).describe())
    except ValueError as error:
        raise SchemaError(f"the graph in field {name!r} cannot be stored: {error}") from None


def _cast(array: Array, dtype: np.dtype[Any]) -> Array:
    try:
        return cast(array, dtype, "")
    except SchemaError:
        raise ValueError(
            f"the first graph fixed its dtype as {dtype}, which cannot hold these {array.dtype}"
        ) from None


def _fitted(leaf: Leaf, array: Array) -> Array:
    """`array` in the leaf's shape. The other shapes that it takes make the same batch."""
    shape = array.shape
    if len(shape) == len(leaf.shape) and all(shape[axis] == size for axis, size in leaf.fixed):
        return array
    if leaf.varying and shape == (0,):
        return array.reshape([size or 0 for size in leaf.shape])
    if leaf.kind == "tensor" and leaf.batched == (None,) and shape in ((), (1,)):
        return array.reshape([1] * len(leaf.shape))
    raise ValueError(
        f"the first graph fixed its shape as {leaf.shape}, got {shape}; only the axes shown as "
        "None may vary"
    )


def _tensor(leaf: Leaf, value: Any, graph: Any, store: Any) -> Array:
    if not isinstance(value, torch.Tensor):
        if not isinstance(value, int | float) or leaf.batched != (None,):
            raise TypeError(f"it was a tensor in the first graph, got {type(value).__name__}")
        return np.asarray(value, _INT64 if type(value) is int else None)
    cat_dim, rank = graph.__cat_dim__(leaf.key, value, store), len(leaf.batched)
    if cat_dim != leaf.cat_dim and (leaf.stacked or cat_dim != leaf.axis - rank):
        raise ValueError(f"its __cat_dim__ was {leaf.cat_dim} in the first graph, got {cat_dim}")
    if leaf.stacked and value.ndim != len(leaf.shape):
        raise ValueError(f"the first graph fixed its shape as {leaf.shape}, got {value.shape}")
    return _tensor_array(value)


def _array(leaf: Leaf, value: Any, graph: Any, store: Any) -> Array:
    if leaf.kind == "json":
        return np.frombuffer(values.encode(value), np.uint8)
    if leaf.kind == "tensor":
        array = _tensor(leaf, value, graph, store)
    elif isinstance(value, np.ndarray) and value.dtype.name in DTYPES:
        array = as_array(value, leaf.label)
    else:
        raise TypeError(f"it was an array of numbers in the first graph, got {value!r:.60}")
    array = _fitted(leaf, array)
    if (array.size * leaf.dtype.itemsize or max(array.shape)) > MAX_COUNT:
        raise ValueError(f"its shape {array.shape} is over the limit of {MAX_COUNT} bytes")
    return array if array.dtype == leaf.dtype else _cast(array, leaf.dtype)


def _number(value: Any) -> tuple[int, int]:
    """Its type, and its value: an integer, or the bits of a float64."""
    if isinstance(value, torch.Tensor) and value.shape in ((), (1,)):  # As `batch[i]` gives it.
        value = _TENSOR_TYPES.get(value.dtype, torch.Tensor.item)(value.detach().reshape(()))
    elif isinstance(value, np.generic) and not isinstance(value, float):
        value = value.item()
    if isinstance(value, float):
        kind = NUMBER_TYPES.index(np.float64 if isinstance(value, np.float64) else float)
        return kind, struct.unpack("<q", struct.pack("<d", value))[0]
    if not isinstance(value, int):
        raise TypeError(f"it was a number in the first graph, got {type(value).__name__}")
    if not -(1 << 63) <= value < 1 << 63:
        raise ValueError("it does not fit int64")
    return NUMBER_TYPES.index(bool if isinstance(value, bool) else int), int(value)


def _is_index(shifted: Any) -> bool:
    return isinstance(shifted, torch.Tensor) and not shifted.is_floating_point()


def _increment(leaf: Leaf, dtype: np.dtype[Any], answer: Any) -> list[int]:
    if type(answer) is int and dtype == _INT64 and not leaf.inc_shape and abs(answer) < 1 << 63:
        return [answer]
    array = _increment_array(answer)
    if array.shape != leaf.inc_shape:
        raise ValueError(
            f"its __inc__ had shape {leaf.inc_shape} in the first graph, got {array.shape}"
        )
    array = _cast(array, dtype).reshape(-1)
    wide = array.astype(np.float64).view(_INT64) if dtype.kind == "f" else array.astype(_INT64)
    return wide.tolist()  # type: ignore[no-any-return]


class PackedGraph:
    """One graph as a row's numbers, and an array for each of its heap columns."""

    def __init__(self, name: str, layout: GraphLayout, graph: Any) -> None:
        _check_graph(name, graph)
        self._name, self._graph = name, graph
        self.numbers = [0] * layout.width
        self.arrays: dict[Leaf, Array] = {}
        base, own = HeteroData if layout.hetero else Data, type(graph)
        if not isinstance(graph, base):
            raise SchemaError(f"field {name!r} holds {base.__name__}, got {own.__name__}")
        self.numbers[CUSTOM] = (
            own.__inc__ is not base.__inc__
            or own.__cat_dim__ is not base.__cat_dim__
            or own.num_nodes is not base.num_nodes
        )
        given = {pyg.key_of(store): store for store in graph.stores}
        self._match("type", layout.by_key, given, lambda key: key)
        for store in layout.stores:
            self._store(store, given[store.key])

    def _match(self, what: str, wanted: Any, given: Any, show: Any) -> None:
        if wanted.keys() == given.keys():
            return
        faults = [f"{what} {show(key)!r} is missing" for key in wanted if key not in given]
        faults += [f"{what} {show(key)!r} is new" for key in given if key not in wanted]
        raise SchemaError(
            f"in field {self._name!r}, {'; '.join(faults)}: the first graph fixed the types and "
            "attributes. Give every graph all of them, with empty tensors where it has no nodes "
            "or edges"
        )

    def _store(self, store: Storage, given: Any) -> None:
        attributes = pyg.attributes_of(given)
        if store.counted and "num_nodes" in attributes:
            attributes = {key: value for key, value in attributes.items() if key != "num_nodes"}
        self._node(store.attributes, attributes, given, ())
        if store.counted:
            self.numbers[store.nodes : store.nodes + 2] = self._count(given)

    def _count(self, store: Any) -> tuple[int, bool]:
        """The number of nodes, and whether the graph must be given it when it is read."""
        try:
            if not store.can_infer_num_nodes:
                raise ValueError("it is missing")
            count = operator.index(store.num_nodes or 0)
            if not 0 <= count <= MAX_COUNT:
                raise ValueError(f"it must be from 0 to {MAX_COUNT}, got {count}")
        except Exception as error:
            raise _refusal(self._name, label(pyg.key_of(store), ("num_nodes",)), error) from error
        attributes = pyg.attributes_of(store)
        # An EdgeIndex knows the number of nodes, and reads back as a plain tensor.
        implied = "x" not in attributes and isinstance(attributes.get("edge_index"), EdgeIndex)
        return count, implied or "num_nodes" in attributes

    def _node(self, node: Node, value: Any, store: Any, path: Path) -> None:
        if isinstance(node, Leaf):
            try:
                self._leaf(node, value, store)
            except Exception as error:  # The user's `__inc__` may raise anything.
                raise _refusal(self._name, node.label, error) from error
            return
        if not isinstance(value, Mapping if isinstance(node, dict) else list | tuple):
            reason = f"it was a {type(node).__name__} in the first graph, got {value!r:.60}"
            raise _refusal(self._name, label(pyg.key_of(store), path), reason)
        if isinstance(node, list):
            node, value = dict(enumerate(node)), dict(enumerate(value))
        self._match("attribute", node, value, lambda key: label(pyg.key_of(store), (*path, key)))
        for key, child in node.items():
            self._node(child, value[key], store, (*path, key))

    def _leaf(self, leaf: Leaf, value: Any, store: Any) -> None:
        if leaf.kind == "number":
            self.numbers[leaf.own] = _number(value)
        else:
            array = self.arrays[leaf] = _array(leaf, value, self._graph, store)
            self.numbers[leaf.own] = [array.shape[axis] for axis in leaf.varying]
        if leaf.inc_dtype is not None:
            answer = self._graph.__inc__(leaf.key, value, store)
            self.numbers[leaf.inc] = _increment(leaf, leaf.inc_dtype, answer)
            if leaf.dtype.kind == "f" and any(self.numbers[leaf.inc]) and _is_index(value):
                raise TypeError(
                    f"it is an index, and the first graph fixed its dtype as {leaf.dtype}, as "
                    "torch.tensor([]) does; give that one an integer dtype"
                )
