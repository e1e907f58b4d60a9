"""Takes PyG graphs apart into numbers and arrays, by the cases of PyG's own collation.

A field's first graph fixes its layout, and every graph is checked against that.
"""

import operator
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch_geometric import EdgeIndex, Index
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.data.storage import NodeStorage

from diskreplay.common.types import Array
from diskreplay.errors import SchemaError
from diskreplay.fields.field import DTYPES, Compress, dtype_named
from diskreplay.fields.graphs import pyg, values
from diskreplay.fields.graphs.layout import (
    CUSTOM,
    MAX_COUNT,
    NUMBER_TYPES,
    GraphLayout,
    Leaf,
    PackedGraph,
    Path,
    Storage,
    StoreKey,
    check_path,
    label,
)
from diskreplay.fields.heap import stored_bytes
from diskreplay.fields.numbers import as_array, cast
from diskreplay.storage.layout import Staging

_INT64 = dtype_named("int64")
_NOTHING: Array = np.empty(0, np.uint8)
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
    if type(tensor) is torch.Tensor:
        try:  # Much quicker than asking for each obstacle first.
            return tensor.numpy()
        except (TypeError, RuntimeError):
            pass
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


def _form(array: Array) -> dict[str, Any]:
    return {"dtype": array.dtype.name, "shape": list(array.shape)}


def _describe_leaf(graph: Any, store: Any, key: str, value: Any) -> dict[str, Any]:
    if isinstance(value, np.ndarray) and value.dtype.name in DTYPES:
        return {"kind": "array", "dtype": value.dtype.name, "shape": [None] * value.ndim}
    if isinstance(value, torch.Tensor):
        leaf = {"kind": "tensor", **_form(array := _tensor_array(value))}
        if key == "edge_index" and not array.size:  # What an empty list of edges makes.
            leaf["dtype"] = array.dtype.name if array.dtype.kind == "i" else "int64"
            leaf["shape"] = [2, 0] if array.ndim == 1 else leaf["shape"]
        cat_dim, shape = graph.__cat_dim__(key, value, store), leaf["shape"]
        if cat_dim is not None and shape:
            if not -len(shape) <= operator.index(cat_dim) < len(shape):
                raise ValueError(f"its __cat_dim__ is {cat_dim}, and its shape {array.shape}")
            shape[cat_dim] = None
        leaf["stacked"] = cat_dim is None
    elif isinstance(value, int | float):
        leaf = {"kind": "number"}
    else:
        return {"kind": "json"}
    return leaf | {"increment": _form(_increment_array(graph.__inc__(key, value, store)))}


def infer(name: str, graph: Any) -> GraphLayout:
    if isinstance(graph, PackedGraph):
        return graph.layout
    _check_graph(name, graph)

    def node(store: Any, path: Path, key: str, value: Any) -> dict[str, Any]:
        try:
            check_path(path)
            listed = isinstance(value, list | tuple) and value and torch.is_tensor(value[0])
            if not listed and not isinstance(value, Mapping):
                return _describe_leaf(graph, store, key, value)
        except Exception as error:  # The user's `__inc__` and `__cat_dim__` may raise anything.
            raise _refusal(name, label(pyg.key_of(store), path), error) from error
        if listed:
            return {"list": [node(store, (*path, i), key, part) for i, part in enumerate(value)]}
        return {"dict": [[k, node(store, (*path, k), str(k), part)] for k, part in value.items()]}

    stores = [
        {
            "key": list(key) if isinstance(key := pyg.key_of(store), tuple) else key,
            "counted": isinstance(store, NodeStorage) and store.can_infer_num_nodes,
            "attributes": [
                [k, node(store, (k,), k, v)] for k, v in store.items() if k != "num_nodes"
            ],
        }
        for store in graph.stores
    ]
    try:
        return GraphLayout({"hetero": isinstance(graph, HeteroData), "stores": stores})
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
    """An array of another shape than the leaf's, if it makes the same batch as one of that."""
    shape = array.shape
    if leaf.varying and shape == (0,):
        return array.reshape([size or 0 for size in leaf.shape])
    if (
        leaf.kind == "tensor"
        and not leaf.stacked
        and leaf.batched == (None,)
        and shape in ((), (1,))
    ):
        return array.reshape([1] * len(leaf.shape))
    raise ValueError(
        f"the first graph fixed its shape as {leaf.shape}, got {shape}; only the axes shown as "
        "None may vary"
    )


def _check_cat_dim(leaf: Leaf, cat_dim: Any) -> None:
    from_end = None if leaf.stacked else leaf.axis - len(leaf.batched)
    if leaf.kind == "tensor" and cat_dim not in (leaf.cat_dim, from_end):
        raise ValueError(f"its __cat_dim__ was {leaf.cat_dim} in the first graph, got {cat_dim}")


def _other(leaf: Leaf, value: Any) -> Array:
    """A value that is no tensor, or not of a leaf of tensors."""
    if leaf.kind == "json":
        return np.frombuffer(values.encode(value), np.uint8)
    if leaf.kind == "tensor":
        if not isinstance(value, int | float) or leaf.batched != (None,):
            raise TypeError(f"it was a tensor in the first graph, got {type(value).__name__}")
        return np.asarray(value, _INT64 if type(value) is int else None)
    if not isinstance(value, np.ndarray) or value.dtype.name not in DTYPES:
        raise TypeError(f"it was an array of numbers in the first graph, got {value!r:.60}")
    return as_array(value, leaf.label)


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


def _increment(leaf: Leaf, dtype: np.dtype[Any], answer: Any) -> list[int]:
    array = _increment_array(answer)
    if array.shape != leaf.inc_shape:
        raise ValueError(
            f"its __inc__ had shape {leaf.inc_shape} in the first graph, got {array.shape}"
        )
    array = _cast(array, dtype).reshape(-1)
    wide = array.astype(np.float64).view(_INT64) if dtype.kind == "f" else array.astype(_INT64)
    return wide.tolist()  # type: ignore[no-any-return]


class Packer:
    """Checks the graphs of one field against its layout, and takes them apart."""

    def __init__(self, name: str, layout: GraphLayout) -> None:
        self._name, self._layout = name, layout
        self._base = HeteroData if layout.hetero else Data
        self._columns = [(leaf.index, f"{name}.{leaf.label}") for leaf in layout.heap]
        self._classes: dict[type, bool] = {}
        """Those that have been checked, and whether each has batching rules of its own."""
        self._settled: set[Leaf] = set()
        """Those whose `__cat_dim__` agreed by PyG's own rule, which goes by the name alone."""
        self._countable: set[Storage] = set()
        """The stores whose other attributes were found to tell their number of nodes."""

    def stage(self, staging: Staging, graphs: list[Any], compress: Compress) -> None:
        packed = list(map(self.pack, graphs))
        staging.put_inline(self._name, [graph.numbers for graph in packed])
        arrays = list(zip(*[graph.arrays for graph in packed], strict=True))
        for index, column in self._columns:
            own = arrays[index]
            staging.put_each(column, stored_bytes(own, compress) if compress else own)

    def pack(self, graph: Any) -> PackedGraph:
        layout, base, own = self._layout, self._base, type(graph)
        if own is PackedGraph:
            if graph.layout is not layout and graph.layout.form() != layout.form():
                raise SchemaError(f"the graphs of field {self._name!r} differ in their attributes")
            return graph  # type: ignore[no-any-return]
        if own not in self._classes:
            _check_graph(self._name, graph)
            if not isinstance(graph, base):
                raise SchemaError(f"field {self._name!r} holds {base.__name__}, got {own.__name__}")
            rules = ("__inc__", "__cat_dim__", "num_nodes")
            self._classes[own] = any(getattr(own, n) is not getattr(base, n) for n in rules)
        numbers, arrays = [0] * layout.width, [_NOTHING] * len(layout.leaves)
        numbers[CUSTOM] = self._classes[own]
        settled = set() if numbers[CUSTOM] else self._settled
        stores = {pyg.key_of(store): store for store in graph.stores}
        if stores.keys() != layout.by_key.keys():
            raise self._unlike("type", layout.by_key, stores, lambda key: key)
        for store in layout.stores:
            given = stores[store.key]
            attributes = pyg.attributes_of(given)
            if is_set := store.counted and "num_nodes" in attributes:
                attributes = {key: value for key, value in attributes.items() if key != "num_nodes"}
            for leaf, value in self._leaves(store.attributes, attributes, store.key, ()):
                try:
                    if leaf not in settled and isinstance(value, torch.Tensor):
                        _check_cat_dim(leaf, graph.__cat_dim__(leaf.key, value, given))
                        settled.add(leaf)
                    arrays[leaf.index] = _leaf(leaf, value, graph, given, numbers)
                except Exception as error:  # The user's `__inc__` may raise anything.
                    raise _refusal(self._name, leaf.label, error) from error
            if store.counted:
                numbers[store.nodes] = self._count(store, given, is_set, numbers)
                # An EdgeIndex knows the number of nodes, and reads back as a plain tensor.
                numbers[store.nodes + 1] = is_set or (
                    "x" not in attributes and isinstance(attributes.get("edge_index"), EdgeIndex)
                )
        return PackedGraph(layout, numbers, arrays)

    def _unlike(self, what: str, wanted: Any, given: Any, show: Any) -> SchemaError:
        faults = [f"{what} {show(key)!r} is missing" for key in wanted if key not in given]
        faults += [f"{what} {show(key)!r} is new" for key in given if key not in wanted]
        return SchemaError(
            f"in field {self._name!r}, {'; '.join(faults)}: the first graph fixed the types and "
            "attributes. Give every graph all of them, with empty tensors where it has no nodes "
            "or edges"
        )

    def _count(self, store: Storage, given: Any, is_set: bool, numbers: list[int]) -> int:
        try:
            if not is_set and store not in self._countable:
                if not given.can_infer_num_nodes:  # It looks only at the names, and slowly.
                    raise ValueError("it is missing")
                self._countable.add(store)
            edges = store.attributes.get("edge_index")
            is_plain = store.key is None and not numbers[CUSTOM]
            if is_plain and type(edges) is Leaf and edges.has_int_inc:
                count = numbers[edges.inc.start]  # PyG has just counted them, which is slow.
            else:
                count = operator.index(given.num_nodes or 0)
            if not 0 <= count <= MAX_COUNT:
                raise ValueError(f"it must be from 0 to {MAX_COUNT}, got {count}")
        except Exception as error:
            raise _refusal(self._name, label(store.key, ("num_nodes",)), error) from error
        return int(count)

    def _leaves(self, node: Any, given: Any, store: StoreKey, path: Path) -> list[tuple[Leaf, Any]]:
        """The leaves of a dict or a list of the layout, each with its value."""
        if path and not isinstance(given, Mapping if isinstance(node, dict) else list | tuple):
            reason = f"it was a {type(node).__name__} in the first graph, got {given!r:.60}"
            raise _refusal(self._name, label(store, path), reason)
        if type(node) is list:
            node, given = dict(enumerate(node)), dict(enumerate(given))
        if node.keys() != given.keys():
            raise self._unlike("attribute", node, given, lambda key: label(store, (*path, key)))
        found = []
        for key, child in node.items():
            if type(child) is Leaf:
                found.append((child, given[key]))
            else:
                found += self._leaves(child, given[key], store, (*path, key))
        return found


def _leaf(leaf: Leaf, value: Any, graph: Any, store: Any, numbers: list[int]) -> Array:
    """Set a value's sizes and increment among the numbers, and return its array."""
    if leaf.kind == "number":
        array, numbers[leaf.own] = _NOTHING, _number(value)
    else:
        if leaf.kind == "tensor" and isinstance(value, torch.Tensor):
            array = _tensor_array(value)
        else:
            array = _other(leaf, value)
        shape = array.shape
        if len(shape) != len(leaf.shape) or leaf.fixed_sizes(shape) != leaf.fixed:
            shape = (array := _fitted(leaf, array)).shape
        if (array.size * leaf.dtype.itemsize or max(shape)) > MAX_COUNT:
            raise ValueError(f"its shape {shape} is over the limit of {MAX_COUNT} bytes")
        if array.dtype != leaf.dtype:
            array = _cast(array, leaf.dtype)
        numbers[leaf.own] = shape[leaf.varying_axes]
    if leaf.inc_dtype is not None:
        answer = graph.__inc__(leaf.key, value, store)
        if type(answer) is int and leaf.has_int_inc and abs(answer) < 1 << 63:
            numbers[leaf.inc.start] = shifts = answer
        else:
            numbers[leaf.inc] = _increment(leaf, leaf.inc_dtype, answer)
            shifts = any(numbers[leaf.inc])
        if (
            shifts
            and leaf.dtype.kind == "f"
            and torch.is_tensor(value)
            and not value.is_floating_point()
        ):
            raise TypeError(
                f"it is an index, and the first graph fixed its dtype as {leaf.dtype}, as "
                "torch.tensor([]) does; give that one an integer dtype"
            )
    return array
