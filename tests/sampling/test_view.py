"""Positions, ids and uniform draws."""

import pickle
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset

from diskreplay import NotEnoughDataError, ReplayBuffer


@pytest.fixture
def ring(new):
    """Ids 3 to 7, with `x` ten times the id."""
    buffer = new(5, output="torch")
    buffer.extend(x=np.arange(8) * 10, reward=np.ones(8), done=np.zeros(8))
    return buffer


@pytest.mark.parametrize(
    ("position", "expected"),
    [
        (0, 30),
        (np.int32(-1), 70),
        (torch.tensor(1), 40),
        (slice(3, 99), [60, 70]),
        (slice(None, None, -2), [70, 50, 30]),
        (slice(2, 2), []),
        ([], []),
        (range(2), [30, 40]),
        (torch.tensor([4, -5, 4]), [70, 30, 70]),
        (np.arange(5) > 2, [60, 70]),
    ],
)
def test_positions(ring, position, expected):
    assert ring[position]["x"].tolist() == expected


@pytest.mark.parametrize("position", [5, -6, 1 << 80, [0, 5], np.array([True])])
def test_positions_out_of_range(ring, position):
    with pytest.raises(IndexError):
        ring[position]


def test_read_by_id(ring):
    assert ring.read([7, 3, 7])["x"].tolist() == [70, 30, 70]
    for gone in (2, 8, -1, 1 << 48):
        with pytest.raises(KeyError, match=f"id {gone} "):
            ring.read([3, gone])
    with pytest.raises(TypeError, match="integers"):
        ring.read([3.5])


def test_sampling_is_uniform_over_the_rows_written(new):
    buffer = new(5)
    with pytest.raises(NotEnoughDataError):
        buffer.sample(1)
    buffer.extend(x=[0, 1, 2])
    shares = np.bincount(buffer.sample(30_000)["x"]) / 30_000
    assert shares == pytest.approx([1 / 3] * 3, abs=0.01)
    assert sorted(buffer.sample(9, replace=False)["x"]) == [0, 1, 2]
    pairs = {tuple(buffer.sample(2, replace=False)["x"]) for _ in range(200)}
    assert len(pairs) == 6


def test_the_seed_fixes_the_draws_and_no_global_generator_moves(ring):
    before = np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()
    draws = [ReplayBuffer(ring.path, mode="r", seed=s).sample(40).ids.tolist() for s in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]
    assert before == (np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist())


def test_copies_of_a_view_do_not_repeat_each_other(ring):
    copies = [pickle.loads(pickle.dumps(ring.transitions())) for _ in range(2)]
    assert len({tuple(view.sample(40).ids.tolist()) for view in [ring, *copies]}) == 3


def test_a_stock_loader_over_a_subset_gives_those_rows(ring):
    (batch,) = DataLoader(Subset(ring.transitions(gamma=0.5), [3, 4]), batch_size=2)
    assert (batch["x"].tolist(), batch["_discount"].tolist()) == ([60, 70], [0.5, 0.5])
    assert type(ring[0]) is dict


def test_a_batch_keeps_its_attributes_and_takes_no_field_name(new):
    buffer = new()
    buffer.add(ids=5, discount=(6, "text"), reward=1, done=False)
    batch = buffer.transitions(gamma=0.5)[:]
    for copy in (batch.copy(), pickle.loads(pickle.dumps(batch)), batch.to("cpu")):
        assert (copy["ids"].tolist(), copy.ids.tolist(), copy.discount.tolist()) == (
            [5],
            [0],
            [0.5],
        )
    moved = batch.to("meta")
    assert moved["discount"][0].is_meta and moved.ids.is_meta and moved["discount"][1] == ["text"]


def test_waiting_for_rows(new):
    buffer = new()
    with pytest.raises(NotEnoughDataError, match="0 of 2"):
        buffer.wait(2, timeout=0.02)
    threading.Timer(0.05, lambda: buffer.extend(x=[1, 2])).start()
    ReplayBuffer(buffer.path, mode="r").wait(2, timeout=60)
    assert len(buffer) == 2


def test_the_faults_of_writing_are_not_taken_for_disk_reads(new):
    buffer, rows, cold = new(100_000), np.ones((4096, 100), np.float32), []
    for step in range(80):
        buffer.extend(x=rows * step, stream=range(4096))
        buffer.sample(8192)
        cold.append(buffer.store.cold_reads.cold)
    assert not any(cold[40:])
