"""Rows as other libraries and common habits give them."""

import warnings

import gymnasium
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from torch_geometric.data import Data

from diskreplay import Field, SchemaError
from diskreplay.gym import RecordVector

ROLLOUT = {name: f"next/{name}" for name in ("reward", "done", "terminated", "truncated")}
ROLLOUT |= {"obs": "observation", "next_obs": "next/observation"}


@pytest.fixture(scope="module")
def rollout():
    """A collector's batch of 2 envs and 60 steps."""
    pytest.importorskip("torchrl")
    from torchrl.collectors import Collector
    from torchrl.envs import GymEnv, SerialEnv

    env = SerialEnv(2, lambda: GymEnv("CartPole-v1"))
    collector = Collector(env, None, frames_per_batch=120, total_frames=120)
    collector.set_seed(0)
    (batch,) = collector
    collector.shutdown()
    return batch


@pytest.mark.parametrize("roles", [None, {"done": "next/done"}, ROLLOUT])
def test_a_collectors_batch_is_refused_where_it_would_be_misread(new, rollout, roles):
    buffer = new(roles=roles)
    writes = [lambda: buffer.extend(rollout), lambda: buffer.add(rollout[0])]
    writes += [lambda: buffer.extend(rollout, env=[0, 1]), lambda: buffer.extend(list(rollout))]
    if roles is not ROLLOUT:
        writes += [lambda: buffer.extend(rollout[0]), lambda: buffer.add(rollout[0, 0])]
    for write in writes:
        with pytest.raises(SchemaError, match=r"diskreplay\.torchrl\.DiskReplayBuffer"):
            write()
    assert not buffer.schema


def test_a_collectors_steps_are_stored_given_their_roles(new, rollout):
    buffer = new(roles=ROLLOUT)
    for env in range(2):
        buffer.extend(rollout[env], stream=env)
    lengths = rollout["collector", "traj_ids"].unique(return_counts=True)[1]
    assert sorted(buffer.episode_table()["length"]) == sorted(lengths.tolist())


def test_flags_at_the_root_and_under_next_are_refused_until_roles_say_which_count(new):
    rows = {"done": np.zeros(4, bool), "next": {"done": np.arange(4) == 1}}
    with pytest.raises(SchemaError, match=r"roles={'done': 'next/done'}.*roles={'done': 'done'}"):
        new().extend(rows)
    for name, lengths in (("next/done", [2, 2]), ("done", [4])):
        buffer = new(roles={"done": name})
        buffer.extend(rows)
        assert buffer.episode_table()["length"].tolist() == lengths


def test_the_obs_under_next_is_the_next_obs(new):
    obs, later = np.array([0, 1, 10]), {"reward": np.ones(3), "truncated": np.arange(3) == 2}
    (buffer := new()).extend(obs=obs, next=later | {"obs": obs + 1})
    assert buffer.transitions(n_step=2)[:]["next/obs"].tolist() == [2, 2, 11]


@pytest.mark.parametrize("rows", [3, 5])
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"state": x}])
def test_tuples_from_zip_are_refused_and_lists_are_right(new, rows, wrap):
    steps = [(wrap(np.full(3, n)), wrap(np.full(3, n + 1)), 1.0) for n in range(rows)]
    obs, next_obs, reward = zip(*steps, strict=True)
    buffer = new()
    for given in (
        {"obs": obs, "next_obs": next_obs},
        {"obs": obs, "next_obs": next_obs, "reward": reward},
        {"step": {"obs": obs}},
        {"obs": obs[:1]},
    ):
        with pytest.raises(SchemaError, match=r"zip\(\*steps\) as a list"):
            buffer.extend(given)
    buffer.extend(obs=list(obs), next_obs=list(next_obs), reward=list(reward))
    assert len(buffer) == rows and len(buffer.episodes()) == 1


def test_tuples_that_are_parts_are_taken(new):
    pair = np.zeros(2), np.ones(2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        new(fields={"obs": Field()}).extend(obs=pair, next_obs=pair)
        new().extend(obs=(np.zeros(2), np.zeros((2, 3))))
        (listed := new()).extend([{"obs": (0, 1)}, {"obs": (2, 3)}])
        new().extend(listed[:])
        new().extend(obs=(np.zeros(3), np.ones(3)), reward=np.zeros(3))
        envs = RecordVector(gymnasium.make_vec("Blackjack-v1", 3), buffer := new())
        envs.reset(seed=0)
        envs.step(envs.action_space.sample())
    assert len(buffer) == 3


LARGE = (1 << 53) + 1


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([LARGE, None], dtype="Int64"),
        pd.array([LARGE, None], dtype="UInt64"),
        pd.Series([LARGE, None], dtype="int64[pyarrow]"),
        pa.array([LARGE, None]),
        pd.DataFrame({"a": [LARGE, 1], "b": [0.5, 1]}),
    ],
    ids=lambda column: type(column).__name__,
)
def test_integers_beside_a_null_are_never_rounded(new, column):
    with pytest.raises(SchemaError, match=rf"'x' would be rounded.*{LARGE}"):
        new().extend(x=column)


def test_nullable_columns_are_otherwise_exact(new):
    buffer = new()
    buffer.extend(x=pd.Series([LARGE, 1], dtype="Int64"), y=pd.Series([7, None], dtype="Int64"))
    assert buffer[:]["x"].tolist() == [LARGE, 1]
    np.testing.assert_array_equal(buffer[:]["y"], [7, np.nan])


@pytest.mark.parametrize("strings", [object, "string", "category", pd.ArrowDtype(pa.string())])
@pytest.mark.parametrize("whole", [False, True])
def test_a_data_frames_columns_of_strings_lists_and_dicts(new, strings, whole):
    frame = pd.DataFrame(
        {
            "task": pd.Series(["lift", "push"], dtype=strings),
            "state": [[1, 2], [3, 4.5]],
            "image": [np.zeros((2, 2), np.uint8)] * 2,
            "tokens": [[], [5, 6]],
            "goal": [{"x": 1}, {"x": 2}],
            "info": [{"a": 1}, {}],
        }
    ).set_axis([7, 0])
    buffer = new(fields={"tokens": Field(shape=(None,))})
    for _ in range(2):
        buffer.extend(frame) if whole else buffer.extend(**{name: frame[name] for name in frame})
    batch = buffer[2:]
    assert batch["task"] == ["lift", "push"] and batch["info"] == [{"a": 1}, {}]
    assert batch["state"].tolist() == [[1, 2], [3, 4.5]] and batch["image"].dtype == np.uint8
    assert batch["tokens"].tolist() == [[0, 0], [5, 6]] and batch["goal"]["x"].tolist() == [1, 2]


def test_columns_that_do_not_fit_get_advice_that_works(new):
    for column, advice, field in [
        (pd.Series([[1], [2, 3]]), r"Field\(shape=\(None", Field(shape=(None,))),
        (pd.Series(["a", None]), r"Field\('json'\)", Field("json")),
    ]:
        with pytest.raises(SchemaError, match=advice):
            new().extend(x=column)
        assert len(new(fields={"x": field}).extend(x=column)) == 2


def test_a_data_frame_is_refused_where_its_values_would_be_lost(new):
    with pytest.raises(SchemaError, match="same name"):
        new().extend(pd.DataFrame([[1, 2]], columns=["a", "a"]))
    buffer = new(fields={"info": Field("json")})
    buffer.add(info=[0])
    with pytest.raises(SchemaError, match="list of values for field 'info'"):
        buffer.extend(info=pd.DataFrame({"a": [1, 2], "b": [3, 4]}))


def test_a_dict_whose_keys_are_its_attributes_is_a_row(new):
    class Row(dict):
        __getattr__ = dict.__getitem__

    buffer = new()
    buffer.add(Row(x=1))
    buffer.extend(Row(x=[2, 3]))
    assert buffer[:]["x"].tolist() == [1, 2, 3]


OBSERVATIONS = {
    "array": (lambda n: np.full(400, n, np.float32), lambda v: v[:, 0].tolist()),
    "number": (lambda n: n, lambda v: v.tolist()),
    "list": (lambda n: [n, 0.5], lambda v: v[:, 0].tolist()),
    "nested": (lambda n: {"a": (n, "text"), "b": [n]}, lambda v: v["a"][0].tolist()),
    "graph": (lambda n: Data(x=torch.tensor([[n]])), lambda v: v.x[:, 0].tolist()),
}


@pytest.mark.parametrize("kind", OBSERVATIONS)
@pytest.mark.parametrize("way", ["add", "rows", "columns", "streams"])
@pytest.mark.parametrize("ends", [(0, 2), (1, 3)])
@pytest.mark.parametrize("obs", ["obs", "state"])
def test_next_obs_may_be_none_at_a_terminal_step(new, kind, way, ends, obs):
    (make, numbers), buffer = OBSERVATIONS[kind], new(roles={"obs": obs})
    later = f"next_{obs}"
    rows = [
        {obs: make(n), later: None if n in ends else make(n + 1), "reward": 1, "done": n in ends}
        for n in range(4)
    ]
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    if way == "add":
        for row in rows:
            buffer.add(row)
    else:
        buffer.extend(rows if way == "rows" else columns, stream=[0] * 4 if way == "streams" else 0)
    batch = buffer.transitions(gamma=0.5)[:]
    assert numbers(batch[later]) == [n if n in ends else n + 1 for n in range(4)]
    assert batch.discount.tolist() == [0 if n in ends else 0.5 for n in range(4)]
    assert len(buffer.episodes()) == 2 + (3 not in ends)


@pytest.mark.parametrize("truncated", [False, True])
def test_next_obs_may_not_be_none_where_a_learner_would_bootstrap(new, truncated):
    buffer = new()
    buffer.add(obs=0, next_obs=1, terminated=False, truncated=False)
    with pytest.raises(SchemaError, match="'next_obs' may be None only where"):
        buffer.add(obs=1, next_obs=None, terminated=False, truncated=truncated)
    rows = {"obs": [1, 2], "next_obs": None, "terminated": [0, 1], "truncated": [truncated] * 2}
    with pytest.raises(SchemaError, match="'next_obs' may be None only where"):
        buffer.extend(rows)
    buffer.extend(rows, where=[False, True])
    assert buffer[:]["next_obs"].tolist() == [1, 2]


def test_an_agent_that_vanishes_gets_advice_that_works(new):
    def step(obs, next_obs, reward, done):
        fields = {"obs": obs, "next_obs": next_obs, "reward": reward, "done": done}
        buffer.add({name: dict(zip("ab", v, strict=False)) for name, v in fields.items()})

    buffer = new()
    step((0, 0), (1, 1), (1, 1), (False, True))
    with pytest.raises(SchemaError, match=r"'obs/b' is missing.*repeat.*pettingzoo\.Record"):
        step([1], [2], [1], [True])
    step((1, 1), (2, 1), (1, 0), (True, True))
    assert buffer.episode_table()["ending"].tolist() == ["terminated"]
    assert buffer.transitions(2, 1)[0]["reward"] == {"a": 2, "b": 1}


def test_flags_and_a_reward_that_are_only_under_next_get_their_roles(new):
    x, buffer = np.arange(6.0), new()
    buffer.extend(observation=x, next={"observation": x + 1, "reward": x, "done": x % 3 == 2})
    assert buffer.episode_table()["return"].tolist() == [3, 12]
