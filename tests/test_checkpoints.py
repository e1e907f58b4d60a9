import enum
import io

import numpy as np
import pytest
import torch

from diskreplay import ReplayBuffer
from tests.helpers import folder_bytes


def fill(buffer, count, seed=0):
    obs = np.random.default_rng(seed).random((count, 100))
    buffer.extend(obs=obs, reward=obs[:, 0], done=obs[:, 1] < 0.05)


def go_on(buffer):
    """What some steps of training see."""
    seen = []
    for step in range(5):
        fill(buffer, 3, step)
        view = buffer.transitions(3).prioritized()
        batch = view.sample(16)
        view.update(batch.ids, batch["reward"])
        seen += [batch["next_obs"], batch.weights, buffer.sequences(4).sample(4)["obs"]]
    return b"".join(array.tobytes() for array in seen)


def test_restoring_repeats_the_run_to_the_bit_after_the_ring_has_turned(new):
    buffer = new(1000)
    fill(buffer, 1500)
    go_on(buffer)
    buffer.attrs["step"] = 7
    file = io.BytesIO()
    torch.save(buffer.state_dict(), file)
    expected = go_on(buffer)
    buffer.attrs["step"] = 8
    fill(buffer, 10_000)
    buffer.resize(50)
    buffer.close()
    file.seek(0)
    with ReplayBuffer(buffer.path, output="numpy") as buffer:
        buffer.load_state_dict(torch.load(file, weights_only=True), continue_episodes=True)
        assert (buffer.attrs["step"], buffer.capacity) == (7, 1000)
        assert go_on(buffer) == expected


def test_a_checkpoint_copies_no_row_and_deleting_it_frees_its_space(new):
    buffer = new(5000)
    fill(buffer, 5000)
    buffer.commit()
    ring = folder_bytes(buffer.path)
    buffer.checkpoint("old")
    assert folder_bytes(buffer.path) < 1.1 * ring
    fill(buffer, 15_000)
    buffer.commit()
    assert 1.7 * ring < folder_bytes(buffer.path) < 2.3 * ring
    buffer.delete_checkpoint("old")
    assert folder_bytes(buffer.path) < 1.2 * ring


def test_a_ring_keeps_three_unnamed_checkpoints_and_an_expired_one_changes_nothing(new):
    buffer, states = new(10), []
    buffer.checkpoint("named")
    for x in range(4):
        buffer.add(x=x)
        states.append(buffer.state_dict())
    assert len(buffer.checkpoints()) == 4
    with pytest.raises(KeyError, match="give it a name"):
        buffer.load_state_dict(states[0])
    with pytest.raises(KeyError, match="another store"):
        new().load_state_dict(states[3])
    assert len(buffer) == 4
    buffer.load_state_dict(states[1])
    assert len(buffer) == 2
    buffer.restore("named")
    assert len(buffer) == 0
    buffer.load_state_dict(states[3])
    assert buffer[:]["x"].tolist() == [0, 1, 2, 3]


def test_a_state_dict_is_not_taken_for_a_later_one_of_the_same_name(new):
    buffer = new()
    old = buffer.state_dict("../latest")
    buffer.add(x=1)
    buffer.checkpoint("../latest")
    assert buffer.checkpoints() == ["../latest"]
    with pytest.raises(KeyError, match="replaced"):
        buffer.load_state_dict(old)


def test_a_name_from_an_enum_is_its_text(tmp_path):
    names = enum.Enum("Names", {"BEST": "best"}, type=str)
    with ReplayBuffer(tmp_path / "store") as buffer:
        fill(buffer, 3)
        assert buffer.checkpoint(names.BEST) == "best"
        assert type(buffer.state_dict(names.BEST)["checkpoint"]) is str
