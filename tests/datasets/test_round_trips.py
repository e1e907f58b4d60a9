"""An export and an import keep a store's meaning, in every format that goes both ways."""

import json

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_equal

from diskreplay import DatasetError, Field, ReplayBuffer, export_dataset, import_dataset, merge
from diskreplay.datasets.exporting import WRITERS
from diskreplay.errors import NotLocalError
from diskreplay.fields.tree import flatten
from tests.datasets.sources import Imported
from tests.datasets.test_lerobot import difference
from tests.datasets.test_real_files import FILES
from tests.helpers import shared

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SETS = [*FILES, "lerobot/robot_sim.PickNPlace", "zarr/pusht_keypoint.zarr.zip"]
SETS += ["rlds/bridge_dataset", "rllib/small.json"]


@pytest.fixture(scope="module", params=SETS)
def public(request, tmp_path_factory):
    """A set's first and last episodes or, if it has cameras, their last four steps."""
    folder = tmp_path_factory.mktemp("public")
    with import_dataset(shared(request.param), folder / "whole", output="numpy") as whole:
        lasts = np.unique(whole.episode_table()["last_id"][[0, -1]])
        chosen = whole.where(episodes=lasts)
        if any(len(field.shape or ()) == 3 for field in whole.schema.values()):
            chosen = whole.where(rows=(lasts[:, None] - np.arange(4)).ravel())
        with merge(chosen, folder / "part", output="numpy") as part:
            yield part


def assert_comes_back(buffer, folder, format):
    """LeRobot adds its clock, has channels last, and encodes again. D4RL and Minari add rewards."""
    export_dataset(buffer, folder / "out", format=format, fps=buffer.attrs.get("fps", 10))
    back, table = Imported(folder / "out", folder), buffer.episode_table()
    given, found = (dict(flatten(dict(rows))) for rows in (buffer[:], back.rows))
    added = {"lerobot": "timestamp", "d4rl": "reward", "minari": "reward"}.get(format)
    assert found.keys() - {added} == given.keys() - {added}
    for name, values in given.items():
        if format == "lerobot" and np.ndim(values) == 4 and values.shape[1] == 3:
            values = np.moveaxis(values, 1, 3)
        if format == "lerobot" and buffer.schema[name].compress in ("jpeg", "video"):
            assert difference(found[name], values) < 6
        else:
            assert_equal(found[name], values, name, strict=True)
    for column in table.keys() - {"origin", "id", "last_id"}:
        assert_equal(back.labels[column], table[column], column)
    assert back.attrs["fps"] == buffer.attrs.get("fps", 10)
    assert back.attrs.get("names") == buffer.attrs.get("names")
    assert "skipped" not in back.warnings


@pytest.mark.parametrize("format", WRITERS)
def test_public_files(tmp_path, public, format):
    roles = {name.partition("/")[0] for name in public.schema} | set(public[:1])
    needed = {"d4rl": ["obs"], "robomimic": ["obs"], "minari": ["obs", "next_obs"]}
    if lacking := [role for role in needed.get(format, []) if role not in roles]:
        with pytest.raises(DatasetError, match=f"(needs|has no) '?{lacking[0]}"):
            export_dataset(public, tmp_path / "out", format=format)
    else:
        assert_comes_back(public, tmp_path, format)


@pytest.mark.parametrize("format", WRITERS)
def test_fields_with_names_that_mean_something_elsewhere(new, tmp_path, format):
    names = """dones episode_starts episode step t env is_first index frame_index task_index mask
    discount success state metadata virtual image next raw_terminated episode_terminals acts
    indices timestamp diskreplay""".split()  # noqa: SIM905
    steps, buffer = np.arange(12), new()
    obs = np.float32(steps)[:, None]
    flags = {"terminated": np.isin(steps, [2, 11]), "truncated": steps == 6}
    buffer.extend(obs=obs, next_obs=obs + 1, action=obs, reward=obs[:, 0], **flags)
    for name in names:
        buffer.add_field(name, Field("bool"))
    buffer.write(steps, {name: (steps + at) % 5 == 0 for at, name in enumerate(names)})
    assert_comes_back(buffer, tmp_path, format)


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


@pytest.mark.parametrize("format", WRITERS)
def test_an_episode_that_lacks_a_label_comes_back_without_it(tmp_path, store, format):
    store.label([3, 6], good=[True, False])
    export_dataset(store, tmp_path / "out", format=format, fps=10)
    with import_dataset(tmp_path / "out", tmp_path / "back") as back:
        export_dataset(back, tmp_path / "again", format="parquet")
    firsts = pq.read_table(tmp_path / "again", filters=[("step", "=", 0)])
    assert firsts["good"].to_pylist() == [None, True, False, None]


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


def test_a_flat_file_whose_time_limits_are_skipped_is_read_like_any_other(tmp_path, new):
    buffer, obs = new(), np.float32([0, 1, 5, 6])
    buffer.extend(obs=obs, next_obs=obs + 1, truncated=[0, 1, 0, 1])
    export_dataset(buffer, tmp_path / "out", format="npz")
    assert Imported(tmp_path / "out", tmp_path, skip=["timeouts"]).lengths == [2, 2]


def test_resets_are_still_found_in_rows_that_are_added_to_an_import(tmp_path):
    obs = np.float32([0, 1, 5, 6])
    np.savez(tmp_path / "a.npz", obs=obs, next_obs=obs + 1, reward=obs, terminals=obs == 6)
    with import_dataset(tmp_path / "a.npz", tmp_path / "store", output="numpy") as buffer:
        buffer.extend(
            obs=obs + 10, next_obs=obs + 11, reward=obs, terminated=obs < 0, truncated=obs < 0
        )
        assert buffer.episode_table()["ending"].tolist() == ["cut", "terminated", "reset", "open"]
        assert buffer.transitions(n_step=2)[:]["next_obs"].tolist() == [2, 2, 7, 7, 12, 12, 17, 17]
