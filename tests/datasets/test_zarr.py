"""Zarr in Diffusion Policy's layout, written and read back by the zarr library."""

import json
import os
import pickle
import shutil
import zipfile

import numpy as np
import pytest
import zarr
from imagecodecs import numcodecs as image_codecs

from diskreplay import DatasetError, ReplayBuffer, export_dataset
from tests.datasets.sources import Imported, frames, stored_bytes
from tests.helpers import shared

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def write(path, version=2, ends=(2, 6), **data):
    root = zarr.create_group(path, zarr_format=version)
    steps = np.arange(6, dtype=np.float32)
    for key, values in ({"action": steps + 1, "state": np.c_[steps, -steps]} | data).items():
        chunks, config = (4, *values.shape[1:]), {"write_empty_chunks": True}
        root.create_array(f"data/{key}", data=values, chunks=chunks, config=config)
    root.create_array("meta/episode_ends", data=np.array(ends))
    return root


def test_the_public_pusht_zip(tmp_path):
    got = Imported(shared("zarr/pusht_keypoint.zarr.zip"), tmp_path, skip=["img"])
    assert (len(got.lengths), sum(got.lengths)) == (151, 24644)
    assert np.cumsum(got.lengths)[:3].tolist() == [137, 282, 513]
    assert got["action"][0].tolist() == [228, 114]
    assert got["action"].sum(dtype=np.float64) == 15542270
    assert set(got["obs"]) == {"keypoint", "n_contacts", "state"}


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("zipped", [False, True])
def test_steps_flags_and_labels(tmp_path, version, zipped):
    source = tmp_path / "demos.zarr"
    root = write(source, version, (2, 2, 6), img=frames(6), done=np.arange(6) == 5)
    root.create_array("meta/success", data=np.array([True, True, False]))
    root.create_array("meta/intrinsics", data=np.eye(4))
    if zipped:
        source = shutil.make_archive(source, "zip", tmp_path, "demos.zarr")
    got = Imported(source, tmp_path)
    assert (got.source["format"], got.lengths) == ("zarr", [2, 4])
    assert (got.where("truncated"), got.where("terminated")) == ([1], [5])
    assert np.array_equal(got["obs"]["img"], frames(6))
    assert got["obs"]["state"][:, 1].tolist() == [0, -1, -2, -3, -4, -5]
    assert got.labels["success"].tolist() == [True, False]
    assert "'meta/intrinsics'" in got.warnings


@pytest.mark.parametrize("codec", ["Jpegxl", "Jpeg2k", "Jpeg"])
def test_image_codecs(tmp_path, codec):
    codec = getattr(image_codecs, codec)(level=99)
    image_codecs.register_codecs([codec.codec_id], verbose=False)
    source = tmp_path / "umi.zarr"
    camera = write(source).create_array(
        "data/camera0_rgb", data=frames(6), chunks=(1, *frames(1).shape[1:]), compressors=codec
    )
    got = Imported(source, tmp_path)
    assert np.abs(got["obs"]["camera0_rgb"].astype(int) - camera[:]).max() <= 2
    is_kept = (source / "data/camera0_rgb/3.0.0.0").read_bytes() in stored_bytes(got.path)
    assert is_kept == (codec.codec_id == "imagecodecs_jpeg")


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("place", ["compressor", "filters", "codecs"])
def test_nothing_is_unpickled(tmp_path, place):
    source, is_v3 = tmp_path / "demos.zarr", place == "codecs"
    write(source, 3 if is_v3 else 2)
    description = source / "data/state" / ("zarr.json" if is_v3 else ".zarray")
    spec = json.loads(description.read_text()) | ({} if is_v3 else {"compressor": None})
    inner = [{"name": "bytes"}, {"name": "numcodecs.pickle", "configuration": {}}]
    spec[place] = {
        "compressor": {"id": "pickle"},
        "filters": [{"id": "pickle"}],
        "codecs": [{"name": "sharding_indexed", "configuration": {"codecs": inner}}],
    }[place]
    description.write_text(json.dumps(spec))
    chunk = source / "data/state" / ("c/0/0" if is_v3 else "0.0")
    chunk.write_bytes(pickle.dumps(Trap(tmp_path / "sprung")))
    with pytest.raises(DatasetError, match=r"'state' is pickled.*skip=\['state'\]"):
        Imported(source, tmp_path)
    assert Imported(source, tmp_path, skip=["state"]).lengths == [2, 4]
    assert not (tmp_path / "sprung").exists()


def test_chunks_that_are_absent_damaged_or_elsewhere(tmp_path):
    source = tmp_path / "demos.zarr"
    root = write(source)
    chunk = source / "data/action/1"
    chunk.rename(tmp_path / "outside")
    with pytest.raises(DatasetError, match=r"data/action/1 is missing.*skip_incomplete=True"):
        Imported(source, tmp_path)
    assert Imported(source, tmp_path, skip_incomplete=True)["action"].tolist() == [1, 2]
    chunk.write_bytes(b"not a chunk, though long enough")
    with pytest.raises(DatasetError, match="'data/action' cannot be read"):
        Imported(source, tmp_path)
    chunk.unlink()
    chunk.symlink_to(tmp_path / "outside")
    with pytest.raises(DatasetError, match="leads out of the dataset's folder"):
        Imported(source, tmp_path)
    root.create_array("data/action", shape=(10**12,), dtype="f4", overwrite=True)
    with pytest.raises(DatasetError, match="never written"):
        Imported(source, tmp_path)


@pytest.mark.parametrize("version", [2, 3])
def test_only_a_zip_shows_that_an_absent_chunk_was_never_written(tmp_path, version):
    source, rewards = tmp_path / "demos.zarr", np.array([0, 0, 0, 0, 0, 1.0])
    write(source, version).create_array("data/reward", data=rewards, chunks=(2,))
    with pytest.raises(DatasetError, match="if the folder is whole, zip it"):
        Imported(source, tmp_path)
    zipped = shutil.make_archive(source, "zip", source)
    assert Imported(zipped, tmp_path)["reward"].tolist() == rewards.tolist()
    (source / "data/reward" / "0.part").touch()
    with pytest.raises(DatasetError, match="is missing"):
        Imported(shutil.make_archive(source, "zip", source), tmp_path)
    (source / "data/reward" / "0.part").unlink()
    with zarr.config.set({"array.write_empty_chunks": True}):
        array = zarr.open_array(source / "data/reward")
        array[:] = array[:]
    assert Imported(source, tmp_path)["reward"].tolist() == rewards.tolist()


@pytest.mark.parametrize("ends", [(4, 2), (2, 7), (-1, 6), (2.0, 6.0)])
def test_impossible_ends_are_refused(tmp_path, ends):
    write(tmp_path / "demos.zarr", ends=ends)
    with pytest.raises(DatasetError, match="'episode_ends'"):
        Imported(tmp_path / "demos.zarr", tmp_path)


def test_rows_after_the_last_episode_are_named(tmp_path):
    write(tmp_path / "demos.zarr", ends=(1, 4))
    got = Imported(tmp_path / "demos.zarr", tmp_path)
    assert got.lengths == [1, 3]
    assert "skipped the 2 rows after" in got.warnings


@pytest.mark.parametrize("ends", [(1, 5), (0, 2), (2, 4)], ids=["lasts", "firsts", "lengths"])
def test_ends_of_another_convention_are_refused(tmp_path, ends):
    write(tmp_path / "demos.zarr", ends=ends)
    with pytest.raises(DatasetError, match="padding='drop'"):
        Imported(tmp_path / "demos.zarr", tmp_path)
    assert sum(Imported(tmp_path / "demos.zarr", tmp_path, padding="drop").lengths) == ends[-1]


def test_float_frames_stay_exact_and_say_so(tmp_path):
    write(tmp_path / "demos.zarr", img=np.float32(frames(6)))
    got = Imported(tmp_path / "demos.zarr", tmp_path, compress="video")
    assert np.array_equal(got["obs"]["img"], frames(6))
    assert "'img' is float32[32, 48, 3], and only uint8 images can be 'video'" in got.warnings


def test_an_array_with_final_states_is_not_cut_to_fit(tmp_path):
    write(tmp_path / "demos.zarr", state=np.arange(8.0))
    with pytest.raises(DatasetError, match=r"'state' has shape \(8,\).* 6 steps"):
        Imported(tmp_path / "demos.zarr", tmp_path)


@pytest.mark.parametrize("name", ["out.zarr", "out.zarr.zip"])
def test_export_and_back(tmp_path, new, name):
    buffer = new()
    for step in range(6):  # Two streams in turn, and no reward.
        buffer.add(
            obs={"images": {"top": frames(6)[step]}, "observation": np.float32([step, 0])},
            action=np.zeros(2),
            said=f"step {step}",
            terminated=step == 4,
            stream=step % 2,
        )
    buffer.label([0, 1], task=["lift", "poussé"], success=[True, False], **{"env/seed": 7})
    buffer.attrs.update(fps=10, names={"obs/observation": ["x", "y"]})
    target, order = tmp_path / name, [0, 2, 4, 1, 3, 5]
    export_dataset(buffer, target, format="zarr")
    assert zipfile.is_zipfile(target) == name.endswith("zip")
    store = zarr.storage.ZipStore(target) if target.is_file() else target
    root = zarr.open_group(store, mode="r", zarr_format=2)
    assert root["meta/episode_ends"][:].tolist() == [3, 6]
    assert np.array_equal(root["data/images_top"][:], frames(6)[order])
    assert root["data/observation"][:, 0].tolist() == order

    got = Imported(target, tmp_path)
    assert got.schema.keys() == {*buffer.schema, "truncated"}
    assert list(got["said"]) == [f"step {step}" for step in order]
    assert (got.where("terminated"), got.labels["ending"][1]) == ([2], "interrupted")
    assert got.labels["task"].tolist() == ["lift", "poussé"]
    assert got.labels["success"].tolist() == [True, False]
    assert got.labels["env/seed"].tolist() == [7, 7]
    assert "chunks" not in got.warnings
    with ReplayBuffer(got.path, mode="r") as back:
        assert (back.attrs["fps"], back.attrs["names"]) == (10, {"obs/observation": ["x", "y"]})
