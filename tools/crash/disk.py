"""A disk that remembers what was synced, and so can say what a power loss might leave."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from random import Random
from unittest.mock import patch

from diskreplay.storage import system

SYNCS = ("data", "log", "state", "new-file", "folder", "parent")
_PAGE, _SECTOR = 4096, 512
_file_numbers = count()


@dataclass(frozen=True)
class History:
    """Every version that a folder's entries and files have had since each was last synced.

    The first is the durable one. Files go by number, since a rename or a deletion may be lost.
    """

    linked: bool = False
    """Whether the folder's own entry in its parent is durable."""
    names: dict[str, tuple[int | None, ...]] = field(default_factory=dict)
    files: dict[int, tuple[bytes, ...]] = field(default_factory=dict)

    def after_power_loss(self, random: Random) -> dict[str, bytes] | None:
        """Each entry, size and page takes any of its versions, whatever became of the others."""
        if not self.linked and random.random() < 0.5:
            return None
        entries, unit = _chooser(random), random.choice((_PAGE, _PAGE, _SECTOR))
        numbers = {name: entries(versions) for name, versions in sorted(self.names.items())}
        return {
            name: _mixed(self.files[number], unit, _chooser(random))
            for name, number in numbers.items()
            if number is not None
        }

    def after_kill(self) -> dict[str, bytes]:
        present = {name: versions[-1] for name, versions in self.names.items()}
        return {name: self.files[n][-1] for name, n in present.items() if n is not None}


def _chooser(random: Random) -> Callable:
    """Mostly old, mostly new or in between: each finds faults that the others rarely do."""
    newest = random.choice((0, 0.5, 0.9, 1))

    def choose(versions: tuple) -> object:
        if random.random() < newest:
            return versions[-1]
        return random.choice((versions[0], random.choice(versions)))

    return choose


def _mixed(versions: tuple[bytes, ...], unit: int, choose: Callable) -> bytes:
    if len(versions) == 1:
        return versions[0]
    size = len(choose(versions))
    starts = range(0, size, unit)
    return b"".join(choose(versions)[at : at + unit].ljust(unit, b"\0") for at in starts)[:size]


def write_image(folder: Path, image: dict[str, bytes] | None) -> None:
    if image is not None:
        folder.mkdir()
        for name, data in image.items():
            (folder / name).write_bytes(data)


class Disk:
    """Watches one store's folder. The syncs named `without` are made to have no effect.

    Given a `history`, the folder holds its `after_kill`. Otherwise all that it holds is durable.
    """

    def __init__(self, folder: Path, without: str | None, history: History | None = None) -> None:
        self._folder, self._without = folder, without
        self._lock = threading.RLock()
        # Held open, so that the system does not give their inodes to other files.
        self._descriptors: dict[int, int] = {}
        self._numbers: dict[int, int] = {}
        self._history = history or History(linked=folder.exists())
        for name, versions in self._history.names.items():
            if versions[-1] is not None:
                self._number(name, versions[-1])
        if history is None:
            seen = self.look()
            names = {name: versions[-1:] for name, versions in seen.names.items()}
            files = {number: versions[-1:] for number, versions in seen.files.items()}
            self._history = History(seen.linked, names, files)

    @contextmanager
    def watching(self, before_sync: Callable[[str, History], None]) -> Iterator[None]:
        def sync(path: Path) -> None:
            with self._lock:
                kind = self._kind_of(path)
                before_sync(kind, self.look())
                if kind != self._without:
                    self._history = _synced(self._history, kind, path)

        try:
            with patch.multiple(system, sync_file=sync, sync_folder=sync):
                yield
        finally:
            with self._lock:
                for descriptor in self._descriptors.values():
                    os.close(descriptor)

    def look(self) -> History:
        """Note what the folder holds now."""
        with self._lock:
            old, present = self._history, {}
            for name in os.listdir(self._folder) if self._folder.exists() else ():
                with suppress(FileNotFoundError):  # Another thread may have just deleted it.
                    present[name] = self._number(name, next(_file_numbers))
            names = {
                name: _with(old.names.get(name, (None,)), present.get(name))
                for name in old.names.keys() | present.keys()
            }
            files = {
                n: old.files.get(n, (b"",)) for ns in names.values() for n in ns if n is not None
            }
            for number in present.values():
                descriptor = self._descriptors[number]
                data = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
                files[number] = _with(files[number], data)
            self._history = History(old.linked, names, files)
            return self._history

    def _number(self, name: str, unless_known: int) -> int:
        descriptor = os.open(self._folder / name, os.O_RDONLY)
        number = self._numbers.setdefault(os.fstat(descriptor).st_ino, unless_known)
        if self._descriptors.setdefault(number, descriptor) != descriptor:
            os.close(descriptor)
        return number

    def _kind_of(self, path: Path) -> str:
        kinds = {self._folder: "folder", self._folder.parent: "parent"}
        file = {".h5": "data", ".bin": "log", system.UNFINISHED: "new-file"}.get(
            path.suffix, "state"
        )
        return kinds.get(path, file)


def _synced(history: History, kind: str, path: Path) -> History:
    if kind == "parent":
        return replace(history, linked=True)
    if kind == "folder":
        names = {name: ns[-1:] for name, ns in history.names.items() if ns[-1] is not None}
        return replace(history, names=names)
    if (number := history.names.get(path.name, [None])[-1]) is None:
        raise FileNotFoundError(path)
    return replace(history, files=history.files | {number: history.files[number][-1:]})


def _with(versions: tuple, newest: object) -> tuple:
    return versions if versions[-1] == newest else (*versions, newest)
