"""Episodes' ends, stacks and n-step returns, on the cases that other buffers get wrong."""

import tracemalloc
import warnings

import numpy as np
import pytest

from diskreplay import Field, NotEnoughDataError, ReplayBuffer, SchemaError


def step(buffer, obs, next_obs, end=None, reward=1.0, **more):
    flags = {"terminated": end == "terminated", "truncated": end == "truncated"}
    buffer.add(obs=obs, next_obs=next_obs, reward=reward, **flags, **more)


def episodes(buffer):
    return [episode["obs"].tolist() for episode in buffer.episodes()]


def test_stacks_in_a_ring_that_has_turned(new):
    buffer = new(9)
    for obs in range(16):
        buffer.add(obs=obs, done=obs % 5 == 0)
    assert buffer.steps(stack=4)[:]["obs"].tolist() == [
        [7, 7, 7, 7],
        [7, 7, 7, 8],
        [7, 7, 8, 9],
        [7, 8, 9, 10],
        [11, 11, 11, 11],
        [11, 11, 11, 12],
        [11, 11, 12, 13],
        [11, 12, 13, 14],
        [12, 13, 14, 15],
    ]
    assert buffer.steps(stack=3, pad="zeros")[1]["obs"].tolist() == [0, 7, 8]


def test_a_time_limit_keeps_its_final_observation_and_its_discount(new):
    buffer = new()
    step(buffer, 1, 2, "truncated")
    step(buffer, 10, 11, "terminated")
    batch = buffer.transitions(n_step=3, gamma=0.5, stack=2)[:]
    assert batch["obs"].tolist() == [[1, 1], [10, 10]]
    assert batch["next_obs"].tolist() == [[1, 2], [10, 11]]
    assert (batch.discount.tolist(), batch.discount.dtype) == ([0.5, 0], np.float32)


def test_without_next_obs_a_row_needs_a_follower_or_a_termination(new):
    buffer = new()
    flags = {"done": [0, 0, 1, 0, 1, 0], "truncated": [0, 0, 1, 0, 0, 0]}
    buffer.extend(obs={"x": np.arange(6)}, reward=[1, 2, 4, 8, 16, 32], **flags)
    batch = buffer.transitions(n_step=3, gamma=0.5)[:]
    assert batch.ids.tolist() == [0, 1, 3, 4]
    assert batch["next_obs"]["x"].tolist() == [2, 2, 4, 4]
    assert batch["reward"].tolist() == [2, 2, 16, 16]
    assert batch.discount.tolist() == [0.25, 0.5, 0, 0]
    assert batch["done"].tolist() == [0, 0, 1, 1]


def test_a_reset_with_no_flag_is_found_after_the_cast(new):
    buffer = new(fields={"obs": Field("float32")})
    for obs, next_obs in [(0, np.float32(0.1)), (0.1, 1), (10, 11)]:
        step(buffer, obs, next_obs)
    assert [len(episode) for episode in episodes(buffer)] == [2, 1]


def test_resets_that_keep_happening_warn_once_unless_detection_is_off(new):
    with warnings.catch_warnings(record=True, action="always") as caught:
        buffers = new(), new(detect_resets=False)
        for buffer in buffers:
            for obs in range(0, 100, 2):
                step(buffer, obs, obs + 1)
    assert ["stream=" in str(warning.message) for warning in caught] == [True]
    assert [len(buffer.episodes()) for buffer in buffers] == [50, 1]


def test_autoreset_rows_are_left_out_by_where_and_warned_of_otherwise(new):
    def record(buffer, masked):
        frames = np.array([[1, 101], [2, 102], [10, 103], [11, 104]])
        for time in range(3):
            buffer.extend(
                obs=frames[time],
                next_obs=frames[time + 1],
                reward=[float(time != 1), 1],
                done=[time == 0, False],
                stream=range(2),
                where=[time != 1 or not masked, True],
            )
        return episodes(buffer)

    with warnings.catch_warnings(action="error"):
        assert record(new(), masked=True) == [[1], [101, 102, 103], [10]]
    with pytest.warns(UserWarning, match="autoreset"):
        record(new(), masked=False)


@pytest.mark.parametrize(("more", "count"), [({}, 2), ({"next_obs": 1}, 1)])
def test_reopening_ends_episodes_only_without_next_obs(tmp_path, more, count):
    for obs in range(2):
        with ReplayBuffer(tmp_path) as buffer:
            buffer.add(obs=obs, **more)
            last = len(buffer.episodes())
    assert last == count


def test_streams_that_take_turns_unevenly(new):
    random = np.random.default_rng(0)
    streams = np.concatenate([[0], random.integers(1, 300, 20_000), [0]])
    buffer = new()
    zeros = np.zeros(len(streams))
    buffer.extend(obs=np.arange(len(streams)), reward=zeros, done=zeros, stream=streams)
    follower, last = {}, {}
    for id, stream in enumerate(streams.tolist()):
        if stream in last:
            follower[last[stream]] = id
        last[stream] = id
    batch = buffer.transitions()[:]
    assert dict(zip(batch.ids.tolist(), batch["next_obs"].tolist(), strict=True)) == follower


def test_roles(new):
    roles = {"obs": "state", "next_obs": "obs_next", "reward": "rew", "terminated": "game_status"}
    buffer = new(roles=roles)
    buffer.extend(state=[0, 1], obs_next=[1, 2], rew=[1, 2], game_status=[0, -3])
    item = ReplayBuffer(buffer.path, mode="r").transitions(2, 0.5, stack=2)[0]
    assert (item["obs_next"].tolist(), item["rew"], item["_discount"]) == ([1, 2], 2, 0)


@pytest.mark.parametrize(
    ("row", "message"), [({"pay": 1, "done": True}, "a reward"), ({"reward": 1}, "an end flag")]
)
def test_transitions_never_guess_a_role(new, row, message):
    buffer = new()
    early = buffer.transitions()
    with pytest.raises(NotEnoughDataError):
        early.sample(1)
    buffer.add(row)
    for use in (buffer.transitions, lambda: early.sample(1)):
        with pytest.raises(SchemaError, match=message):
            use()[0]


def test_stacks_by_name_and_keys(new):
    buffer = new()
    for time in range(3):
        obs, next_obs = ({"image": t, "speed": -t} for t in (time, time + 1))
        step(buffer, obs, next_obs, action=time)
    view = buffer.steps({"obs/image": 2, "action": 3}, keys=["next_obs", "action"])
    item = view[2]
    assert item["next_obs"]["image"].tolist() == [2, 3] and item["next_obs"]["speed"] == -3
    assert (list(item), item["action"].tolist()) == (["next_obs", "action"], [0, 1, 2])
    for options in ({"stack": {"typo": 2}}, {"keys": ["typo"]}):
        with pytest.raises(SchemaError, match="typo"):
            buffer.steps(**options)


def test_integer_rewards_are_summed_as_floats(new):
    buffer = new()
    buffer.extend(reward=np.array([[100], [100]], np.int8), done=[[False], [False]])
    batch = buffer.transitions(2, 0.5)[:]
    assert (batch["reward"].tolist(), batch.discount.tolist()) == ([[150], [100]], [[0.25], [0.5]])


def test_flags_per_agent(new):
    rewards, ends = np.ones((4, 2)), np.array([[0, 0], [1, 0], [1, 1], [0, 0]], bool)
    arrays, dicts, shared = new(), new(), new()
    arrays.extend(reward=rewards, terminated=ends, truncated=[False] * 4)
    dicts.extend(
        reward={"b": rewards[:, 1], "a": rewards[:, 0]}, done={"a": ends[:, 0], "b": ends[:, 1]}
    )
    shared.extend(reward=rewards[:, 0], terminated=ends)
    assert [len(buffer.episodes()) for buffer in (arrays, dicts, shared)] == [2, 2, 2]
    expected = [[0, 0.25], [0, 0], [0, 0], [0.5, 0.5]]
    assert arrays.transitions(2, 0.5)[:].discount.tolist() == expected
    by_name = dicts.transitions(2, 0.5)[:].discount
    assert np.stack([by_name["a"], by_name["b"]], axis=1).tolist() == expected
    assert shared.transitions(2, 0.5)[:].discount.tolist() == [0.25, 0, 0, 0.5]


@pytest.mark.parametrize(
    "options", [{"n_step": 0}, {"gamma": 1.5}, {"stack": 0}, {"pad": "edge"}, {"n_step": 1e9}]
)
def test_senseless_options_are_refused(new, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        new().transitions(**options)


@pytest.mark.parametrize("by_name", [False, True])
def test_an_agent_stops_at_its_own_termination(new, by_name):
    def agents(values):
        values = np.array(values)
        return {"a": values[:, 0], "b": values[:, 1]} if by_name else values

    def pair(value):
        return [value[name][0] for name in "ab"] if by_name else value[0].tolist()

    buffer = new()
    buffer.extend(
        reward=agents([[1.0, 1], [100, 2], [np.nan, 4]]),
        terminated=agents([[True, False], [False, False], [False, False]]),
        truncated=agents([[False, False], [False, False], [True, False]]),
    )
    batch = buffer.transitions(n_step=3, gamma=1)[:1]
    assert pair(batch["reward"]) == [1, 7] and pair(batch.discount) == [0, 1]
    assert pair(batch["terminated"]) == [True, False] and pair(batch["truncated"]) == [False] * 2


def test_rllibs_flag_for_all_is_that_of_each_agent_without_its_own(new):
    buffer = new()
    ends = [("", ""), ("__all__", ""), ("", "__all__"), ("__all__", "a"), ("a", "b")]
    for pair in ends:
        terminated, truncated = ({key: key == on for key in ("a", "b", "__all__")} for on in pair)
        buffer.add(reward={"a": 1.0, "b": 1.0}, terminated=terminated, truncated=truncated)
    assert buffer.episode_table()["length"].tolist() == [2, 1, 1, 1]
    discount = buffer.transitions(gamma=1)[:].discount
    assert [discount[agent].tolist() for agent in "ab"] == [[1, 0, 1, 1, 0], [1, 0, 1, 0, 1]]


@pytest.mark.parametrize("stores_next_obs", [False, True])
def test_a_transition_stops_where_an_agent_is_truncated(new, stores_next_obs):
    buffer, obs = new(), np.arange(6.0)[:, None].repeat(2, axis=1)
    truncated = np.zeros((5, 2), bool)
    truncated[1, 0] = True
    rows = {"obs": obs[:-1], "reward": 10 ** obs[:-1], "truncated": truncated}
    buffer.extend(rows | ({"next_obs": obs[1:]} if stores_next_obs else {}))
    batch = buffer.transitions(n_step=3, gamma=0.5)[[0, 2]]
    assert batch["reward"][0].tolist() == [6, 6] and batch.discount[0].tolist() == [0.25, 0.25]
    assert batch["truncated"].tolist() == [[True, False], [False, False]]
    assert batch["next_obs"][:, 0].tolist() == [2, 5 if stores_next_obs else 4]


@pytest.mark.parametrize("group", ["next", "after"])
def test_all_of_the_next_step_comes_from_the_last_row(new, group):
    roles = {"next_obs": "observation", "reward": "reward", "done": "done"}
    buffer = new(roles={"obs": "observation"} | {r: f"{group}/{n}" for r, n in roles.items()})
    t = np.arange(5)
    later = {"observation": t + 1, "pixels": 10 * t + 10, "reward": np.ones(5), "done": t == 4}
    buffer.extend({"observation": t, "pixels": 10 * t, group: later, "task": {"next_stop": t}})
    item = buffer.transitions(n_step=3, gamma=1)[0]
    assert item[group] == {"observation": 3, "pixels": 30, "reward": 3, "done": False}
    assert (item["pixels"], item["task"]) == (0, {"next_stop": 0})


def test_a_huge_n_step_takes_memory_for_the_rows_that_there_are(new):
    buffer = new()
    buffer.extend(reward=np.ones(1000), done=np.arange(1000) % 10 == 9)
    view = buffer.transitions(n_step=1_000_000, gamma=1)
    view.sample(1)
    tracemalloc.start()
    batch = view.sample(4096)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (batch["reward"] == 10 - batch.ids % 10).all() and peak < 4 << 20


def test_what_only_lies_beside_next_obs_stays_with_its_action(new):
    buffer, t = new(roles={"next_obs": "extras/later"}), np.arange(5)
    buffer.extend(obs=t, extras={"later": t + 1, "log_prob": t}, reward=t * 1.0, done=t == 4)
    assert buffer.transitions(n_step=3)[0]["extras"] == {"later": 3, "log_prob": 0}
