"""What the graphs of one field have in common, and where each of their parts is stored."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from diskreplay.common.types import Array
from diskreplay.fields.field import Field, dtype_named
from diskreplay.storage.layout import MAX_ROW_BYTES

StoreKey = str | tuple[str, ...] | None
"""A node type, an edge type, or `None` for the attributes of the graph itself."""
Path = tuple[str | int, ...]
"""An attribute's name, then the keys and positions that lead to a value inside it."""

_UNSTATED: dict[str, dict[str, Any]] = {
    "json": {"dtype": "uint8", "shape": [None]},
    "number": {"dtype": "uint8", "shape": []},
}
"""The dtype and shape in the heap, for the kinds of leaf whose descriptions have none."""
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


class Leaf:
    """An attribute, or one value in an attribute that is a dict or a list of tensors.

    Args:
        key: The name under which PyG asks how to batch it.
        description: Its entry in the schema.
    """

    index: int
    own: slice
    """Among a row's numbers: its sizes that vary, or a number's type and value."""
    inc: slice
    """Among a row's numbers: its increment."""

    def __init__(self, store: StoreKey, path: Path, key: str, description: dict[str, Any]) -> None:
        self.store, self.path, self.key, self.description = store, path, key, description
        self.label = label(store, path)
        self.kind: str = description["kind"]
        """`tensor`, `number`, `array` (NumPy) or `json`."""
        self.dtype, self.shape = _parse_array(_UNSTATED.get(self.kind, description))
        """`None` marks what varies: a tensor's `__cat_dim__`, and all axes of the others."""
        self.stacked = self.kind == "tensor" and bool(description["stacked"])
        """Whether `__cat_dim__` was `None`."""
        self.inc_dtype: np.dtype[Any] | None = None
        self.inc_shape: tuple[int, ...] = ()
        if self.kind in ("tensor", "number"):
            self.inc_dtype, self.inc_shape = _parse_array(description["increment"])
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
        self._check_shapes()
        by_lane = (*self.batched[: self.axis], *[1] * (len(self.batched) - self.axis))
        is_simple = math.prod(self.inc_shape) == 1 or self.inc_shape == by_lane
        self.is_usual_index = is_simple and self.dtype == np.int64 == self.inc_dtype
        """Whether its increments are added as it is copied, by the compiled loop."""

    def _check_shapes(self) -> None:
        varying = (
            bool(self.shape) and not self.stacked if self.kind == "tensor" else len(self.shape)
        )
        if self.kind not in ("tensor", "array", *_UNSTATED) or len(self.varying) != varying:
            raise ValueError(f"attribute {self.label!r} is of an unknown kind or shape")
        pairs = zip(reversed(self.inc_shape), reversed(self.batched), strict=False)
        most = 0 if self.kind == "number" else len(self.batched)
        # Adding the increment must keep the shape, whatever the sizes.
        fits = None not in self.inc_shape and all(step in (1, size) for step, size in pairs)
        if len(self.inc_shape) > most or not fits:
            raise ValueError(
                f"attribute {self.label!r} has an __inc__ of shape {self.inc_shape}, which does "
                "not fit its own"
            )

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

    def __init__(self, description: dict[str, Any]) -> None:
        """Takes a field's entry in the schema, and raises `ValueError` if it is not valid."""
        self.description = {key: description[key] for key in ("hetero", "stores")}
        self.hetero = hetero = bool(description["hetero"])
        self.stores = stores = list(map(_parse_store, description["stores"]))
        keys = [store.key for store in stores]
        if keys[:1] != [None] or len(set(keys)) < len(keys) or (len(keys) > 1 and not hetero):
            raise ValueError("these are not the stores of a graph")
        if any(s.counted and hetero and not isinstance(s.key, str) for s in stores):
            raise ValueError("only a node type has nodes")
        self.by_key = {store.key: store for store in stores}
        found: list[Leaf] = []
        fill([store.attributes for store in stores], found.append)
        self.leaves = sorted(found, key=lambda leaf: leaf.label)
        self.heap = [leaf for leaf in self.leaves if leaf.kind != "number"]
        self.counted = sorted((s for s in stores if s.counted), key=lambda s: store_label(s.key))
        if len({leaf.label for leaf in found}) < len(found):
            labels = [leaf.label for leaf in found]
            raise ValueError(f"two attributes have the name {max(labels, key=labels.count)!r}")
        limits = [1]  # That of `CUSTOM`.
        for store in self.counted:
            store.nodes = len(limits)
            limits += [MAX_COUNT, 1]
        for index, leaf in enumerate(self.leaves):
            start, is_number = len(limits), leaf.kind == "number"
            limits += [len(NUMBER_TYPES) - 1, -1] if is_number else [MAX_COUNT] * len(leaf.varying)
            middle = len(limits)
            stop = middle + (0 if leaf.inc_dtype is None else math.prod(leaf.inc_shape))
            if stop > MAX_NUMBERS:
                raise ValueError(f"its sizes and increments are over {MAX_NUMBERS} numbers")
            leaf.index, leaf.own, leaf.inc = index, slice(start, middle), slice(middle, stop)
            limits += [-1] * (stop - middle)
        self.width, self.limits = len(limits), np.array(limits, np.int64)
        """The highest that each of a row's numbers may be, when both are taken as unsigned."""

    def form(self) -> object:
        """Its description, without the order."""
        describe = attrgetter("description")
        return self.hetero, {s.key: (s.counted, fill(s.attributes, describe)) for s in self.stores}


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
    return Leaf(store, path, key, data)


def _parse_array(data: dict[str, Any]) -> tuple[np.dtype[Any], tuple[Any, ...]]:
    shape = Field(None, tuple(data["shape"])).shape or ()
    if math.prod(size or 1 for size in shape) > MAX_COUNT:
        raise ValueError(f"the shape {shape} is too large")
    return dtype_named(data["dtype"]), shape
