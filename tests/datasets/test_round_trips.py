"""An export and an import keep a store's meaning, in every format that goes both ways."""

import json

import h5py
import numpy as np
import pytest
from numpy.testing import assert_equal

from diskreplay import DatasetError, ReplayBuffer, export_dataset
from diskreplay.datasets.exporting import WRITERS
from diskreplay.errors import NotLocalError
from diskreplay.fields.tree import flatten
from tests.datasets.sources import Imported
from tests.helpers import shared

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

GROOT = "lerobot/robot_sim.PickNPlace", ["observation.images.ego_view"]
PUSHT = "zarr/pusht_keypoint.zarr.zip", ["img"]
BRIDGE = "rlds/bridge_dataset", [f"obs/image_{camera}" for camera in range(4)]
DEMOS = "robomimic/bctraj_10train_1valid.hdf5", []
SOURCES = {
    "d4rl": [("d4rl/guda_soccer_expert_10k.hdf5", []), DEMOS],
    "npz": [("npz/imitation_pendulum_final.npz", []), GROOT],
    "minari": [("minari/D4RL/door/human-v2", [])],
    "lerobot": [GROOT],
    "zarr": [PUSHT, GROOT],
    "parquet": [("rllib/small.json", []), GROOT, BRIDGE],
    "robomimic": [DEMOS, GROOT, ("maniskill/trajectory.h5", [])],
}


@pytest.mark.parametrize(
    ("format", "name", "skip"), [(f, *source) for f in WRITERS for source in SOURCES[f]]
)
def test_public_files(tmp_path, format, name, skip):
    first = Imported(shared(name), tmp_path, skip=skip)
    export_dataset(first.path, tmp_path / "out", format=format)
    second = Imported(tmp_path / "out", tmp_path)
    assert_equal(dict(flatten(dict(second.rows))), dict(flatten(dict(first.rows))))
    for column in ("length", "ending", "complete"):
        assert second.labels[column].tolist() == first.labels[column].tolist()
    for key in ("fps", "names"):
        assert second.attrs.get(key) == first.attrs.get(key)
    assert_equal({name: second.facts[name] for name in first.facts}, first.facts)


@pytest.fixture
def store(tmp_path):
    """Episodes that lost their start, terminated, were interrupted, and are open."""
    with ReplayBuffer(tmp_path / "store", capacity=11, output="numpy") as buffer:
        for step in range(12):
            obs, ends = np.float32([step, 0]), {"terminated": step in (2, 5), "truncated": False}
            buffer.add(
                obs=obs, next_obs=np.float32([step + 1, 0]), action=obs / 2, reward=1.0, **ends
            )
            if step == 8:
                buffer.store.interrupt()
        buffer.label([1, 3, 6, 9], task=list("abcd"))
        buffer.attrs.update(fps=15, names={"action": ["x", "y"]})
        yield buffer


@pytest.mark.parametrize("format", WRITERS)
def test_incomplete_episodes_the_rate_and_names(tmp_path, store, format):
    export_dataset(store, tmp_path / "out", format=format)
    back = Imported(tmp_path / "out", tmp_path)
    assert back.lengths == [2, 3, 3, 3]
    assert (back.attrs["fps"], back.attrs["names"]["action"]) == (15, ["x", "y"])
    assert back.labels["ending"].tolist() == ["terminated"] * 2 + ["interrupted"] * 2
    assert back.labels["complete"].tolist() == [False, True, False, False]
    assert (back.where("truncated"), back.facts["task"]) == ([], list("abcd"))
    assert not {"raw_complete", "raw_ending"} & back.facts.keys()


@pytest.mark.parametrize("format", WRITERS)
def test_endings_that_have_no_flag(new, tmp_path, format):
    buffer = new()
    for first, length in (0, 2), (10, 3), (20, 1), (30, 4), (40, 2), (50, 3):
        obs = np.arange(first, first + length, dtype=np.float32)
        ends = {"terminated": obs < 0, "truncated": obs == 33}
        buffer.extend(obs=obs, next_obs=obs + 1, action=obs, reward=obs, **ends)
        buffer.label(len(buffer) - 1, task=str(first))
        if first in (0, 20, 50):
            buffer.end_episode()
    endings = ["cut", "reset", "cut", "truncated", "reset", "cut"]
    assert buffer.episode_table()["ending"].tolist() == endings
    export_dataset(buffer, tmp_path / "out", format=format, fps=10)
    back = Imported(tmp_path / "out", tmp_path)
    assert back.labels["ending"].tolist() == ["cut"] * 3 + ["truncated", "cut", "cut"]
    assert (back.lengths, back.where("truncated")) == ([2, 3, 1, 4, 2, 3], [9])
    assert back.labels["complete"].all()
    assert back.told["task"] == buffer.episode_table()["task"].tolist()


@pytest.mark.parametrize("format", ["d4rl", "npz"])
@pytest.mark.parametrize("size", [1, 4000])
def test_flat_files_keep_labels_outside_their_arrays(tmp_path, store, format, size):
    store.label([3, 6], good=[True, False], score=[0.5, 2], **{f"t{n}": "é" * size for n in "ab"})
    export_dataset(store, tmp_path / "out", format=format)
    table = store.episode_table()
    back = Imported(tmp_path / "out", tmp_path)
    for name in ("good", "score", "ta", "task"):
        assert_equal(back.labels[name], table[name], strict=True)
    assert back.schema.keys() == store.schema.keys()


def test_labels_do_not_follow_a_flat_file_that_was_changed(tmp_path, store):
    export_dataset(store, tmp_path / "out", format="d4rl")
    with h5py.File(tmp_path / "out", "a") as file:
        file["timeouts"][3] = True
    back = Imported(tmp_path / "out", tmp_path)
    assert ("task" in back.facts, "skipped the labels" in back.warnings) == (False, True)


@pytest.mark.parametrize("format", ["parquet", "robomimic", "zarr"])
def test_a_map_that_ends_episodes_and_changes_a_field(tmp_path, store, format):
    def rewrite(batch):
        return dict(batch) | {"truncated": batch["obs"][:, 0] == 3, "action": -batch["action"]}

    export_dataset(store.map(rewrite), tmp_path / "out", format=format)
    back = Imported(tmp_path / "out", tmp_path)
    assert (back.lengths, back.facts["task"]) == ([2, 1, 2, 3, 3], list("abbcd"))
    assert "names" not in back.attrs


@pytest.mark.parametrize("format", WRITERS)
@pytest.mark.parametrize("text", ["a\0b", "\ud800"])
def test_a_label_that_no_file_can_hold(tmp_path, store, format, text):
    store.label(3, note=text)
    with pytest.raises(DatasetError, match=r"'note' holds a NUL or a lone.*skip=\['note'\]"):
        export_dataset(store, tmp_path / "out", format=format)
    export_dataset(store, tmp_path / "out", format=format, skip=["note"])
    assert "note" not in Imported(tmp_path / "out", tmp_path).facts


def test_robomimic_finds_what_its_loader_reads(tmp_path, store):
    store.label([3, 6], split=["train", "valid"], success=[True, False])
    export_dataset(store, tmp_path / "out.hdf5", format="robomimic")
    with h5py.File(tmp_path / "out.hdf5") as file:
        assert list(file["data"]) == [f"demo_{number}" for number in range(4)]
        assert file["data"].attrs["total"] == 11
        assert json.loads(file["data"].attrs["env_args"]).keys() >= {"env_name", "type"}
        demo = file["data/demo_1"]
        assert (demo.attrs["num_samples"], demo.attrs["task"]) == (3, "b")
        assert (demo["obs/state"][:, 0].tolist(), demo["next_obs/state"][2, 0]) == ([3, 4, 5], 6)
        assert (demo["actions"].shape, demo["dones"][:].tolist()) == ((3, 2), [0, 0, 1])
        assert list(file["mask/valid"]) == [b"demo_2"]
        assert list(file["mask/success"]) == [b"demo_1"]
        assert "success" not in file["data/demo_0"].attrs


def test_a_url_is_no_path(tmp_path, store, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(NotLocalError):
        export_dataset(store, "s3://bucket/out.npz", format="npz")
    with pytest.raises(NotLocalError):
        Imported("hf://datasets/name", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["store"]
