"""A bad source gets a message that names the cause, and leaves nothing behind."""

import io
import pickle
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from diskreplay import import_dataset
from diskreplay.errors import DatasetError
from tests.datasets.sources import Imported, d4rl, flags, save


@pytest.fixture
def refused(tmp_path):
    def check(source, message, **options):
        before = set(tmp_path.iterdir())
        with pytest.raises(DatasetError, match=message):
            import_dataset(source, tmp_path / "store", **options)
        assert set(tmp_path.iterdir()) == before

    return check


@pytest.mark.parametrize("name", ["data.h5", "data.npz"])
@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.ones(3)}, "no known format has the keys 'x'.*roles="),
        (d4rl(obs=np.ones(6)), "could be 'obs'; choose with roles="),
        (d4rl(rewards=np.ones(5)), r"'rewards' has shape \(5,\)"),
        (d4rl(next_observations=np.ones((5, 2))), r"'next_observations' has shape \(5, 2\)"),
        (d4rl(terminals=np.ones((6, 4))), r"flag 'terminals' has shape \(6, 4\)"),
        (d4rl(timeouts=np.array([0, 0, 0, np.nan, 0, 0])), "'timeouts' holds nan at row 3"),
        (d4rl(terminals=None, timeouts=None, ended=flags(6, 2)), "'ended'.*where episodes end"),
        (d4rl(terminals=None, timeouts=None, lengths=[2, 2]), "'lengths' should hold"),
        ({name: array[:0] for name, array in d4rl().items()}, "no steps"),
    ],
)
def test_content_that_cannot_be_read_safely(tmp_path, refused, name, arrays, message):
    refused(save(tmp_path / name, arrays), message)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "csv"}, "unknown; choose from"),
        ({"format": "minari"}, "not a minari file"),
        ({"roles": {"observations": "obs"}}, "is no role"),
        ({"roles": {"obs": "nothing"}}, "names 'nothing', but the keys are"),
        ({"max_episode_steps": 0}, "above 0"),
    ],
)
def test_bad_options(tmp_path, refused, options, message):
    refused(save(tmp_path / "data.h5", d4rl()), message, **options)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (pickle.dumps({}), "a pickle"),
        (b"obs,action\n", "neither HDF5 nor npz"),
    ],
)
def test_files_of_other_kinds(tmp_path, refused, content, message):
    (tmp_path / "data.hdf5").write_bytes(content)
    refused(tmp_path / "data.hdf5", message)


def test_a_file_from_torch_is_named(tmp_path, refused):
    (tmp_path / "files").mkdir()
    torch.save({"obs": torch.ones(3)}, tmp_path / "files" / "buffer.pt")
    refused(tmp_path / "files" / "buffer.pt", "torch.save.*numpy.savez")
    refused(tmp_path / "files", "'buffer.pt'; pickles are never loaded.*numpy.savez")


@pytest.mark.parametrize("name", ["data.h5", "data.npz"])
@pytest.mark.parametrize("share", [0.1, 0.6, 0.99])
def test_a_file_cut_short(tmp_path, refused, name, share):
    data = save(tmp_path / name, d4rl()).read_bytes()
    (tmp_path / name).write_bytes(data[: int(len(data) * share)])
    refused(tmp_path / name, "cut short")


def test_damage_met_after_rows_were_stored(tmp_path, refused):
    obs = np.random.default_rng(0).integers(0, 255, (6, 100_000), dtype=np.uint8)
    save(tmp_path / "files" / "1.npz", d4rl(observations=obs))
    data = bytearray(save(tmp_path / "files" / "2.npz", d4rl(observations=obs)).read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / "files" / "2.npz").write_bytes(data)
    refused(tmp_path / "files", r"2\.npz.*'observations' cannot be read")


def test_folders_that_are_no_dataset(tmp_path, refused):
    (tmp_path / "files").mkdir()
    refused(tmp_path / "files", "holds no .npz")
    save(tmp_path / "files" / "a.h5", d4rl())
    save(tmp_path / "files" / "b.h5", {"traj_0/actions": np.ones(2)})
    refused(tmp_path / "files", "b.h5.*maniskill file among d4rl files")


def test_missing_source_and_existing_target(tmp_path):
    with pytest.raises(FileNotFoundError):
        import_dataset(tmp_path / "nothing.h5", tmp_path / "store")
    (tmp_path / "store").write_text("mine")
    with pytest.raises(FileExistsError):
        import_dataset(save(tmp_path / "data.h5", d4rl()), tmp_path / "store")
    assert (tmp_path / "store").read_text() == "mine"


def _virtual(file, name, source_file, source_name):
    layout = h5py.VirtualLayout((6,), np.float64)
    layout[:] = h5py.VirtualSource(source_file, source_name, (6,))
    file.create_virtual_dataset(name, layout)


@pytest.mark.parametrize("way", ["link", "soft link", "storage", "virtual", "virtual twice"])
def test_data_outside_the_file(tmp_path, refused, way):
    other = str(save(tmp_path / "other.h5", {"x": np.ones(6)}))
    with h5py.File(save(tmp_path / "data.h5", d4rl(rewards=None)), "a") as file:
        if way == "link":
            file["rewards"] = h5py.ExternalLink(other, "x")
        elif way == "soft link":
            file["virtual/door"] = h5py.ExternalLink(other, "/")
            file["rewards"] = h5py.SoftLink("/virtual/door/x")
        elif way == "storage":
            file.create_dataset("rewards", (6,), np.float64, external=[(other, 0, 48)])
        elif way == "virtual":
            _virtual(file, "rewards", other, "x")
        else:
            _virtual(file, "virtual/x", other, "x")
            _virtual(file, "rewards", ".", "virtual/x")
    refused(tmp_path / "data.h5", "only data inside the file")


def test_a_virtual_dataset_inside_the_file_is_read(tmp_path):
    with h5py.File(save(tmp_path / "data.h5", d4rl(rewards=None, x=np.arange(6.0))), "a") as file:
        _virtual(file, "rewards", ".", "x")
        _virtual(file, "virtual/0/rewards", "where-it-was-made.h5", "x")
    assert Imported(tmp_path / "data.h5", tmp_path)["reward"].tolist() == list(range(6))


def test_a_name_that_is_not_text(tmp_path, refused):
    refused(save(tmp_path / "data.h5", d4rl() | {b"\xff": np.ones(6)}), "not UTF-8")


def test_a_group_that_contains_itself(tmp_path, refused):
    with h5py.File(save(tmp_path / "data.h5", d4rl()), "a") as file:
        group = file.create_group("infos")
        group["again"] = group
    refused(tmp_path / "data.h5", "over 16 deep")


@pytest.mark.parametrize("shape", [(10**12,), (6, 10**12)])
def test_hdf5_header_that_declares_more_than_there_is(tmp_path, refused, shape):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        for name in d4rl():
            file.create_dataset(name, shape, np.float32, chunks=True)
    refused(tmp_path / "data.h5", "never written")


def test_npy_header_that_declares_more_than_there_is(tmp_path, refused):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
    )
    with zipfile.ZipFile(save(tmp_path / "data.npz", d4rl(actions=None)), "a") as archive:
        archive.writestr("actions.npy", header.getvalue() + bytes(48))
    refused(tmp_path / "data.npz", "declares shape .* only 48 bytes")


class _Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_is_unpickled(tmp_path, refused):
    objects = np.array([_Touch(tmp_path / "unpickled")] * 6)
    refused(save(tmp_path / "a.npz", d4rl(observations=objects)), "'observations' is pickled")
    data = Imported(save(tmp_path / "b.npz", d4rl(infos=objects)), tmp_path)
    assert "skipped 'infos'" in data.warnings
    assert not (tmp_path / "unpickled").exists()
