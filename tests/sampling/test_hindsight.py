"""Relabelling goals."""

import numpy as np
import pytest
import torch

from diskreplay import SchemaError, mix

NAMES = "obs/achieved_goal", "obs/desired_goal"


def fill(buffer, next_obs=True):
    """Two streams of episodes of 10. Step `t` of episode `e` leads from `100e + t` to one more."""
    for row in range(40):
        at = 100 * (row % 2 + 2 * (row // 20)) + row % 20 // 2
        obs, later = (
            {"achieved_goal": np.full(2, x, np.float32), "desired_goal": np.full(2, -1, np.float32)}
            for x in (at, at + 1)
        )
        ends = {"terminated": at == 9, "truncated": at % 100 == 9 and at > 9}
        ends |= {"next_obs": later} if next_obs else {}
        buffer.add(ends, obs=obs, reward=-5.0, stream=row % 2)
    return buffer


def distance(achieved, goal):
    assert type(achieved) is type(goal) is np.ndarray
    return (achieved - goal)[:, 0]


def test_a_share_of_the_items_get_a_later_goal_and_its_reward(new):
    calls = []
    buffer = fill(new(output="torch"))
    view = buffer.transitions().hindsight(
        *NAMES, reward=lambda *a: (calls.append(1), distance(*a))[1]
    )
    batch = view.sample(1000)
    goals, achieved = batch["obs"]["desired_goal"][:, 0], batch["next_obs"]["achieved_goal"][:, 0]
    new_goal = goals != -1
    assert (new_goal.sum(), len(calls)) == (800, 1)
    assert batch["obs"]["desired_goal"].equal(batch["next_obs"]["desired_goal"])
    assert batch["reward"].equal(torch.where(new_goal, achieved - goals, -5))
    assert ((goals >= achieved) & (goals // 100 == achieved // 100))[new_goal].all()
    assert (buffer[:]["obs"]["desired_goal"] == -1).all()


@pytest.mark.parametrize("gamma", [None, 0.6, 1, 0])
def test_future_goals_are_uniform_or_geometric(new, gamma):
    view = fill(new()).transitions().hindsight(*NAMES, share=1, gamma=gamma)
    batch = view.read([10] * 20_000)
    shares = np.bincount(batch["obs"]["desired_goal"][:, 0].astype(int) - 6, minlength=5) / 20_000
    weights = (1.0 if gamma is None else gamma) ** np.arange(5)
    assert shares == pytest.approx(weights / weights.sum(), abs=0.015)
    assert (batch["reward"] == -5).all()


@pytest.mark.parametrize(("next_obs", "finals"), [(True, [10, 110]), (False, [9, 109])])
def test_final_goals_fill_a_stack(new, next_obs, finals):
    view = fill(new(), next_obs).transitions(stack=3)
    view = view.hindsight(*NAMES, reward=distance, share=1, strategy="final")
    assert view[:2]["next_obs"]["desired_goal"].tolist() == [[[goal] * 2] * 3 for goal in finals]
    assert view[0]["reward"] == 1 - finals[0]


def test_only_the_views_of_a_mix_that_ask_for_it_are_relabelled(new):
    plain = fill(new()).transitions(keys=["obs/desired_goal", "reward"])
    final = plain.hindsight(*NAMES, share=1, strategy="final")
    batch = mix([plain, final.where(episodes=[1])]).prioritized().sample(99)
    assert (batch["obs"]["desired_goal"][:, 0] == np.where(batch.source, 110, -1)).all()


@pytest.mark.parametrize("steps", [None, 5])
def test_a_loaders_goals_follow_its_seed_alone(new, steps):
    view = fill(new()).transitions().hindsight(*NAMES, reward=distance)
    loaders = [view.loader(8, steps=steps, seed=0, num_workers=workers) for workers in (0, 1)]
    rewards = [[batch["reward"].tolist() for batch in loader] for loader in loaders]
    assert rewards[0] == rewards[1] != [batch["reward"].tolist() for batch in loaders[0]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda b: b.hindsight(*NAMES), "n_step=1"),
        (lambda b: b.transitions(2).hindsight(*NAMES), "n_step=1"),
        (lambda b: b.transitions().hindsight("obs/got", NAMES[1]), "no field 'obs/got'"),
        (lambda b: b.transitions().hindsight("reward", NAMES[1]), "twin of 'reward'"),
        (lambda b: b.transitions().hindsight(NAMES[0], "reward"), r"shape \(2,\)"),
        (lambda b: b.transitions(keys="reward").hindsight(*NAMES), "leaves out the goal"),
        (lambda b: b.transitions().hindsight(*NAMES, strategy="episode"), "strategy"),
        (lambda b: b.transitions().hindsight(*NAMES, share=80), "share"),
        (lambda b: b.transitions().hindsight(*NAMES, strategy="final", gamma=0.9), "gamma"),
        (lambda b: b.transitions().hindsight(*NAMES, reward=np.subtract)[:], r"shape \(32,\)"),
    ],
)
def test_what_does_not_fit_is_named(new, make, message):
    with pytest.raises(SchemaError, match=message):
        make(fill(new()))
