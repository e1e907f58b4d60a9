"""JSON under a checksum, as chunk headers and the state file hold it, and checks of its form."""

import json
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from xxhash import xxh64, xxh64_hexdigest

from diskreplay.errors import CorruptStoreError, DiskReplayError

FORMAT = 1
LOG_FEATURE, VERSIONS_FEATURE = "revision-log", "versions"
_FEATURES = (LOG_FEATURE, VERSIONS_FEATURE, "jpeg", "predictor", "video")
_MAGIC = b"DSKRPLAY"
_PREFIX = struct.Struct("<8sQQQ")  # magic, checksum of what follows it, sequence, length
PREFIX_BYTES = _PREFIX.size


def _pieces(document: object) -> list[bytes]:
    """One value may bring its own `json`, which is spliced in. No `null` may come before it."""
    own: list[bytes] = []
    text = json.dumps(document, separators=(",", ":"), default=lambda v: own.append(v.json))
    head, null, tail = text.encode().partition(b"null")
    return [head, *(own or [null]), tail]


def encode(document: object) -> bytes:
    return b"".join(_pieces(document))


def digest(document: object) -> str:
    return xxh64_hexdigest(encode(document))


def seal(document: dict[str, Any], sequence: int = 0) -> bytes:
    pieces = _pieces({"format": FORMAT, "features": [], **document})
    body, check = [struct.pack("<QQ", sequence, sum(map(len, pieces))), *pieces], xxh64()
    for piece in body:
        check.update(piece)
    return b"".join([_MAGIC, struct.pack("<Q", check.intdigest()), *body])


def peek(data: bytes) -> tuple[int, int]:
    """The sequence number and the total size that a document's prefix claims."""
    if len(data) < _PREFIX.size or not data.startswith(_MAGIC):
        return 0, 0
    _, _, sequence, length = _PREFIX.unpack_from(data)
    return sequence, _PREFIX.size + length


def unseal(data: bytes, path: Path, skip: slice | None = None) -> dict[str, Any] | None:
    """The document at the start of `data`, or None if it is torn or damaged.

    The value in the bytes to `skip` is read as null.
    """
    size = peek(data)[1]
    check = xxh64(memoryview(data)[16:size]).intdigest()
    if not 0 < size <= len(data) or _PREFIX.unpack_from(data)[1] != check:
        return None
    text = data[: skip.start] + b"null" + data[skip.stop : size] if skip else data[:size]
    with parsing(path):
        document: dict[str, Any] = json.loads(text[PREFIX_BYTES:])
        version, features = document["format"], document["features"]
    is_known = isinstance(features, list) and all(name in _FEATURES for name in features)
    if version != FORMAT or not is_known:
        raise DiskReplayError(
            f"{path} needs format {version!r:.40} with features {features!r:.200}, and this "
            f"diskreplay reads format {FORMAT} with {list(_FEATURES)}; upgrade diskreplay, or use "
            "the version that wrote it"
        )
    return document


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Report a document of the wrong form, whatever it trips over, as damage to `path`."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise CorruptStoreError(f"{path} is damaged: {error!r}") from error
    except RecursionError:
        raise CorruptStoreError(f"{path} is damaged: it is nested too deeply") from None


def whole(value: object, low: int = 0, high: int = 1 << 62) -> int:
    """`value`, if it is an integer from `low` to `high`."""
    if type(value) is not int or not low <= value <= high:
        raise ValueError(f"{value!r:.40} is not an integer from {low} to {high}")
    return value
