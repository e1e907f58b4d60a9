import os
import uuid

import pytest

import tools.crash.pushes  # noqa: F401  It registers objects://.
from diskreplay.storage import allocator


@pytest.fixture
def s3(monkeypatch):
    """A new place on the server that `python -m tools.s3 make test` starts."""
    pytest.importorskip("s3fs")
    from tools import s3

    if not (endpoint := os.environ.get(s3.ENDPOINT)):
        pytest.skip("needs an S3 server: run the tests under python -m tools.s3")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3.environment(endpoint).items():
        monkeypatch.setenv(name, value)
    return f"s3://{s3.BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture(params=["folder", "objects"])
def target(request, tmp_path):
    """Each kind of copy. `ALSO_ON_S3` adds a real server, which is slower."""
    if request.param == "s3":
        return request.getfixturevalue("s3")
    (tmp_path / "far").mkdir()
    return ("objects://" if request.param == "objects" else "") + str(tmp_path / "far" / "copy")


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(allocator, "plan_chunk", lambda *_: (1, 16_384))
