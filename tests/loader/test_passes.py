"""What a pass delivers, in one process."""

import io
import tracemalloc
from collections import Counter
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from diskreplay import NotEnoughDataError, ReplayBuffer, mix
from diskreplay.loader.order import Order
from tests.loader.rows import assert_same, checked_ids, flat, rows


def saved(loader):
    file = io.BytesIO()
    torch.save(loader.state_dict(), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_each_pass_gives_every_item_once_in_a_new_order(buffer):
    loader = buffer.loader(32)
    assert isinstance(loader, torch.utils.data.DataLoader)
    assert (len(loader), loader.batch_size, len(loader.dataset)) == (4, 32, 100)
    first, second = checked_ids(loader), checked_ids(loader)
    assert [len(batch) for batch in first] == [32, 32, 32, 4]
    assert sorted(flat(first)) == sorted(flat(second)) == list(range(100))
    assert first != second


def test_without_shuffle_the_oldest_come_first_and_drop_last_drops(buffer):
    buffer.extend(rows(100, 130))
    loader = buffer.loader(32, shuffle=False, drop_last=True)
    assert len(loader) == 3
    assert flat(checked_ids(loader)) == list(range(30, 126))


@pytest.mark.parametrize("count", [1, 2, 255, 256, 257, 1000, 70_001])
def test_the_order_is_a_permutation_at_any_size(tmp_path, count):
    with ReplayBuffer(tmp_path / "store", output="numpy") as buffer:
        buffer.extend(rows(0, count))
        assert sorted(flat(checked_ids(buffer.loader(999)))) == list(range(count))
        windows = flat(batch.ids.tolist() for batch in buffer.sequences(3).loader(999))
        assert sorted(windows) == [id for id in range(count - 2) if id % 10 < 8]


def test_every_order_is_as_likely(tmp_path):
    with ReplayBuffer(tmp_path / "store", output="numpy") as buffer:
        buffer.extend(rows(0, 4))
        loader = buffer.loader(4, seed=0)
        counts = Counter(tuple(next(iter(loader)).ids) for _ in range(2400))
    assert len(counts) == 24
    assert sum((count - 100) ** 2 / 100 for count in counts.values()) < 50  # p = 0.001


def test_a_huge_pass_is_well_mixed_and_holds_no_list_of_ids():
    count = 10**10
    order = Order([], count, [0], [0])
    order.ids(np.arange(1), 5)
    tracemalloc.start()
    ids = order.ids(np.arange(20_000), 5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
    assert len(set(ids.tolist())) == len(ids)
    pairs = np.bincount(ids[0::2] * 10 // count * 10 + ids[1::2] * 10 // count, minlength=100)
    assert ((pairs - 100) ** 2 / 100).sum() < 149  # p = 0.001


@pytest.mark.parametrize("name", ["transitions", "sequences", "episodes", "mix", "graphs"])
def test_a_batch_is_what_read_gives(varied, name):
    view, seen = varied[name], []
    view = mix([varied["sequences"]] * 2) if name == "mix" else view  # One without weights.
    for batch in view.loader(4, seed=1):
        assert_same(batch, view.read(batch.ids))
        seen += batch.ids.tolist()
    assert sorted(seen) == view[:].ids.tolist()


@pytest.mark.parametrize("steps", [None, 5])
def test_the_order_depends_on_seed_and_epoch_alone(buffer, steps):
    one, two = (buffer.loader(16, steps=steps, seed=3) for _ in range(2))
    epochs = [checked_ids(one) for _ in range(3)]
    buffer.sample(5)
    two.set_epoch(2)
    assert checked_ids(two) == epochs[2] != epochs[1]
    two.set_epoch(0)
    assert [checked_ids(two) for _ in range(2)] == epochs[:2]
    assert checked_ids(buffer.loader(16, steps=steps, seed=4)) not in epochs


def test_without_a_seed_that_of_the_buffer_decides(buffer):
    def orders():
        with ReplayBuffer(buffer.path, mode="r", seed=5) as reader:
            return [checked_ids(reader.loader(16)) for _ in range(2)]

    first, second = orders()
    assert first != second
    assert orders() == [first, second]


def test_a_pass_left_early_is_not_given_again(buffer):
    loader = buffer.loader(16, steps=5)
    assert len({tuple(next(iter(loader)).ids.tolist()) for _ in range(10)}) == 10


def test_a_pass_skips_the_evicted_and_leaves_out_the_new(buffer):
    batches = iter(buffer.loader(10, shuffle=False))
    buffer.extend(rows(100, 125))
    assert checked_ids(batches)[:2] == [list(range(25, 30)), list(range(30, 40))]
    batches = iter(buffer.loader(10))
    early = flat(checked_ids(islice(batches, 2)))
    buffer.extend(rows(125, 175))
    assert sorted(flat(checked_ids(batches))) == sorted(set(range(75, 125)) - set(early))


def test_a_pass_skips_a_popped_row(buffer):
    batches = iter(buffer.loader(10))
    buffer.pop()
    assert sorted(flat(checked_ids(batches))) == list(range(99))


def test_sampled_batches_are_drawn_live(buffer):
    loader = buffer.loader(64, steps=30)
    assert len(loader) == 30
    for step, batch in enumerate(loader):
        (ids,) = checked_ids([batch])
        assert len(ids) == 64
        assert min(ids) >= 100 * step
        buffer.extend(rows(100 * step + 100, 100 * step + 200))
    assert step == 29


def test_sampled_batches_are_uniform_and_share_no_numbers(buffer):
    ids = flat(checked_ids(buffer.loader(100, steps=100, seed=0)))
    assert ((np.bincount(ids, minlength=100) - 100) ** 2 / 100).sum() < 149  # p = 0.001
    runs = [tuple(ids[start : start + 8]) for start in range(len(ids) - 8)]
    assert len(set(runs)) == len(runs)


def test_a_mix_is_sampled_by_its_weights(buffer):
    loader = mix([buffer, buffer.steps()], [1, 3]).loader(40, steps=3)
    assert [batch.source.sum().item() for batch in loader] == [30, 30, 30]


def test_an_empty_store_has_no_batches_until_it_has_rows(tmp_path):
    with ReplayBuffer(tmp_path / "store") as buffer:
        epochs, sampled = buffer.loader(4), buffer.loader(4, steps=2)
        assert list(epochs) == []
        with pytest.raises(NotEnoughDataError):
            list(sampled)
        buffer.extend(rows(0, 5))
        assert len(checked_ids(epochs)) == len(checked_ids(sampled)) == 2


def test_a_device_gives_tensors_even_from_a_numpy_buffer(buffer):
    with ReplayBuffer(buffer.path, mode="r", output="numpy") as reader:
        assert isinstance(next(iter(reader.loader(4)))["obs"], np.ndarray)
        assert torch.is_tensor(next(iter(reader.loader(4, device="cpu")))["obs"])


@pytest.mark.parametrize("steps", [None, 12])
def test_a_cold_store_is_told_of_batches_before_they_are_read(buffer, steps, monkeypatch):
    view, told = buffer.steps(), []
    expected = checked_ids(view.loader(8, steps=steps, seed=0))
    advise = view.query.advise
    monkeypatch.setattr(view.query, "advise", lambda p: (told.append(p.ids.tolist()), advise(p)))
    cold = SimpleNamespace(cold=True, start=tuple, stop=id)
    monkeypatch.setattr(buffer.store, "cold_reads", cold)
    for index, batch in enumerate(view.loader(8, steps=steps, seed=0)):
        assert batch.ids.tolist() == expected[index]
        assert told == expected[: index + 5]


@pytest.mark.parametrize("steps", [None, 7])
@pytest.mark.parametrize("delivered", [0, 3, 7])
def test_resuming_goes_on_after_the_last_batch_delivered(buffer, steps, delivered):
    loader = buffer.loader(16, steps=steps)
    checked_ids(loader)
    batches = iter(loader)
    checked_ids(islice(batches, delivered))
    resumed = buffer.loader(16, steps=steps)
    resumed.load_state_dict(saved(loader))
    assert resumed.state_dict() == loader.state_dict()
    resumed.set_epoch(1)
    rest = checked_ids(batches)
    assert len(rest) == 7 - delivered
    assert checked_ids(resumed) == rest
    assert checked_ids(resumed) == checked_ids(loader)


def test_a_state_from_between_passes_starts_the_next(buffer):
    loader, resumed = buffer.loader(16), buffer.loader(50)
    checked_ids(loader)
    resumed.load_state_dict(saved(loader))
    assert flat(checked_ids(resumed)) == flat(checked_ids(loader))


def test_a_resumed_pass_keeps_its_items_though_the_ring_has_turned(buffer):
    view = buffer.sequences(3)
    loader, resumed = view.loader(8), view.loader(8)
    early = flat(batch.ids.tolist() for batch in islice(loader, 3))
    buffer.extend(rows(100, 133))
    resumed.load_state_dict(saved(loader))
    rest = flat(batch.ids.tolist() for batch in resumed)
    assert sorted(rest) == [id for id in range(33, 100) if id % 10 < 8 and id not in early]


def test_a_state_that_does_not_fit_is_refused(buffer, tmp_path):
    loader = buffer.loader(16)
    next(iter(loader))
    with pytest.raises(ValueError, match="batch_size=16, and cannot go on with batch_size=8"):
        buffer.loader(8).load_state_dict(saved(loader))
    with ReplayBuffer(tmp_path / "other") as other, pytest.raises(ValueError, match="another st"):
        other.extend(rows(0, 50))
        other.loader(16).load_state_dict(saved(loader))


@pytest.mark.parametrize("steps", [None, 5])
def test_a_state_fits_a_copy_of_its_store_and_no_other_of_that_size(buffer, new, tmp_path, steps):
    loader, other = buffer.loader(16, steps=steps), new()
    batches = iter(loader)
    next(batches)
    other.extend(rows(0, 100))
    with pytest.raises(ValueError, match="another store"):
        other.loader(16, steps=steps).load_state_dict(saved(loader))
    buffer.push(tmp_path / "copy")
    resumed = ReplayBuffer(tmp_path / "copy", mode="r").loader(16, steps=steps)
    resumed.load_state_dict(saved(loader))
    assert checked_ids(resumed) == checked_ids(batches)


def test_a_state_in_the_form_of_release_1_1_loads(buffer):
    loader, resumed = buffer.loader(16), buffer.loader(16)
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    del state["store"], state["items"][4], state["settings"]["budget"]
    resumed.load_state_dict(state)
    assert checked_ids(resumed) == checked_ids(batches)


def test_an_incomplete_state_is_refused_with_the_way_out(buffer):
    loader = buffer.loader(16)
    state = loader.state_dict()
    del state["lead"]
    with pytest.raises(ValueError, match=r"lacks \['lead'\].*set_epoch"):
        loader.load_state_dict(state)


def test_a_prioritized_loader_sees_an_update_and_beta_in_the_very_next_batch(buffer):
    view = buffer.prioritized(alpha=1)
    loader = view.loader(64, steps=10)
    batches = iter(loader)
    for id in range(10):
        view.update(np.arange(100), (np.arange(100) == id) + 4.0 * (np.arange(100) == 99))
        loader.beta = id / 9
        batch = next(batches)
        assert set(checked_ids([batch])[0]) == {id, 99}
        expected = torch.where(batch.ids == id, 1, 4 ** -(id / 9))
        torch.testing.assert_close(batch.weights, expected)


def test_a_prioritized_loader_resumes_with_its_beta(buffer):
    view = buffer.prioritized()
    view.update(np.arange(100), np.arange(100.0))
    loader, resumed = view.loader(8, steps=4), view.loader(8, steps=4)
    loader.beta = 0.9
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(saved(loader))
    for got, expected in zip(resumed, batches, strict=True):
        assert_same(got, expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda buffer: buffer.loader(0), "batch_size"),
        (lambda buffer: buffer.loader(4, steps=-1), "steps"),
        (lambda buffer: buffer.loader(4, num_workers=-1), "num_workers"),
        (lambda buffer: buffer.loader(4, seed=-1), "seed"),
        (lambda buffer: buffer.loader(4).set_epoch(-1), "epoch"),
        (lambda buffer: buffer.prioritized().loader(4), "needs steps"),
        (lambda buffer: mix([buffer, buffer], [1, 3]).loader(4), "weights; give steps="),
        (lambda buffer: buffer.prioritized().loader(4, steps=1, num_workers=1), "num_workers=0"),
        (lambda buffer: setattr(buffer.prioritized().loader(4, steps=1), "beta", -1), "beta"),
        (lambda buffer: setattr(buffer.loader(4), "beta", 1), "prioritized"),
    ],
)
def test_bad_arguments_are_named(buffer, make, message):
    with pytest.raises(ValueError, match=message):
        make(buffer)
