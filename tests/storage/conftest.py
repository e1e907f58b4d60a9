import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from diskreplay.storage import allocator, background
from tests.storage.mounting import Mounter
from tests.storage.probe import make_store, use


@pytest.fixture
def tmp_path():
    """On the real disk, unlike that of the other tests."""
    disk = os.environ["DISKREPLAY_TEST_DISK"]
    with tempfile.TemporaryDirectory(dir=disk, ignore_cleanup_errors=True) as folder:
        yield Path(folder).resolve()


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def in_memory():
    """A folder where syncs cost nothing, for tests that make thousands."""
    memory = "/dev/shm" if Path("/dev/shm").is_dir() else None
    with tempfile.TemporaryDirectory(dir=memory, ignore_cleanup_errors=True) as folder:
        yield Path(folder).resolve()


@pytest.fixture
def mount(tmp_path, tmp_path_factory):
    """It takes `tmp_path` so as to unmount before that is deleted."""
    with ExitStack() as cleanup:
        yield Mounter(tmp_path_factory.mktemp("mounts"), cleanup)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(allocator, "plan_chunk", lambda *_: (1, 8192))


@pytest.fixture
def eager_commits(monkeypatch):
    monkeypatch.setattr(background, "_COMMIT_SECONDS", 0.005)


@pytest.fixture
def original(in_memory, small_chunks, request):
    """A sound store to make damaged copies of. Its parameter says whether it has graphs."""
    make_store(in_memory / "original", graphs=getattr(request, "param", False))
    shutil.copytree(in_memory / "original", in_memory / "warm")
    assert use(in_memory / "warm") == []
    return in_memory / "original"
