"""What comes from a device comes with one wait, and is stored as it would be from the host."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from torch_geometric.data import Data

from diskreplay import Field, SchemaError
from diskreplay.batch import transfers
from diskreplay.batch.fetching import map_nested
from diskreplay.gym import RecordVector
from tests.devices.counting import counted
from tests.loader.rows import assert_same


def to(device, value):
    return map_nested(value, lambda tensor: tensor.to(device, copy=True))


def columns(device, count):
    """Of odd sizes, dtypes and strides."""
    wide = (torch.arange(count * 6.0).view(count, 6) + 1).to(device)
    return {
        "pixel": wide[:, :3].to(torch.uint8),
        "obs": {"column": wide[:, 1], "pair": (wide.double(), wide.long()[:, ::2])},
        "half": wide[:, :1].bfloat16(),
        "same": wide[0, 0].expand(count),
        "value": wide[:, 2].clone().requires_grad_(),
        "tokens": [wide[row, : row + 1].long() for row in range(count)],
        "on_host": np.arange(count),
        "text": ["a"] * count,
        "terminated": wide[:, 0] > 10,
    }


@pytest.mark.parametrize("count", [1, 5])
def test_extend_waits_once(new, device, count):
    got, expected = (new(output="torch", fields={"tokens": Field(shape=(None,))}) for _ in "ab")
    options = {"stream": torch.arange(count), "where": torch.arange(count) != 2}
    for _ in range(2):
        given = columns(device, count) | to(device, options)
        with counted(device) as counts:
            got.extend(**given)
        assert counts["waits"] == 1
        expected.extend(columns("cpu", count), **options)
    assert_same(got[:], expected[:])


def test_extend_waits_once_for_a_padded_batch_and_for_graphs(new, varied, device):
    graphs = [Data(x=torch.rand(size, 2), edge_index=torch.ones(2, 3).long()) for size in (2, 3)]
    for rows in (varied["mix"].sample(6), {"obs": graphs}):
        got, expected, there = new(output="torch"), new(output="torch"), to(device, rows)
        with counted(device) as counts:
            got.extend(there)
        assert counts["waits"] == 1
        expected.extend(rows)
        assert_same(got[:], expected[:])


def test_what_does_not_fit_the_block_comes_alone(new, device, monkeypatch):
    monkeypatch.setattr(transfers, "_FETCHED_BYTES", 100)
    rows = {"a": torch.rand(4), "large": torch.rand(4, 50), "b": torch.rand(4)}
    (buffer := new(output="torch")).extend(rows)
    there = to(device, rows)
    with counted(device) as counts:
        buffer.extend(there)
    assert counts["waits"] == 2
    assert_same(dict(buffer[4:]), rows)


def test_a_tensor_with_no_values_is_refused_by_name(new):
    with pytest.raises(SchemaError, match="'b' takes an array"):
        new().extend(a=torch.ones(2), b=torch.ones(2, device="meta"))


def test_update_waits_once_and_takes_the_ids_as_they_are_now(buffer, device):
    view = buffer.prioritized()
    view.update(range(100), 0)
    ids, errors = buffer[:4].to(device).ids, torch.ones(4, 1).to(device)
    ids.data.add_(50)  # Not even torch's version counter sees this.
    with counted(device) as counts:
        view.update(ids, errors)
    assert counts["waits"] == 1
    assert set(view.sample(200).ids.tolist()) == {50, 51, 52, 53}


def test_write_waits_once(buffer, device):
    ids, values = to(device, (torch.arange(4).view(2, 2), torch.full((2, 2, 3), 7.0)))
    with counted(device) as counts:
        buffer.write(ids, obs=values, reward=values[..., 0])
    assert counts["waits"] == 1
    assert buffer[:5]["reward"].tolist() == [7, 7, 7, 7, 1]


class Simulator(VectorEnv):
    """As ManiSkill's: it reuses its tensors, and resets all envs at once at a time limit of 2."""

    def __init__(self, count, device):
        self.num_envs, self.metadata = count, {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_action_space = box = spaces.Box(-np.inf, np.inf, (1,))
        self.single_observation_space = spaces.Dict(place=box, speed=box)
        self.start = torch.arange(float(count))[:, None].to(device)

    def reset(self, *, seed=None, options=None):
        self.time, self.obs = 0, {"place": self.start.clone(), "speed": self.start * 0}
        return self.obs, {}

    def step(self, actions):
        self.time += 1
        self.obs["place"].add_(actions)
        self.obs["speed"].copy_(actions)
        reward = self.obs["place"][:, 0] * 2
        actions.zero_()
        info, truncated = {"success": reward > 9}, (reward < 0) | (self.time == 2)
        if self.time == 2:
            info = {"final_observation": self.obs, "final_info": info}
            info |= {"_final_observation": truncated, "_final_info": truncated}
            self.reset()
        return self.obs, reward, reward < 0, truncated, info


@pytest.mark.parametrize(("count", "info"), [(4096, False), (8, True)])
def test_a_recorded_step_waits_once(new, device, count, info):
    envs = RecordVector(Simulator(count, device), buffer := new(), info=info)
    envs.reset()
    for speed in (1.0, 2.0, 4.0):
        actions = torch.full((count, 1), speed).to(device)
        with counted(device) as counts:
            obs, *_ = envs.step(actions)
        assert counts["waits"] == 1
        assert obs["place"].device.type == device
    rows, start = buffer[:], np.tile(np.arange(count), 3)
    assert (rows["action"][:, 0] == np.repeat([1, 2, 4], count)).all()
    assert (rows["obs/place"][:, 0] == start + np.repeat([0, 1, 0], count)).all()
    assert (rows["next_obs/place"][:, 0] == start + np.repeat([1, 3, 4], count)).all()
    assert (rows["reward"] == 2 * rows["next_obs/place"][:, 0]).all()
    assert (rows["truncated"] == np.repeat([False, True, False], count)).all()
    if info:
        assert rows["info"] == [{"success": reward > 9} for reward in rows["reward"].tolist()]
