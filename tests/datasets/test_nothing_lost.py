"""Imports and exports in which steps, fields or labels could go astray with no error."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from diskreplay import DatasetError, ReplayBuffer, export_dataset, merge
from tests.datasets.sources import Imported, d4rl, flags, frames, save

PADDED = {"obs": np.ones((3, 5, 2)), "actions": np.ones((3, 4)), "rewards": np.ones((3, 4))}


@pytest.mark.parametrize("key", ["index", "split", "start"])
def test_a_number_for_each_padded_episode_is_a_label_and_not_its_length(tmp_path, key):
    arrays = PADDED | {key: [0, 1, 2], "lengths": [4, 2, 3]}
    data = Imported(save(tmp_path / "data.npz", arrays), tmp_path)
    assert (data.lengths, data.facts) == ([4, 2, 3], {key: [0, 1, 2]})


def test_a_key_that_is_only_likely_to_hold_lengths_is_named(tmp_path):
    source = save(tmp_path / "data.npz", PADDED | {"size": [4, 2, 3]})
    assert "'size' was read as each episode's length" in Imported(source, tmp_path).warnings
    assert Imported(source, tmp_path, roles={"episode": None}).lengths == [4, 4, 4]


def test_each_episodes_split_does_not_cut_flat_arrays(tmp_path):
    marks = {"episode_id": [0, 0, 1, 1, 2, 2], "split": [0, 0, 1]}
    source = save(tmp_path / "data.npz", d4rl(terminals=None, timeouts=None) | marks)
    with pytest.raises(DatasetError, match="'split' should hold the lengths"):
        Imported(source, tmp_path)
    assert Imported(source, tmp_path, skip="split").lengths == [2, 2, 2]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["zarr", "lerobot"])
def test_a_derived_next_obs_is_written(tmp_path, format):
    store = Imported(save(tmp_path / "data.npz", d4rl()), tmp_path).path
    export_dataset(store, tmp_path / "out", format=format, derive_next_obs=True, fps=10)
    data = Imported(tmp_path / "out", tmp_path)
    assert_array_equal(data["next_obs"], d4rl()["observations"][[1, 2, 2, 4]])


def test_a_field_is_also_a_label_by_its_value_at_each_last_step(tmp_path):
    rng, rows = np.random.default_rng(0), 3000
    success, lasts = rng.standard_normal(rows), np.arange(499, rows, 500)
    arrays = {"obs": np.zeros(rows, np.uint8), "success": success, "timeouts": flags(rows, *lasts)}
    data = Imported(save(tmp_path / "data.npz", arrays), tmp_path)
    assert_array_equal(data["success"], success)
    assert_array_equal(data.labels["success"], success[lasts] > 0)


def test_masks_are_labels_and_a_copy_has_no_stale_positions(tmp_path):
    demo = {"obs": np.ones((3, 2)), "actions": np.ones(3)}
    arrays = {f"data/demo_{n}/{key}": values for n in (0, 1) for key, values in demo.items()}
    source = save(tmp_path / "data.hdf5", arrays | {"mask/train": [b"demo_1"]})
    data = Imported(source, tmp_path, format="libero")
    assert "mask" not in data.source["metadata"]
    with ReplayBuffer(data.path) as buffer:  # As 1.1 imported it.
        buffer.attrs["source"] = data.source | {"metadata": {"mask": {"train": [1]}}}
    train = ReplayBuffer(data.path, mode="r").where(episodes=lambda table: table["train"])
    with merge(train, tmp_path / "copy", output="numpy") as copy:
        assert "mask" not in copy.attrs["source"]["metadata"]
        assert copy.episode_table()["train"].tolist() == [True]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lerobot_statistics_are_those_of_the_rows(tmp_path):
    obs, pixels = d4rl()["observations"], frames(6)
    store = Imported(save(tmp_path / "data.npz", d4rl(image=pixels)), tmp_path).path
    export_dataset(store, tmp_path / "out", format="lerobot", fps=10)
    whole = json.loads((tmp_path / "out/meta/stats.json").read_text())
    second = pq.read_table(tmp_path / "out/meta/episodes/chunk-000").to_pylist()[1]
    for name in ("min", "max", "mean", "std"):
        figure = getattr(np, name)
        assert_allclose(whole["observation.state"][name], figure(obs, axis=0), rtol=1e-6)
        assert_allclose(second[f"stats/observation.state/{name}"], figure(obs[3:5], axis=0))
        assert_allclose(np.ravel(whole["image"][name]), figure(pixels / 255, axis=(0, 1, 2)))
    assert whole["observation.state"]["q50"] == np.median(obs, axis=0).tolist()
    assert (whole["image"]["count"], second["stats/image/count"]) == ([6], [2])
