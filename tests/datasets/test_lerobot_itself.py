"""We read what LeRobot writes, and it reads and edits what we write. `make test-lerobot`."""

import shutil

import numpy as np
import pytest

pytest.importorskip("lerobot", reason="needs `make test-lerobot`")

from lerobot.datasets import LeRobotDataset, add_scores, load_scores, load_scores_info
from lerobot.datasets.compute_stats import aggregate_stats
from lerobot.datasets.dataset_tools import delete_episodes, merge_datasets, split_dataset
from lerobot.datasets.language_render import active_at
from lerobot_lancedb.convert import convert

from diskreplay import DatasetError, export_dataset
from tests.datasets.sources import Imported, frames
from tests.datasets.test_lerobot import (
    DATA,
    HARMLESS,
    LANGUAGE,
    TOP,
    WRIST,
    add_features,
    demos,  # noqa: F401
    difference,
    edit,
    v3,  # noqa: F401
)
from tests.helpers import shared

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DEPTHS = {"near": ("video", "uint16"), "far": ("image", "uint16"), "fine": ("image", "float32")}


def opened(root, **options):
    return LeRobotDataset("test/peer", root, video_backend="pyav", **options)


def read(root, **options):
    """Every item, by key, with the channels of frames last."""
    dataset = opened(root, return_uint8=False, **options)
    items = [dataset[index] for index in range(len(dataset))]
    found = {key: [item[key] for item in items] for key in items[0]}
    for key in found.keys() - LANGUAGE.keys():
        found[key] = np.stack(found[key])
        if key in dataset.meta.camera_keys:
            scale = 1 if key in dataset.meta.depth_keys else 255
            found[key] = scale * np.moveaxis(found[key], 1, 3)
    return found


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """Episodes of 5, 7 and 4 steps, whose every value follows from the step's index."""
    root, axes = tmp_path_factory.mktemp("lerobot") / "theirs", ["height", "width", "channels"]
    features = {
        TOP: {"dtype": "video", "shape": (64, 96, 3), "names": axes},
        WRIST: {"dtype": "image", "shape": (64, 96, 3), "names": axes},
        "observation.state": {"dtype": "float32", "shape": (2,), "names": ["pan", "lift"]},
        "observation.touch": {"dtype": "int32", "shape": (2, 3), "names": None},
        "action": {"dtype": "float32", "shape": (2,), "names": {"motors": ["left", "right"]}},
        "next.reward": {"dtype": "float32", "shape": (1,), "names": None},
        "next.success": {"dtype": "bool", "shape": (1,), "names": None},
    }
    for name, (kind, _) in DEPTHS.items():
        depth = {"dtype": kind, "shape": (64, 96, 1), "names": axes}
        features[f"observation.images.{name}"] = depth | {"info": {"is_depth_map": True}}
    dataset = LeRobotDataset.create("test/peer", 30, features, root=root, robot_type="arm")
    index = 0
    for length, task in ((5, "lift"), (7, "poussé"), (4, "lift")):
        for step in range(length):
            frame = np.full((64, 96, 3), (10 + 14 * index, 128, 40), np.uint8)
            depth = np.arange(64 * 96).reshape(64, 96, 1) + 100 * index + 20
            row = {
                f"observation.images.{name}": (depth / 1000 if name == "fine" else depth).astype(
                    dtype
                )
                for name, (_, dtype) in DEPTHS.items()
            }
            row |= {TOP: frame, WRIST: frame, "task": task, "action": np.float32([index, step])}
            row["observation.state"] = np.float32([index, -index])
            row["observation.touch"] = np.arange(6, dtype=np.int32).reshape(2, 3) + index
            row |= {"next.reward": np.float32([index / 2]), "next.success": np.array([step == 6])}
            dataset.add_frame(row)
            index += 1
        dataset.save_episode(parallel_encoding=False)  # These tests may not fork.
    dataset.finalize()
    edit(root, DATA, **LANGUAGE)
    add_features(root, **dict.fromkeys(LANGUAGE, "language"))
    scored = [0, 2], {"progress": np.float32([0.25, 1])}
    add_scores(opened(root), "sarm", lambda _: scored, info={"model": "m"}, episodes=[1, 2])
    return root


def test_we_read_what_it_reads(theirs, tmp_path):
    got, read_ = Imported(theirs, tmp_path), read(theirs)
    images = got["obs"]["images"]
    assert got.lengths == [5, 7, 4]
    assert difference(images["top"], read_[TOP]) < 3
    assert difference(images["wrist"], read_[WRIST]) < 0.01
    # It rounds in float32, so a few of its millimetres are the neighbours of ours.
    errors = abs(images["near"] - read_["observation.images.near"])
    assert errors.max() <= 1 and errors.mean() < 0.01
    assert np.array_equal(images["far"], read_["observation.images.far"])
    assert np.array_equal(images["fine"] * 1000, read_["observation.images.fine"])
    assert np.array_equal(got["obs"]["touch"], read_["observation.touch"])
    assert np.array_equal(got["reward"], read_["next.reward"])
    assert {key: list(got[key]) for key in LANGUAGE} == LANGUAGE
    assert np.flatnonzero(got["scores"]["sarm"]["progress"] > 0).tolist() == [5, 7, 12, 14]
    assert got.facts["task"] == ["lift", "poussé", "lift"]
    assert got.facts["success"] == [False, True, False]
    assert got.attrs["names"] == {"obs/state": ["pan", "lift"], "action": ["left", "right"]}


def test_its_lance_storage_imports_as_what_it_was_made_from(theirs, tmp_path):
    convert(root := tmp_path / "lance", root=theirs)
    shutil.copytree(theirs / "scores", root / "scores")
    got, plain = Imported(root, tmp_path), Imported(theirs, tmp_path)
    np.testing.assert_equal(dict(got.rows), dict(plain.rows))
    np.testing.assert_equal(got.labels, plain.labels)
    assert got.attrs["names"] == plain.attrs["names"]
    assert got.source["notes"] == plain.source["notes"]
    for table, skip in ("videos", []), ("frames", [TOP, "observation.images.near"]):
        assert not skip or Imported(root, tmp_path, skip=skip).lengths == [5, 7, 4]
        next(root.glob(f"{table}.lance/data/*.lance")).write_bytes(b"cut short")
        with pytest.raises(DatasetError, match=f"{table}.lance"):
            Imported(root, tmp_path, skip=skip)


def test_it_reads_the_same_after_a_round_trip(theirs, tmp_path):
    export_dataset(Imported(theirs, tmp_path).path, tmp_path / "ours", format="lerobot")
    before, after = read(theirs), read(tmp_path / "ours")
    assert difference(after.pop(TOP), before.pop(TOP)) < 4
    near = "observation.images.near"
    assert abs(after.pop(near) - before.pop(near)).max() <= 1
    np.testing.assert_equal({key: after[key] for key in before}, before)
    old, new = opened(theirs), opened(tmp_path / "ours")
    assert load_scores(new, "sarm", download=False)[:] == load_scores(old, "sarm")[:]
    assert load_scores_info(new, "sarm", download=False) == {"model": "m"}
    for key, stats in old.meta.stats.items():
        assert {n: v.shape for n, v in new.meta.stats[key].items()} == {
            n: v.shape for n, v in stats.items()
        }
        assert np.allclose(new.meta.stats[key]["mean"], stats["mean"], rtol=0.01, atol=0.01), key
    assert aggregate_stats([old.meta.stats, new.meta.stats])["action"]["count"] == 32


def test_it_reads_ours(demos, tmp_path):  # noqa: F811
    export_dataset(demos, tmp_path / "ours", format="lerobot", fps=30)
    got, rows = read(tmp_path / "ours"), demos[:]
    assert difference(got[TOP], frames(16)[:, 1:]) < 4
    assert difference(got[WRIST], frames(16)) < 0.01
    for name in ("state", "touch"):
        assert np.array_equal(got[f"observation.{name}"], rows["obs"][name])
    assert got["action"].tolist() == rows["action"][:, 0].tolist()
    assert got["task"].tolist() == ["lift"] * 5 + ["poussé"] * 7 + ["lift"] * 4
    assert np.flatnonzero(got["next.done"]).tolist() == [4, 11, 15]
    chunks = read(tmp_path / "ours", delta_timestamps={"action": [0, 1 / 30]})
    assert np.flatnonzero(chunks["action_is_pad"][:, 1]).tolist() == [4, 11, 15]
    meta = opened(tmp_path / "ours").meta
    assert meta.names["observation.state"] == ["pan", "lift"]
    assert np.allclose(meta.stats["observation.state"]["std"], rows["obs"]["state"].std(0))
    assert np.allclose(meta.stats["action"]["q90"], np.quantile(rows["action"], 0.9))
    assert np.allclose(meta.stats[TOP]["mean"].ravel(), got[TOP].mean((0, 1, 2)) / 255, atol=0.01)


def test_its_tools_cannot_edit_even_its_own_matrices(theirs, tmp_path):
    with pytest.raises(ValueError, match="NaN to integer"):
        delete_episodes(opened(theirs), [1], tmp_path / "rest")


@pytest.mark.parametrize("is_imported", [False, True])
def test_its_tools_edit_ours(new, theirs, tmp_path, is_imported):
    if is_imported:
        store = Imported(theirs, tmp_path, skip=["observation.touch"]).path
    else:
        store, grey = new(), frames(16)[..., :1]
        images = {"mask": grey, "depth": grey[..., 0].astype(np.int16), "code": np.eye(16)}
        others = {"pose": np.arange(16.0)[:, None], "said": list("abcdefghijklmnop")}
        store.extend(obs={"images": images}, truncated=np.isin(range(16), (4, 11, 15)), **others)
    export_dataset(store, tmp_path / "ours", format="lerobot", fps=29.97)
    ours, before = opened(tmp_path / "ours"), read(tmp_path / "ours")
    made = split_dataset(ours, {"a": [0], "b": [1, 2]}, tmp_path / "split")
    made["rest"] = delete_episodes(ours, [1], tmp_path / "rest")
    made["twice"] = merge_datasets([ours, ours], "test/twice", tmp_path / "twice")
    kept = {"a": np.r_[:5], "b": np.r_[5:16], "rest": np.r_[:5, 12:16], "twice": np.r_[:16, :16]}
    for name, rows in kept.items():
        after = read(made[name].root)
        for key in before.keys() - {"index", "episode_index", "task_index"}:
            np.testing.assert_equal(list(after[key]), [before[key][row] for row in rows], key)
        assert "q99" in made[name].meta.stats["timestamp"]
        assert len(Imported(made[name].root, tmp_path)["truncated"]) == len(rows)


def test_it_loads_what_we_take_for_harmless(v3, tmp_path):  # noqa: F811
    before = read(v3)
    for number, change in enumerate(HARMLESS):
        change(root := shutil.copytree(v3, tmp_path / f"changed-{number}"))
        np.testing.assert_equal(read(root), before)


def test_it_reads_the_public_gr00t_sample_once_exported(tmp_path):
    got = Imported(shared("lerobot/robot_sim.PickNPlace"), tmp_path)
    export_dataset(got.path, tmp_path / "ours", format="lerobot")
    dataset = opened(tmp_path / "ours")
    for row, episode in (0, 0), (885, 1), (2095, 4):
        item = dataset[row]
        number = int(item["annotation.human.action.task_description"])
        assert item["task"] == dataset.meta.tasks.index[number] == got.facts["task"][episode]
        frame = 255 * item["observation.images.ego_view"].permute(1, 2, 0)[None]
        assert difference(frame, got["obs"]["images"]["ego_view"][row]) < 4


def test_it_sees_the_subtasks_that_we_write(new, tmp_path):
    buffer, texts = new(), ["", "reach", "reach", "", "lift", "lift", "drop", "reach", "lift", ""]
    buffer.extend(obs=np.arange(10.0), subtask=texts, done=np.isin(np.arange(10), [4, 9]))
    export_dataset(buffer, tmp_path / "ours", format="lerobot", fps=30)
    ours = opened(tmp_path / "ours")
    for dataset, wanted in (ours, texts), (delete_episodes(ours, [0], tmp_path / "b"), texts[5:]):
        found = [
            active_at(
                float(item["timestamp"]), persistent=item["language_persistent"], style="subtask"
            )
            for item in map(dataset.__getitem__, range(len(dataset)))
        ]
        assert [row["content"] if row else "" for row in found] == wanted
