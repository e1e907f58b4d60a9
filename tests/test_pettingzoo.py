"""`Record` stores what the agents of a parallel env really did."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from pettingzoo import ParallelEnv
from pettingzoo.classic.tictactoe import tictactoe
from pettingzoo.test import parallel_api_test
from pettingzoo.test.example_envs import generated_agents_env_v0, generated_agents_parallel_v0
from pettingzoo.utils import BaseParallelWrapper, turn_based_aec_to_parallel

from diskreplay import ReplayBuffer, SchemaError, by_agent
from diskreplay.pettingzoo import Record

pytestmark = pytest.mark.filterwarnings("error:the agent:UserWarning")
PAIR = spaces.Box(0, 1000, (2,))


class Shifts(ParallelEnv):
    """Each agent acts from one step up to another. It sees its number and the time."""

    metadata = {"name": "shifts"}  # noqa: RUF012

    def __init__(self, shifts=None, observations=None, leaves=lambda outcome: None):
        self.shifts = shifts or {"a": (0, 2), "b": (0, 5), "c": (3, 5)}
        self.possible_agents, self.leaves = list(self.shifts), leaves
        self.spaces, self.actions = observations or {}, spaces.Discrete(9)
        self.reused = {agent: np.zeros(2, np.float32) for agent in self.shifts}

    def observation_space(self, agent):
        return self.spaces.get(agent, PAIR)

    def action_space(self, agent):
        return self.actions

    def state(self):
        return np.float32([self.time])

    def observe(self, agent):
        if agent in self.spaces:
            return self.spaces[agent].sample()
        self.reused[agent][:] = 1 + list(self.shifts).index(agent), self.time
        return self.reused[agent]

    def advance(self, time, before):
        self.time = time
        self.agents = [a for a, (start, stop) in self.shifts.items() if start <= time < stop]
        return {agent: self.observe(agent) for agent in dict.fromkeys(before + self.agents)}

    def reset(self, seed=None, options=None):
        return self.advance(0, []), {agent: {} for agent in self.agents}

    def step(self, actions):
        obs = self.advance(self.time + 1, self.agents)
        rewards = {agent: 10 * actions.get(agent, 0) for agent in obs}
        terminations = {agent: agent not in self.agents and self.time < 5 for agent in obs}
        truncations = dict.fromkeys(obs, self.time == 5)
        outcome = obs, rewards, terminations, truncations, {a: {"t": self.time} for a in obs}
        self.leaves(outcome)
        return outcome


def play(env, episodes=1):
    for _ in range(episodes):
        env.reset()
        while env.agents:
            env.step(dict.fromkeys(env.agents, env.time + 1))


def test_agents_that_come_and_go_read_back_jointly_and_by_agent(new):
    buffer = new()
    play(Record(Shifts(), buffer, info=True, state=True), 2)
    table = buffer.episode_table()
    assert table["length"].tolist() == [5, 5] and set(table["ending"]) == {"truncated"}
    assert table["return"].tolist() == [270, 270] and buffer.attrs["agents"] == ["a", "b", "c"]
    assert buffer[3]["obs"].tolist() == [[0, 0], [2, 3], [3, 3]]
    assert buffer[1]["info"] == {"a": {"t": 2}, "b": {"t": 2}}
    episode = by_agent(buffer.episodes()[1], shared=["state", "next_state"])
    assert episode["next_state"][:, 0].tolist() == [1, 2, 3, 4, 5]
    for index, times in enumerate([[0, 1], [0, 1, 2, 3, 4], [3, 4]]):
        own = {key: episode[key][index][episode["alive"][index]] for key in ("obs", "next_obs")}
        assert own["obs"].tolist() == [[index + 1, time] for time in times]
        assert own["next_obs"].tolist() == [[index + 1, time + 1] for time in times]
        assert episode["action"][index].tolist() == [(t + 1) * (t in times) for t in range(5)]
    returns = buffer.transitions(n_step=3, gamma=1).read([0, 3])
    assert returns["reward"].tolist() == [[30, 60, 0], [0, 90, 90]]
    assert returns.discount.tolist() == [[0, 1, 0], [0, 1, 1]]


def test_the_episode_goes_on_when_one_agent_takes_over_from_another(new):
    play(Record(Shifts({"a": (0, 2), "b": (2, 4)}), buffer := new()))
    assert buffer.episode_table()["ending"].tolist() == ["terminated"]
    assert buffer[:]["alive"].tolist() == [[1, 0], [1, 0], [0, 1], [0, 1]]


def test_unlike_spaces_are_stored_by_name(new):
    own = {"b": spaces.Dict(seen=spaces.Sequence(PAIR)), "c": spaces.Text(4)}
    play(Record(Shifts(observations=own), buffer := new()), 3)
    assert buffer.episode_table()["length"].tolist() == [5] * 3
    assert buffer[1]["next_obs"]["a"].tolist() == [1, 2] and buffer[1]["action"].shape == (3,)
    assert buffer.schema["obs/b/seen"].shape == (None, 2)


def test_an_agent_may_leave_without_an_observation_or_without_a_word(new):
    def blind(outcome):
        if outcome[2].get("a"):
            outcome[0]["a"] = None

    def mute(outcome):
        if outcome[2].get("a"):
            for values in outcome:
                del values["a"]

    play(Record(Shifts(leaves=blind), first := new()))
    with pytest.warns(UserWarning, match="'a' left with no end flag"):
        play(Record(Shifts(leaves=mute), second := new()))
    for buffer in (first, second):
        assert buffer[1]["next_obs"][0].tolist() == [1, 1] and buffer[1]["terminated"][0]
        assert len(buffer.episodes()) == 1


def test_a_truncated_agent_must_have_an_observation(new):
    def blind(outcome):
        if outcome[3]["b"]:
            del outcome[0]["b"]

    with pytest.raises(ValueError, match="'b' was truncated with no observation"):
        play(Record(Shifts(leaves=blind), buffer := new()))
    assert len(buffer) == 4


@pytest.mark.parametrize("others", [{}, {"player_1": None, "player_2": None}, {"player_2": 8}])
def test_only_the_active_player_of_a_turn_based_game_has_acted(new, others):
    game = BaseParallelWrapper(turn_based_aec_to_parallel(tictactoe.env()))
    env = Record(game, buffer := new())
    for _ in range(2):
        env.reset()
        for turn, cell in enumerate([1, 3, 2, 4, 0]):
            env.step(others | {f"player_{1 + turn % 2}": cell})
    table, rows = buffer.episode_table(), buffer[:5]
    assert table["length"].tolist() == [5, 5] and set(table["ending"]) == {"terminated"}
    assert rows["alive"].tolist() == [[1, 0], [0, 1], [1, 0], [0, 1], [1, 0]]
    assert rows["action"].tolist() == [[1, 0], [0, 3], [2, 0], [0, 4], [0, 0]]
    assert rows["terminated"].tolist() == [[0, 0]] * 4 + [[1, 1]]
    # The loser's last move is worth what came in the winner's turn.
    assert buffer.transitions(n_step=2, gamma=1)[3]["reward"].tolist() == [1, -1]


def test_an_agent_that_sits_a_step_out_has_not_acted_and_has_not_ended(new):
    env = Record(Shifts({"a": (0, 5), "b": (0, 5)}), buffer := new())
    env.reset()
    while env.agents:
        env.step({"a": 1})
    assert buffer[:]["alive"].tolist() == [[1, 0]] * 5 and not buffer[:]["terminated"].any()
    assert buffer[4]["truncated"].all()


def test_players_that_are_not_known_beforehand_take_turns(new):
    game = generated_agents_env_v0.raw_env(max_cycles=25)
    env = Record(turn_based_aec_to_parallel(game), buffer := new())
    env.reset(seed=0)
    moves, seen = [], set()
    while env.agents:
        moves.append((player := game.agent_selection, int(env.action_space(player).sample())))
        seen.update(env.agents)
        env.step(dict(moves[-1:]))
    rows = buffer.steps(keys=["agent", "action"]).where(rows=lambda rows: rows["alive"])[:]
    assert list(zip(rows["agent"], rows["action"].tolist(), strict=True)) == moves
    endings = buffer.episode_table()["ending"]
    assert len(endings) == len(seen) and set(endings) == {"terminated", "truncated"}


def test_a_new_recorder_leaves_a_half_episode_incomplete(tmp_path):
    for _ in range(2):
        with ReplayBuffer(tmp_path / "store") as buffer:
            env = Record(Shifts(), buffer)
            for _ in range(2):
                env.reset()
                env.step({"a": 1, "b": 1})
            endings = buffer.episode_table()["ending"].tolist()
    assert endings == ["cut", "interrupted", "cut", "open"]


@pytest.mark.parametrize(("known", "complete"), [(True, [0, 1]), (False, [0, 0, 1, 1, 1, 1])])
def test_the_rest_of_an_episode_that_was_cleared_is_not_complete(new, known, complete):
    game, buffer = Shifts(), new()
    if not known:
        del game.possible_agents
    env = Record(game, buffer)
    env.reset()
    for time in range(5):
        env.step(dict.fromkeys(env.agents, 1))
        if time == 0:
            buffer.clear()
    play(env)
    assert buffer.episode_table()["complete"].tolist() == complete
    buffer.clear()
    play(env)
    assert buffer.episode_table()["complete"].all()


def test_agents_that_are_not_known_beforehand_get_rows_of_their_own(new):
    env = Record(generated_agents_parallel_v0.parallel_env(), buffer := new())
    lives, steps = [], []
    for seed in range(2):
        obs, own = env.reset(seed=seed)[0], {}
        for _ in range(60):
            actions = {agent: env.action_space(agent).sample() for agent in env.agents}
            after, rewards, *_ = env.step(actions)
            steps.append(list(actions))
            for agent, action in actions.items():
                step = agent, obs[agent].tolist(), action, rewards[agent], after[agent].tolist()
                own.setdefault(agent, []).append(step)
            obs = after
        lives += own.values()
    table, got = buffer.episode_table(), []
    for first, length in zip(table["id"], table["length"], strict=True):
        rows = [buffer[int(id)] for id in buffer.shift(first, range(length))]
        keys = ("agent", "obs", "action", "reward", "next_obs")
        got.append([tuple(np.asarray(row[key]).tolist() for key in keys) for row in rows])
    assert got == lives and set(table["ending"]) == {"terminated", "cut", "open"}
    rows = buffer.steps(keys=["agent", "step"])[:]
    names = np.array(rows["agent"])
    assert [names[rows["step"] == step].tolist() for step in np.unique(rows["step"])] == steps


def test_the_wrapper_is_a_parallel_env(new):
    parallel_api_test(Record(generated_agents_parallel_v0.parallel_env(), buffer := new()), 20)
    assert len(buffer) > 100


def test_bad_input_is_named_and_loses_nothing(new):
    env = Record(Shifts(), buffer := new())
    with pytest.raises(ResetNeeded):
        env.step({})
    env.reset()
    with pytest.raises(ValueError, match=r"'b'\] are in env.agents, but have no action"):
        env.step({})
    with pytest.raises(SchemaError, match=r"cannot hold 0\.5"):
        env.step({"a": 1, "b": 0.5})
    env.step({"a": 1, "b": 1})
    play(env)
    assert buffer.episode_table()["length"].tolist() == [1, 5]
    with pytest.raises(SchemaError, match="holds the agents"):
        Record(Shifts({"b": (0, 1), "a": (0, 1), "c": (0, 1)}), buffer)
    with pytest.raises(TypeError, match="aec_to_parallel"):
        Record(generated_agents_parallel_v0.env(), buffer)
