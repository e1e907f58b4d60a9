"""A store that version 1.1 made, its copy behind a URL, and that copy after 1.1 restored it."""

import shutil

import numpy as np
import pytest

from diskreplay import Field, ReplayBuffer, pull
from tests.helpers import ROOT
from tests.mirror.stores import held, held_at, opened

pytestmark = pytest.mark.filterwarnings("error")


def steps(start, stop):
    x = np.arange(start, stop)
    image = np.broadcast_to((8 * x).astype("u1")[:, None, None, None], (len(x), 16, 16, 3))
    return {"obs": x, "next_obs": x + 1, "image": image, "score": x * 0.5, "done": x % 10 == 9}


def make(folder):
    """How version 1.1 made these folders of tests/stores. They are never made again."""
    fields = {"image": Field(compress="jpeg")}
    with ReplayBuffer(folder / "store-1.1", 100, fields=fields, output="numpy") as buffer:
        buffer.extend(steps(0, 10))
        buffer.checkpoint("early")
        buffer.extend(steps(10, 25))
        buffer.write([12], score=-1.0)
        buffer.label([15], task="stack")
        buffer.prioritized().update([3, 20], [7.0, 9.0])
        buffer.attrs["fps"] = 30
        for name in ("copy-1.1", "restored-1.1"):
            buffer.push(f"objects://{folder}/{name}")
    with ReplayBuffer(folder / "job", mirror=f"objects://{folder}/restored-1.1") as job:
        job.restore("early")


def check(buffer):
    everything = held(buffer)
    assert everything["obs"] == list(range(25)) and everything["attrs"] == {"fps": 30}
    assert everything["score"] == [-1 if x == 12 else x / 2 for x in range(25)]
    assert everything["task"] == ["", "stack", ""]
    assert everything["ending"] == ["terminated", "terminated", "open"]
    assert np.abs(buffer[:]["image"].astype(int) - steps(0, 25)["image"]).max() <= 2
    drawn = np.bincount(buffer.prioritized(alpha=1).sample(3900).ids, minlength=25)
    assert drawn[[3, 20]] == pytest.approx([700, 900], rel=0.15)


@pytest.fixture
def old(tmp_path):
    for name in ("store-1.1", "copy-1.1", "restored-1.1"):
        shutil.copytree(ROOT / "tests" / "stores" / name, tmp_path / name)
    return tmp_path


def test_the_store_and_its_copy_open_whole_and_alike(old):
    pull(f"objects://{old}/copy-1.1", old / "pulled")
    for name in ("store-1.1", "pulled"):
        with opened(old / name, mode="r") as buffer:
            check(buffer)
        with opened(old / name, mode="r", checkpoint="early") as early:
            assert early[:]["obs"].tolist() == list(range(10))
    assert held_at(old / "pulled") == held_at(old / "store-1.1")


@pytest.mark.parametrize("first, second", [("store-1.1", "new"), ("new", "store-1.1")])
def test_the_copy_goes_on_as_a_mirror(old, first, second):
    url = f"objects://{old}/copy-1.1"
    opened(old / second, mirror=url).close()
    with opened(old / first, mirror=url) as buffer:
        check(buffer)
        buffer.extend(steps(25, 30))
        expected = held(buffer)
    with opened(old / second, mirror=url) as buffer:
        assert held(buffer) == expected and expected["length"] == [10, 10, 10]


def test_what_its_restore_discarded_is_kept_by_the_folder_that_follows(old):
    url = f"objects://{old}/restored-1.1"
    with pytest.warns(UserWarning, match="checkpoint 'before-"):
        buffer = opened(old / "store-1.1", mirror=url)
    with buffer:
        assert len(buffer) == 10
    with opened(old / "new", mirror=url) as buffer:
        buffer.restore(buffer.checkpoints()[-1])
        check(buffer)
