"""Folders, subfolders and zips."""

import shutil

import pytest
from numpy.testing import assert_equal

from tests.datasets.sources import Imported, d4rl, save


@pytest.mark.parametrize("name", ["a.h5", "a.npz", "set/a.npz", "set/day 1/a.h5"])
def test_a_zipped_folder_is_read_as_the_folder(tmp_path, name):
    save(tmp_path / "files" / name, d4rl())
    plain = Imported(tmp_path / "files", tmp_path)
    zipped = Imported(shutil.make_archive(tmp_path / "z", "zip", tmp_path / "files"), tmp_path)
    assert_equal(dict(zipped.rows), dict(plain.rows))
    assert zipped.lengths == plain.lengths == [3, 2, 1]


def test_a_subfolder_beside_files_is_named(tmp_path):
    save(tmp_path / "files" / "a.npz", d4rl())
    save(tmp_path / "files" / "more" / "b.npz", d4rl())
    data = Imported(tmp_path / "files", tmp_path)
    assert data.lengths == [3, 2, 1]
    assert "skipped the subfolders 'more'" in data.warnings
