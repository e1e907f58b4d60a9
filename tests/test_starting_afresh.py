"""`mode="w"`, and stores with no path."""

import gc
import os
import pickle

import numpy as np
import pytest

from diskreplay import (
    ClosedError,
    Field,
    ReplayBuffer,
    StoreLockedError,
    StoreMovedError,
)
from tests.storage.stores import fork, status_of


def filled(path, **options):
    buffer = ReplayBuffer(path, 5000, output="numpy", **options)
    buffer.extend(obs=np.ones((5000, 100)), reward=np.arange(5000.0))
    buffer.write([0], reward=7)
    buffer.checkpoint("v1")
    return buffer


def files(path):
    return {file.name: file.read_bytes() for file in path.iterdir() if file.name[0] != "."}


def test_a_cell_runs_twice_and_leaves_the_users_files(tmp_path):
    old = filled(tmp_path, mode="w")
    reader = ReplayBuffer(tmp_path, mode="r")
    (tmp_path / "notes.txt").write_text("mine")
    with ReplayBuffer(tmp_path, mode="w") as buffer:
        assert sorted(files(tmp_path)) == ["lock", "notes.txt", "state"]
        assert (len(buffer), buffer.capacity, buffer.checkpoints()) == (0, None, [])
        assert buffer.add(text="other fields") == 0
    with pytest.raises(ClosedError):
        len(old)
    with pytest.raises(StoreMovedError):
        len(reader)
    assert ReplayBuffer(tmp_path, mode="r")[:]["text"] == ["other fields"]


def test_the_old_writers_mirror_is_brought_up_to_date_and_left_alone(tmp_path):
    old = filled(tmp_path / "store", mirror=tmp_path / "mirror")
    old.add(obs=np.ones(100), reward=-1)
    ReplayBuffer(tmp_path / "store", mode="w").close()
    assert ReplayBuffer(tmp_path / "mirror", mode="r")[-1]["reward"] == -1


@pytest.mark.parametrize("damage", [os.unlink, lambda path: path.write_bytes(b"junk")])
def test_a_damaged_store_is_replaced(tmp_path, damage):
    filled(tmp_path).close()
    damage(tmp_path / "state")
    with ReplayBuffer(tmp_path, mode="w") as buffer:
        assert buffer.add(x=1) == 0
        buffer.verify()


@pytest.mark.parametrize("name", ["thesis.tex", "state", "chunk-00000001.h5"])
def test_a_folder_that_is_no_store_is_left_as_it_is(tmp_path, name):
    (tmp_path / name).write_bytes(b"mine" * 5000)
    with pytest.raises(FileExistsError, match="no diskreplay store"):
        ReplayBuffer(tmp_path, mode="w")
    assert files(tmp_path) == {name: b"mine" * 5000}


@pytest.mark.parametrize(
    "options",
    [
        {"capacity": 0},
        {"output": "jax"},
        {"roles": {"x": "y"}},
        {"fields": {"x": 1}},
        {"mirror": "m"},
    ],
)
def test_a_bad_argument_destroys_nothing(tmp_path, options):
    with filled(tmp_path) as old:
        with pytest.raises((ValueError, TypeError)):
            ReplayBuffer(tmp_path, mode="w", **options)
        assert len(old) == 5000


def test_another_process_s_store_is_refused(tmp_path):
    def start_afresh():
        with pytest.raises(StoreLockedError):
            ReplayBuffer(tmp_path, mode="w")

    with filled(tmp_path) as old:
        assert status_of(fork(start_afresh)) == 0
        old.verify()


@pytest.mark.parametrize("call", ["rename", "fsync", "fdatasync", "unlink"])
def test_a_kill_at_any_point_leaves_the_old_store_or_the_new(tmp_path, call):
    def start_afresh(path, calls):
        real, left = getattr(os, call), iter(range(calls))

        def dying(*arguments, **options):
            return os._exit(9) if next(left, None) is None else real(*arguments, **options)

        setattr(os, call, dying)
        ReplayBuffer(path, mode="w", fields={"x": Field("int8")}).close()

    lengths = []
    for calls in range(100):
        filled(path := tmp_path / str(calls)).close()
        was_killed = status_of(fork(lambda: start_afresh(path, calls)))  # noqa: B023
        with ReplayBuffer(path, mode="r") as reader:
            reader.verify()
            lengths.append(len(reader))
        with ReplayBuffer(path) as buffer:
            assert buffer.checkpoints() == (["v1"] if len(buffer) else [])
        if not was_killed:
            break
    assert len(lengths) > 1 and set(lengths) <= {5000, 0} and lengths[-1] == 0


def test_a_store_with_no_path_lasts_until_its_writer_closes_or_goes():
    with ReplayBuffer(capacity=3) as buffer:
        buffer.extend(x=range(5))
        pickle.loads(pickle.dumps(buffer)).close()
        assert status_of(fork(buffer.close)) == 0
        batch = ReplayBuffer(buffer.path, mode="r")[:]
    assert batch["x"].tolist() == [2, 3, 4] and not buffer.path.exists()
    view = ReplayBuffer().steps()
    path = view.query.store.folder
    gc.collect()
    assert path.exists()
    del view
    gc.collect()
    assert not path.exists()
    for options in ({"mode": "r"}, {"mirror": "elsewhere"}):
        with pytest.raises(ValueError, match="path"):
            ReplayBuffer(**options)
