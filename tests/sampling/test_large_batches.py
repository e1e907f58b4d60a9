"""A large batch is read in runs of items, which must join up."""

import numpy as np
import pytest

from diskreplay import ReplayBuffer


@pytest.mark.parametrize("n_step", [1, 3])
def test_each_item_of_a_large_batch_has_its_own_rows(tmp_path, n_step):
    steps = np.arange(1000)
    frames = np.repeat(np.arange(1001, dtype=np.int32)[:, None], 300, axis=1)
    with ReplayBuffer(tmp_path / "store", seed=0, output="numpy") as buffer:
        buffer.extend(
            obs=frames[:-1], next_obs=frames[1:], reward=steps * 1.0, terminated=steps % 10 == 9
        )
        view = buffer.transitions(n_step, gamma=0.5, stack=2)
        for _ in range(20):  # A store that may be cold is read in one run.
            view.sample(1)
        batch = view.sample(777)
    ids = batch.ids
    used = np.minimum(n_step, 10 - ids % 10)
    assert (batch["obs"][:, 0] == frames[ids - (ids % 10 > 0)]).all()
    assert (batch["next_obs"][:, 1] == frames[ids + used]).all()
    returns = sum(0.5**k * (ids + k) * (k < used) for k in range(n_step))
    assert (batch["reward"] == returns).all()
    assert (batch.discount == 0.5**used * ((ids + used) % 10 > 0)).all()
