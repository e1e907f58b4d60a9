"""The codec of a field of graphs. It imports torch and PyG only when it takes or gives one."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from diskreplay.fields.codec import Codec, Form, Gathered, Reading
from diskreplay.fields.field import Field
from diskreplay.fields.graphs.layout import GraphLayout
from diskreplay.fields.graphs.unpacking import KernelTables, Unpacked
from diskreplay.storage.layout import Column, Staging

if TYPE_CHECKING:
    from diskreplay.fields.graphs.packing import Packer


class Graph(Codec):
    """PyG graphs: one inline column of int64s, then a heap column for each array.

    As `Form.RAW`, which needs no torch, a graph is a dict of its stores. The key `None` comes
    first, and is all that a `Data` has; a `HeteroData` adds its node types (strings) and its edge
    types (triples). Each store is a dict of:

    - `attributes`: its values by name, with arrays for tensors. Dicts and lists stay nested.
    - `num_nodes`: an int, or `None` where PyG counts none.
    - `increments`: for `edge_index` and each other attribute that batching shifts, what `__inc__`
      answered, as an array that broadcasts against the attribute. An index is in range if it is
      at least 0 and below this.
    """

    kind = "graph"

    def __init__(self, name: str, layout: GraphLayout, compress: bool) -> None:
        super().__init__(name, Field("graph", None, compress))
        self.layout = layout
        self._tables = KernelTables(layout)

    @classmethod
    def infer(cls, name: str, value: Any, compress: bool) -> "Graph":
        """The codec that a first graph fixes."""
        from diskreplay.fields.graphs.packing import infer

        return cls(name, infer(name, value), compress)

    @classmethod
    def parse(cls, name: str, description: dict[str, Any]) -> "Graph":
        """The codec that gave this description."""
        return cls(name, GraphLayout(description), description["compress"])

    def describe(self) -> dict[str, Any]:
        return super().describe() | self.layout.description

    def form(self) -> object:
        return self.layout.form()

    def columns(self) -> list[Column]:
        heap = [Column(f"{self.name}.{leaf.label}") for leaf in self.layout.heap]
        return [Column(self.name, np.dtype("<i8"), (self.layout.width,)), *heap]

    def size_places(self) -> tuple[int, list[int]] | None:
        return (0, [store.nodes for store in self.layout.counted]) if self.layout.counted else None

    def rows(self, values: Any) -> Any:
        from diskreplay.fields.graphs.taking import listed

        return super().rows(listed(values, self.name))

    @cached_property
    def packer(self) -> "Packer":
        from diskreplay.fields.graphs.packing import Packer

        return Packer(self.name, self.layout)

    def encode(self, staging: Staging, rows: list[Any]) -> None:
        self.packer.stage(staging, rows, self.field.compress)

    def decode(self, gathered: Gathered, reading: Reading) -> Any:
        timed = gathered.real.ndim > 1
        joined = reading.form is Form.BATCH or (reading.form is Form.ITEM and timed)
        unpacked = Unpacked(self._tables, gathered, reading, joined)
        if reading.form is Form.RAW:
            return unpacked.raw()
        from diskreplay.fields.graphs.building import build_batch, build_graphs

        if not joined:
            graphs = build_graphs(unpacked)
            return graphs[0] if reading.form is Form.ITEM else graphs
        if timed:
            lengths = reading.empty(gathered.real.shape[:1], np.int64)
            reading.lengths[gathered.name] = reading.array(gathered.real.sum(axis=1, out=lengths))
        return build_batch(unpacked)
