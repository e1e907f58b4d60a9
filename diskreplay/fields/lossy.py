"""`Lossy`: images stored as JPEG or as video.

A row refers to every packet that its frame needs, from the key frame on. The writer stores a
packet once, as it does any value that the row before has. So a row can be checked, copied or
salvaged alone, and nothing in storage knows of video.
"""

import ctypes
import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from diskreplay.common.extras import needing
from diskreplay.common.types import Array
from diskreplay.errors import CorruptStoreError, SchemaError
from diskreplay.fields.arrays import FixedArray
from diskreplay.fields.codec import Codec, DamagedValueError, Form, Gathered, Reading
from diskreplay.fields.field import MAX_SIDE, Field, is_image, planes_of
from diskreplay.fields.numbers import as_array, listed
from diskreplay.storage.layout import Column, Staging

_GROUPS = {"jpeg": 1, "video": 4}
_SPARE_BYTES = 4 << 20  # A camera's JPEG may have metadata that is larger than its pixels.
_UINT64 = np.dtype("<u8")


def library(name: str, scheme: str) -> Any:
    """The module `jpeg` or `video`, for the field `name`."""
    with needing("cameras", f"field {name!r}, stored as {scheme},"):
        return importlib.import_module(f"diskreplay.fields.images.{scheme}")


def pixels_of(image: Array) -> Array:
    """A view of an image as `[height, width, channels]`."""
    return planes_of(image).transpose(1, 2, 0)


@dataclass(frozen=True)
class Frame:
    """One row's image as it is stored. To NumPy it is the decoded image."""

    codec: "Lossy"
    digest: int
    """A hash of the image as it was given, before any loss."""
    packets: tuple[bytes, ...]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        image = np.empty(self.codec.shape, np.uint8)
        try:
            self.codec.draw(self.packets, image)
        except DamagedValueError as error:
            raise CorruptStoreError(str(error)) from None
        return image.astype(dtype or np.uint8, copy=False)


class Frames(Sequence[Any]):
    """The stored images of many rows, left in their chunks, so that a copy need not touch each.

    An item is a `Frame`, or zeros for padding. `owner` keeps the chunks mapped.
    """

    def __init__(self, codec: "Lossy", gathered: Gathered, owner: object) -> None:
        self.codec, self.gathered, self._owner = codec, gathered, owner

    def __len__(self) -> int:
        return self.gathered.real.size

    def __getitem__(self, index: Any) -> Any:
        return self._each[index]

    @cached_property
    def _each(self) -> list[Frame | Array]:
        codec, digests = self.codec, self.gathered.columns[-1].ravel().tolist()
        try:
            return [
                Frame(codec, digest, codec.packets(at)) if at[0] else np.zeros(codec.shape, "u1")
                for at, digest in zip(codec.places(self.gathered), digests, strict=True)
            ]
        except DamagedValueError as error:
            raise CorruptStoreError(str(error)) from None

    @property
    def nbytes(self) -> int:
        """Roughly as stored; but once any was looked at, as decoded, since all may have been."""
        if "_each" in vars(self):
            return len(self) * int(self.codec.size)
        packets = self.gathered.columns[:-2]
        return sum(int(spans[..., 1].sum()) for spans in packets) // len(packets)


class Lossy(FixedArray):
    """`encode` only checks frames. `FrameEncoder` encodes them, once their streams are known."""

    def __init__(self, name: str, field: Field) -> None:
        if not is_image(field):
            raise SchemaError(
                f"field {name!r} is {field.brief()}, and compress={field.compress!r} takes uint8 "
                "images of one shape: [height, width], with 1 or 3 channels first or last, and "
                f"no side above {MAX_SIDE}. Declare it for the images alone; compress=True "
                "takes any array"
            )
        super().__init__(name, field, heap=True)
        self.scheme = str(field.compress)
        self.group = _GROUPS[self.scheme]
        """The most packets that a frame needs."""
        self.pixel_shape = pixels_of(np.broadcast_to(0, self.shape)).shape
        self._most_bytes = 4 * self.size + _SPARE_BYTES

    @cached_property
    def library(self) -> Any:
        return library(self.name, self.scheme)

    def columns(self) -> list[Column]:
        """Only the digest shows a reset: one image can be encoded in many ways."""
        names = [self.name, *(f"{self.name}.{index}" for index in range(1, self.group))]
        return [
            *(Column(name, exact=False) for name in names),
            Column(f"{self.name}.check", _UINT64, exact=False),
            Column(f"{self.name}.digest", _UINT64),
        ]

    def rows(self, values: Any) -> Any:
        if isinstance(values, Frames):
            return values
        values = listed(values)
        if isinstance(values, np.ndarray) and values.dtype.kind == "S":
            values = values.tolist()
        if isinstance(values, list | tuple | bytes):
            return list(Codec.rows(self, values))
        array = as_array(values, self.name)
        is_padded_jpeg = array.ndim == 2 and len(array) and self._jpeg(array[0]) is not None
        return list(array) if is_padded_jpeg else super().rows(array)

    def _jpeg(self, value: Any) -> bytes | None:
        return given_jpeg(value) if self.scheme == "jpeg" else None

    def encode(self, staging: Staging, rows: Any) -> None:
        is_kept = isinstance(rows, Frames) and self.keeps(rows.codec)
        staging.frames[self.name] = rows if is_kept else [self._checked(value) for value in rows]

    def _checked(self, value: Any) -> Frame | Array:
        if isinstance(value, Frame) and self.keeps(value.codec):
            return value
        if (data := self._jpeg(value)) is None:
            if isinstance(value, bytes):
                raise SchemaError(f"field {self.name!r} takes arrays; only 'jpeg' takes JPEG bytes")
            if (dtype := (value := as_array(value, self.name)).dtype) != np.uint8:
                raise SchemaError(f"field {self.name!r} takes uint8 images, got {dtype}")
            return np.ascontiguousarray(self._one(value))
        shape = jpeg_shape(self.name, data)
        if shape[:2] != self.pixel_shape[:2] or shape[2] > self.pixel_shape[2]:
            raise SchemaError(
                f"field {self.name!r} holds shape {self.shape}, got a JPEG of {shape}"
            )
        try:
            if len(data) > self._most_bytes:
                raise ValueError(f"it has {len(data)} bytes, and the limit is {self._most_bytes}")
            self.library.check(data)
        except ValueError as error:
            raise _bad_jpeg(self.name, error) from None
        return Frame(self, xxh3_64_intdigest(data), (data,))

    def keeps(self, other: "Lossy") -> bool:
        """Whether the packets of another field can be stored in this one as they are."""
        same_quality = self.field.quality in (None, other.field.quality)
        return (self.scheme, self.shape) == (other.scheme, other.shape) and same_quality

    def put(self, staging: Staging, frames: Sequence[Frame]) -> None:
        *packets, check, digest = (column.name for column in self.columns())
        if isinstance(frames, Frames):
            *spans, checks, digests = frames.gathered.columns
            for name, own in zip(packets, spans, strict=True):
                staging.put_spans(name, own[:, 0], own[:, 1], frames)
            staging.put_inline(check, checks)
            return staging.put_inline(digest, digests)
        for index, name in enumerate(packets):
            values = [f.packets[index] if index < len(f.packets) else b"" for f in frames]
            staging.put_each(name, [np.frombuffer(value, np.uint8) for value in values])
        staging.put_inline(check, np.array([_check(f.packets) for f in frames], _UINT64))
        staging.put_inline(digest, np.array([frame.digest for frame in frames], _UINT64))

    def decode(self, gathered: Gathered, reading: Reading) -> Any:
        if reading.form is not Form.STORED:
            return super().decode(gathered, reading)
        frames = Frames(self, gathered, reading)
        if gathered.real.ndim == 1:
            return frames
        return [frames[item * len(real) :][: len(real)] for item, real in enumerate(gathered.real)]

    def _one_by_one(self, spans: Array) -> bool:
        return True

    def places(self, gathered: Gathered) -> list[tuple[int, ...]]:
        """Each packet's span, then the check. Sorted, the frames of a group come in order."""
        *spans, checks, _ = gathered.columns
        packets = np.stack([span.reshape(-1, 2) for span in spans], axis=1)
        packets[:, 1:][packets[:, 1:, 1] == 0] = 0
        listed = packets.reshape(-1, 2 * self.group).tolist()
        return [(*own, check) for own, check in zip(listed, checks.ravel().tolist(), strict=True)]

    def unpack(self, place: tuple[int, ...], target: Array) -> None:
        self.draw(self.packets(place), target)

    def packets(self, place: tuple[int, ...]) -> tuple[bytes, ...]:
        """Checks the checksum first, since decoders hide damage as well as they can."""
        spans = zip(place[:-1:2], place[1::2], strict=True)
        packets = tuple(ctypes.string_at(at, n) for at, n in spans if 0 < n <= self._most_bytes)
        if not packets or _check(packets) != place[-1]:
            raise DamagedValueError(f"a frame of {self.name!r} does not match its checksum")
        return packets

    def draw(self, packets: tuple[bytes, ...], image: Array) -> None:
        try:
            self.library.decode(packets, pixels_of(image))
        except ValueError as error:
            raise DamagedValueError(f"a frame of {self.name!r} cannot be read: {error}") from None


def digest_of(image: Frame | Array) -> int:
    """Equal for images that were given as equal."""
    if isinstance(image, Frame):
        return image.digest
    return xxh3_64_intdigest(np.ascontiguousarray(image).data)


def _check(packets: Sequence[bytes]) -> int:
    check = 0
    for packet in packets:
        check = xxh3_64_intdigest(packet, check)
    return check


def given_jpeg(value: Any) -> bytes | None:
    """Bytes, or a vector of them as OpenCV gives; None for any other value."""
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    is_vector = isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype == np.uint8
    return value.tobytes() if is_vector and value[:3].tobytes() == b"\xff\xd8\xff" else None


def jpeg_shape(name: str, data: bytes) -> tuple[int, ...]:
    try:
        shape: tuple[int, ...] = library(name, "jpeg").shape_of(data)
    except ValueError as error:
        raise _bad_jpeg(name, error) from None
    return shape


def _bad_jpeg(name: str, error: ValueError) -> SchemaError:
    return SchemaError(f"field {name!r} was given bytes that are not a usable JPEG: {error}")
