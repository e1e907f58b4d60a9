"""Zarr folders as columns, read only through codecs that are known to hold plain data."""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.storage import LocalStore, StorePath

from diskreplay.common.types import Array
from diskreplay.datasets.columns import (
    MAX_CHUNK_BYTES,
    MAX_ROW_BYTES,
    PICKLED,
    Column,
    Columns,
    IncompleteError,
    check_limits,
    reading,
    skip_advice,
    stored_column,
)
from diskreplay.datasets.extras import needing
from diskreplay.datasets.files.images import encoded_frames
from diskreplay.datasets.files.metadata import inside, malformed, read_json
from diskreplay.errors import DatasetError

_CHUNK = re.compile(r"(c\b|\d+)(\.\d+)*")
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

    def __init__(
        self, path: Path, skips: Callable[[str], bool], note: Callable[[str], None]
    ) -> None:
        self._root, self._skips, self._note = path, skips, note
        self.names = [m.name for m in path.iterdir() if m.name[0] != "." and m.name != "zarr.json"]
        self.attrs: dict[str, Any] = self._json(".zattrs")
        with malformed("zarr.json"):
            self.attrs |= self._json("zarr.json").get("attributes", {})

    def columns(self, group: str) -> Columns:
        """Every array under a group, by its path from there."""
        found: Columns = {}
        for count, (path, spec) in enumerate(self._walk(group), 1):
            check_limits(count, name := path.removeprefix(f"{group}/"))
            if "shape" in spec:
                with malformed(f"the description of {path!r}"):
                    found[name] = self._column(name, path, spec)
        return found

    def _json(self, name: str) -> dict[str, Any]:
        return read_json(inside(self._root, name))

    def _walk(self, path: str) -> Iterator[tuple[str, dict[str, Any]]]:
        if self._skips(path) or self._skips(path.partition("/")[2]):
            return
        spec = self._json(f"{path}/.zarray") or self._json(f"{path}/zarr.json")
        yield path, spec
        if "shape" not in spec and (self._root / path).is_dir():
            members = sorted((self._root / path).iterdir())
            if any(member.name[0].isdigit() and member.is_file() for member in members):
                raise DatasetError(f"{path!r} has chunks but no description; {skip_advice(path)}")
            for member in filter(Path.is_dir, members):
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
        grid = [range(-(-size // chunk)) for size, chunk in zip(shape, chunks, strict=True)]
        expected = math.prod(map(len, grid))
        files = Counter(map(_kind_of_file, self._files(path)))
        absent = expected - files["chunk"]
        # As in HDF5, what was never written is filled in, so a tiny folder can claim any size.
        if 2 * absent > expected and array.nbytes > MAX_ROW_BYTES:
            return Column.unreadable(name, f"has shape {shape}, most of which was never written")
        if absent > 0 and not files["unfinished"]:
            self._note(
                f"{absent} of the {expected} chunks of {name!r} have no file and were read as "
                f"{array.fill_value}; zarr leaves such chunks out, but so does a broken download"
            )
        elif not absent and codecs == {"imagecodecs_jpeg"} and _is_frame_by_frame(array, spec):

            def fetch(start: int, stop: int) -> list[bytes]:
                places = ((row, 0, 0, 0) for row in range(start, stop))
                keys = map(array.metadata.encode_chunk_key, places)
                return [(self._root / path / key).read_bytes() for key in keys]

            frames = encoded_frames(name, shape[0], fetch)
            if frames.shape == shape:
                return frames

        def read(start: int, stop: int) -> Array:
            if absent > 0 and files["unfinished"]:
                rows = range(start // chunks[0], -(-stop // chunks[0])) if shape else range(0)
                for key in map(array.metadata.encode_chunk_key, product(rows, *grid[1:])):
                    if not (self._root / path / key).is_file():
                        raise IncompleteError(
                            f"{path}/{key} is missing, beside an unfinished download"
                        )
            with reading(repr(path), (Exception,)):  # Each codec has errors of its own.
                return np.asarray(array[start:stop] if shape else [array[()]])

        dtype = np.dtype(object) if array.dtype.kind == "T" else array.dtype
        block = array.chunks[0] if shape else 1
        return stored_column(name, shape, dtype, read, block, bool(codecs - {"bytes"}))

    def _files(self, path: str) -> Iterator[str]:
        with os.scandir(self._root / path) as entries:
            for entry in entries:
                name = f"{path}/{entry.name}"
                if entry.is_symlink() and inside(self._root, name).is_dir():
                    raise DatasetError(f"{name!r} is a link to a folder; copy the folder in")
                if entry.is_dir():
                    yield from self._files(name)
                elif entry.is_file():
                    yield entry.name
                else:
                    raise DatasetError(f"{name!r} is not a regular file")


def _kind_of_file(name: str) -> str:
    """Tools fetch the chunk `1.0` under a longer name, such as `1.0.part` or `.1.0.x7Kq`."""
    if _CHUNK.fullmatch(name):
        return "chunk"
    return "unfinished" if _CHUNK.match(name.removeprefix(".")) else "other"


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
