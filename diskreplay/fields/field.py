"""How users describe a field."""

import math
import operator
import re
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from diskreplay.common.types import Array
from diskreplay.errors import SchemaError

KINDS = ("json", "str", "graph")
LOSSY = ("jpeg", "video")
Compress = bool | Literal["jpeg", "video"]
MAX_RANK, MAX_SIDE = 16, 8192
DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
)
EXACT_NAME = re.compile(
    r"mask|segm|seg(?![a-z])|semantic|panoptic|instance|label|depth|disparity", re.IGNORECASE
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


def widened(values: Array) -> Array:
    """NumPy values with bfloat16, which few libraries know, made float32."""
    return values.astype(np.float32) if is_bfloat16(values.dtype) else values


@dataclass(frozen=True)
class Field:
    """Declares a field's dtype, shape and compression. `None` is inferred from the first row.

    Args:
        dtype: A NumPy or torch dtype, or `"json"` for any JSON value, `"str"` or `"graph"`.
        shape: That of one row's value. `None` inside it is an axis whose size varies (ragged).
        compress: `True` compresses each value losslessly. `"jpeg"` and `"video"` are for uint8
            images, and lose some detail.
        quality: For those two: from 1 to 100, where more keeps more detail in more bytes.
    """

    dtype: Any = None
    shape: tuple[int | None, ...] | None = None
    compress: Compress = False
    quality: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", _dtype(self.dtype))
        object.__setattr__(self, "shape", _shape(self.shape))
        object.__setattr__(self, "compress", check_compress(self.compress))
        object.__setattr__(self, "quality", _quality(self.quality, self.compress))
        if isinstance(self.dtype, str) and self.shape:
            raise SchemaError(f"a {self.dtype} field has no shape, got {self.shape}")

    def brief(self) -> str:
        axes = ", ".join("*" if axis is None else str(axis) for axis in self.shape or ())
        return f"{self.dtype}[{axes}]" if axes else str(self.dtype)

    def plain(self) -> dict[str, Any]:
        dtype = None if self.dtype is None else str(self.dtype)
        shape = None if self.shape is None else list(self.shape)
        quality = {"quality": self.quality} if self.quality else {}
        return {"dtype": dtype, "shape": shape, "compress": self.compress, **quality}

    def stored_like(self, other: "Field") -> "Field":
        """This field, with the compression of another."""
        return replace(self, compress=other.compress, quality=other.quality)


def declaring(name: str, arguments: str) -> str:
    """The argument of `ReplayBuffer` that an error advises."""
    return f"fields={{{name!r}: Field({arguments})}}"


def shape_advice(name: str, held: tuple[int | None, ...], got: tuple[int, ...]) -> str:
    """The declaration under which a field would take a shape that it refuses."""
    if len(held) != len(got):
        return f"for shapes of any rank, a new store can declare {declaring(name, repr('json'))}"
    shape = tuple(size if size == own else None for size, own in zip(held, got, strict=True))
    return f"for sizes that vary, a new store can declare {declaring(name, f'shape={shape}')}"


def check_compress(given: Any) -> Compress:
    if not isinstance(given, str):
        return bool(given)
    if given not in LOSSY:
        raise SchemaError(f"compress must be True, False, 'jpeg' or 'video', got {given!r:.40}")
    return "jpeg" if given == "jpeg" else "video"


def _quality(given: Any, compress: Compress) -> int | None:
    if given is None:
        return None
    if compress not in LOSSY:
        raise SchemaError(f"quality is for compress='jpeg' or 'video', not compress={compress}")
    if isinstance(given, bool) or not isinstance(given, int | np.integer) or not 1 <= given <= 100:
        raise SchemaError(f"quality must be an integer from 1 to 100, got {given!r:.40}")
    return int(given)


def is_image(field: Field) -> bool:
    """Whether it is uint8 `[height, width]`, alone or with 1 or 3 channels first or last."""
    shape = field.shape or ()
    has_channels = len(shape) == 3 and not {shape[0], shape[2]}.isdisjoint((1, 3))
    fits = all(side is not None and 0 < side <= MAX_SIDE for side in shape)
    return str(field.dtype) == "uint8" and (len(shape) == 2 or has_channels) and fits


def planes_of(image: Array) -> Array:
    """A view of an image as `[channels, height, width]`. If both could be, channels are last."""
    if image.ndim == 2:
        return image[None]
    return image.transpose(2, 0, 1) if image.shape[2] in (1, 3) else image


def _is_picture(name: str, field: Field) -> bool:
    """Whether it is a colour image that may lose detail: no mask or depth, by channels or name."""
    if not is_image(field) or EXACT_NAME.search(name):
        return False
    return len(planes_of(np.broadcast_to(0, [side or 0 for side in field.shape or ()]))) == 3


def compressed(field: Field, compress: Compress, name: str) -> Field:
    """A field as a whole store's `compress` leaves it: lossy only if it is a large picture."""
    if not check_compress(compress) or not is_large(field):
        return field
    if compress in LOSSY and compress != field.compress and _is_picture(name, field):
        return replace(field, compress=compress, quality=None)
    return replace(field, compress=field.compress or True)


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
