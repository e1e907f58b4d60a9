"""Worker processes change nothing but where batches are read."""

import multiprocessing
import os
from itertools import islice

import pytest
import torch

from diskreplay import NotEnoughDataError, ReplayBuffer
from tests.loader.rows import assert_same, checked_ids, flat, rows

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.mark.parametrize(("method", "workers"), [("fork", 4), ("spawn", 1), ("forkserver", 2)])
def test_workers_give_the_same_batches_beside_a_live_writer(buffer, method, workers):
    expected = checked_ids(buffer.loader(8, seed=1))
    loader = buffer.loader(8, seed=1, num_workers=workers)
    loader.multiprocessing_context = method
    assert checked_ids(loader) == expected
    assert buffer.extend(rows(100, 101)).tolist() == [100]


def test_workers_and_epochs_share_no_random_stream(buffer):
    before = torch.get_rng_state()
    loader, alone = (buffer.loader(8, steps=6, seed=1, num_workers=n) for n in (2, 0))
    batches = checked_ids(loader) + checked_ids(loader)
    assert len(set(map(tuple, batches))) == 12
    assert batches == checked_ids(alone) + checked_ids(alone)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("name", ["transitions", "episodes", "mix", "graphs"])
def test_fields_and_attributes_survive_workers(varied, name):
    loaders = (varied[name].loader(4, steps=2, seed=1, num_workers=n) for n in (1, 0))
    for got, expected in zip(*loaders, strict=True):
        assert_same(got, expected)


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_read_at_their_readers_checkpoint(buffer, context):
    buffer.checkpoint("early")
    buffer.extend(rows(100, 300))
    past = ReplayBuffer(buffer.path, mode="r", checkpoint="early")
    loader = past.transitions(2).loader(50, steps=2, seed=0, num_workers=1)
    loader.multiprocessing_context = context
    drawn = checked_ids(past.transitions(2).loader(50, steps=2, seed=0))
    assert checked_ids(loader) == drawn and max(flat(drawn)) < 100


def test_batches_from_workers_hold_no_open_files_and_can_be_changed(buffer):
    before = len(os.listdir("/dev/fd"))
    batches = list(buffer.loader(1, num_workers=1))
    assert len(os.listdir("/dev/fd")) < before + 20
    assert batches[0]["reward"].add_(1).tolist() == [2]


def test_workers_see_rows_added_during_the_pass(buffer):
    batches = iter(buffer.loader(8, steps=10, num_workers=1))
    next(batches)
    buffer.extend(rows(100, 200))
    assert min(flat(checked_ids(batches)[3:])) >= 100


def test_batches_that_workers_read_ahead_are_not_lost_on_resuming(buffer):
    loader, resumed = buffer.loader(8, num_workers=2), buffer.loader(8)
    early = checked_ids(islice(loader, 3))
    resumed.load_state_dict(loader.state_dict())
    assert sorted(flat(early + checked_ids(resumed))) == list(range(100))


@pytest.mark.parametrize("device", [None, "meta"])
def test_no_worker_outlives_a_pass_that_is_dropped_or_fails(buffer, tmp_path, device):
    before = set(multiprocessing.active_children())
    batches = iter(buffer.loader(8, num_workers=2, device=device))
    next(batches)
    assert len(set(multiprocessing.active_children()) - before) == 2
    del batches
    assert set(multiprocessing.active_children()) <= before
    with ReplayBuffer(tmp_path / "empty") as empty, pytest.raises(NotEnoughDataError) as caught:
        list(empty.loader(8, steps=5, num_workers=2, device=device))
    assert set(multiprocessing.active_children()) <= before
    assert "no item to draw" in str(caught.value)
