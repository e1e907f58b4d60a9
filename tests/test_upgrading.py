"""What version 1.0 saved outside a store still loads."""

import pickle
import shutil

import pytest
import torch
from torch.utils._pytree import tree_leaves

from diskreplay import Batch
from tests.helpers import ROOT


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Each kind of view of the store format-1, and all its items, as version 1.0 pickled them."""
    shutil.copytree(ROOT / "tests/stores/format-1", tmp_path / "format-1")
    monkeypatch.chdir(tmp_path)
    data = (ROOT / "tests/stores/pickles-1.pkl").read_bytes()
    return pickle.loads(data.replace(b"numpy._core", b"numpy.core"))  # NumPy 1 knows only this.


def test_its_views_give_the_batches_that_they_gave(saved):
    for view, old in zip(saved["views"], saved["batches"], strict=True):
        assert isinstance(old, Batch)
        for got, wanted in zip(tree_leaves(view[:]), tree_leaves(old), strict=True):
            if hasattr(wanted, "to_data_list"):
                got, wanted = got[1].to_dict(), wanted[1].to_dict()
            assert repr(got) == repr(wanted)
            assert not torch.is_tensor(wanted) or got.equal(wanted)


def test_its_weights_and_priorities_hold(saved):
    *_, mixed, prioritized = saved["views"]
    assert not mixed.sample(32).source.any()
    assert prioritized.sample(4).ids.tolist() == [11] * 4
    prioritized.load_state_dict(saved["state"])
    assert prioritized.sample(4).ids.tolist() == [5] * 4
