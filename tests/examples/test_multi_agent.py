import torch

from diskreplay import ReplayBuffer, by_agent
from tests.helpers import run_warm
from tools.examples import multi_agent
from tools.examples.multi_agent import AGENTS, CUES, ENVS, HIDDEN, TIME_LIMIT


def test_stored_episodes_replay_to_what_the_agents_computed(tmp_path):
    torch.manual_seed(0)
    team = multi_agent.Team()
    with ReplayBuffer(tmp_path) as buffer:
        multi_agent.collect(team, buffer)
        episodes = by_agent(buffer.episodes(complete=True, bootstrap=True)[:])

    assert episodes["obs"].shape == (ENVS, AGENTS, TIME_LIMIT + 1, CUES + 1)
    assert episodes["actor_hidden"].shape == (ENVS, AGENTS, TIME_LIMIT, HIDDEN)
    assert not any(value.requires_grad for value in episodes.values())
    # An episode goes on until its last agent is done, and the envs differ in when that is.
    lengths = episodes.mask.sum(1)
    assert torch.equal(lengths, multi_agent.acting(episodes).sum(2).amax(1))
    assert len(lengths.unique()) > 1

    real = episodes.mask[:, None].expand(-1, AGENTS, -1)
    logits, values = multi_agent.replay(team, episodes)
    torch.testing.assert_close(logits[real], episodes["logits"][real])
    torch.testing.assert_close(values[..., :-1][real], episodes["values"][real])
    assert torch.equal(episodes["obs"][:, :, 1:][real], episodes["next_obs"][real])
    # From the middle too, which needs the stored hidden states.
    hidden = episodes["actor_hidden"][:, :, 1], episodes["critic_hidden"][:, :, 1]
    logits, values, _, _ = team(episodes["obs"][:, :, 1:2], *hidden)
    torch.testing.assert_close(logits, episodes["logits"][:, :, 1:2])
    torch.testing.assert_close(values, episodes["values"][:, :, 1:2])


def test_it_learns_to_remember_and_keeps_one_rollout(tmp_path):
    words = run_warm("-m", "tools.examples.multi_agent", tmp_path, "--rollouts=25").split()
    first, last = (int(word[:-1]) for word in words if word.endswith("%"))
    assert first < 40
    assert last > 90  # An agent with no memory gets about half.
    with ReplayBuffer(tmp_path, mode="r") as buffer:
        assert len(buffer.episodes()) == ENVS
