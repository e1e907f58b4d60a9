import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from diskreplay.storage import allocator, background
from tests.storage.mounting import Mounter
from tests.storage.probe import make_store, use


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def in_memory():
    """A folder where syncs cost nothing, for tests that make thousands."""
    folder = Path(tempfile.mkdtemp(dir="/dev/shm" if Path("/dev/shm").is_dir() else None))
    yield folder.resolve()
    shutil.rmtree(folder)


@pytest.fixture
def mount(tmp_path):
    with ExitStack() as cleanup:
        yield Mounter(tmp_path, cleanup)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(allocator, "plan_chunk", lambda *_: (1, 8192))


@pytest.fixture
def eager_commits(monkeypatch):
    monkeypatch.setattr(background, "_COMMIT_SECONDS", 0.005)


@pytest.fixture
def no_timed_commits(monkeypatch):
    monkeypatch.setattr(background, "_COMMIT_SECONDS", 3600)


@pytest.fixture
def original(in_memory, small_chunks, request):
    """A sound store to make damaged copies of. Its parameter says whether it has graphs."""
    make_store(in_memory / "original", graphs=getattr(request, "param", False))
    shutil.copytree(in_memory / "original", in_memory / "warm")
    assert use(in_memory / "warm") == []
    return in_memory / "original"
