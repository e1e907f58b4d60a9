"""Zarr folders as columns, read only through codecs that are known to hold plain data."""

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.storage import LocalStore, StorePath

from diskreplay.datasets.columns import (
    MAX_CHUNK_BYTES,
    MAX_ROW_BYTES,
    PICKLED,
    Column,
    Columns,
    check_limits,
    reading,
    stored_column,
)
from diskreplay.datasets.extras import needing
from diskreplay.datasets.files.images import encoded_frames
from diskreplay.datasets.files.metadata import inside, malformed, read_json
from diskreplay.datasets.segments import Job
from diskreplay.errors import DatasetError
from diskreplay.storage.layout import Array

_IMAGE_CODECS = {
    f"imagecodecs_{name}" for name in ("avif", "jpeg", "jpeg2k", "jpegls", "jpegxl", "png", "webp")
}
_CODECS = {
    *("blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd", "adler32", "crc32", "crc32c"),
    *("bitround", "delta", "fixedscaleoffset", "fletcher32", "packbits", "quantize", "shuffle"),
    *("bytes", "sharding_indexed", "transpose", "vlen-utf8", *_IMAGE_CODECS),
}


class ZarrFolder:
    """A zarr group of version 2 or 3."""

    def __init__(self, path: Path, job: Job) -> None:
        self._root, self._job = path, job
        self.names = [member.name for member in path.iterdir() if member.is_dir()]
        self.attrs: dict[str, Any] = self._json(".zattrs")
        with malformed("zarr.json"):
            self.attrs |= self._json("zarr.json").get("attributes", {})

    def columns(self, group: str) -> Columns:
        """Every array under a group, by its path from there."""
        found: Columns = {}
        for count, (path, spec) in enumerate(self._walk(group), 1):
            check_limits(count, name := path.removeprefix(f"{group}/"))
            if "shape" in spec and not self._job.skips(name):
                with malformed(f"the description of {path!r}"):
                    found[name] = self._column(name, path, spec)
        return found

    def _json(self, name: str) -> dict[str, Any]:
        return read_json(inside(self._root, name))

    def _walk(self, path: str) -> Iterator[tuple[str, dict[str, Any]]]:
        spec = self._json(f"{path}/.zarray") or self._json(f"{path}/zarr.json")
        yield path, spec
        if "shape" not in spec and (self._root / path).is_dir():
            for member in sorted((self._root / path).iterdir()):
                if member.is_dir():
                    yield from self._walk(f"{path}/{member.name}")

    def _column(self, name: str, path: str, spec: dict[str, Any]) -> Column:
        codecs = set(_codecs(spec))
        if unknown := codecs - _CODECS:
            problem = f"needs the codec {min(unknown)!r}, which is not read"
            return Column.unreadable(name, PICKLED if "pickle" in unknown else problem)
        if codecs & _IMAGE_CODECS:
            with needing("zarr"):
                from imagecodecs.numcodecs import register_codecs
            register_codecs(codecs, verbose=False)
        # From the description that was checked: the library might prefer another in the folder.
        place = StorePath(LocalStore(self._root, read_only=True), path)
        array = zarr.Array.from_dict(place, spec)
        shape, chunks = array.shape, array.shards or array.chunks
        if math.prod(array.chunks) * array.dtype.itemsize > MAX_CHUNK_BYTES:
            return Column.unreadable(name, f"has chunks of over {MAX_CHUNK_BYTES >> 30} GiB")
        expected = math.prod(-(-size // chunk) for size, chunk in zip(shape, chunks, strict=True))
        absent = expected - self._count_chunks(path)
        # As in HDF5, what was never written is filled in, so a tiny folder can claim any size.
        if 2 * absent > expected and array.nbytes > MAX_ROW_BYTES:
            return Column.unreadable(name, f"has shape {shape}, most of which was never written")
        if absent > 0:
            self._job.note(
                f"{absent} of the {expected} chunks of {name!r} have no file and were read as "
                f"{array.fill_value}; zarr leaves such chunks out, but so does a broken download"
            )
        elif codecs == {"imagecodecs_jpeg"} and _is_frame_by_frame(array, spec):

            def fetch(start: int, stop: int) -> list[bytes]:
                places = ((row, 0, 0, 0) for row in range(start, stop))
                keys = map(array.metadata.encode_chunk_key, places)
                return [(self._root / path / key).read_bytes() for key in keys]

            frames = encoded_frames(name, shape[0], fetch)
            if frames.shape == shape:
                return frames

        def read(start: int, stop: int) -> Array:
            with reading(repr(path), (Exception,)):  # Each codec has errors of its own.
                return np.asarray(array[start:stop] if shape else [array[()]])

        dtype = np.dtype(object) if array.dtype.kind == "T" else array.dtype
        column = stored_column(name, shape, dtype, read)
        return replace(column, block=array.chunks[0]) if shape else column

    def _count_chunks(self, path: str) -> int:
        count = 0
        with os.scandir(self._root / path) as entries:
            for entry in entries:
                name = f"{path}/{entry.name}"
                if entry.is_symlink() and inside(self._root, name).is_dir():
                    raise DatasetError(f"{name!r} is a link to a folder; copy the folder in")
                if entry.is_dir():
                    count += self._count_chunks(name)
                elif not entry.is_file():
                    raise DatasetError(f"{name!r} is not a regular file")
                else:
                    count += entry.name[0].isdigit() or entry.name.split(".")[0] == "c"
        return count


def _codecs(spec: dict[str, Any]) -> Iterator[str]:
    """The names of an array's codecs, and of those inside them."""
    listed = [spec.get("compressor")]
    for key in ("filters", "codecs", "index_codecs"):
        listed += spec.get(key) or []
    for codec in filter(None, listed):
        inner = codec.get("configuration", {})
        names = filter(None, (codec.get("id"), codec.get("name"), inner.get("id")))
        yield from (name.removeprefix("numcodecs.") for name in names)
        yield from _codecs(inner)


def _is_frame_by_frame(array: Any, spec: dict[str, Any]) -> bool:
    """Whether each chunk is one whole frame, in a JPEG that any decoder reads alike."""
    settings = spec.get("compressor") or {}
    is_plain = not any(map(settings.get, ("colorspace_data", "colorspace_jpeg", "tables")))
    return is_plain and array.ndim == 4 and array.chunks == (1, *array.shape[1:])
