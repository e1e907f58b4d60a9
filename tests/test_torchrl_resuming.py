"""`DiskReplayBuffer` after going back to a checkpoint that is older than its first row."""

import torch
from tensordict import TensorDict

from diskreplay.torchrl import DiskReplayBuffer


def test_a_store_that_was_rewound_to_no_rows_can_be_opened_again(tmp_path):
    steps = TensorDict({"observation": torch.arange(4.0)[:, None]}, [4])
    with DiskReplayBuffer(tmp_path / "store") as buffer:
        empty = buffer.state_dict()
        buffer.extend(steps)
        buffer.load_state_dict(empty)
        buffer.extend(steps[1:])
    with DiskReplayBuffer(tmp_path / "store") as buffer:
        assert buffer["observation"].tolist() == [[1], [2], [3]]
