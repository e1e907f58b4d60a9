"""Files that are written once and named after their checksum: checkpoints, above all."""

import os
from pathlib import Path

from xxhash import xxh64_hexdigest

from diskreplay.errors import CorruptStoreError
from diskreplay.storage import system


def blob_name(kind: str, suffix: str, data: bytes) -> str:
    return f"{kind}-{xxh64_hexdigest(data)}.{suffix}"


def fits_name(name: str, data: bytes) -> bool:
    return blob_name(name.partition("-")[0], name.partition(".")[2], data) == name


def read_blob(folder: Path, name: str, limit: int) -> bytes:
    """The file's bytes. It is damaged if it has more than `limit`."""
    path = folder / name
    try:
        with system.opened(path) as descriptor, open(descriptor, "rb", closefd=False) as file:
            data = file.read() if os.fstat(descriptor).st_size <= limit else b""
    except FileNotFoundError:
        raise CorruptStoreError(f"{path} is missing") from None
    if not fits_name(name, data):
        raise CorruptStoreError(f"{path} is damaged: its checksum does not match")
    return data
