"""A copy behind a URL. Objects cannot be locked, so none is ever overwritten.

Push number `n` adds parts named `FILE.n.DIGEST`, and then `state.n`, which lists the parts of each
file. It creates that only if it is absent, so of two pushes that overlap, one starts again.
The first push marks the place with `.incoming` until its state is there.
"""

import errno
import posixpath
import re
import secrets
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from diskreplay.common import urls
from diskreplay.common.advice import option
from diskreplay.common.extras import advice
from diskreplay.common.threads import Pool
from diskreplay.errors import CorruptStoreError, DiskReplayError, OvertakenError, UploadedError
from diskreplay.mirror.source import (
    PART,
    PROBE,
    Source,
    digest_of,
    in_threads,
    lacking,
    needed,
    no_parent,
    send_each,
)
from diskreplay.storage import checksummed_json, history
from diskreplay.storage.files import is_ours
from diskreplay.storage.reader import INCOMING
from diskreplay.storage.state import State
from diskreplay.storage.statefile import MAX_STATE_BYTES, STATE_FILE, read_state_file

ATOMIC = {"s3", "gs", "abfs", "memory"}
"""Protocols whose clients leave it to the server to refuse a name that is taken.

Others look and then write, which no test with one writer can tell from that. For a zonal bucket,
gcsfs may overwrite without looking, which the test in `check_writable` does show.
"""
_REFUSALS = errno.EEXIST, errno.EINVAL  # s3fs gives the second for some servers' failed condition.
_KEY = re.compile(r"state\.(\d{1,18})|\w+-\w+\.\w+\.(\d{1,18})\.[0-9a-f]{32}")


class Listing(NamedTuple):
    """The sizes of the copy's objects, and the push that added each."""

    sizes: dict[str, int]
    pushes: dict[str, int]
    others: set[str]

    def states(self) -> list[str]:
        """Newest first."""
        keys = (key for key in self.pushes if key.startswith(f"{STATE_FILE}."))
        return sorted(keys, key=self.pushes.__getitem__, reverse=True)

    def newest(self) -> int:
        return max((self.pushes[key] for key in self.states()), default=0)


class Bucket:
    """Any place that fsspec knows. No error that it raises shows the URL's credentials."""

    def __init__(self, url: str, single_writer: bool = False) -> None:
        self._url, self.name = url, urls.redact(url, url)
        self._single_writer, self._is_writable = single_writer, False

    @cached_property
    def _client(self) -> tuple[Any, str]:
        import fsspec

        system, root = fsspec.url_to_fs(self._url, skip_instance_cache=True)
        if system.async_impl:  # Its loop looks up hosts in a pool, and must do so at exit too.
            system.loop.set_default_executor(Pool(thread_name_prefix="fsspec"))
        return system, root.rstrip("/")

    def call(self, action: Callable[[Any, str], Any]) -> Any:
        """Run `action(file system, root)`. Whatever the client raises becomes an `OSError`."""
        try:
            return action(*self._client)
        except Exception as error:
            text = urls.redact(f"{type(error).__name__}: {error}", self._url)
            if isinstance(error, ImportError):
                hint = f"for S3, {advice('s3')}"
                failure: Exception = ImportError(f"{self.name} needs a client ({hint}): {text}")
            elif isinstance(error, FileNotFoundError):
                failure = FileNotFoundError(errno.ENOENT, text, self.name)
            elif isinstance(error, FileExistsError):
                failure = FileExistsError(errno.EEXIST, text, self.name)
            else:
                code = errno.EACCES if isinstance(error, PermissionError) else None
                failure = OSError(code or getattr(error, "errno", 0) or errno.EIO, text, self.name)
                if getattr(error, "errno", 0) not in _REFUSALS:
                    vars(self).pop("_client", None)  # Its connection may be gone for good.
        raise failure  # Out here, so that the client's own error is not kept as its context.

    def get(self, key: str) -> bytes:
        data: bytes = self.call(lambda system, root: system.cat_file(f"{root}/{key}"))
        return data

    def _put(self, key: str, data: bytes, **options: str) -> None:
        self.call(lambda system, root: system.pipe_file(f"{root}/{key}", data, **options))

    def _create(self, key: str, data: bytes) -> None:
        """A server that has no conditional write may refuse to be asked for one."""
        self._put(key, data, **({} if self._single_writer else {"mode": "create"}))

    def _delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self.call(lambda system, root: system.rm_file(f"{root}/{key}"))

    def _sizes(self) -> dict[str, int]:
        found = []
        with suppress(FileNotFoundError):
            self.call(lambda system, root: system.invalidate_cache())
            found = self.call(lambda system, root: system.ls(root, detail=True))
        root = self.call(lambda system, root: root.strip("/"))
        # A console makes a folder as an empty object with the folder's own name.
        entries = (entry for entry in found if entry["size"] or entry["name"].strip("/") != root)
        return {entry["name"].rstrip("/").rpartition("/")[2]: entry["size"] for entry in entries}

    def _protocols(self) -> set[str]:
        names = self.call(lambda system, root: system.protocol)
        return {names} if isinstance(names, str) else set(names)

    def _has_folders(self) -> bool:
        return bool(self.call(lambda system, root: root.startswith("/")))

    def check_parent(self) -> None:
        """Raise if its bucket or its parent folder is missing: some servers would make it."""
        root, protocols = self.call(lambda system, root: root), self._protocols()
        if "memory" in protocols or not (self._has_folders() or protocols & ATOMIC):
            return  # It has neither, or only a write can tell.
        parent = posixpath.dirname(root) if self._has_folders() else root.partition("/")[0]
        try:
            with suppress(PermissionError):  # A key may be good for one prefix alone.
                self.call(lambda system, root: system.ls(parent))
        except FileNotFoundError:
            raise no_parent(self.name) from None

    def check_writable(self) -> None:
        """Prove a write and, unless there is a single writer, that a name is given only once."""
        if self._is_writable:
            return
        if not (self._single_writer or self._protocols() & ATOMIC):
            raise self._not_atomic()
        if self._has_folders():
            self.call(lambda system, root: system.makedirs(root, exist_ok=True))
        self._create(key := PROBE + secrets.token_hex(8), b"first")
        try:
            if not self._single_writer:
                self._create(key, b"second")
                raise self._not_atomic()
        except OSError as error:
            if error.errno not in _REFUSALS:
                raise
        finally:
            self._delete(key)
        self._is_writable = True

    def _not_atomic(self) -> DiskReplayError:
        return DiskReplayError(
            f"{self.name} cannot create a file atomically, so two jobs that push at once would "
            f"damage the copy; if no other job uses it, pass {option('single_writer', True)}"
        )

    def uploaded(self) -> tuple[State, dict[str, int]]:
        """The last commit of a store that was uploaded, and the sizes of its other files."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, STATE_FILE).write_bytes(self.get(STATE_FILE))
            state = read_state_file(Path(folder)).state
        return state, {name: size for name, size in self._sizes().items() if is_ours(name)}

    def download(self, folder: Path) -> None:
        """The plain files of a store that was uploaded."""

        def fetch(key: str) -> None:
            self.call(lambda system, root: system.get_file(f"{root}/{key}", str(folder / key)))

        in_threads(fetch, [key for key in self._sizes() if key == STATE_FILE or is_ours(key)])

    def listing(self) -> Listing:
        listing = Listing({}, {}, set())
        for key, size in self._sizes().items():
            if key == STATE_FILE or is_ours(key):
                raise UploadedError(
                    f"{self.name} holds a store that was not pushed there, and is left as it is; "
                    "it can be pulled, but pushes and mirrors need another place"
                )
            if match := _KEY.fullmatch(key):
                listing.sizes[key], listing.pushes[key] = size, int(match[1] or match[2])
            elif key == INCOMING or not key.startswith("."):
                listing.others.add(key)
        return listing

    def _read(self, listing: Listing) -> "BucketSource | None":
        """Where a write is not atomic, as over SFTP, a killed push leaves a torn state."""
        for key in listing.states():
            try:
                data = self.get(key) if listing.sizes[key] <= MAX_STATE_BYTES else b""
            except FileNotFoundError:
                raise OvertakenError(f"{self.name} changes too fast to be copied") from None
            if document := checksummed_json.unseal(data, path := Path(self.name, key)):
                with checksummed_json.parsing(path):
                    return BucketSource(self, listing, listing.pushes[key], document)
        if INCOMING in listing.others:
            if max(listing.pushes.values(), default=0) <= listing.newest() + 1:
                return None
        elif not listing.sizes:
            if listing.others:
                message = "The place holds other files, and no diskreplay store"
                raise FileExistsError(errno.EEXIST, message, self.name)
            return None
        raise self.fault(
            listing,
            f"the state of {self.name} is missing or damaged, and its other objects are left as "
            "they are; put the state back, or delete them and push again",
        )

    def fault(self, listing: Listing, damage: str) -> DiskReplayError:
        """What looks like damage may be the work of a push that came after the listing began."""
        if self.listing() != listing:
            return OvertakenError(f"{self.name} changes too fast to be copied")
        return CorruptStoreError(damage)

    def state(self) -> State | None:
        """`None` if there is no copy yet."""
        copy = self._read(self.listing())
        return copy.state if copy else None

    def source(self) -> Source:
        if copy := self._read(self.listing()):
            return copy
        raise FileNotFoundError(errno.ENOENT, "No diskreplay store was pushed here", self.name)

    def receive(self, take: Callable[[], Source], progress: bool) -> State:
        listing = self.listing()
        old, source, number = self._read(listing), take(), listing.newest() + 1
        parts = {name: old.parts.get(name, []) if old else [] for name in source.sizes}
        names = lacking(source, self.name, old.state, old.whole_files()) if old else [*source.sizes]
        if not (old or self._has_folders()):
            self.check_parent()
        self.check_writable()
        if not self._single_writer and (old.number if old else 0) < number - 1:
            raise self._not_atomic()  # Its newest state is torn, and may yet be finished.
        # Reuse the parts of this push's earlier attempt. Older stray parts may be deleted anytime.
        usable = {key for key, push in listing.pushes.items() if push == number}
        usable.update(*parts.values())
        known = {(key.rsplit(".", 2)[0], key[-32:], listing.sizes.get(key)): key for key in usable}

        def send(name: str) -> None:
            parts[name] = []
            for start in range(0, source.sizes[name], PART):
                data = bytes(source.read(name, start))  # The writer may be filling its end.
                part = name, digest_of(data), len(data)
                if part not in known:
                    self._put(key := f"{name}.{number}.{part[1]}", data)
                    known[part] = key
                parts[name].append(known[part])

        if not old:
            self._put(INCOMING, b"")
        send_each(source, names, send, progress)
        files = {name: [size, parts[name]] for name, size in source.sizes.items()}
        self._commit(number, history.for_copy(source.state).plain() | {"files": files})
        self._tidy(number, {key for keys in parts.values() for key in keys})
        return source.state

    def _commit(self, number: int, document: dict[str, Any]) -> None:
        try:
            self._create(f"{STATE_FILE}.{number}", checksummed_json.seal(document))
        except OSError as error:
            if isinstance(error, FileExistsError) or self.listing().newest() >= number:
                raise OvertakenError(f"other pushes to {self.name} keep getting ahead") from None
            raise

    def _tidy(self, number: int, kept: set[str]) -> None:
        listing = self.listing()
        if listing.newest() != number:  # The name may have been free only because it was deleted.
            raise OvertakenError(f"other pushes to {self.name} keep getting ahead")
        kept.add(f"{STATE_FILE}.{number}")
        # Not the parts of a later push, which is under way.
        unused = [key for key, push in listing.pushes.items() if push <= number and key not in kept]
        in_threads(self._delete, [*listing.others & {INCOMING}, *unused])


class BucketSource:
    """Its rows were verified as they were pushed, so a part that fits its digest is sound."""

    def __init__(
        self, bucket: Bucket, listing: Listing, number: int, document: dict[str, Any]
    ) -> None:
        self._bucket, self._listing, self.number = bucket, listing, number
        self.name, self.state = bucket.name, State.parse(document)
        self.sizes: dict[str, int] = {}
        self.parts: dict[str, list[str]] = {}
        for name in sorted(needed(self.state, self.name)):
            size, keys = document["files"][name]
            self.sizes[name] = checksummed_json.whole(
                size, (len(keys) - 1) * PART + 1, len(keys) * PART
            )
            self.parts[name] = list(map(str, keys))  # Only those in the listing are ever read.

    def _has(self, file: str) -> bool:
        size, keys = self.sizes[file], self.parts[file]
        sizes = (self._listing.sizes.get(key) for key in keys)
        return all(own == min(PART, size - n * PART) for n, own in enumerate(sizes))

    def whole_files(self) -> dict[str, int]:
        return {name: size for name, size in self.sizes.items() if self._has(name)}

    def verify(self, file: str) -> None:
        if not self._has(file):
            raise self._missing(f"a part of {self.name}/{file}")

    def read(self, file: str, start: int) -> bytes:
        key = self.parts[file][start // PART]
        try:
            data = self._bucket.get(key)
        except FileNotFoundError:
            raise self._missing(f"{self.name}/{key}") from None
        if digest_of(data) != self.digest(file, start):
            raise CorruptStoreError(f"{self.name}/{key} is damaged: its checksum does not match")
        return data

    def digest(self, file: str, start: int) -> str:
        return self.parts[file][start // PART][-32:]

    def _missing(self, what: str) -> DiskReplayError:
        return self._bucket.fault(self._listing, f"{what} is missing or cut short")
