"""TFRecord files of `tf.train.Example`s, as TensorFlow Datasets describes them in features.json."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tfrecord import TFRecordWriter, example_pb2

from diskreplay.common.types import Array
from diskreplay.datasets.checks import check_limits, reading
from diskreplay.datasets.columns import Column
from diskreplay.datasets.files.images import encoded_frames
from diskreplay.fields.field import DTYPES
from diskreplay.fields.tree import join

Example = Mapping[str, Any]
Spec = dict[str, Any]

_MAX_RECORD_BYTES = 2 << 30  # Protobuf's own limit.


def examples(path: Path, name: str) -> Iterator[Example]:
    """Each record's features. The library's own iterator checks neither sizes nor checksums."""
    with path.open("rb") as file, reading(name, (DecodeError, EOFError)):

        def checked(size: int) -> bytes:
            if size + 4 > min(path.stat().st_size - file.tell(), _MAX_RECORD_BYTES):
                raise EOFError(f"a record at byte {file.tell()} does not fit in it")
            data = file.read(size)
            if file.read(4) != TFRecordWriter.masked_crc(data):
                raise DecodeError(f"a checksum before byte {file.tell()} is wrong")
            return data

        while file.peek(1):
            size = int.from_bytes(checked(8), "little")
            yield example_pb2.Example.FromString(checked(size)).features.feature


def leaves(spec: Spec, name: str = "") -> dict[str, Spec]:
    """The description of each feature, by its key in a record."""
    if name == "steps" and "sequence" in spec:
        spec = spec["sequence"]["feature"]
    if "featuresDict" not in spec:
        return {name: spec}
    found: dict[str, Spec] = {}
    for key, member in sorted(spec["featuresDict"].get("features", {}).items()):
        check_limits(len(found) + 1, name)
        found |= leaves(member, join(name, key))
    return found


def column(feature: Any, key: str, spec: Spec) -> Column:
    """One feature of a record, or None, with a row for each step."""
    kind = next((k for k in ("tensor", "image", "text", "classLabel") if k in spec), None)
    if kind is None:
        return Column.unreadable(key, f"is a {spec.get('pythonClassName')}, which is not read")
    if feature is None or not (held := feature.WhichOneof("kind")):
        return Column.unreadable(key, "has no values")
    values = getattr(feature, held).value
    form = spec[kind]
    shape = tuple(int(size) for size in form.get("shape", {}).get("dimensions", ()))
    dtype = form.get("dtype", "int64" if kind == "classLabel" else "string")
    if kind == "image":
        return _images(encoded_frames(key, len(values), lambda a, b: values[a:b]), dtype)
    if min(shape, default=1) < 1 or dtype not in (*DTYPES, "string"):
        return Column.unreadable(key, f"has dtype {dtype} and shape {shape}, which is not fixed")
    if form.get("encoding", "none").lower() != "none":
        return _from_bytes(key, values, shape, np.dtype(dtype), form["encoding"].lower() == "zlib")
    size = math.prod(shape)
    if len(values) % size or (held == "bytes_list") != (dtype == "string"):
        return Column.unreadable(key, f"does not hold {dtype} rows of shape {shape}")
    wanted = np.dtype(object if dtype == "string" else dtype)

    def read(start: int, stop: int) -> Array:
        rows = np.array(values[start * size : stop * size], object if dtype == "string" else None)
        return rows.astype(wanted).reshape(stop - start, *shape)

    return Column.stored(key, (len(values) // size, *shape), wanted, read)


def _images(frames: Column, dtype: str) -> Column:
    if frames.problem:
        return frames
    if dtype == "float32" and frames.shape[3:] == (4,):  # Each float's bytes are a PNG's pixel.
        shape, read = (*frames.shape[:3], 1), frames.read
        return Column(frames.name, shape, np.dtype(dtype), lambda a, b: read(a, b).view("<f4"))
    if frames.dtype.name != dtype:
        return Column.unreadable(frames.name, f"holds {dtype} frames that decode as {frames.dtype}")
    return frames


def _from_bytes(
    key: str, values: Sequence[bytes], shape: tuple[int, ...], dtype: np.dtype[Any], zipped: bool
) -> Column:
    """Rows that are each saved as their bytes."""
    size = math.prod(shape) * dtype.itemsize

    def read(start: int, stop: int) -> Array:
        with reading(repr(key), (zlib.error, ValueError, TypeError)):
            rows = values[start:stop]
            if zipped:
                rows = [zlib.decompressobj().decompress(row, size + 1) for row in rows]
            return np.stack([np.frombuffer(row, dtype).reshape(shape) for row in rows])

    return Column.stored(key, (len(values), *shape), dtype, read)
