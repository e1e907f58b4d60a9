"""What every codec does, and what it is given when a batch is read."""

import enum
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from diskreplay.common.types import Array
from diskreplay.errors import SchemaError
from diskreplay.fields.field import Field
from diskreplay.fields.numbers import is_frame, listed
from diskreplay.storage.layout import Column, Staging

Allocate = Callable[[int], Array]
"""Gives that many uninitialised bytes. The loader's gives pinned memory."""
_TRUSTED_BYTES = 256 << 20
_STORAGE = ("compress", "quality", "heap", "predictor")


class Form(enum.Enum):
    BATCH = enum.auto()
    """With a leading batch axis."""
    ITEM = enum.auto()
    """One item, with no batch axis."""
    ROWS = enum.auto()
    """As `extend` takes them: nothing padded, and graphs as a list."""
    RAW = enum.auto()
    """As ROWS, but without torch: each graph is a dict of arrays."""
    STORED = enum.auto()
    """As ROWS, but lossy images stay encoded: each is a `Frame`."""


class DamagedValueError(Exception):
    """A stored value makes no sense. The view finds the file, and raises `CorruptStoreError`."""


class Expanded(NamedTuple):
    """Decompressed values, and the memory that holds the newest of them."""

    values: Array
    """For each value so far: its stored address and length, then its raw ones."""
    memory: Array


class Packed(NamedTuple):
    """Large values of one field, to be decoded along with those of the others."""

    scheme: str
    places: list[tuple[int, ...]]
    """Where each is stored, starting with an address; 0 if there is none."""
    targets: Array
    unpack: Callable[[tuple[int, ...], Array], None]


@dataclass
class Reading:
    """One read of a batch, shared by its codecs."""

    ids: Array
    form: Form
    allocate: Allocate
    output: Callable[[Array], Any]
    """Makes an array what the user asked for: a tensor, or itself."""
    check_rows: Callable[[], None]
    """Checks the checksums of the batch's rows."""
    lengths: dict[str, Any] = field(default_factory=dict)
    offsets: dict[str, Any] | None = None
    """Given if ragged fields are to be joined, and not padded."""
    expanded: list[Expanded] = field(default_factory=list)
    packed: list[Packed] = field(default_factory=list)

    def guard(self, size: int) -> None:
        """Call before allocating a size that came from a file: damage could make it huge."""
        if size > _TRUSTED_BYTES:
            self.check_rows()

    def empty(self, shape: Sequence[int], dtype: Any) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        return np.ndarray(shape, dtype, self.allocate(size))

    def copy(self, values: Array, dtype: Any = None) -> Any:
        """As `array`, for values that are not yet in the batch's memory."""
        target = self.empty(values.shape, dtype or values.dtype)
        target[...] = values
        return self.array(target)

    def array(self, array: Array) -> Any:
        """An array with a batch axis, in the form and the type asked for."""
        return self.output(array)[0] if self.form is Form.ITEM else self.output(array)


@dataclass
class Gathered:
    """The columns of one field for a batch. Their leading axes are those of `real`."""

    name: str
    real: Array
    """`[items]` or `[items, steps]`; false where a step is padding, and its columns zeros."""
    columns: list[Array]
    """In the codec's order: values if inline, otherwise (address, length) spans."""


class Codec(ABC):
    """Stores and reads one field. `name` is its flat name."""

    kind: ClassVar[str]
    scheme = ""
    """The format's feature that its values need, if any."""

    def __init__(self, name: str, field: Field) -> None:
        self.name = name
        self.field = field

    def describe(self) -> dict[str, Any]:
        """Plain data from which the codec is made again. Equal for `X` and its `next_X`."""
        return {"kind": self.kind, **self.field.plain()}

    def form(self) -> object:
        """Equal for codecs that give the same batches."""
        return {k: v for k, v in self.describe().items() if k not in _STORAGE}

    @abstractmethod
    def columns(self) -> list[Column]:
        """Its columns, whose names start with its own."""

    def size_places(self) -> tuple[int, list[int]] | None:
        """Which inline column tells a value's size, and which of its numbers add up to that."""
        return None

    def rows(self, values: Any) -> Any:
        """What `extend` was given for this field, as a list or an array along its rows."""
        values = listed(values)
        is_sequence = isinstance(values, Sequence) and not isinstance(values, str | bytes)
        # A data frame would give the names of its columns.
        if is_sequence or (hasattr(type(values), "ndim") and values.ndim and not is_frame(values)):
            return list(values)
        raise SchemaError(
            f"extend takes a list of values for field {self.name!r}, one per row, got "
            f"{type(values).__name__}; to store one row, use add()"
        )

    @abstractmethod
    def encode(self, staging: Staging, rows: Any) -> None:
        """Check `staging.count` values, as `rows` gives them, and fill this field's columns."""

    @abstractmethod
    def decode(self, gathered: Gathered, reading: Reading) -> Any:
        """The field's value in a batch. It must not refer to the maps or to `reading.expanded`."""
