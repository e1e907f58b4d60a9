"""PyG graphs as fields. Importing `codec` imports neither torch, PyG nor Numba."""
