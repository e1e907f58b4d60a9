"""How users describe a field."""

import math
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from diskreplay.errors import SchemaError

KINDS = ("json", "str", "graph")
MAX_RANK = 16
DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
)


def dtype_named(name: str) -> np.dtype[Any]:
    """One of `DTYPES`, in this machine's byte order. Any other name raises `KeyError`."""
    if name not in DTYPES:
        raise KeyError(name)
    if name == "bfloat16":  # The import takes most of a second, so only bfloat16 pays for it.
        import ml_dtypes  # noqa: F401 (it tells NumPy of the name)
    return np.dtype(name)


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return bool(dtype.type.__name__ == "bfloat16")


@dataclass(frozen=True)
class Field:
    """The form of a field. What is left as `None` is inferred from the first row.

    Args:
        dtype: A NumPy or torch dtype, or `"json"` for any JSON value, `"str"` or `"graph"`.
        shape: That of one row's value. `None` inside it is a ragged axis.
        compress: Whether each value is compressed, losslessly and on its own.
    """

    dtype: Any = None
    shape: tuple[int | None, ...] | None = None
    compress: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", _dtype(self.dtype))
        object.__setattr__(self, "shape", _shape(self.shape))
        object.__setattr__(self, "compress", bool(self.compress))
        if isinstance(self.dtype, str) and self.shape:
            raise SchemaError(f"a {self.dtype} field has no shape, got {self.shape}")

    def brief(self) -> str:
        axes = ", ".join("*" if axis is None else str(axis) for axis in self.shape or ())
        return f"{self.dtype}[{axes}]" if axes else str(self.dtype)

    def plain(self) -> dict[str, Any]:
        dtype = None if self.dtype is None else str(self.dtype)
        shape = None if self.shape is None else list(self.shape)
        return {"dtype": dtype, "shape": shape, "compress": self.compress}


def is_large(field: Field) -> bool:
    """Whether `compress=True` applies to a field. Compression is by value, so small ones grow."""
    if isinstance(field.dtype, str):
        return bool(field.dtype == "graph")
    sizes = [1024 if size is None else size for size in field.shape or ()]
    return bool(field.dtype.itemsize * math.prod(sizes) >= 1024)


def _dtype(given: Any) -> np.dtype[Any] | str | None:
    if given is None or (isinstance(given, str) and given in KINDS):
        return given
    if given is str:
        return "str"
    try:
        name = str(given).removeprefix("torch.")
        return dtype_named(name if name in DTYPES else np.dtype(given).name)
    except (TypeError, ValueError, KeyError, SyntaxError):
        raise SchemaError(
            f"{given!r} is not a dtype that a field can have; use one of {[*DTYPES, *KINDS]}"
        ) from None


def _shape(given: Any) -> tuple[int | None, ...] | None:
    if given is None:
        return None
    try:
        axes = given if np.iterable(given) else [given]
        shape = tuple(None if axis is None else operator.index(axis) for axis in axes)
    except TypeError:
        shape = (-1,)
    if len(shape) > MAX_RANK or any(axis is not None and axis < 0 for axis in shape):
        raise SchemaError(
            f"a shape is at most {MAX_RANK} sizes, with None for a ragged axis; got {given!r}"
        )
    return shape
