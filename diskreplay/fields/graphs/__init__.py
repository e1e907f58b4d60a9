"""PyG graphs as fields. Importing this package imports neither torch, PyG nor Numba."""

from diskreplay.fields.graphs.codec import Graph

__all__ = ["Graph"]
