"""Making a file or folder appear whole or not at all."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from diskreplay.common.urls import local_path
from diskreplay.storage.system import sync_file, sync_folder


@contextmanager
def staged(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A path to build at, which is synced and renamed to `path` if the block succeeds."""
    _refuse_existing(target := local_path(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".diskreplay-partial-", dir=target.parent) as folder:
        draft = Path(folder) / target.name
        yield draft
        for entry in (*draft.rglob("*"), draft):
            (sync_folder if entry.is_dir() else sync_file)(entry)
        _refuse_existing(target)
        draft.rename(target)
    sync_folder(target.parent)


def _refuse_existing(target: Path) -> None:
    if os.path.lexists(target):
        raise FileExistsError(errno.EEXIST, "The target already exists", str(target))
