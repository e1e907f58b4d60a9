"""What the graphs of one field have in common, and where each of their parts is stored."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import numpy as np

from diskreplay.common.types import Array
from diskreplay.fields.field import Field, dtype_named
from diskreplay.storage.layout import MAX_ROW_BYTES

StoreKey = str | tuple[str, ...] | None
"""A node type, an edge type, or `None` for the attributes of the graph itself."""
Path = tuple[str | int, ...]
"""An attribute's name, then the keys and positions that lead to a value inside it."""

_BYTE = np.dtype(np.uint8)
_MAX_DEPTH = 16
MAX_COUNT = MAX_ROW_BYTES
"""The most nodes in a store, and the longest axis."""
MAX_NUMBERS = 1 << 14
NUMBER_TYPES = (bool, int, float, np.float64)
"""In the order in which a batch widens them."""
CUSTOM = 0
"""The place of the number that says whether the graph's class had batching rules of its own."""


def store_label(key: StoreKey) -> str:
    return "__".join(key) if isinstance(key, tuple) else key or ""


def label(key: StoreKey, path: Path) -> str:
    return ".".join(map(str, path if key is None else (store_label(key), *path)))


@dataclass(eq=False)
class Leaf:
    """An attribute, or one value in an attribute that is a dict or a list of tensors."""

    store: StoreKey
    path: Path
    key: str
    """The name under which PyG asks how to batch it."""
    kind: str
    """`tensor`, `number`, `array` (NumPy) or `json`."""
    dtype: np.dtype[Any] = _BYTE
    shape: tuple[int | None, ...] = ()
    """`None` where it varies: a tensor's `__cat_dim__`, and all axes of the others."""
    stacked: bool = False
    """Whether `__cat_dim__` was `None`."""
    inc_dtype: np.dtype[Any] | None = None
    inc_shape: tuple[int, ...] = ()

    index: int = field(init=False)
    own: slice = field(init=False)
    """Among a row's numbers: its sizes that vary, or a number's type and value."""
    inc: slice = field(init=False)
    """Among a row's numbers: its increment."""

    def __post_init__(self) -> None:
        self.label = label(self.store, self.path)
        self.varying = [axis for axis, size in enumerate(self.shape) if size is None]
        self.axis = self.varying[0] if self.varying else 0
        self.cat_dim = None if self.stacked else self.axis
        self.unit = math.prod(size for size in self.shape if size is not None) * self.dtype.itemsize
        self.varying_axes = slice(self.axis, self.axis + len(self.varying))
        fixed = [axis for axis, size in enumerate(self.shape) if size is not None]
        self.fixed_sizes = itemgetter(*fixed) if fixed else itemgetter(slice(0))
        """Takes from a shape what must equal `fixed`."""
        self.fixed = self.fixed_sizes(self.shape)
        self.has_int_inc = self.inc_dtype == np.int64 and not self.inc_shape
        self.batched = self.shape if self.varying else (None, *self.shape)
        """Its shape in a batch."""
        pairs = zip(reversed(self.inc_shape), reversed(self.batched), strict=False)
        most = 0 if self.kind == "number" else len(self.batched)
        # Adding the increment must keep the shape, whatever the sizes.
        if len(self.inc_shape) > most or not all(step in (1, size) for step, size in pairs):
            raise ValueError(f"its __inc__, of shape {self.inc_shape}, does not fit its shape")
        by_lane = (*self.batched[: self.axis], *[1] * (len(self.batched) - self.axis))
        is_int64 = self.kind == "tensor" and self.dtype == np.int64 == self.inc_dtype
        self.is_usual_index = is_int64 and (
            math.prod(self.inc_shape) == 1 or self.inc_shape == by_lane
        )
        """Whether its increments are added as it is copied, by the compiled loop."""

    def increments(self, numbers: Array) -> Array:
        """What `__inc__` answered for each graph."""
        assert self.inc_dtype is not None
        stored = numbers[:, self.inc]
        stored = stored.view(np.float64) if self.inc_dtype.kind == "f" else stored
        return stored.astype(self.inc_dtype).reshape(len(numbers), *self.inc_shape)

    def shifts(self, numbers: Array) -> Array:
        """What a batch adds to each graph's value. PyG adds no scalars that end up below 1."""
        steps = np.zeros_like(own := self.increments(numbers))
        own[:-1].cumsum(axis=0, out=steps[1:])
        is_added = self.inc_shape or self.is_usual_index or (abs(steps[-1:]) >= 1).any()
        return steps if is_added else 0 * steps

    def lengths(self, numbers: Array) -> Array:
        """How much of a batch's value is each graph's."""
        is_joined = self.kind == "tensor" and self.varying
        return numbers[:, self.own.start] if is_joined else np.ones(len(numbers), np.int64)

    def describe(self) -> dict[str, Any]:
        data: dict[str, Any] = {"kind": self.kind}
        if self.kind in ("tensor", "array"):
            data |= {"dtype": str(self.dtype), "shape": list(self.shape)}
        if self.kind == "tensor":
            data["stacked"] = self.stacked
        if self.inc_dtype is not None:
            data["increment"] = {"dtype": str(self.inc_dtype), "shape": list(self.inc_shape)}
        return data


Node = Leaf | dict[Any, "Node"] | list["Node"]


def fill(node: Node, value: Callable[[Leaf], Any]) -> Any:
    """The dicts and lists of `node`, with each leaf's value in its place."""
    if isinstance(node, dict):
        return {key: fill(child, value) for key, child in node.items()}
    return [fill(child, value) for child in node] if isinstance(node, list) else value(node)


@dataclass(eq=False)
class Storage:
    """The attributes of the graph itself, of a node type or of an edge type."""

    key: StoreKey
    counted: bool
    """Whether PyG counts its nodes, and so gives it `batch` and `ptr`."""
    attributes: dict[str, Node]
    nodes: int = field(init=False, default=0)
    """The place of `num_nodes` among a row's numbers. The next says whether it was set."""


class GraphLayout:
    """Stores and attributes keep the first graph's order, but are laid out in order of name."""

    def __init__(self, hetero: bool, stores: list[Storage]) -> None:
        self.hetero, self.stores = hetero, stores
        self.by_key = {store.key: store for store in stores}
        found: list[Leaf] = []
        fill([store.attributes for store in stores], found.append)
        self.leaves = sorted(found, key=lambda leaf: leaf.label)
        self.heap = [leaf for leaf in self.leaves if leaf.kind != "number"]
        self.counted = sorted((s for s in stores if s.counted), key=lambda s: store_label(s.key))
        if len({leaf.label for leaf in found}) < len(found):
            labels = [leaf.label for leaf in found]
            raise ValueError(f"two attributes have the name {max(labels, key=labels.count)!r}")
        width = CUSTOM + 1
        for store in self.counted:
            store.nodes, width = width, width + 2
        for index, leaf in enumerate(self.leaves):
            middle = width + (2 if leaf.kind == "number" else len(leaf.varying))
            stop = middle + (0 if leaf.inc_dtype is None else math.prod(leaf.inc_shape))
            leaf.index, leaf.own, leaf.inc = index, slice(width, middle), slice(middle, stop)
            width = stop
        if width > MAX_NUMBERS:
            raise ValueError(f"its sizes and increments are over {MAX_NUMBERS} numbers")
        self.width = width

    def describe(self) -> dict[str, Any]:
        stores = [
            {
                "key": list(store.key) if isinstance(store.key, tuple) else store.key,
                "counted": store.counted,
                "attributes": _plain(store.attributes)["dict"],
            }
            for store in self.stores
        ]
        return {"hetero": self.hetero, "stores": stores}

    def form(self) -> object:
        """Its description, without the order."""
        stores = {s.key: (s.counted, fill(s.attributes, Leaf.describe)) for s in self.stores}
        return self.hetero, stores

    @classmethod
    def parse(cls, data: dict[str, Any]) -> "GraphLayout":
        hetero, stores = bool(data["hetero"]), [_parse_store(store) for store in data["stores"]]
        keys = [store.key for store in stores]
        if keys[:1] != [None] or len(set(keys)) < len(keys) or (len(keys) > 1 and not hetero):
            raise ValueError("these are not the stores of a graph")
        if any(s.counted and hetero and not isinstance(s.key, str) for s in stores):
            raise ValueError("only a node type has nodes")
        return cls(hetero, stores)


@dataclass(eq=False, slots=True)
class PackedGraph:
    """A graph that has been checked and taken apart. A field of that layout stores it as it is."""

    layout: GraphLayout
    numbers: list[int]
    arrays: list[Array]
    """One for each leaf. That of a number is empty."""


def _is_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and bool(name)


def check_path(path: Path) -> None:
    if len(path) > _MAX_DEPTH:
        raise ValueError(f"it is nested more than {_MAX_DEPTH} deep")
    if not (_is_name(path[-1]) or (type(path[-1]) is int and len(path) > 1)):
        raise ValueError("names must be printable strings, and keys those or integers")


def _plain(node: Node) -> Any:
    if isinstance(node, dict):
        return {"dict": [[key, _plain(child)] for key, child in node.items()]}
    return {"list": list(map(_plain, node))} if isinstance(node, list) else node.describe()


def _parse_store(data: dict[str, Any]) -> Storage:
    key = tuple(data["key"]) if isinstance(data["key"], list) else data["key"]
    is_edge_type = isinstance(key, tuple) and len(key) == 3 and all(map(_is_name, key))
    if not (key is None or _is_name(key) or is_edge_type):
        raise ValueError(f"{key!r} is not a node type or an edge type")
    attributes = {name: _parse(node, key, (name,), name) for name, node in data["attributes"]}
    if not all(map(_is_name, attributes)) or "num_nodes" in attributes:
        raise ValueError(f"{list(attributes)} are not the names of attributes")
    return Storage(key, bool(data["counted"]), attributes)


def _parse(data: dict[str, Any], store: StoreKey, path: Path, key: str) -> Node:
    check_path(path)
    if "dict" in data:
        return {k: _parse(node, store, (*path, k), str(k)) for k, node in data["dict"]}
    if "list" in data:
        return [_parse(node, store, (*path, i), key) for i, node in enumerate(data["list"])]
    kind, parts = data["kind"], dict[str, Any]()
    if kind in ("tensor", "array"):
        parts["dtype"], parts["shape"] = _parse_array(data)
    if kind in ("tensor", "number"):
        parts["inc_dtype"], parts["inc_shape"] = _parse_array(data["increment"])
    if kind == "json":
        parts["shape"] = (None,)
    leaf = Leaf(store, path, key, kind, stacked=kind == "tensor" and bool(data["stacked"]), **parts)
    varying = {"tensor": bool(leaf.shape) and not leaf.stacked, "array": len(leaf.shape)}
    if None in leaf.inc_shape or len(leaf.varying) != (varying | {"json": 1, "number": 0})[kind]:
        raise ValueError(f"attribute {leaf.label!r} has shapes that do not fit")
    return leaf


def _parse_array(data: dict[str, Any]) -> tuple[np.dtype[Any], tuple[int | None, ...]]:
    shape = Field(None, tuple(data["shape"])).shape or ()
    if math.prod(size or 1 for size in shape) > MAX_COUNT:
        raise ValueError(f"the shape {shape} is too large")
    return dtype_named(data["dtype"]), shape
