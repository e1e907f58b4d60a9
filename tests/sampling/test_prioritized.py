import io

import numpy as np
import pytest
import torch

from diskreplay import NotEnoughDataError, ReplayBuffer


def priorities(view):
    """Those above 0 by id, relative to the lowest. The view's alpha must be 1."""
    batch = view.sample(10_000, beta=1, replace=False)
    return {id: round(1 / w, 3) for id, w in zip(batch.ids.tolist(), batch.weights.tolist())}  # noqa: B905


def with_priorities(buffer, values):
    view = buffer.prioritized(alpha=1)
    view.update(buffer.extend(x=np.arange(len(values))), values)
    return view


def test_draws_follow_priority_to_the_alpha_and_weights_undo_it(new):
    values, draws = np.random.default_rng(0).random(100) * 9, 400_000
    values[::7] = 0
    buffer = new(100)
    buffer.extend(x=np.arange(37))
    with_priorities(buffer, values)
    batch = buffer.prioritized(alpha=0.6).sample(draws, beta=0.5)
    chances = values**0.6 / (values**0.6).sum()
    counts, drawn = np.bincount(batch["x"], minlength=100), chances > 0
    assert not counts[~drawn].any()
    # Chi-squared with 84 degrees of freedom is above 140 about once in 10,000 times.
    assert ((counts - draws * chances)[drawn] ** 2 / (draws * chances[drawn])).sum() < 140
    weights = (100 * chances[batch["x"]]) ** -0.5
    assert batch.weights.dtype == np.float32
    assert np.allclose(batch.weights, weights / weights.max())


def test_a_million_updates_leave_no_drift(new):
    random, buffer = np.random.default_rng(0), new()
    view = with_priorities(buffer, np.ones(1000))
    for _ in range(100):
        view.update(random.integers(0, 1000, 10_000), 10 ** random.uniform(-12, 12, 10_000))
    view.update(np.arange(1000), np.isin(np.arange(1000), [5, 900]) * 1e-20)
    counts = np.bincount(view.sample(20_000).ids)
    assert counts[5] + counts[900] == 20_000 and abs(counts[5] - 10_000) < 400


@pytest.mark.parametrize("bad", [[1, float("nan")], [1, -1], [1, float("inf")], [1, 2, 3]])
def test_a_bad_update_changes_nothing(new, bad):
    view = with_priorities(new(), [2, 6])
    with pytest.raises(ValueError, match="priorities"):
        view.update([0, 1], bad)
    assert priorities(view) == {0: 1, 1: 3}


def test_updates_take_tensors_and_skip_ids_that_are_gone(new):
    buffer = new(2)
    view = with_priorities(buffer, [1, 1, 1])
    errors = torch.tensor([[9.0], [2.0], [4.0], [9.0]], requires_grad=True)
    view.update(torch.tensor([0, 1, 2, 3]), (errors * 1).bfloat16())
    assert priorities(view) == {1: 1, 2: 2}


def test_zero_is_never_drawn_even_with_alpha_zero(new):
    buffer = new()
    with_priorities(buffer, [0, 5, 0])
    assert set(buffer.prioritized(alpha=0).sample(100).ids) == {1}
    buffer.prioritized().update([1], [0])
    with pytest.raises(NotEnoughDataError):
        buffer.prioritized().sample(1)


def test_a_new_row_gets_the_highest_priority_that_remains(new):
    buffer = new(3)
    view = with_priorities(buffer, [9, 1, 4])
    buffer.add(x=3)
    assert priorities(view) == {1: 1, 2: 4, 3: 4}


def test_a_writers_priorities_are_saved_at_each_commit(new):
    buffer = new()
    with_priorities(buffer, [1, 3])
    buffer.commit()
    assert priorities(ReplayBuffer(buffer.path, mode="r").prioritized(1)) == {0: 1, 1: 3}
    buffer.close()
    with ReplayBuffer(buffer.path) as unaware:
        unaware.pop()
        unaware.extend(x=[1, 2])
    with ReplayBuffer(buffer.path) as buffer:
        assert priorities(buffer.prioritized(1)) == {0: 1, 1: 1, 2: 1}


def test_a_readers_priorities_are_its_own(new):
    buffer = new()
    writers = with_priorities(buffer, [1, 1, 1])
    view = ReplayBuffer(buffer.path, mode="r").prioritized(1)
    view.update([0, 1, 2], [1, 2, 8])
    file = io.BytesIO()
    torch.save(view.state_dict(), file)
    file.seek(0)
    again = ReplayBuffer(buffer.path, mode="r").prioritized(1)
    again.load_state_dict(torch.load(file, weights_only=True))
    assert again.sample(50).ids.tolist() == view.sample(50).ids.tolist()
    assert priorities(writers) == {0: 1, 1: 1, 2: 1}
    # The id that the writer gives out again names a new row.
    buffer.pop()
    buffer.add(x=9)
    assert priorities(view) == {0: 1, 1: 2, 2: 2}


def test_only_items_are_drawn_and_a_row_keeps_its_priority_until_it_is_one(new):
    buffer = new()
    buffer.extend(obs=[0, 1], reward=[0, 0], done=[False, False])
    view = buffer.transitions().prioritized(1)
    view.update([0, 1], [1, 5])
    assert priorities(view) == {0: 1}
    buffer.add(obs=2, reward=0, done=False)
    assert priorities(view) == {0: 1, 1: 5}
