"""ALOHA's files, and JPEG frames in any HDF5 file."""

import h5py
import numpy as np
import pytest

from diskreplay import DatasetError, ReplayBuffer, merge
from tests.datasets.sources import Imported, d4rl, decoded, encoded, frames, save, stored_bytes


def padded(files):
    return np.stack([np.frombuffer(data.ljust(4000, b"\0"), np.uint8) for data in files])


def write(folder, camera, **attrs):
    for number in (10, 2):
        arrays = {
            "action": np.full((4, 14), number, np.float32),
            "base_action": np.zeros((4, 2)),
            "observations/qpos": np.zeros((4, 14)),
            "observations/images/cam_high": camera,
        }
        if attrs.get("compress"):
            arrays["compress_len"] = np.full((1, 4), 700.0)
        with h5py.File(save(folder / f"episode_{number}.hdf5", arrays), "a") as file:
            file.attrs.update(sim=False, success=number == 2, **attrs)
    return folder


def test_raw_frames(tmp_path):
    got = Imported(write(tmp_path / "task", frames(4)), tmp_path, format="aloha")
    assert (got.source["format"], got.lengths, got.where("truncated")) == ("aloha", [4, 4], [3, 7])
    assert got["action"][:, 0].tolist() == [2] * 4 + [10] * 4
    assert np.array_equal(got["obs"]["images"]["cam_high"][4:], frames(4))
    assert got.labels["success"].tolist() == [True, False]


@pytest.mark.parametrize("compress", [None, False, "video"])
def test_compressed_frames_have_the_colours_that_the_camera_saw(tmp_path, compress):
    # The recorder gives RGB to OpenCV, which takes it for BGR.
    files = [encoded(frame[..., ::-1]) for frame in frames(4)]
    source = write(tmp_path / "task", padded(files), compress=True)
    got = Imported(source, tmp_path, compress=compress)
    field = got.schema["obs/images/cam_high"]
    assert field.compress == ("jpeg" if compress is None else compress)
    assert (files[2] in stored_bytes(got.path)) == (compress is None)
    assert "compress_len" not in got.warnings
    assert "red and blue exchanged" in got.warnings
    with ReplayBuffer(got.path, mode="r") as buffer:
        copy = merge(buffer, tmp_path / "copy", output="numpy")
    with copy:
        for rows in (got, copy[:]):
            assert np.abs(rows["obs"]["images"]["cam_high"][:4].astype(int) - frames(4)).mean() < 4


@pytest.mark.parametrize(
    ("attrs", "format", "note"),
    [({}, None, "as a picture viewer shows them"), ({"compress": True}, "d4rl", "")],
)
def test_frames_as_a_picture_viewer_shows_them(tmp_path, attrs, format, note):
    source = write(tmp_path / "task", padded(list(map(encoded, frames(4)))), **attrs)
    got = Imported(source, tmp_path, format=format)
    assert got.lengths == [4, 4]
    assert np.abs(got["obs"]["images"]["cam_high"][4:].astype(int) - frames(4)).mean() < 4
    assert note in got.warnings


def ragged(files):
    array = np.empty(len(files), h5py.vlen_dtype(np.uint8))
    array[:] = [np.frombuffer(data, np.uint8) for data in files]
    return array


@pytest.mark.parametrize("pack", [padded, ragged, np.array])
def test_jpeg_bytes_in_any_file_are_images(tmp_path, pack):
    files = [encoded(frame) for frame in frames(6)]
    got = Imported(save(tmp_path / "flat.h5", d4rl(observations=pack(files))), tmp_path)
    assert got.schema["obs"].compress == "jpeg"
    assert np.abs(got["obs"].astype(int) - [decoded(data) for data in files]).max() <= 2
    assert files[4] in stored_bytes(got.path)


@pytest.mark.parametrize("bad", [b"", encoded(frames(1)[0])[:300], encoded(frames(1)[0, :8])])
def test_a_bad_frame_is_an_error(tmp_path, bad):
    files = [*map(encoded, frames(5)), bad]
    with pytest.raises(DatasetError, match=r"obs"):
        Imported(save(tmp_path / "flat.h5", d4rl(observations=padded(files))), tmp_path)


def test_bytes_that_only_start_like_a_jpeg_stay_bytes(tmp_path):
    memory = np.tile(np.uint8([255, 216, 255, *range(200), 255, 217]), (6, 1))
    got = Imported(save(tmp_path / "flat.h5", d4rl(observations=memory)), tmp_path)
    assert np.array_equal(got["obs"], memory)


def test_a_flat_file_with_the_same_keys_keeps_its_episodes(tmp_path):
    arrays = d4rl(observations=None, actions=None, action=np.arange(6))
    got = Imported(save(tmp_path / "flat.h5", arrays | {"observations/qpos": np.eye(6)}), tmp_path)
    assert (got.source["format"], got.lengths) == ("d4rl", [3, 2, 1])
