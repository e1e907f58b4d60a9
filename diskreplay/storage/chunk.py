"""A chunk file, opened from its checksummed header without libhdf5."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh64

from diskreplay.common.types import Array
from diskreplay.errors import CorruptStoreError
from diskreplay.storage import checksummed_json, system
from diskreplay.storage.checksummed_json import whole
from diskreplay.storage.layout import HEADER, LOW_BITS, REFERENCES

_NAME = re.compile(r"chunk-(\d{8,18})\.h5")


def chunk_path(folder: Path, number: int) -> Path:
    return folder / f"chunk-{number:08d}.h5"


def chunk_number(name: str) -> int | None:
    match = _NAME.fullmatch(name)
    return int(match[1]) if match else None


def metadata_ranges(
    rows_offset: int, rows_size: int, heap_offset: int, heap_size: int, size: int
) -> list[tuple[int, int]]:
    """The parts of a chunk file that are neither its header, nor its rows, nor its heap."""
    rows_end, heap_end = rows_offset + rows_size, heap_offset + heap_size
    return [(system.PAGE, rows_offset), (rows_end, heap_offset), (heap_end, size)]


class Chunk:
    """A read-only map of a chunk: `slots` records, then a heap."""

    def __init__(self, folder: Path, number: int) -> None:
        self.number = number
        self.path = chunk_path(folder, number)
        with system.opened(self.path) as descriptor:
            header = checksummed_json.unseal(os.pread(descriptor, system.PAGE, 0), self.path)
            if header is None:
                raise CorruptStoreError(f"{self.path} has a damaged header")
            with checksummed_json.parsing(self.path):
                self._parse(header)
            size = os.fstat(descriptor).st_size
            if size < self.size:
                raise CorruptStoreError(f"{self.path} is cut short: {size} of {self.size} bytes")
            self.map = system.Map(descriptor, self.size)
        self.map.read_ahead(False)
        self.headers: Array = np.ndarray(
            self.slots, HEADER, self.map.bytes(), self.rows_offset, (self.record_size,)
        )

    def _parse(self, header: dict[str, Any]) -> None:
        self.uuid = str(header["uuid"])
        whole(header["chunk"], self.number, self.number)
        self.size = whole(header["size"])
        self.references = whole(header["references"])
        self.record_size = whole(header["record_size"], REFERENCES + 8 * self.references)
        self.slots = whole(header["slots"], 1)
        self.heap_size = whole(header["heap_size"], 0, LOW_BITS)
        self.heap_offset = whole(header["heap_offset"], 0, self.size - self.heap_size)
        self.rows_size = self.slots * self.record_size
        self.rows_offset = whole(header["rows_offset"], 0, self.heap_offset - self.rows_size)
        whole(self.rows_offset % 4, 0, 0)  # An atomic store must be aligned.
        self._schema_offset = whole(header["schema_offset"])
        self._schema_size = whole(header["schema_size"])
        self._metadata_check = whole(header["metadata_check"], 0, 1 << 64)

    def record_address(self, slot: int) -> int:
        return self.map.address + self.rows_offset + slot * self.record_size

    @property
    def heap_address(self) -> int:
        return self.map.address + self.heap_offset

    def heap_end(self, start: int, stop: int) -> int:
        """The end of the last heap value that these slots refer to."""
        offset = self.rows_offset + start * self.record_size + REFERENCES
        shape, strides = (stop - start, self.references, 2), (self.record_size, 8, 4)
        references: Array = np.ndarray(shape, "<u4", self.map.bytes(), offset, strides)
        return int((references[..., 0] + references[..., 1]).max(initial=0))

    def metadata_is_intact(self) -> bool:
        """Whether everything that h5py reads, other than the rows and the heap, is as made."""
        parts = self.rows_offset, self.rows_size, self.heap_offset, self.heap_size, self.size
        digest = xxh64()
        for start, stop in metadata_ranges(*parts):
            digest.update(self.map.bytes()[start:stop].data)
        return digest.intdigest() == self._metadata_check

    def schema_text(self) -> bytes:
        """The chunk's own copy of the schema, for a store whose state file is lost."""
        return self.map.bytes()[self._schema_offset :][: self._schema_size].tobytes()
