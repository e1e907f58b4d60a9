import re

import torch

from diskreplay import ReplayBuffer
from tools.examples import hindsight


def percent_reached(capsys, *arguments):
    hindsight.main(list(arguments))
    return int(re.search(r"reached (\d+)%", capsys.readouterr().out)[1])


def test_it_reaches_its_goals_with_hindsight(capsys):
    assert percent_reached(capsys) > 85


def test_the_same_learner_fails_without(capsys):
    assert percent_reached(capsys, "--no-hindsight") < 10


def test_a_step_ends_exactly_when_it_meets_its_new_goal(tmp_path, monkeypatch):
    # So few bits that real goals are met too.
    monkeypatch.setattr(hindsight, "BITS", 4)
    hindsight.train(tmp_path, hindsight=True, steps=50, seed=0)
    with ReplayBuffer(tmp_path, mode="r", seed=0) as buffer:
        batch = hindsight.replay_of(buffer, hindsight=True).sample(1000)
        stored = buffer.read(batch.ids)

    goal = batch["obs"]["desired_goal"]
    met = (batch["next_obs"]["achieved_goal"] == goal).all(1)
    assert stored["terminated"].any()
    assert (met & ~stored["terminated"]).any()
    assert torch.equal(batch["next_obs"]["desired_goal"], goal)
    assert torch.equal(batch["reward"], met.float())
    assert torch.equal(batch["terminated"], met)
    assert torch.equal(batch.discount, torch.where(met, 0, hindsight.GAMMA))
