"""Kills pushes and pulls, and cuts the power under them: the old copy or the new must be left."""

import os
import shutil
import signal
import time
import traceback
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from random import Random

import fsspec
from fsspec.implementations.local import LocalFileSystem

from diskreplay import ReplayBuffer, pull
from diskreplay.mirror import bucket
from diskreplay.storage.reader import INCOMING
from tools.crash.checks import BrokenPromiseError, check_use, match, recovered
from tools.crash.disk import Disk, History, write_image
from tools.crash.hops import hop, without_pulled
from tools.crash.model import Model
from tools.crash.rows import Kind
from tools.crash.workload import CAPACITIES, Handle, Script

_ROUNDS_PER_STORE = 6


class Files(LocalFileSystem):
    """A folder that is reached by `files://`. It creates a file as SFTP does: not atomically."""

    protocol = "files"

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return super()._strip_protocol(path.removeprefix(f"{cls.protocol}://"))


class Objects(Files):
    """As in an object store, a file appears whole, and only one of two can create it."""

    protocol = "objects"

    def pipe_file(self, path: str, value: bytes, mode: str = "overwrite") -> None:
        target = Path(self._strip_protocol(path))
        upload = target.with_name(f".upload-{uuid.uuid4().hex}")
        try:
            upload.write_bytes(value)
            (os.link if mode == "create" else os.replace)(upload, target)
        finally:
            upload.unlink(missing_ok=True)


for _system in (Files, Objects):
    fsspec.register_implementation(_system.protocol, _system)
bucket.ATOMIC.add(Objects.protocol)


class Run:
    """A store that is written to at random, and the models of its copies."""

    def __init__(self, kind: Kind, folder: Path, random: Random) -> None:
        self.kind, self.folder, self.random = kind, folder, random
        empty = Model(random.choice(CAPACITIES))
        self.script, self.handle = (
            Script(kind, empty, random, has_copies=True),
            Handle(kind, folder / "store"),
        )
        self.copies = dict.fromkeys(("folder", "objects", "pulled"), empty)
        self.drafts: dict[str, list[Model]] = {name: [] for name in self.copies}
        """A first copy that is whole, but was killed before its rename. The next try does that."""
        self._done = 0

    def write(self, *, close: bool) -> None:
        for _ in range(self.random.randrange(1, 8)):
            self.script.plan()
        if close:
            self.script.plan("close")
        for call in self.script.calls[self._done :]:
            call.run(self.handle)
        self._done = len(self.script.calls)

    def push(self, target: str | Path) -> None:
        with ReplayBuffer(self.handle.folder, mode="r", **self.kind.options()) as reader:
            reader.push(target)

    def found(self, folder: Path, *models: Model) -> Model:
        """`hop` checks what a pull keeps for itself. The models here are of the source."""
        if (folder / "state").exists():
            with ReplayBuffer(folder, mode="r", **self.kind.options()) as reader:
                reader.verify()
                return match(without_pulled(self.kind, reader), models)
        return recovered(self.kind, folder, models, power_lost=False)


def _killed(action: Callable[[], None], seconds: float) -> bool:
    """Whether the action, in a child, was still under way when the kernel ended that."""
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, seconds)
            action()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status not in (0, -signal.SIGALRM):
        raise BrokenPromiseError(f"the transfer failed, with status {status}")
    return bool(status)


def _kill_each(run: Run, seconds: dict[str, float], hits: Counter[str]) -> None:
    """Beside a live writer. What a kill leaves is where the next round starts."""
    url, scratch = f"objects://{run.folder}/objects", run.folder / "scratch"

    def in_objects(*models: Model) -> Model:
        shutil.rmtree(scratch, ignore_errors=True)
        with suppress(FileNotFoundError):
            pull(url, scratch)
        return run.found(scratch, *models)

    transfers = {
        "folder": lambda: run.push(run.folder / "folder"),
        "objects": lambda: run.push(url),
        "pulled": lambda: pull(url, run.folder / "pulled"),
    }
    for name, transfer in transfers.items():
        new = run.copies["objects"] if name == "pulled" else run.script.model
        if not new.exists:
            continue
        started, limit = time.perf_counter(), run.random.uniform(0.1, 1.3) * seconds[name]
        killed = _killed(transfer, limit)
        seconds[name] = 1.05 * seconds[name] if killed else time.perf_counter() - started
        models = (run.copies[name], *run.drafts[name], new) if killed else (new,)
        if name == "objects":
            run.copies[name] = in_objects(*models)
        else:
            run.copies[name] = run.found(run.folder / name, *models)
            if not run.copies[name].exists and (run.folder / name).exists():
                raise BrokenPromiseError("a first copy that was killed left half a store")
            draft = run.folder / f".{name}{INCOMING}"
            is_whole = (draft / "state").exists()
            run.drafts[name] = [run.found(draft, *run.drafts[name], new)] if is_whole else []
        hits[f"kills of a {'pull' if name == 'pulled' else f'push to {name}'}"] += killed


def _lose_power(run: Run, hits: Counter[str], without: str | None) -> None:
    """Before each sync of a push to a folder, and after it. Another push must mend each image."""
    copy, image, moments = run.folder / "folder", run.folder / "image", list[History]()
    copy.mkdir(exist_ok=True)
    disk, old, new = Disk(copy, without), run.copies["folder"], run.script.model
    with disk.watching(lambda sync, history: moments.append(history)):
        run.push(copy)
        moments.append(disk.look())
    for history in moments:
        shutil.rmtree(image, ignore_errors=True)
        write_image(image, history.after_power_loss(run.random))
        run.found(image, *((new,) if history is moments[-1] else (old, new)))
        hits["power losses under a push"] += 1
        if run.random.random() < 0.3:
            run.push(image)
            check_use(run.kind, image, run.found(image, new), run.random, restores=1)
    run.copies["folder"] = run.found(copy, new)


def run_pushes(
    kind: Kind, folder: Path, count: int, random: Random, without: str | None = None
) -> Counter[str]:
    """Crash at least `count` transfers. Returns how many of each kind."""
    hits, seconds = Counter[str](), dict.fromkeys(("folder", "objects", "pulled"), 1.0)
    while hits.total() < count:
        run = Run(kind, folder / "pushes", random)
        for _ in range(_ROUNDS_PER_STORE):
            run.write(close=False)
            _kill_each(run, seconds, hits)
        # Closed, since the disk would take the writer's syncs for the copy's.
        for _ in range(2):
            run.write(close=True)
            _lose_power(run, hits, without)
            if random.random() < 0.3:
                shutil.rmtree(run.folder / "folder")
                run.copies["folder"] = run.script.models[0]
        shutil.rmtree(run.folder)
        hits += hop(kind, folder / "hops", random, _killed)
    return hits
