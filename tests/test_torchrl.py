"""`DiskReplayBuffer` beside TorchRL's own buffers, fed by its collectors."""

from copy import deepcopy

import gymnasium
import numpy as np
import pytest
import torch
from tensordict import NonTensorStack, TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import (
    LazyTensorStorage,
    MultiStep,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from torchrl.envs import GymWrapper, InitTracker, RenameTransform, SerialEnv, StepCounter
from torchrl.envs.transforms import CatFrames, Compose, MultiStepTransform, ObservationNorm
from torchrl.modules import (
    MLP,
    EGreedyModule,
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
    ValueOperator,
)
from torchrl.objectives import DQNLoss, SACLoss, SoftUpdate

from diskreplay import Field, NotEnoughDataError, ReplayBuffer, SchemaError
from diskreplay.torchrl import DiskReplayBuffer
from tests.fields.footage import SCHEMES, assert_near, frames
from tests.helpers import folder_bytes

pytestmark = pytest.mark.filterwarnings("error::UserWarning:diskreplay")


def cartpole():
    env = GymWrapper(gymnasium.make("CartPole-v1"), categorical_action_encoding=True)
    return env.append_transform(StepCounter(15)).append_transform(InitTracker())


def collector(env, policy=None, batches=4, **options):
    env.set_seed(0)
    torch.manual_seed(0)
    return Collector(env, policy, frames_per_batch=60, total_frames=60 * batches, **options)


@pytest.fixture(scope="module")
def batches():
    """Four of `[3 envs, 20 steps]`."""
    return [batch.clone() for batch in collector(SerialEnv(3, cartpole))]


@pytest.fixture
def make(tmp_path):
    made = []

    def make(*arguments, name="store", **options):
        made.append(DiskReplayBuffer(tmp_path / name, *arguments, **options))
        return made[-1]

    yield make
    for buffer in made:
        buffer.close()


def fill(buffer, batches):
    for batch in batches:
        buffer.extend(batch.reshape(-1).clone())
    return buffer


def form(data):
    return {
        key: (tuple(value.shape), getattr(value, "dtype", None), type(value))
        for key, value in data.items(include_nested=True)
    }


def assert_same(got, expected):
    assert form(got) == form(expected) and (got == expected).all()


def trajectories(batches):
    return torch.cat(batches, dim=1)["collector", "traj_ids"].unique(return_counts=True)[1].tolist()


def test_a_dropped_trajectory_stays_dropped_when_it_goes_on_after_reopening(make, batches):
    buffer = fill(make(), batches[:1])
    table = buffer.store.episode_table()
    doomed = table["id"][table["ending"] == "open"][0]
    trajectory = buffer[int(doomed)]["collector", "traj_ids"]
    buffer.store.drop_episodes(doomed)
    buffer.close()
    left = fill(make(), batches[1:2])[:]["collector", "traj_ids"]
    given = torch.cat(batches[:2], dim=1)["collector", "traj_ids"]
    assert sorted(left.tolist()) == sorted(given[given != trajectory].tolist())


SHAPES = {
    "as collected": lambda batch: batch,
    "flat": lambda batch: batch.reshape(-1),
    "time first": lambda batch: batch.transpose(0, 1),
    "interleaved": lambda batch: batch.transpose(0, 1).reshape(-1),
    "workers": lambda batch: torch.stack(batch.unsqueeze(1).unbind(0)),
    "no ids": lambda batch: batch.exclude("collector"),
    "no observation key": lambda batch: batch.rename_key_("observation", "x").rename_key_(
        ("next", "observation"), ("next", "x")
    ),
}


@pytest.mark.parametrize("name", SHAPES)
def test_batches_of_any_shape_keep_their_values_and_episodes(make, batches, name):
    buffer = make()
    for number, batch in enumerate(batches):
        if number == 2:
            buffer.close()
            buffer = make()
        given = SHAPES[name](batch.clone())
        index = buffer.extend(given)
        assert torch.equal(index, given["index"])
        assert_same(buffer[index], given.exclude("index"))
    table = buffer.store.episode_table()
    assert sorted(table["length"]) == sorted(trajectories(batches)) and len(buffer) == 240
    endings = torch.cat(batches, dim=1)["next", "terminated"].sum()
    assert np.count_nonzero(table["ending"] == "terminated") == endings > 0
    if name in ("as collected", "time first", "no ids"):
        assert buffer.store.locate(index)["stream"].max() == 2


def test_samples_are_those_of_the_stock_buffer(make, batches):
    stock = fill(TensorDictReplayBuffer(storage=LazyTensorStorage(100), batch_size=32), batches)
    ours = fill(make(100, batch_size=32), batches)
    sample = next(iter(ours))
    assert form(sample) == form(stock.sample()) and len(ours) == 100
    assert_same(sample.exclude("index"), stock[sample["index"] % 100].exclude("index"))
    assert_same(ours[-1], batches[-1][-1, -1])
    assert ours["next", "reward"].shape == (100, 1) and ours.write_count == 240


def with_priorities(buffer, batches):
    buffer.extend(batches[0][0, :3].clone().set("td_error", torch.tensor([1.0, 4, 1])))
    errors = torch.tensor([[25.0, 2]])
    buffer.update_tensordict_priority(TensorDict(index=[2], td_error=errors, batch_size=1))
    sample = buffer.sample(4000)
    assert sample["index"].bincount() / 4000 == pytest.approx([1 / 8, 2 / 8, 5 / 8], abs=0.04)
    expected = 1 / torch.tensor([1, 2, 5])[sample["index"]]
    torch.testing.assert_close(sample["priority_weight"], expected)
    return sample


def test_prioritized_samples_are_those_of_the_stock_buffer(make, batches):
    try:
        stock = TensorDictPrioritizedReplayBuffer(storage=LazyTensorStorage(9), alpha=0.5, beta=1)
    except RuntimeError:
        pytest.skip("TorchRL's compiled sum tree does not load with this torch")
    ours = make(alpha=0.5, beta=1)
    assert form(with_priorities(ours, batches)) == form(with_priorities(stock, batches))


def test_priorities(make, batches):
    with_priorities(ours := make(alpha=0.5, beta=1, batch_size=99), batches)
    ours.beta = 0
    assert (ours.sample()["priority_weight"] == 1).all()
    with pytest.raises(ValueError, match="finite"):
        ours.extend(batches[0][0, :1].clone().set("td_error", torch.tensor([np.nan])))
    assert len(ours) == 3


@pytest.mark.parametrize("size", [{"slice_len": 12}, {"num_slices": 50}])
def test_slices_follow_trajectories_from_batch_to_batch(make, batches, size):
    stock = TensorDictReplayBuffer(storage=LazyTensorStorage(240), sampler=SliceSampler(**size))
    samples = [fill(b, batches).sample(600) for b in (make(sampler=SliceSampler(**size)), stock)]
    assert form(samples[0]) == form(samples[1])
    for sample in samples:
        slices = sample.reshape(50, 12)
        assert torch.equal(slices["observation"][:, 1:], slices["next", "observation"][:, :-1])
        for key, step in (("is_init", 0), (("next", "truncated"), 11), (("next", "done"), 11)):
            assert (slices[key][..., 0] == (torch.arange(12) == step)).all()
    assert (samples[0]["index"].reshape(50, 12).diff() > 1).any()


def test_state_dict_and_dumps_rewind_rows_priorities_and_draws(make, batches, tmp_path):
    buffer = fill(make(alpha=1.0, batch_size=16), batches[:2])
    buffer.update_priority(torch.arange(120), torch.arange(120.0))
    torch.save(buffer.state_dict(), tmp_path / "state.pt")
    for _ in range(2):
        buffer.dumps(tmp_path / "dump")
    expected = fill(buffer, batches[2:]).sample()
    buffer.close()
    buffer = make(alpha=1.0, batch_size=16)
    buffer.load_state_dict(torch.load(tmp_path / "state.pt"))
    assert_same(fill(buffer, batches[2:]).sample(), expected)
    buffer.empty()
    buffer.loads(tmp_path / "dump")
    assert_same(fill(buffer, batches[2:]).sample(), expected)
    assert len(buffer.store.episodes()) == len(trajectories(batches))
    assert sum(name.startswith("torchrl-") for name in buffer.store.checkpoints()) == 1


def test_next_is_stored_once(make):
    frames = torch.randint(256, (501, 84, 84), dtype=torch.uint8)
    after = {"pixels": frames[1:], "depth": frames[1:] + 1}
    buffer = make(500)
    buffer.extend(TensorDict(pixels=frames[:-1], depth=frames[:-1] + 1, next=after, batch_size=500))
    buffer.close()
    assert folder_bytes(buffer.store.path) < 1.5 * 2 * frames.numel()


def test_groups_of_agents_strings_and_transforms(make):
    def step(time):
        agents = TensorDict(observation=torch.full((3, 2), time).bfloat16(), batch_size=3)
        after = {"agents": agents.clone().set("reward", torch.ones(3, 1)), "reward": [1.0]}
        return TensorDict(agents=agents, next=after, info=time, reward=[0.5], task=f"t{time}")

    buffer = make(transform=RenameTransform(["info"], ["time"]))
    assert buffer.add(step(0)) == 0
    buffer.extend(torch.stack([step(1), step(2)]))
    sample = buffer.append_transform(lambda data: data.set("later", data["time"] + 1)).sample(9)
    assert sample["next", "agents"].batch_size == (9, 3)
    assert sample["agents", "observation"].dtype == torch.bfloat16
    assert torch.equal(sample["later"], sample["index"] + 1)
    assert list(sample["task"]) == [f"t{time}" for time in sample["time"]]
    assert sample["reward"].mean() == 0.5 and sample["next", "reward"].mean() == 1


def test_a_collectors_padding_is_left_out(make):
    buffer = make()
    for batch in collector(SerialEnv(2, cartpole), batches=2, split_trajs=True):
        assert torch.equal(buffer.extend(batch) >= 0, batch["collector", "mask"])
    assert len(buffer) == 120 and "reset" not in buffer.store.episode_table()["ending"]


def test_trajectories_that_are_abandoned_give_up_their_streams(make):
    buffer = make()
    for start in range(0, 40_000, 1000):
        ids = torch.arange(start, start + 1000)
        buffer.extend(TensorDict(collector={"traj_ids": ids}, batch_size=1000))
    table = buffer.store.episode_table()
    assert len(table["id"]) == 40_000 and table["stream"].max() < 15_000
    assert set(table["ending"]) == {"interrupted", "open"}


def test_dqn_trains_and_a_collector_writes_by_itself(make):
    env, buffer = cartpole(), make(1000, batch_size=32, alpha=0.6)
    actor = QValueActor(torch.nn.Linear(4, 2), spec=env.action_spec)
    policy = TensorDictSequential(actor, EGreedyModule(env.action_spec))
    loss = DQNLoss(actor, action_space="categorical")
    target, optimizer = SoftUpdate(loss, eps=0.99), torch.optim.Adam(loss.parameters(), 0.05)
    losses = []
    for _ in collector(env, policy, replay_buffer=buffer):
        for _ in range(10):
            losses.append(loss(sample := buffer.sample())["loss"])
            optimizer.zero_grad(), losses[-1].backward(), optimizer.step(), target.step()
            buffer.update_tensordict_priority(sample)
    assert len(buffer) == 240 and sum(losses[-5:]) < sum(losses[:5])
    assert buffer.sample()["priority_weight"].min() < 1


def test_bad_input_is_named_and_loses_nothing(make, new, batches):
    buffer = make()
    with pytest.raises(NotEnoughDataError):
        buffer.sample(1)
    buffer.extend(batches[0].clone())
    with pytest.raises(SchemaError, match="'action' is missing"):
        buffer.extend(batches[1].exclude("action"))
    with pytest.raises(SchemaError, match="neither a tensor nor strings"):
        buffer.extend(batches[1][0, :2].clone().set("x", NonTensorStack(object(), object())))
    with pytest.raises(SchemaError, match="both be the field 'next_observation'"):
        buffer.extend(batches[1].clone().set("next_observation", batches[1]["observation"]))
    with pytest.raises(TypeError, match="takes a TensorDict"):
        buffer.extend({"observation": torch.zeros(3)})
    with pytest.raises(ValueError, match="give batch_size"):
        buffer.sample()
    assert len(fill(buffer, batches[1:]).store.episodes()) == len(trajectories(batches))
    with pytest.raises(TypeError, match="SamplerWithoutReplacement"):
        make(sampler=SamplerWithoutReplacement())
    with pytest.raises(ValueError, match="strict_length"):
        make(sampler=SliceSampler(slice_len=4, strict_length=False))
    with new() as other:
        other.add(x=1)
    with pytest.raises(SchemaError, match="did not come from TorchRL"):
        make(name=other.path.name)


def test_sac_trains_on_a_batched_env_after_random_frames(make):
    def pendulum():
        return GymWrapper(gymnasium.make("Pendulum-v1")).append_transform(StepCounter(25))

    env, buffer = SerialEnv(3, pendulum), make(batch_size=16, alpha=0.6)
    net = torch.nn.Sequential(torch.nn.Linear(3, 2), NormalParamExtractor())
    module = TensorDictModule(net, ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(
        module, ["loc", "scale"], spec=env.action_spec_unbatched, distribution_class=TanhNormal
    )
    loss = SACLoss(actor, ValueOperator(MLP(4, 1, num_cells=[8]), ["observation", "action"]))
    target = SoftUpdate(loss, eps=0.9)
    with pytest.warns(UserWarning, match=r"\['loc', 'scale'\] are not stored"):
        for _ in collector(env, actor, 3, replay_buffer=buffer, init_random_frames=60):
            loss(sample := buffer.sample())["loss_qvalue"].backward()
            target.step()
            buffer.update_tensordict_priority(sample)
    assert sorted(buffer.store.episode_table()["length"]) == [10] * 3 + [25] * 6
    with pytest.raises(SchemaError, match="'next_late' is not in this store"):
        buffer.extend(buffer[:2].set(("next", "late"), torch.zeros(2)))


@pytest.mark.parametrize("options", [{}, {"traj_key": "run"}, {"end_key": "last"}])
def test_slices_never_cross_trajectories_that_other_keys_mark(make, options):
    steps = torch.arange(40)
    marks = {"run": steps // 10, "last": steps % 10 == 9} if options else {"episode": steps // 10}
    data = TensorDict({"step": steps} | marks, batch_size=40)
    buffer = make(sampler=SliceSampler(slice_len=5, **options), seed=0)
    for part in data.clone().split([3, 7, 25, 5]):
        buffer.extend(part)
    assert buffer.store.episode_table()["length"].tolist() == [10] * 4
    assert not (buffer.sample(500)["step"].reshape(100, 5) // 10).diff().any()
    if options:
        with make(name="plain") as plain:
            plain.extend(data)
        with pytest.raises(SchemaError, match="crosses the end of a trajectory"):
            make(name="plain", sampler=SliceSampler(slice_len=5, **options)).sample(500)
    with pytest.raises(ValueError, match="ends and trajectories"):
        make(sampler=SliceSampler(slice_len=5, trajectories=steps // 10, cache_values=True))


def test_whole_episodes_with_no_done_flag_as_td_mpc2_adds_them(make):
    def episodes(*numbers):
        ids = torch.tensor(numbers)[:, None].expand(-1, 6)
        steps = torch.arange(6.0).expand_as(ids)
        rewards = steps.where(steps > 0, torch.nan)
        given = {"obs": 10 * ids + steps, "reward": rewards, "terminated": rewards * 0}
        return TensorDict(given | {"episode": ids}, ids.shape).reshape(-1)

    sampler = SliceSampler(num_slices=50, end_key=None, traj_key="episode", truncated_key=None)
    for run in ([episodes(0), episodes(1, 2)], [episodes(2), episodes(3)]):
        with make(sampler=sampler, batch_size=200) as buffer:
            for data in run:
                buffer.extend(data)
            slices, table = buffer.sample().view(50, 4), buffer.store.episode_table()
            assert (slices["obs"].diff() == 1).all() and "next" not in slices
    assert table["length"].tolist() == [6] * 5
    assert table["complete"].tolist() == [True, True, False, True, False]


def test_a_multi_step_transform_stores_what_it_does_in_the_stock_buffer(make, batches):
    stock = TensorDictReplayBuffer(
        storage=LazyTensorStorage(99), transform=MultiStepTransform(3, 0.9)
    )
    ours, steps = make(transform=MultiStepTransform(3, 0.9)), torch.cat(batches, dim=1)[0]
    for part in steps.split([1, 2, 4, 4, 69]):
        assert ours.extend(part.clone()).shape == stock.extend(part.clone()).shape
        assert len(ours) == len(stock)
    assert_same(ours[:], stock[:].exclude("index"))
    lengths = steps[:-3]["collector", "traj_ids"].unique(return_counts=True)[1]
    assert ours.store.episode_table()["length"].tolist() == lengths.tolist()


def test_a_multi_step_postproc_keeps_the_episodes_and_their_returns(make, batches):
    buffer = fill(make(), [MultiStep(0.9, 3)(batch.clone()) for batch in batches])
    table = buffer.store.episode_table()
    assert sorted(table["length"]) == sorted(table["return"]) == sorted(trajectories(batches))
    assert buffer["next", "reward"].max() == pytest.approx(2.71)
    with pytest.raises(SchemaError, match="MultiStep has made transitions"):
        buffer.store.transitions().sample(1)


def test_going_back_forgets_the_steps_that_a_multi_step_transform_holds(make):
    def steps(start):
        time, done = torch.arange(start, start + 8), torch.zeros(8, 1, dtype=torch.bool)
        after = {"time": time + 1, "reward": torch.ones(8, 1), "done": done}
        return TensorDict({"time": time, "next": after}, [8])

    buffer = fill(make(transform=MultiStepTransform(3, 0.5)), [steps(0)])
    saved = buffer.state_dict()
    fill(buffer, [steps(100)]).load_state_dict(saved)
    rows = fill(buffer, [steps(8)])[:]
    assert rows["time"].max() == 12 and rows["next", "time"].equal(rows["time"] + 3)
    assert (rows["next", "reward"] == 1.75).all()


@pytest.mark.parametrize("groups", [["red"], ["red", "blue"]])
def test_transitions_go_by_each_agents_own_reward_and_flags(make, groups):
    end = (torch.arange(4) == 3)[:, None]
    own = end[:, None].repeat(1, 2, 1)
    own[1:, 0] = True
    agents = {"reward": torch.ones(4, 2, 1), "done": own, "terminated": own}
    after = {"done": end, "terminated": end} | dict.fromkeys(groups, agents)
    data = TensorDict({"next": after}, [4])
    fill(make(), [data]).close()
    buffer, name = fill(make(), [data]), "reward/red" if groups[1:] else "next_red/reward"
    assert_same(buffer[-4:], data)
    batch = buffer.store.transitions(n_step=3, gamma=1)[:2]
    discount = batch.discount[name] if groups[1:] else batch.discount
    assert batch[name].flatten().tolist() == [2, 3, 1, 3]
    assert discount.flatten().tolist() == [0, 1, 0, 0]
    assert batch["terminated"].flatten().tolist() == [False, True]
    buffer.store.write(range(4), {name: torch.zeros(4, 2, 1)})
    assert not buffer[:4]["next", "red", "reward"].any()
    assert buffer.store.episode_table()["return"].tolist() == [8 * len(groups) - 8, 8 * len(groups)]


@pytest.mark.parametrize("groups", [["agents"], ["agents", "adversaries"]])
def test_the_rewards_of_groups_of_agents_make_the_returns(make, groups):
    after = {group: {"reward": torch.ones(6, 2, 1)} for group in groups}
    after["agents"]["done"] = (torch.arange(6) % 3 == 2)[:, None, None].expand(6, 2, 1)
    data = TensorDict({"next": after}, [6])
    for _ in range(2):
        with make() as buffer:
            buffer.extend(data.clone())
            assert_same(buffer[-6:], data)
            returns = buffer.store.episode_table()["return"].tolist()
    assert returns == [6 * len(groups)] * 4


@pytest.mark.parametrize("options", [{"alpha": 0.6}, {"sampler": SliceSampler(slice_len=4)}])
def test_torchs_default_device_does_not_matter(make, batches, options):
    data = batches[0].exclude(("next", "truncated")).clone()
    torch.set_default_device("meta")
    try:
        buffer = make(batch_size=8, **options)
        index = buffer.extend(data)
        sample = buffer.sample()
        buffer.update_tensordict_priority(sample.set("td_error", sample["next", "reward"]))
    finally:
        torch.set_default_device(None)
    assert index.flatten().tolist() == list(range(60))
    assert sample["observation"].equal(buffer[sample["index"].flatten()]["observation"])


@pytest.mark.parametrize("multi_step", [False, True])
def test_a_resumed_run_completes_no_half_episode(make, batches, multi_step):
    data = [MultiStep(0.9, 3)(batches[0].clone()) if multi_step else batches[0]]
    fill(make(), data).close()
    table = fill(make(), data).store.episode_table()  # A new collector gives the same ids again.
    assert table["complete"].sum() == 2 * batches[0]["next", "done"].sum()
    assert sorted(table["length"]) == sorted(2 * trajectories(batches[:1]))


def test_going_back_keeps_the_later_rows_and_a_copy_is_refused(make, batches, tmp_path):
    buffer = fill(make(), batches[:1])
    buffer.dumps(tmp_path / "dump")
    fill(buffer, batches[1:]).loads(tmp_path / "dump")
    with pytest.raises(TypeError, match="use state_dict or dumps"):
        deepcopy(buffer)
    _, kept = buffer.store.checkpoints()
    later = ReplayBuffer(buffer.store.path, mode="r", checkpoint=kept)
    assert (len(buffer), len(later)) == (60, 240)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_lossy_pixels(make, scheme):
    replay = make(batch_size=12, fields={"pixels": Field(compress=scheme)})
    for start in (0, 3):
        steps, films = np.broadcast_arrays(np.arange(start, start + 3), [[0], [1]])
        after = {"pixels": frames(steps + 1, films), "done": np.zeros((2, 3, 1), bool)}
        given = {"pixels": frames(steps, films), "step": steps.copy(), "film": films.copy()}
        replay.extend(TensorDict(given | {"next": after}, [2, 3]))
    sample = replay.sample()
    steps, films = sample["step"].numpy(), sample["film"].numpy()
    assert_near(sample["pixels"].numpy(), frames(steps, films))
    assert_near(sample["next", "pixels"].numpy(), frames(steps + 1, films))


def test_a_store_that_was_rewound_to_no_rows_can_be_opened_again(tmp_path):
    steps = TensorDict({"observation": torch.arange(4.0)[:, None]}, [4])
    with DiskReplayBuffer(tmp_path / "store") as buffer:
        empty = buffer.state_dict()
        buffer.extend(steps)
        buffer.load_state_dict(empty)
        buffer.extend(steps[1:])
    with DiskReplayBuffer(tmp_path / "store") as buffer:
        assert buffer["observation"].tolist() == [[1], [2], [3]]


def test_samples_have_the_stores_present_fields(make, batches):
    buffer = make()
    buffer.extend(batches[0].clone())
    before = buffer[:]
    buffer.store.rename_field("observation", "state")
    buffer.store.remove_field("is_init")
    buffer.store.remove_field("collector")
    buffer.store.add_field("bonus", Field("float32"), fill=2)
    after = buffer[:]
    assert torch.equal(after["next", "state"], before["next", "observation"])
    changed = {"observation", "state", "is_init", "collector", "bonus"}
    assert set(after.keys()) ^ set(before.keys()) == changed
    buffer.extend(after.clone())
    assert buffer[60:]["bonus"].tolist() == [2] * 60
    assert torch.equal(buffer[60:]["state"], before["observation"])


@pytest.mark.parametrize("sampler", [None, SliceSampler(slice_len=2)])
def test_no_sample_lacks_an_end_flag_that_was_renamed(make, batches, sampler):
    """TorchRL's losses would take every time limit for a termination."""
    buffer = fill(make(sampler=sampler), batches)
    buffer.store.rename_field("terminated", "fell")
    with pytest.raises(SchemaError, match=r"TorchRL needs the fields \['terminated'\]"):
        buffer.sample(2)
    buffer.store.rename_field("fell", "terminated")
    assert buffer.sample(2000)["next", "terminated"].any()


def test_a_save_has_the_state_of_the_transform(make, batches, tmp_path):
    def normalizing(*before):
        """Its statistics differ each time, as those of `init_stats` do."""
        norm = ObservationNorm(torch.randn(4), torch.rand(()).double(), ["observation"])
        return make(transform=Compose(*before, norm, CatFrames(1, -1, in_keys=["step_count"])))

    with normalizing() as buffer:
        buffer.extend(batches[0].clone())
        expected = buffer[:]["observation"]
        buffer.dumps(tmp_path / "dump")
        torch.save(buffer.state_dict(), tmp_path / "state.pt")
    with normalizing() as buffer:
        assert not buffer[:]["observation"].equal(expected)
        buffer.loads(tmp_path / "dump")
        assert buffer[:]["observation"].equal(expected)
    with normalizing() as buffer:
        buffer.load_state_dict(torch.load(tmp_path / "state.pt"))
        assert buffer[:]["observation"].equal(expected)
    with pytest.raises(ValueError, match="give the buffer the same one"):
        normalizing(RenameTransform(["action"], ["a"])).loads(tmp_path / "dump")


def test_trajectory_ids_with_an_axis_of_their_own_go_on_after_reopening(make, batches):
    for batch in map(torch.clone, batches):
        batch["collector", "traj_ids"] = batch["collector", "traj_ids"][..., None]
        with make() as buffer:
            buffer.extend(batch)
    assert sorted(make().store.episode_table()["length"].tolist()) == sorted(trajectories(batches))


def test_the_median_of_a_steps_priorities_is_torchs(make):
    buffer = make(alpha=1.0, beta=1.0, reduction="median")
    buffer.extend(TensorDict({"td_error": torch.tensor([[1.0, 9.0], [4.0, 4.0]])}, [2]))
    sample = buffer.sample(100)
    assert torch.allclose(sample["priority_weight"], torch.tensor([1, 0.25])[sample["index"]])
