"""`push` and `pull`, which are one transfer in its two directions."""

import os
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from diskreplay.common import urls
from diskreplay.errors import CorruptStoreError, DiskReplayError, OvertakenError, UploadedError
from diskreplay.mirror.bucket import Bucket
from diskreplay.mirror.folder import Folder
from diskreplay.mirror.source import Source
from diskreplay.storage.state import State

T = TypeVar("T")
Place = Folder | Bucket
_ATTEMPTS = 50


def place_of(place: str | os.PathLike[str], single_writer: bool = False) -> Place:
    text = re.sub(r"^(file|local):(//|(?=/))", "", os.fspath(place))
    if not text:
        raise ValueError("the place of a copy is a folder or a URL, got an empty string")
    if text != text.strip():  # It would name another place, which holds nothing.
        raise ValueError(
            f"{urls.redact(text, text.strip())!r} starts or ends with a space; remove it"
        )
    return Bucket(text, single_writer) if urls.is_url(text) else Folder(urls.local_path(text))


def retrying(action: Callable[[], T]) -> T:
    for _ in range(_ATTEMPTS):
        with suppress(OvertakenError):
            return action()
    return action()


def send(source: Place, target: Place, *, uuid: str | None = None, progress: bool = False) -> State:
    """Make `target` a whole copy of `source`, which must be the store `uuid` if that is given."""

    # Only once the target has been read: a push that came between would seem to be ahead.
    def take() -> Source:
        taken = source.source()
        if uuid not in (None, taken.state.uuid):
            raise CorruptStoreError(f"{source.name} was replaced by another store; reopen it")
        return taken

    if source.name == target.name:
        raise DiskReplayError(f"{source.name} cannot be a copy of itself")
    if retrying(source.state) is None:  # Before the target is touched.
        source.source()
    return retrying(lambda: target.receive(take, progress))


def read_copy(url: str) -> tuple[str, State, dict[str, int]]:
    """A copy's name without credentials, its state and its files' sizes. No row is fetched."""
    place = place_of(url)
    try:
        source = retrying(place.source)
    except UploadedError:
        assert isinstance(place, Bucket)
        return place.name, *place.uploaded()
    return place.name, source.state, source.sizes


def push(
    path: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    uuid: str | None = None,
    progress: bool = False,
    single_writer: bool = False,
) -> None:
    send(
        Folder(urls.local_path(path)), place_of(target, single_writer), uuid=uuid, progress=progress
    )


def pull(
    source: str | os.PathLike[str], path: str | os.PathLike[str], *, progress: bool = False
) -> None:
    """Make the folder `path` a whole copy of the store at `source`, fetching only what it lacks.

    If this is cut short, `path` is as it was, and the next call goes on from what had arrived.
    If the source has since gone back to a checkpoint, a warning names the checkpoint that keeps
    what `path` held.

    Args:
        source: A folder, or a URL that a store was pushed or uploaded to.
        path: A new or empty folder, or an older copy of the same store.
        progress: Whether to draw a bar, if stderr is a terminal.

    Raises:
        DiskReplayError: `path` holds another store, or changes that `source` does not have.
        CorruptStoreError: What would be copied is damaged.
        OSError: `source` holds no store, or cannot be reached.
    """
    place, folder = place_of(source), Folder(urls.local_path(path), local=True)
    try:
        send(place, folder, progress=progress)
    except UploadedError:
        assert isinstance(place, Bucket)
        disk = next(each for each in (folder.path, *folder.path.parents) if each.exists())
        with tempfile.TemporaryDirectory(prefix=".diskreplay-download-", dir=disk) as plain:
            place.download(Path(plain))
            send(Folder(Path(plain)), folder, progress=progress)
