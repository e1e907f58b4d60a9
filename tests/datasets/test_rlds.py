"""RLDS: a public dataset, and records written as TensorFlow Datasets writes them."""

import json
import zlib

import numpy as np
import pytest
from tfrecord import TFRecordWriter, tfrecord_loader

from diskreplay import DatasetError, ReplayBuffer
from tests.datasets.sources import Imported, decoded, encoded, frames, stored_bytes
from tests.helpers import shared

SHARD = "toy-train.tfrecord-00000-of-00002"
DEPTH = np.random.default_rng(0).random((3, 4, 6, 1), np.float32)


def test_the_public_bridge_sample(tmp_path):
    folder = shared("rlds/bridge_dataset")
    got = Imported(folder, tmp_path)
    assert (got.source["format"], got.lengths) == ("rlds", [10] * 50)
    assert got.labels["split"].tolist() == ["train"] * 25 + ["val"] * 25
    assert got["action"].reshape(2, -1).sum(1) == pytest.approx([179.19186] * 2, abs=1e-3)
    assert {got.schema[f"obs/image_{camera}"].compress for camera in range(4)} == {"jpeg"}
    assert got.labels["task"].tolist() == list(got["language_instruction"][::10])
    assert got.labels["has_image_0"].dtype == bool
    record = next(tfrecord_loader(str(next(folder.glob("*/*-train.*"))), None))
    jpeg = bytes(record["steps/observation/image_0"][3])
    assert jpeg in stored_bytes(got.path)
    assert np.abs(got["obs"]["image_0"][3].astype(int) - decoded(jpeg)).max() <= 2


def form(kind, dtype, *shape, **more):
    return {kind: {"shape": {"dimensions": list(map(str, shape))}, "dtype": dtype, **more}}


def group(**features):
    return {"featuresDict": {"features": features}}


@pytest.fixture
def toy(tmp_path):
    """Two episodes of three steps, in one shard of two. Only the first terminates."""
    observation = group(
        rgb=form("image", "uint8", -1, -1, 3),
        depth=form("image", "float32", 4, 6, 1),
        range=form("image", "uint16", 4, 6, 1),
        cloud=form("tensor", "float64", 2, 2, encoding="zlib"),
    )
    steps = group(
        observation=observation,
        action=group(move=form("tensor", "float32", 2), grip=form("tensor", "int32")),
        is_terminal=form("tensor", "bool"),
        contacts=form("tensor", "float32", -1),
    )
    metadata = group(success=form("tensor", "bool"), length=form("tensor", "int64"))
    features = group(steps={"sequence": {"feature": steps}}, episode_metadata=metadata)
    info = {"name": "toy", "splits": [{"name": "train", "shardLengths": ["2", "5"]}]}
    folder = tmp_path / "toy"
    folder.mkdir()
    (folder / "features.json").write_text(json.dumps(features))
    (folder / "dataset_info.json").write_text(json.dumps(info))
    ranges = (DEPTH[..., 0] * 60000).astype(np.uint16)
    clouds = [zlib.compress(np.full(4, step / 3).tobytes()) for step in range(3)]
    writer = TFRecordWriter(str(folder / SHARD))
    for success in (1, 0):
        record = {
            "steps/observation/rgb": ([encoded(f, "PNG") for f in frames(3)], "byte"),
            "steps/observation/depth": ([encoded(f, "PNG") for f in DEPTH.view("u1")], "byte"),
            "steps/observation/range": ([encoded(f, "PNG") for f in ranges], "byte"),
            "steps/observation/cloud": (clouds, "byte"),
            "steps/action/move": ([0, 1, 2, 3, 4, 5], "float"),
            "steps/action/grip": ([-1, 0, 1], "int"),
            "steps/is_terminal": ([0, 0, success], "int"),
            "steps/contacts": ([1, 2, 3], "float"),
            "episode_metadata/success": (success, "int"),
            "episode_metadata/length": (30, "int"),
        }
        writer.write(record)
    writer.close()
    return folder


def test_every_way_of_saving_a_feature(toy, tmp_path):
    with pytest.raises(DatasetError, match=r"00001-of-00002 is missing.*skip_incomplete=True"):
        Imported(toy, tmp_path)
    got = Imported(toy, tmp_path, skip_incomplete=True)
    assert (got.where("terminated"), got.where("truncated")) == ([2], [5])
    assert np.array_equal(got["obs"]["rgb"][3:], frames(3))
    assert np.array_equal(got["obs"]["depth"][3:], DEPTH)
    assert np.array_equal(got["obs"]["range"][3:], (DEPTH * 60000).astype(np.uint16))
    assert got["obs"]["cloud"][:3, 1, 1].tolist() == [0, 1 / 3, 2 / 3]
    assert got["action"]["move"][2].tolist() == [4, 5]
    assert got["action"]["grip"].dtype == np.int32
    assert got.labels["success"].tolist() == [True, False]
    assert got.labels["raw_length"].tolist() == [30, 30]
    assert "skipped 'contacts'" in got.warnings
    assert "left out toy-train.tfrecord-00001-of-00002" in got.warnings


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-9], "does not fit"),
        (lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:], "checksum"),
        (lambda data: data[: 16 + int.from_bytes(data[:8], "little")], "holds 1 episodes"),
        (lambda _: (size := bytes(7) + b"\1") + TFRecordWriter.masked_crc(size), "does not fit"),
    ],
)
def test_a_damaged_shard_is_named(toy, tmp_path, damage, message):
    (toy / SHARD).write_bytes(damage((toy / SHARD).read_bytes()))
    with pytest.raises(DatasetError, match=f"{SHARD}.*{message}"):
        Imported(toy, tmp_path)


def test_a_shard_is_never_looked_for_outside(toy, tmp_path):
    (toy / SHARD).rename(tmp_path / "outside")
    split = {"name": "train", "shardLengths": ["2"], "filepathTemplate": "../outside"}
    (toy / "dataset_info.json").write_text(json.dumps({"name": "toy", "splits": [split]}))
    with pytest.raises(DatasetError, match="leads out of the dataset's folder"):
        Imported(toy, tmp_path)


def write_steps(folder, *episodes):
    """Each episode is its actions, and whether it terminates."""
    number = form("tensor", "float32")
    steps = dict.fromkeys(("observation", "action", "reward", "discount"), number)
    steps = group(**steps, is_terminal=form("tensor", "bool"))
    folder.mkdir()
    (folder / "features.json").write_text(json.dumps(group(steps={"sequence": {"feature": steps}})))
    splits = [{"name": "train", "shardLengths": [str(len(episodes))]}]
    (folder / "dataset_info.json").write_text(json.dumps({"name": "toy", "splits": splits}))
    writer = TFRecordWriter(str(folder / "toy-train.tfrecord-00000-of-00001"))
    for actions, terminates in episodes:
        discounts = [1, 0, 0] if terminates and not actions[-1] else [1, 1, 1]
        values = {
            "observation": [1, 2, 3],
            "action": actions,
            "reward": actions,
            "discount": discounts,
        }
        record = {f"steps/{key}": (each, "float") for key, each in values.items()}
        writer.write(record | {"steps/is_terminal": ([0, 0, int(terminates)], "int")})
    writer.close()
    return folder


@pytest.mark.parametrize("first", [[3, 4, 0], [3, 4, 9]], ids=["all", "as D4RL's"])
def test_last_steps_that_are_padding(tmp_path, first):
    got = Imported(write_steps(tmp_path / "toy", (first, False), ([5, 6, 0], True)), tmp_path)
    assert (got["action"].tolist(), got["next_obs"].tolist()) == ([3, 4, 5, 6], [2, 3] * 2)
    with ReplayBuffer(got.path, mode="r", output="numpy") as buffer:
        discounts = buffer.transitions(gamma=0.99)[:].discount
    assert discounts == pytest.approx([0.99, 0.99, 0.99, 0])


def test_real_last_actions_are_kept_though_one_is_zero(tmp_path):
    got = Imported(write_steps(tmp_path / "toy", ([3, 4, 0], False), ([5, 6, 7], True)), tmp_path)
    assert got["action"].tolist() == [3, 4, 0, 5, 6, 7]


@pytest.mark.parametrize("skip", ["action", "reward", "discount", "is_terminal"])
def test_a_skipped_key_still_tells_steps_from_padding(tmp_path, skip):
    """As in D4RL's sets, only the episode that terminates is padded."""
    keys = ("observation", "action", "reward", "discount", "is_terminal")
    steps = group(**{key: form("tensor", "float32") for key in keys})
    info = {"name": "toy", "splits": [{"name": "train", "shardLengths": ["2"]}]}
    (folder := tmp_path / "toy").mkdir()
    (folder / "features.json").write_text(json.dumps(group(steps={"sequence": {"feature": steps}})))
    (folder / "dataset_info.json").write_text(json.dumps(info))
    writer = TFRecordWriter(str(folder / "toy-train.tfrecord-00000-of-00001"))
    for on in (1, 0):
        values = [1, 2, 3], [5, 6, 7 * on], [1, 1, on], [1, on, on], [0, 0, 1 - on]
        writer.write({f"steps/{k}": (v, "float") for k, v in zip(keys, values, strict=True)})
    writer.close()
    got = Imported(folder, tmp_path, skip=[skip])
    assert (got["obs"].tolist(), got["next_obs"].tolist()) == ([1, 2] * 2, [2, 3] * 2)
    assert (got.where("terminated"), skip in got.schema) == ([3], False)
