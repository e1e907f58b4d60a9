"""Exports in D4RL's layout, read back with h5py, NumPy and the importer."""

import json

import h5py
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from diskreplay import Field, ReplayBuffer, export_dataset, import_dataset, merge
from diskreplay.errors import DatasetError
from tests.datasets.sources import Imported, d4rl, episode_lengths, flags, save

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(params=["d4rl", "npz"])
def format(request):
    return request.param


@pytest.fixture
def export(tmp_path, format):
    def run(buffer, **options):
        export_dataset(buffer, tmp_path / "out", format=format, **options)
        if format == "npz":
            with np.load(tmp_path / "out") as file:
                return dict(file)
        with h5py.File(tmp_path / "out") as file:
            names = []
            file.visit(names.append)
            datasets = {name: file[name] for name in names if isinstance(file[name], h5py.Dataset)}
            return {n: (d.asstr() if d.dtype == object else d)[:] for n, d in datasets.items()}

    return run


@pytest.fixture
def make(tmp_path):
    return lambda **options: ReplayBuffer(tmp_path / "store", output="numpy", **options)


def test_a_d4rl_file_comes_back_with_its_tail_marked(tmp_path, export):
    path = Imported(save(tmp_path / "a.h5", d4rl()), tmp_path).path
    with pytest.warns(UserWarning, match="marked truncated"):
        arrays = export(path)
    expected = d4rl(timeouts=flags(6, 4, 5))
    assert arrays.keys() == expected.keys()
    for key in expected:
        assert_array_equal(arrays[key], expected[key], strict=True)


@pytest.mark.parametrize(
    ("format", "streams", "derive"), [("d4rl", 3, False), ("npz", 3, True), ("d4rl", 1, True)]
)
def test_interleaved_open_and_evicted_episodes_match_the_views(make, export, streams, derive):
    rng = np.random.default_rng(streams)
    with make(capacity=150) as buffer:
        for id in range(200):
            stream, draw = int(rng.integers(streams)), rng.random()
            # Frames so wide that episodes and slabs end in different places.
            frame = np.full(300_000, id, np.uint8)
            ends = {"terminated": draw < 0.05, "truncated": 0.03 < draw < 0.08}
            buffer.add(obs=frame, action=id, reward=id / 2, stream=stream, **ends)
            if draw > 0.96:
                buffer.end_episode(stream)
        arrays = export(buffer, derive_next_obs=derive)
        view = buffer.transitions() if derive else buffer
        items = set(view[:].ids.tolist())
        episodes = [[id for id in e["action"] if id in items] for e in buffer.episodes()]
        episodes = [ids for ids in episodes if ids]
        expected = view.read(np.concatenate(episodes))
    assert_array_equal(arrays["actions"], expected["action"])
    assert_array_equal(arrays["observations"][:, -1], expected["obs"][:, -1])
    assert_array_equal(arrays["terminals"], expected["terminated"])
    ends = np.flatnonzero(arrays["terminals"] | arrays["timeouts"])
    assert np.diff(ends, prepend=-1).tolist() == list(map(len, episodes))
    both = arrays["terminals"] & arrays["timeouts"]
    assert_array_equal(both, expected["terminated"] & expected["truncated"])
    assert ("next_observations" in arrays) == derive
    if derive:
        assert_array_equal(arrays["next_observations"][:, -1], expected["next_obs"][:, -1])


def test_roles_are_followed_and_done_is_split(make, export):
    roles = {"obs": "state", "next_obs": "after/state", "reward": "after/pay", "done": "over"}
    with make(roles=roles) as buffer:
        buffer.extend(
            state=[0, 1, 5],
            after={"state": [1, 2, 6], "pay": np.ones((3, 1))},
            action=[7, 8, 9],
            over=[0, 1, 1],
            truncated=[0, 0, 1],
            obs=[4, 4, 4],
            timeouts=[1, 1, 1],
        )
        arrays = {key: values.tolist() for key, values in export(buffer).items()}
    assert arrays == {
        "observations": [0, 1, 5],
        "next_observations": [1, 2, 6],
        "actions": [7, 8, 9],
        "rewards": [1, 1, 1],
        "terminals": [False, True, False],
        "timeouts": [False, False, True],
        "raw_obs": [4, 4, 4],
        "raw_timeouts": [1, 1, 1],
    }


def test_tuples_text_json_and_bfloat16(tmp_path, make, export):
    half = np.array([1.5, -2], ml_dtypes.bfloat16)
    with make() as buffer:
        obs = (half, {"say": ["", "grüß dich"]})
        buffer.extend(obs=obs, action=[0, 1], reward=[0, 1], done=[0, 1], info=[{}, {"a": [1]}])
        arrays = export(buffer)
    assert_array_equal(arrays["observations/_index_0"], np.float32([1.5, -2]), strict=True)
    assert list(map(json.loads, arrays["info"])) == [{}, {"a": [1]}]
    back = Imported(tmp_path / "out", tmp_path)
    assert list(back["obs"][1]["say"]) == ["", "grüß dich"]
    assert back.lengths == [2]


def test_npz_text_is_as_wide_as_its_longest_value(tmp_path, make):
    texts = ["a"] * 9000 + ["a much longer one"]
    with make() as buffer:
        buffer.extend(text=texts)
        export_dataset(buffer, tmp_path / "out.npz", format="npz")
        assert episode_lengths(buffer) == [9001]
    with np.load(tmp_path / "out.npz") as file:
        assert file["text"].tolist() == texts


@pytest.mark.parametrize(
    ("extra", "fields", "message"),
    [
        ({"x": [np.ones(1), np.ones(2)]}, {"x": Field(shape=(None,))}, "'x' holds ragged arrays"),
        ({"x": ["a", "b\0"]}, {}, "'x' holds a NUL"),
        ({"x": {"..": [0, 1]}}, {}, r"'x/\.\.' has a name"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(tmp_path, make, export, extra, fields, message):
    with make(fields=fields) as buffer:
        buffer.extend(obs=[0, 1], action=[0, 1], reward=[0, 1], **extra)
        with pytest.raises(DatasetError, match=f"{message}.*skip="):
            export(buffer)
        assert [path.name for path in tmp_path.iterdir()] == ["store"]
        assert export(buffer, skip=["x"])["actions"].tolist() == [0, 1]


def test_other_refusals(tmp_path, make):
    with make() as buffer:
        with pytest.raises(DatasetError, match="empty"):
            export_dataset(buffer, tmp_path / "out", format="npz")
        buffer.add(obs=1)
        with pytest.raises(DatasetError, match="d4rl needs 'action'"):
            export_dataset(buffer, tmp_path / "out", format="d4rl")
        with pytest.raises(DatasetError, match="choose from"):
            export_dataset(buffer, tmp_path / "out", format="csv")
        with pytest.raises(FileExistsError):
            export_dataset(buffer, tmp_path / "store", format="npz")
    with ReplayBuffer(tmp_path / "agents") as buffer:
        buffer.add(obs=1, done=[True, False])
        with pytest.raises(DatasetError, match="per agent"):
            export_dataset(buffer, tmp_path / "out", format="npz")


@pytest.mark.parametrize("agents", [1, 2])
@pytest.mark.parametrize("flags", [["done"], []])
def test_leaving_out_an_end_flag_changes_no_ending(tmp_path, make, export, flags, agents):
    steps = np.arange(6.0)
    truncated = np.column_stack([steps == 5] * agents)
    (buffer := make()).extend(obs=steps, action=steps, done=steps % 3 == 2, truncated=truncated)
    view = buffer.steps(keys=["obs", "action", *flags])
    arrays = export(view)
    assert (arrays["terminals"].argmax(), arrays["timeouts"].argmax()) == (2, 5)
    endings = merge(view, tmp_path / "copy").episode_table()["ending"]
    assert endings.tolist() == ["terminated", "truncated"]


def test_skipping_a_field_skips_its_twin(make, export):
    obs = {"state": np.zeros(2), "camera": np.ones(2)}
    (buffer := make()).extend(obs=obs, next_obs=obs, action=[0, 1], done=[False, True])
    names = [name for name in export(buffer, skip=["obs/camera"]) if "observations" in name]
    assert sorted(names) == ["next_observations/state", "observations/state"]


@pytest.mark.parametrize("imported", [False, True])
def test_a_map_takes_away_the_space_of_what_it_changes(tmp_path, make, imported):
    def scaled(batch):
        return batch | {"action": batch["action"] / 2}

    def box(high):
        return {"type": "Box", "dtype": "float64", "shape": [1], "low": -high, "high": high}

    def exported(view, name):
        export_dataset(view, tmp_path / name, format="minari")
        return import_dataset(tmp_path / name, tmp_path / f"{name}.replay")

    buffer, ones = make(), np.ones((2, 1))
    buffer.extend(obs=ones, action=2 * ones, reward=[0, 0], next_obs=ones, done=[False, True])
    buffer.attrs.update(observation_space=box(5), action_space=box(2))
    buffer = exported(buffer, "first-v0") if imported else buffer
    copy = merge(buffer.map(scaled), tmp_path / "copy")
    spaces = exported(copy, "second-v0").attrs["source"]["metadata"]
    assert spaces["observation_space"]["high"] == 5 and spaces["action_space"]["high"] != 2


def test_a_recorders_empty_env_spec_does_not_hide_the_imported_one(tmp_path, make):
    (buffer := make()).extend(obs=[0.0], action=[0], next_obs=[1.0], done=[True])
    source = {"format": "minari", "metadata": {"env_spec": '{"id": "Made-v0"}'}}
    buffer.attrs.update(source=source, env_spec=None)
    export_dataset(buffer, tmp_path / "out-v0", format="minari")
    assert "Made-v0" in next((tmp_path / "out-v0").rglob("metadata.json")).read_text()


def test_a_map_that_leaves_only_done_keeps_time_limits(tmp_path, make, export):
    def one_flag(batch):
        done = batch.pop("terminated") | batch.pop("truncated")
        return batch | {"done": done}

    buffer, steps = make(), np.arange(4.0)
    flags = {"terminated": steps == 1, "truncated": steps == 3}
    buffer.extend(obs=steps, action=steps, reward=steps, next_obs=steps + 1, **flags)
    copy = merge(buffer.map(one_flag), tmp_path / "copy")
    assert copy.transitions(gamma=1)[:].discount.tolist() == [1, 0, 1, 1]
    assert export(buffer.map(one_flag))["terminals"].tolist() == flags["terminated"].tolist()
