"""Zarr folders as columns, read only through codecs that are known to hold plain data."""

import math
import os
from collections.abc import Iterator
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.storage import LocalStore, StorePath

from diskreplay.common.types import Array
from diskreplay.datasets import checks
from diskreplay.datasets.checks import IncompleteError, inside, malformed, needing, reading
from diskreplay.datasets.columns import PICKLED, Column
from diskreplay.datasets.files.file import File
from diskreplay.datasets.files.images import encoded_frames

_READ_BYTES = 2 << 20
_IMAGE_CODECS = {
    f"imagecodecs_{name}" for name in ("avif", "jpeg", "jpeg2k", "jpegls", "jpegxl", "png", "webp")
}
_CODECS = {
    *("blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd", "adler32", "crc32", "crc32c"),
    *("bitround", "delta", "fixedscaleoffset", "fletcher32", "packbits", "quantize", "shuffle"),
    *("bytes", "sharding_indexed", "transpose", "vlen-utf8", *_IMAGE_CODECS),
}


class ZarrFolder(File):
    """A zarr group of version 2 or 3."""

    def members(self, group: str) -> list[str]:
        folder = inside(self.path, group)
        names = sorted(os.listdir(folder)) if folder.is_dir() else []
        return [name for name in names if name[0] != "." and name != "zarr.json"]

    def attrs(self, group: str = "") -> dict[str, Any]:
        with malformed("zarr.json"):
            return {**self._json(group, ".zattrs"), **self._json(group).get("attributes", {})}

    def _json(self, path: str, name: str = "zarr.json") -> dict[str, Any]:
        return checks.read_json(inside(self.path, os.path.join(path, name)))

    def _array(self, path: str, name: str) -> Column | None:
        spec = self._json(path, ".zarray") or self._json(path)
        if "shape" in spec:
            with malformed(f"the description of {path!r}"):
                return self._described(path, name, spec)
        folder, members = self.path / path, self.members(path)
        if any(m[0].isdigit() and (folder / m).is_file() for m in members):
            raise IncompleteError(f"{path!r} has chunks but no description")
        if folder.is_file():
            self._job.note(f"skipped the file {path!r}")
        elif not (spec or (folder / ".zgroup").is_file() or any(folder.glob("*/"))):
            raise IncompleteError(f"the description of {path!r} is missing")
        return None

    def _described(self, path: str, name: str, spec: dict[str, Any]) -> Column:
        codecs = set(_codecs(spec))
        if unknown := codecs - _CODECS:
            problem = f"needs the codec {min(unknown)!r}, which is not read"
            return Column.unreadable(name, PICKLED if "pickle" in unknown else problem)
        if codecs & _IMAGE_CODECS:
            with needing("zarr"):
                from imagecodecs.numcodecs import register_codecs
            register_codecs(codecs, verbose=False)
        # From the description that was checked: the library might prefer another in the folder.
        array = zarr.Array.from_dict(StorePath(LocalStore(self.path, read_only=True), path), spec)
        shape, chunks = array.shape, array.shards or array.chunks
        if math.prod(array.chunks) * array.dtype.itemsize > checks.MAX_CHUNK_BYTES:
            return Column.unreadable(name, f"has chunks of over {checks.MAX_CHUNK_BYTES >> 30} GiB")
        grid = [range(-(-size // chunk)) for size, chunk in zip(shape, chunks, strict=True)]
        files = sum(
            f.is_file() and f.name[0] in "c0123456789" for f in (self.path / path).rglob("*")
        )
        # What was never written may be filled in, so a tiny source could claim any size.
        if array.nbytes > checks.MAX_ROW_BYTES and 2 * files < math.prod(map(len, grid)):
            return Column.unreadable(name, f"has shape {shape}, most of which was never written")

        block = array.chunks[0] if shape else 1

        def files_of(start: int, stop: int) -> list[Path]:
            rows = [range(start // chunks[0], -(-stop // chunks[0]))] if shape else []
            keys = map(array.metadata.encode_chunk_key, product(*rows, *grid[1:]))
            return [file for key in keys if (file := self._chunk(f"{path}/{key}"))]

        def read(start: int, stop: int) -> Array:
            files_of(start, stop)
            values = np.empty((stop - start, *shape[1:]), array.dtype)
            # Zarr starts a thread for each chunk that is asked for, and each keeps memory.
            step = block * max(_READ_BYTES // max(block * values[:1].nbytes, 1), 1)
            with reading(repr(path), (Exception,)):  # Each codec has errors of its own.
                for first in range(start, stop, step):
                    rows = slice(first, min(first + step, stop)) if shape else ()
                    values[first - start : first - start + step] = array[rows]
            return values

        if codecs == {"imagecodecs_jpeg"} and _is_frame_by_frame(array, spec) and files == shape[0]:
            frames = encoded_frames(name, files, lambda *r: [*map(Path.read_bytes, files_of(*r))])
            if frames.shape == shape:
                return frames
        compress = bool(codecs - {"bytes"}) or None
        dtype = np.dtype(object) if array.dtype.kind == "T" else array.dtype
        return Column.stored(name, shape, dtype, read, block=block, compress=compress)

    @cached_property
    def _is_whole(self) -> bool:
        """Whether the source is known to have every file that its writer made."""
        suffixes = (file.suffix for file in self.path.rglob("*"))
        was_zipped = self._job.scratch in self.path.parents
        return was_zipped and set(checks.PARTIAL_SUFFIXES).isdisjoint(suffixes)

    def _chunk(self, key: str) -> Path | None:
        """A chunk's file; None if zarr wrote none, as it may for a chunk of the fill value."""
        if (file := inside(self.path, key)).is_file():
            return file
        if not self._is_whole:
            raise IncompleteError(
                f"{key} is missing: either the download is unfinished, or zarr left out a chunk "
                "that holds only the fill value; if the folder is whole, zip it and import the zip"
            )
        return None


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
