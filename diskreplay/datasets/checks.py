"""A dataset's files and metadata may be absent, malformed or not what their names say.

They may also name files outside the dataset, or need a library that is not installed.
"""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from natsort import natsort_keygen

from diskreplay.common import extras
from diskreplay.common.advice import option
from diskreplay.errors import DatasetError, DiskReplayError

MAX_ROW_BYTES = 256 << 20
MAX_CHUNK_BYTES = 1 << 30
MAX_COLUMNS = 10_000
MAX_DEPTH = 16
natural_key = natsort_keygen(str)
"""A key that sorts "2" before "10"."""
_MISTAKES = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)
SAVE_ARRAYS = (
    "load it yourself, and save its arrays with numpy.savez or pass them to ReplayBuffer.extend"
)
PARTIAL_SUFFIXES = (".part", ".partial", ".crdownload", ".download", ".incomplete")
_FAILED_DOWNLOADS = {
    rb"\Z": "empty",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to fetch the data",
    rb"(?i)\s*<[!?h]": "a web page, left by a failed download; fetch it again",
}
_LOOKALIKES = {
    rb"#ROSBAG V|\x89MCAP": "a ROS bag, whose topics each have their own rate; convert it to steps",
    rb"\x80|\([dl]p0\n": f"a pickle, which is never loaded since it can run code; {SAVE_ARRAYS}",
    rb"PK.{28}[^/]{1,255}/data\.pkl": f"a pickle from torch.save, never loaded; {SAVE_ARRAYS}",
    rb"PK.{28}(\[Content_Types|_rels/|docProps/|xl/|mimetype)": "a spreadsheet; save it as CSV",
    rb"\x93NUMPY": "a single .npy array; give the folder with all of them, or use numpy.savez",
    rb".{257}ustar": "a tar archive; unpack it first",
}


class IncompleteError(DatasetError):
    """A file of the source is absent, short or damaged. `skip_incomplete` gets past it."""


def listed(names: Collection[str]) -> str:
    """Names for a message: quoted, and not too many."""
    shown = ", ".join(repr(name) for name in list(names)[:12])
    return f"{shown} and {len(names) - 12} more" if len(names) > 12 else shown or "none"


def skip_advice(key: str) -> str:
    return f"to import the rest without it, pass {option('skip', [key])}"


def check_limits(count: int, name: str) -> None:
    """Raise if `count` arrays are too many, or if a name is nested too deep."""
    if count > MAX_COLUMNS or name.count("/") >= MAX_DEPTH:
        raise DatasetError(f"there are over {MAX_COLUMNS} arrays, or groups over {MAX_DEPTH} deep")


def check_file(path: Path, name: str = "this file") -> bytes:
    """A file's first bytes. Raises if it is absent, or of a kind that is never read."""
    if not path.is_file():
        raise IncompleteError(f"{name} is missing")
    with path.open("rb") as stream:
        head = stream.read(4096)
    for error, kinds in ((IncompleteError, _FAILED_DOWNLOADS), (DatasetError, _LOOKALIKES)):
        for pattern, description in kinds.items():
            if re.match(pattern, head, re.DOTALL):
                raise error(f"{name} is {description}")
    return head


def starts_with(path: Path, pattern: bytes, size: int = 200) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.match(pattern, file.read(size), re.DOTALL))


def is_json_list(path: Path) -> bool:
    """Whether this is a JSON list of objects or of lists, in any of Unicode's encodings."""
    return path.suffix.lower() == ".json" and starts_with(path, rb"[\s\0\xbb-\xff]*\[[\s\0]*[\[{]")


def is_begun(path: Path) -> bool:
    """Whether a file is there, or an unfinished download of it."""
    return any(os.path.isfile(f"{path}{suffix}") for suffix in ("", *PARTIAL_SUFFIXES))


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Around the import of a library that only some formats need."""
    try:
        with extras.needing(extra, "this dataset"):
            yield
    except ModuleNotFoundError as error:
        raise DatasetError(str(error)) from error


@contextmanager
def reading(what: str, damage: tuple[type[Exception], ...]) -> Iterator[None]:
    """Turn the errors that a library has for a damaged file into ours. The system's stay."""
    try:
        yield
    except damage as error:
        if isinstance(error, DiskReplayError) or getattr(error, "errno", None) is not None:
            raise
        raise IncompleteError(
            f"{what} cannot be read, so the file is damaged or cut short ({error}); "
            "fetch or save it again"
        ) from error


@contextmanager
def malformed(what: str) -> Iterator[None]:
    """Have the errors from a missing key or a value of the wrong type name their source."""
    try:
        yield
    except DiskReplayError:
        raise
    except _MISTAKES as error:
        raise DatasetError(f"{what} is not as its format has it ({error!r:.200})") from error


def inside(folder: Path, name: str) -> Path:
    """The file with this name in a folder, or an error if the name or a link leads out of it."""
    root = os.path.join(os.path.realpath(folder), "")
    # Hugging Face's cache links each file of `snapshots/<revision>` to one in `blobs`.
    cache, found, _ = root.rpartition("/snapshots/")
    if "\0" not in name and len(name) < 1000:
        path = os.path.realpath(os.path.join(root, name))
        if f"{path}/".startswith((root, f"{cache}/blobs/") if found else root):
            return Path(path)
    raise DatasetError(
        f"{name[:200]!r} leads out of the dataset's folder, and only files inside it are read; "
        "if that is a link of your own, copy the file in"
    )


def fill_template(template: str, values: Mapping[str, Any]) -> str:
    """Fill in `{name}` and `{name:03d}`. `str.format` would also look up any attribute."""

    def fill(match: re.Match[str]) -> str:
        return str(values[match[1]]).zfill(int(match[2] or 0)) if match[1] in values else match[0]

    return re.sub(r"\{(\w+)(?::(?:0(\d\d?))?d)?\}", fill, template)


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file beside the data; empty if there is no such file."""
    if not path.is_file():
        return {}
    check_file(path, path.name)
    if path.stat().st_size > MAX_ROW_BYTES:
        raise DatasetError(f"{path.name} is over {MAX_ROW_BYTES >> 20} MiB")
    return parse_json(path.read_bytes(), path.name)


def parse_json(text: Any, what: str) -> dict[str, Any]:
    """The JSON object in `text`."""
    try:
        value = json.loads(text)
    except (ValueError, TypeError, RecursionError) as error:
        raise DatasetError(f"{what} is not valid JSON ({error})") from error
    if not isinstance(value, dict):
        raise DatasetError(f"{what} is not a JSON object")
    return value
