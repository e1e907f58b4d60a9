"""`Record` and `RecordVector` store what the environments really did."""

import json
from copy import deepcopy
from functools import partial

import ale_py
import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from diskreplay import DiskReplayError, Field, ReplayBuffer, SchemaError, export_dataset
from diskreplay.gym import Record, RecordVector
from tests.helpers import run_python

pytestmark = pytest.mark.filterwarnings("error::UserWarning:diskreplay")
MODES = list(AutoresetMode)


@pytest.fixture
def buffer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes its log to the current folder.
    with ReplayBuffer(tmp_path / "store", output="numpy") as buffer:
        yield buffer


class Witness(gymnasium.Wrapper):
    """Notes each step from below, where no autoreset can hide it."""

    def __init__(self, env):
        super().__init__(env)
        self.steps = []

    def reset(self, **arguments):
        obs, info = super().reset(**arguments)
        self.obs = plain(obs)
        return obs, info

    def step(self, action):
        step = {"obs": self.obs, "action": plain(action)}
        obs, reward, terminated, truncated, info = super().step(action)
        self.obs = plain(obs)
        flags = {"terminated": terminated, "truncated": truncated}
        self.steps.append(step | flags | {"reward": np.float32(reward), "next_obs": self.obs})
        return obs, reward, terminated, truncated, info


def plain(value):
    if isinstance(value, spaces.GraphInstance):
        return [[] if part is None else part.tolist() for part in value]
    if hasattr(value, "edge_index"):
        return [value.x.tolist(), value.edge_attr.tolist(), value.edge_index.T.tolist()]
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


def stored(buffer, stream=0):
    streams = buffer.locate(buffer[:].ids)["stream"]
    return [plain(buffer[int(position)]) for position in np.flatnonzero(streams == stream)]


def endings(buffer):
    return buffer.episode_table()["ending"].tolist()


def play(env, steps):
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(steps):
        _, _, terminated, truncated, _ = env.step(env.action_space.sample())
        if not np.any(ended := terminated | truncated):
            continue
        if isinstance(env, gymnasium.Env):
            env.reset()
        elif env.metadata["autoreset_mode"] is AutoresetMode.DISABLED:
            env.reset(options={"reset_mask": ended})


class Counter(gymnasium.Env):
    """Counts up from 10, 20, ..., in one array that it reuses. It spoils the actions it gets."""

    observation_space = spaces.Box(0, 1000, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, length=3):
        self.length, self.episodes, self.obs = length, 0, np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        self.obs[0] = 10 * self.episodes
        return self.obs, {"reset": True}

    def step(self, action):
        if action[0] == -1:
            raise RuntimeError("the simulator broke")
        action[0] = 0
        self.obs += 1
        count = int(self.obs[0]) % 10
        info = {"even": {"count": np.int8(count)}} if count % 2 == 0 else {}
        return self.obs, 1, False, count >= self.length, info


class Everything(gymnasium.Env):
    """Has every kind of space."""

    def __init__(self):
        graph = spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3))
        pair = spaces.Tuple([spaces.MultiBinary(2), spaces.Text(5)])
        self.observation_space = spaces.Dict(graph=graph, pair=pair, cell=spaces.Discrete(2))
        self.action_space = spaces.Dict(say=spaces.Text(3), move=spaces.MultiDiscrete([2, 3]))

    def observe(self):
        graph = self.observation_space["graph"].sample(num_nodes=int(self.np_random.integers(1, 4)))
        return self.observation_space.sample() | {"graph": graph}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observe(), {}

    def step(self, action):
        return self.observe(), 0.0, bool(self.np_random.random() < 0.3), False, {}


MAKERS = {
    "cartpole": lambda: gymnasium.make("CartPole-v1", max_episode_steps=15),
    "mujoco": lambda: gymnasium.make("Hopper-v5", max_episode_steps=15),
    "lake": lambda: gymnasium.make("FrozenLake-v1", max_episode_steps=2),
    "everything": Everything,
}


@pytest.mark.parametrize("name", MAKERS)
def test_record_stores_every_step(buffer, name):
    witness = Witness(MAKERS[name]())
    play(Record(witness, buffer), 60)
    assert stored(buffer) == witness.steps
    ends = [step["terminated"] or step["truncated"] for step in witness.steps]
    assert len(buffer.episodes()) == 1 + sum(ends[:-1]) > 3
    discounts = buffer.transitions(gamma=1, keys="reward")[:].discount
    assert discounts.tolist() == [not step["terminated"] for step in witness.steps]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", MAKERS)
def test_record_vector_stores_every_step_and_no_reset(buffer, name, mode):
    envs = SyncVectorEnv([lambda: Witness(MAKERS[name]())] * 3, copy=False, autoreset_mode=mode)
    play(RecordVector(envs, buffer, stream=5), 40)
    for index, witness in enumerate(envs.envs):
        assert stored(buffer, 5 + index) == witness.steps
    ends = [step["terminated"] or step["truncated"] for w in envs.envs for step in w.steps]
    assert len(buffer.episodes(complete=True)) == sum(ends) > 3


@pytest.mark.parametrize("mode", MODES)
def test_envs_in_other_processes_are_recorded(buffer, mode):
    envs = AsyncVectorEnv([lambda: Witness(MAKERS["cartpole"]())] * 2, autoreset_mode=mode)
    recording = RecordVector(envs, buffer)
    play(recording, 40)
    assert [stored(buffer, stream) for stream in range(2)] == list(envs.get_attr("steps"))
    recording.close()
    assert buffer.attrs["env_id"] == "CartPole-v1"


def test_atari_gives_the_same_episodes_in_both_of_its_modes(tmp_path):
    settings = {"stack_num": 1, "max_num_frames_per_episode": 40, "noop_max": 0, "num_threads": 1}
    # Both exist before either is wrapped, since they share their `metadata`.
    pair = [ale_py.AtariVectorEnv("pong", 2, autoreset_mode=m, **settings) for m in MODES[:2]]
    episodes = []
    for index, envs in enumerate(pair):
        with ReplayBuffer(tmp_path / str(index), output="numpy") as buffer:
            recording = RecordVector(envs, buffer, info=True)
            recording.reset(seed=0)
            for _ in range(25):
                obs, _, _, truncated, info = recording.step(np.full(2, 2))
                if truncated.all():
                    final = info.get("final_obs", obs)
                    assert np.array_equal(buffer[-2:]["next_obs"], final)
            episodes.append(buffer.episodes(complete=True)[:4])
            assert buffer[0]["info"]["env_id"] == 0
    assert episodes[0].mask.shape == (4, 10) and episodes[0].mask.all()
    for key in ("obs", "next_obs", "truncated"):
        assert np.array_equal(episodes[0][key], episodes[1][key])


@pytest.mark.parametrize("info", [False, True])
def test_reused_arrays_and_a_time_limit_lose_nothing(buffer, info):
    env = Record(Counter(), buffer, info=info)
    for _ in range(2):
        env.reset()
        for _ in range(3):
            env.step(np.array([0.5], np.float32))
    batch = buffer.transitions(gamma=0.5)[:]
    assert batch["obs"][:, 0].tolist() == [10, 11, 12, 20, 21, 22]
    assert batch["next_obs"][:, 0].tolist() == [11, 12, 13, 21, 22, 23]
    assert batch["action"].tolist() == [[0.5]] * 6
    assert batch.discount.tolist() == [0.5] * 6
    assert batch.get("info") == ([{}, {"even": {"count": 2}}, {}] * 2 if info else None)


@pytest.mark.parametrize("vector", [False, True])
def test_rewards_are_kept_if_infinite_and_refused_if_they_overflow(buffer, vector):
    rewards = iter([1, -np.inf, 1e300])
    env = gymnasium.wrappers.TransformReward(Counter(), lambda _: next(rewards))
    env = RecordVector(SyncVectorEnv([lambda: env]), buffer) if vector else Record(env, buffer)
    with pytest.raises(SchemaError, match="'reward' holds float32"):
        play(env, 3)
    assert buffer[:]["reward"].tolist() == [1, -np.inf]


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_each_env_gets_the_info_of_its_own_step(buffer, mode, as_list):
    envs = SyncVectorEnv([lambda: Counter(2), lambda: Counter(3)], autoreset_mode=mode)
    envs = gymnasium.wrappers.vector.DictInfoToList(envs) if as_list else envs
    play(RecordVector(envs, buffer, info=True), 8)
    even = {"even": {"count": 2}}
    assert [row["info"] for row in stored(buffer, 0)[:4]] == [{}, even] * 2
    assert [row["info"] for row in stored(buffer, 1)[:6]] == [{}, even, {}] * 2


def test_the_reset_of_an_autoreset_wrapper_is_no_step(buffer):
    env = Record(gymnasium.wrappers.Autoreset(Counter(2)), buffer)
    env.reset()
    for _ in range(5):
        env.step([0.0])
    assert buffer[:]["obs"][:, 0].tolist() == [10, 11, 20, 21]


def test_a_reset_cuts_the_episode_even_if_the_observation_is_the_same(buffer):
    def make():
        return gymnasium.make("FrozenLake-v1", is_slippery=False)

    env, envs = Record(make(), buffer), RecordVector(SyncVectorEnv([make] * 2), buffer, stream=1)
    envs.reset()
    for _ in range(3):
        env.reset()
        env.step(0)  # Into the wall.
        envs.step(np.array([0, 0]))
        envs.reset(options={"reset_mask": np.array([True, False])})
    assert sorted(buffer.episodes()[:].mask.sum(axis=1)) == [1] * 6 + [3]


def test_recording_goes_on_after_an_exception(buffer):
    env = Record(Counter(), buffer)
    env.reset()
    env.step([0.0])
    with pytest.raises(RuntimeError, match="broke"):
        env.step([-1.0])
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step([0.0])
    env.reset()
    env.step([0.0])
    assert buffer[:]["next_obs"][:, 0].tolist() == [11, 21]
    assert endings(buffer) == ["interrupted", "open"]


def test_values_take_the_form_of_their_space_or_are_refused(buffer):
    env = Record(gymnasium.wrappers.TransformAction(MAKERS["cartpole"](), int, None), buffer)
    env.reset()
    for action in (np.int8(1), torch.tensor([0]), 1, np.array(0)):
        env.step(action)
    with pytest.raises(SchemaError, match=r"'action' holds int64, which cannot hold 0\.7"):
        env.step(0.7)
    with pytest.raises(SchemaError, match=r"'action' has shape \(2,\)"):
        env.step([0, 1])
    assert buffer[:]["action"].tolist() == [1, 0, 1, 0]
    assert buffer.schema["action"] == Field("int64", ())
    assert buffer.schema["reward"] == Field("float32", ())


def test_declared_fields_hold_for_a_vector_env(tmp_path):
    fields = {"obs": Field("float16", compress=True), "reward": Field("float64")}
    with ReplayBuffer(tmp_path / "store", fields=fields, output="numpy") as buffer:
        envs = gymnasium.wrappers.vector.TransformReward(SyncVectorEnv([Counter]), lambda r: r / 10)
        play(RecordVector(envs, buffer), 5)
        assert buffer[:]["next_obs"].tolist() == [[11], [12], [13], [21]]
        assert buffer[:]["reward"].tolist() == [0.1] * 4


def test_minari_recovers_the_env_and_its_spaces(buffer, tmp_path):
    import minari

    env = Record(gymnasium.make("CartPole-v1"), buffer)
    play(env, 50)
    Record(gymnasium.make("Acrobot-v1"), buffer)
    assert buffer.attrs["env_id"] == "CartPole-v1"
    assert buffer.attrs["action_space"] == {
        "type": "Discrete",
        "dtype": "int64",
        "start": 0,
        "n": 2,
    }
    with pytest.warns(UserWarning, match="marked truncated"):
        export_dataset(buffer, tmp_path / "cartpole-v0", format="minari")
    dataset = minari.MinariDataset(tmp_path / "cartpole-v0" / "data")
    assert dataset.observation_space == env.observation_space
    assert dataset.recover_environment().spec.id == "CartPole-v1"


def test_what_cannot_be_recorded_is_refused_at_once(buffer):
    with pytest.raises(TypeError, match="use RecordVector"):
        Record(SyncVectorEnv([Counter]), buffer)
    with pytest.raises(TypeError, match="use Record"):
        RecordVector(Counter(), buffer)
    with pytest.raises(TypeError, match="ReplayBuffer, got str"):
        Record(Counter(), "store")
    with pytest.raises(DiskReplayError, match="reading only"):
        Record(Counter(), ReplayBuffer(buffer.path, mode="r"))
    with pytest.raises(ValueError, match="batch_size"):
        RecordVector(ale_py.AtariVectorEnv("pong", 2, batch_size=1), buffer)


def test_recording_does_not_import_torch(tmp_path):
    code = (
        "import sys, gymnasium, diskreplay\n"
        f"buffer = diskreplay.ReplayBuffer({str(tmp_path / 'store')!r})\n"
        "env = diskreplay.gym.Record(gymnasium.make('CartPole-v1'), buffer)\n"
        "env.reset(); env.step(0); print(len(buffer), 'torch' in sys.modules)"
    )
    assert run_python("-c", code) == "1 False\n"


def test_wrappers_that_share_a_buffer_keep_their_episodes_apart(new):
    def lake():
        return gymnasium.make("FrozenLake-v1", is_slippery=False)

    buffer = new()
    still, pair = Record(lake(), buffer), RecordVector(SyncVectorEnv([lake] * 2), buffer)
    right = Record(lake(), buffer)
    for env in (still, pair, right):
        env.reset(seed=0)
    for _ in range(2):
        still.step(0), pair.step(np.array([1, 3])), right.step(2)
    episodes = buffer.episodes()[:]
    assert episodes["action"].tolist() == [[0, 0], [1, 1], [3, 3], [2, 2]]
    assert episodes["next_obs"].tolist() == [[0, 0], [4, 8], [0, 0], [1, 2]]


class Undeclared(gymnasium.vector.VectorEnv):
    """Two `Counter`s that reset in the same step. `tell` makes `info` from Gymnasium's."""

    def __init__(self, tell, mode=AutoresetMode.SAME_STEP):
        # Gymnasium does not copy a final observation before the reset reuses its array.
        copying = partial(
            gymnasium.wrappers.TransformObservation, func=np.copy, observation_space=None
        )
        makers = [lambda: copying(Counter(2)), lambda: copying(Counter(3))]
        self.inner, self.tell, self.num_envs = SyncVectorEnv(makers, autoreset_mode=mode), tell, 2
        for name in ("action_space", "single_action_space", "single_observation_space"):
            setattr(self, name, getattr(self.inner, name))
        self.observation_space, self.metadata = self.inner.observation_space, {"render_modes": []}

    def reset(self, **arguments):
        return self.inner.reset(**arguments)

    def step(self, actions):
        *result, info = self.inner.step(actions)
        return *result, self.tell(info, result[0])


def as_maniskill(info, obs):
    """The final observations are a tensor with a row for every env."""
    if "final_obs" not in info:
        return info
    rows = np.stack([obs[0] if final is None else final for final in info.pop("final_obs")])
    mask = torch.from_numpy(info.pop("_final_obs"))
    return info | {"final_observation": torch.from_numpy(rows), "_final_observation": mask}


def run(envs, steps=4):
    envs.reset()
    for _ in range(steps):
        envs.step(np.zeros((2, 1), np.float32))


def moves(buffer):
    return [(row["obs"][0], row["next_obs"][0]) for row in stored(buffer)]


@pytest.mark.parametrize("mode", [None, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED])
@pytest.mark.parametrize("tell", [lambda info, obs: info, as_maniskill])
def test_info_shows_a_reset_in_the_same_step(buffer, tell, mode):
    envs = Undeclared(tell)
    envs.metadata["autoreset_mode"] = mode
    run(RecordVector(envs, buffer, info=True))
    assert moves(buffer) == [(10, 11), (11, 12), (20, 21), (21, 22)] and len(buffer) == 8
    assert [row["info"] for row in stored(buffer)] == [{}, {"even": {"count": 2}}] * 2


def test_a_mode_that_nothing_shows_is_refused_until_it_is_said(new):
    def silent(mode=AutoresetMode.SAME_STEP):
        return Undeclared(lambda info, obs: {}, mode)

    for mode in MODES[:2]:
        envs = RecordVector(silent(mode), refused := new())
        with pytest.raises(ValueError, match=r"declares no autoreset mode.* autoreset_mode"):
            run(envs)
        with pytest.raises(gymnasium.error.ResetNeeded):
            envs.step(np.zeros((2, 1), np.float32))
        envs.reset()
        assert moves(refused) == [(10, 11)] and endings(refused) == ["interrupted"] * 2
    run(RecordVector(silent(AutoresetMode.NEXT_STEP), told := new(), autoreset_mode="NextStep"))
    assert moves(told) == [(10, 11), (11, 12), (20, 21)]
    with pytest.warns(UserWarning, match="last next_obs repeats"):
        run(RecordVector(silent(), buffer := new(), autoreset_mode="SameStep"))
    assert moves(buffer) == [(10, 11), (11, 11), (20, 21), (21, 21)]
    (declared := silent()).metadata["autoreset_mode"] = AutoresetMode.SAME_STEP
    with pytest.raises(ValueError, match=r"autoreset_mode='Disabled'.*autoreset_mode='SameStep'"):
        run(RecordVector(declared, new()))


@pytest.mark.filterwarnings("ignore:.*autoreset_mode")
def test_a_final_observation_that_a_wrapper_did_not_transform_is_refused(new):
    def halved(envs):
        return gymnasium.wrappers.vector.TransformObservation(envs, lambda obs: obs / 2)

    class Mended(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            *result, info = self.env.step(actions)
            return *result, info | {key: info[key] / 2 for key in {"final_observation"} & {*info}}

    counted = gymnasium.wrappers.vector.RecordEpisodeStatistics(halved(Undeclared(as_maniskill)))
    with pytest.raises(ValueError, match="TransformObservation does not transform the final"):
        run(RecordVector(counted, new()))
    run(RecordVector(Mended(halved(Undeclared(as_maniskill))), buffer := new()))
    assert moves(buffer) == [(5, 5.5), (5.5, 6), (10, 10.5), (10.5, 11)]


def test_a_final_observation_refutes_a_declared_reset_in_the_next_step(new):
    wrong = Undeclared(as_maniskill)
    right = Undeclared(lambda info, obs: {"terminal_observation": obs}, AutoresetMode.NEXT_STEP)
    wrong.metadata = right.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    with pytest.raises(ValueError, match=r"resets in the next step.*'SameStep'"):
        run(RecordVector(wrong, new()))
    run(RecordVector(right, buffer := new()))
    assert moves(buffer) == [(10, 11), (11, 12), (20, 21)]


class ByIndex(Undeclared):
    """As ManiSkill's, it resets the envs of `env_idx`."""

    def reset(self, *, seed=None, options=None):
        if options:
            options = {"reset_mask": np.isin(range(2), np.asarray(options["env_idx"]))}
        return self.inner.reset(seed=seed, options=options)


@pytest.mark.parametrize("indices", [[0], torch.tensor([0]), np.array([0], np.uint8)])
def test_a_reset_by_index_cuts_only_those_envs_episodes(buffer, indices):
    run(envs := RecordVector(ByIndex(as_maniskill), buffer), 1)
    envs.reset(options={"env_idx": indices})
    for _ in range(2):
        envs.step(np.zeros((2, 1), np.float32))
    assert buffer.episode_table()["length"].tolist() == [1, 3, 2]
    assert endings(buffer) == ["cut", "truncated", "truncated"]


def test_an_env_keeps_its_info_when_maniskill_resets_another(buffer):
    def tell(info, obs):
        step = {"time": torch.tensor([5, 6])}
        if "final_obs" not in info:
            return step
        moved = {key: value for key, value in as_maniskill(info, obs).items() if "final" in key}
        return moved | {"final_info": step}

    run(RecordVector(ByIndex(tell), buffer, info=True))
    assert buffer[:]["info"] == [{"time": 5}, {"time": 6}] * 4


def test_an_env_that_resets_all_when_given_indices_loses_no_step(buffer):
    run(envs := RecordVector(SyncVectorEnv([lambda: Counter(3), lambda: Counter(2)]), buffer), 2)
    envs.reset(options={"env_idx": [0]})
    envs.step(np.zeros((2, 1), np.float32))
    assert [row["obs"][0] for row in stored(buffer, 1)] == [10, 11, 20]


@pytest.mark.parametrize("vector", [False, True])
def test_only_a_recorder_that_saw_the_whole_episode_completes_it(tmp_path, vector):
    def record(buffer):
        make = partial(gymnasium.make, "FrozenLake-v1", is_slippery=False)
        return RecordVector(SyncVectorEnv([make]), buffer) if vector else Record(make(), buffer)

    def take(env):
        env.reset()
        env.step(np.array([0]) if vector else 0)  # Into the wall, so no observation shows a reset.

    with ReplayBuffer(tmp_path / "store") as buffer:
        take(env := record(buffer))
        env.close()
    with ReplayBuffer(tmp_path / "store") as buffer:
        take(env := record(buffer))
        take(env)
        saved = buffer.state_dict()
        take(env)
        buffer.load_state_dict(saved)
        take(env)
        assert endings(buffer) == ["interrupted", "cut", "interrupted", "open"]
        assert buffer.episode_table()["complete"].tolist() == [False, True, False, False]


@pytest.mark.parametrize("loss", ["clear", "restore"])
@pytest.mark.parametrize("mode", [None, "Autoreset", *MODES])
def test_the_rest_of_an_episode_that_lost_its_start_is_not_complete(buffer, mode, loss):
    def make(steps=4):
        return gymnasium.make("Pendulum-v1", max_episode_steps=steps)

    if is_vector := mode in MODES:
        env = RecordVector(SyncVectorEnv([make, partial(make, 3)], autoreset_mode=mode), buffer)
    else:
        env = Record(gymnasium.wrappers.Autoreset(make()) if mode else make(), buffer)
    env.reset(seed=0)
    buffer.checkpoint("empty")
    lose, seen = buffer.clear if loss == "clear" else partial(buffer.restore, "empty"), set()
    for steps in (2, 6, 9, 7, 5, 8, 11):
        for _ in range(steps):
            ended = env.step(np.zeros(env.action_space.shape))[3]
            if mode in (None, MODES[2]) and np.any(ended):
                env.reset(options={"reset_mask": ended} if is_vector else None)
        table = buffer.episode_table()
        assert np.array_equal(table["complete"], table["length"] == 4 - table["stream"])
        seen.update(table["complete"][table["ending"] == "truncated"].tolist())
        lose()
    assert seen == {False, True}


@pytest.mark.parametrize("mode", MODES[:2])
def test_episode_statistics_are_in_the_last_info(buffer, mode):
    envs = SyncVectorEnv([lambda: Counter(2), lambda: Counter(3)], autoreset_mode=mode)
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(envs, stats_key="totals")
    run(RecordVector(envs, buffer, info=True))
    infos = [row["info"] for row in stored(buffer, 1)[:3]]
    assert [list(info) for info in infos] == [[], ["even"], ["totals"]]
    assert infos[2]["totals"]["r"] == infos[2]["totals"]["l"] == 3


class Drawn(gymnasium.Env):
    """Its observations and its actions are of one space."""

    def __init__(self, space):
        self.observation_space, self.action_space = deepcopy(space), deepcopy(space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, bool(self.np_random.random() < 0.3), False, {}


def as_json(value):
    return json.loads(json.dumps(value, default=lambda array: array.tolist()))


PAIR, CELL = spaces.Box(0, 1, (2,)), spaces.Discrete(3)
VARYING = {
    "sequence": (spaces.Sequence(PAIR), "obs", Field("float32", (None, 2))),
    "stacked": (spaces.Sequence(CELL, stack=True), "obs", Field("int64", (None,))),
    "words": (spaces.Dict(w=spaces.Sequence(spaces.Text(3))), "obs/w", Field("json")),
    "nested": (spaces.Sequence(spaces.Sequence(CELL)), "obs", Field("json")),
    "alike": (spaces.OneOf([CELL, spaces.Discrete(9)]), "obs/1", Field("int64", ())),
    "sizes": (spaces.OneOf([PAIR, spaces.Box(0, 1, (3,))]), "obs/1", Field("float32", (None,))),
    "unlike": (spaces.OneOf([CELL, PAIR, spaces.Text(3)]), "obs/1", Field("json")),
}


@pytest.mark.parametrize("mode", [None, *MODES[:2]])
@pytest.mark.parametrize("name", VARYING)
def test_spaces_whose_form_varies_need_no_declaration(buffer, name, mode):
    space, flat, field = VARYING[name]
    witness = Witness(Drawn(space))
    if mode:
        makers = [lambda: witness, lambda: Drawn(space)]
        play(RecordVector(SyncVectorEnv(makers, autoreset_mode=mode), buffer), 20)
    else:
        play(Record(witness, buffer), 20)
    assert as_json(stored(buffer)) == as_json(witness.steps)
    assert buffer.schema[flat] == buffer.schema[f"next_{flat}"] == field
    assert set(buffer.episode_table()["ending"]) <= {"terminated", "open"}


def test_a_sequence_of_dicts_is_a_dict_of_arrays_unless_it_is_declared(new):
    space = spaces.Sequence(spaces.Dict(at=PAIR, kind=CELL))
    buffers = new(), new(fields={"obs": Field("json"), "action": Field(compress=True)})
    for buffer in buffers:
        play(Record(witness := Witness(Drawn(space)), buffer), 20)
    for plain_row, declared, step in zip(*map(stored, buffers), witness.steps, strict=True):
        assert plain_row["obs"] == {
            key: [item[key] for item in step["obs"]] for key in space.feature_space
        }
        assert declared["obs"] == list(step["obs"]) and declared["action"] == plain_row["action"]
    assert buffers[1].schema["action/at"] == Field("float32", (None, 2), compress=True)


def test_an_env_may_give_each_step_in_another_form(buffer):
    forms = [lambda a: a] * 2 + [list, lambda a: a.astype(">f4"), lambda a: np.repeat(a, 2)[::2]]

    class Fickle(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Box(0, 99, (2,))
        obs = np.zeros(2, np.float32)

        def reset(self, *, seed=None, options=None):
            return self.obs, {}

        def step(self, action):
            action[0], self.obs[:] = 99, self.obs + 1
            count = int(self.obs[0])
            reward = np.float16(count) if count % 3 else count
            return forms[count % 5](self.obs), reward, count == 20, False, {}

    env = Record(Fickle(), buffer)
    env.reset()
    for step in range(20):
        env.step(forms[step // 4](np.full(2, step, np.float32)))
    rows, steps = buffer[:], np.repeat(np.arange(20), 2).reshape(20, 2)
    assert rows["obs"].tolist() == rows["action"].tolist() == steps.tolist()
    assert rows["next_obs"].tolist() == (steps + 1).tolist()
    assert rows["reward"].tolist() == list(range(1, 21))
    assert len(buffer.episodes(complete=True)) == 1
