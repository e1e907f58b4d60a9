"""On one real local instance, which is kept on loopback."""

import ipaddress
import itertools
import json
import os
import shutil
import signal
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import ray
import torch
from ray._private.node import Node
from ray._private.parameter import RayParams
from torch_geometric.data import Data, HeteroData

from diskreplay import (
    Batch,
    Field,
    NoCheckpointError,
    NotEnoughDataError,
    ReplayBuffer,
    SchemaError,
    StoreLockedError,
    mix,
)
from diskreplay.ray import ShardedBuffer, read_store
from tests.fields import footage
from tests.helpers import python_blocks
from tests.ray.loopback import local_ray

SHIFT = 48
Obs = namedtuple("Obs", "state parts")


@pytest.fixture(scope="module", autouse=True)
def instance():
    with local_ray(cpus=2):
        yield


def observation(number):
    return Obs(torch.full((2,), float(number), requires_grad=True), (number, np.ones(70) * number))


def row(shard, number, length):
    """Shard 1 has the longer episodes and the wider ragged arrays."""
    return {
        "obs": observation(100 * shard + number),
        "next_obs": observation(100 * shard + number + 1),
        "reward": float(number),
        "terminated": number % length == length - 1,
        "half": torch.tensor(number, dtype=torch.bfloat16),
        "cloud": np.full((number % (2 + 3 * shard), 2), number + 1, np.int16),
        "name": f"{shard}-{number}",
        "info": [number] if number % 2 else {"even": number},
    }


def test_lossy_fields_cross_the_cluster(tmp_path):
    fields = {"obs": Field(compress="video"), "still": Field(compress="jpeg")}
    files = [footage.as_jpeg(footage.frame(step)) for step in range(6)]
    with ShardedBuffer(tmp_path, 1, fields=fields, output="numpy") as buffer:
        rows = [row | {"still": files[row["step"]]} for row in footage.rows(range(6))]
        buffer.writer(0).add(rows[0])
        buffer.writer(0).extend(rows[1:])
        batch = buffer.sample(12)
    footage.assert_right(batch)
    footage.assert_near(batch["still"], footage.frames(batch["step"]))


@pytest.fixture(scope="module")
def filled(instance, tmp_path_factory):
    """Shards of 10 rows, 30 rows and none, and a reader of each."""
    path, fields = tmp_path_factory.mktemp("filled"), {"cloud": Field(shape=(None, 2))}
    with ShardedBuffer(path, 3, fields=fields, seed=0) as buffer:
        assert len(buffer) == 0
        with pytest.raises(NotEnoughDataError, match="no item"):
            buffer.sample(1)
        assert [buffer.writer(0).add(row(0, n, 2)) for n in range(10)] == list(range(10))
        ids = buffer.writer(1).extend([row(1, n, 5) for n in range(30)])
        assert ids.tolist() == [(1 << SHIFT) + n for n in range(30)]
        yield buffer, [ReplayBuffer(path / f"shard-{i}-of-3", mode="r") for i in range(3)]


def test_windows_and_sequences_across_episodes_are_those_of_a_mix(filled):
    buffer, readers = filled
    for make in (
        lambda one: one.windows({"reward": [-1, 3], "name": [1]}),
        lambda one: one.sequences(4, cross_episodes=True),
    ):
        batch = make(buffer).sample(20)
        local = mix(map(make, readers)).read(batch.ids)
        assert batch["reward"].equal(local["reward"]) and batch["name"] == local["name"]
        if local.masks:
            assert batch.masks["reward"].equal(local.masks["reward"])
        else:
            assert batch.is_first.equal(local.is_first)


def test_row_ids_carry_their_shard(filled):
    buffer, readers = filled
    for make in (lambda one: one.sequences(3, partial=True), lambda one: one.episodes()):
        batch = make(buffer).sample(50)
        assert batch.source.any() and not batch.mask.all()
        assert batch.row_ids.equal(mix(map(make, readers)).read(batch.ids).row_ids)


@pytest.mark.parametrize(
    "name", ["split", "weighted", "hindsight", "stats", "episode_table", "locate", "rename_field"]
)
def test_what_a_sharded_buffer_cannot_do_is_refused_by_name(filled, name):
    with pytest.raises(SchemaError, match=rf"sharded buffer has no {name}\("):
        getattr(filled[0], name)("anything")


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(got, dict):
        assert list(got) == list(expected)
        assert_same(tuple(got.values()), tuple(expected.values()))
    elif isinstance(got, tuple):
        for one, two in zip(got, expected, strict=True):
            assert_same(one, two)
    elif isinstance(got, torch.Tensor):
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
    else:
        assert got == expected


def assert_drawn(ids, chances):
    """Each id comes as often as its chance says, to within five standard deviations."""
    counts = np.array([(ids == id).sum().item() for id in chances])
    expected = len(ids) * np.array(list(chances.values())) / sum(chances.values())
    assert counts.sum() == len(ids)
    assert (np.abs(counts - expected) <= 5 * np.sqrt(expected)).all()


ALL_IDS = [*range(10), *range(1 << SHIFT, (1 << SHIFT) + 30)]


def test_the_local_instance_is_on_loopback_and_has_no_api_server(filled):
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    addresses, commands = set(), []
    for process in processes:
        try:
            commands += process.cmdline()
            for link in process.net_connections("inet"):
                addresses |= {
                    end.ip.removeprefix("::ffff:") for end in (link.laddr, link.raddr) if end
                }
        except psutil.NoSuchProcess:
            continue
    assert addresses
    assert all(ipaddress.ip_address(address).is_loopback for address in addresses)
    # That process is the one that would ask the clouds' metadata services.
    assert any(word.endswith("raylet") for word in commands)
    assert not any(word.endswith("dashboard.py") for word in commands)
    assert ray.get(ray.remote(lambda: os.environ["RAY_USAGE_STATS_ENABLED"]).remote()) == "0"


def test_ray_data_reports_no_usage():
    from ray.data._internal.usage.collector import usage_collection_disabled

    assert usage_collection_disabled()


@pytest.mark.parametrize(
    "make",
    [
        lambda buffer: buffer,
        lambda buffer: buffer.steps(3, "zeros", keys=["obs/parts/1", "name"]),
        lambda buffer: buffer.transitions(3, 0.5, stack=2),
        lambda buffer: buffer.sequences(2, burn_in=1),
        lambda buffer: buffer.sequences(4, partial=True).prioritized(),
        lambda buffer: buffer.episodes(bootstrap=True),
    ],
)
def test_a_batch_is_what_a_mix_of_the_stores_reads(filled, make):
    buffer, readers = filled
    view, local = make(buffer), mix(map(make, readers))
    batch = view.sample(64)
    expected = local.read(batch.ids)
    assert len(view) == len(local)
    assert (batch.source.diff() < 0).any()  # Both shards, and not one after the other.
    assert_same(batch, expected)
    for name in ("ids", "discount", "mask", "lengths", "source"):
        assert_same(getattr(batch, name), getattr(expected, name))


def test_draws_are_uniform_over_items_not_shards(filled):
    buffer, readers = filled
    batches = list(buffer.steps(keys="reward").batches(1001, steps=10, prefetch=3))
    assert len({tuple(batch.ids.tolist()) for batch in batches}) == 10
    assert_drawn(torch.cat([batch.ids for batch in batches]), dict.fromkeys(ALL_IDS, 1))
    # Of these, the shards have 5 and 24.
    items = mix(reader.sequences(2) for reader in readers)[:].ids.tolist()
    assert_drawn(buffer.sequences(2, keys="reward").sample(10_000).ids, dict.fromkeys(items, 1))


def test_priorities_go_to_their_shard_and_set_draws_and_weights(filled):
    view = filled[0].transitions(keys="reward").prioritized(alpha=0.5)
    priorities = torch.cat([torch.arange(10.0) * 20, 1 + torch.arange(30.0) % 4])
    view.update(torch.tensor(ALL_IDS), priorities.clone().requires_grad_()[:, None])
    with pytest.raises(ValueError, match="finite"):
        view.update([0, 1 << SHIFT], [1e6, np.nan])

    masses = dict(zip(ALL_IDS, priorities.sqrt().tolist(), strict=True))
    [batch] = view.batches(20_000, beta=0.7, steps=1)
    assert_drawn(batch.ids, masses)
    weights = torch.tensor([masses[id] for id in batch.ids.tolist()]) ** -0.7
    torch.testing.assert_close(batch.weights, weights / weights.max())

    view.update(ALL_IDS, 0)
    with pytest.raises(NotEnoughDataError, match="priority above 0"):
        view.sample(1)
    view.update(ALL_IDS, 1)


def test_learners_in_other_processes_draw_their_own_batches(filled):
    view = filled[0].steps(keys="reward")
    learner = ray.remote(lambda view: view.sample(32).ids.tolist())
    draws = [ray.get(learner.remote(view)) for _ in range(2)] + [view.sample(32).ids.tolist()]
    assert len(set(map(tuple, draws))) == 3


def test_bad_input_is_refused_with_its_own_error(filled):
    buffer, readers = filled
    with pytest.raises(SchemaError, match="'reward' holds shape"):
        buffer.writer(0).add(row(0, 0, 1) | {"reward": [1, 2]})
    with pytest.raises(SchemaError, match="no field 'nothing'"):
        buffer.steps(keys="nothing").sample(1)
    with pytest.raises(ValueError, match="shard must be a whole number from 0 to 2"):
        buffer.writer(3)
    with pytest.raises(TypeError, match="not a buffer"):
        buffer.writer(0).extend(readers[1])
    with pytest.raises(TypeError, match="beta is for a prioritized view"):
        buffer.sample(1, beta=0.4)
    with pytest.raises(TypeError, match="update is for a prioritized view"):
        buffer.update([0], [1.0])
    with pytest.raises(NotEnoughDataError, match="40 of 41"):
        buffer.wait(41, timeout=0)
    with pytest.raises(SchemaError, match="has 3 shards, not 2"):
        ShardedBuffer(readers[0].path.parent, 2)
    with pytest.raises(FileExistsError, match="not a folder of shards"):
        ShardedBuffer(readers[0].path, 2)


def test_where_chooses_as_on_a_mix_of_the_shards(filled):
    buffer, readers = filled
    for narrow in (
        lambda view: view.where(rows=lambda rows: rows["reward"] % 2 == 0).where(newest=8),
        lambda view: view.where(episodes=lambda table: table["return"] > 10),
        lambda view: view.where(episodes={3, (1 << SHIFT) + 7}),
        lambda view: view.prioritized().where(rows=[0, 9, (1 << SHIFT) + 29]),
    ):
        view, local = narrow(buffer), narrow(mix(readers))
        assert len(view) == len(local)
        assert set(view.sample(999).ids.tolist()) == set(local[:].ids.tolist())
    with pytest.raises(SchemaError, match="no field 'nothing'"):
        buffer.where(rows=lambda rows: rows["nothing"] > 0)
    with pytest.raises(SchemaError, match="not a mask"):
        buffer.where(episodes=[True, False])


def test_the_shards_see_a_functions_variables_change(filled):
    oldest = 0
    view = filled[0].where(rows=lambda rows: rows["reward"] >= oldest)
    assert len(view) == 40
    oldest = 28
    assert set(view.sample(99)["reward"].tolist()) == {28, 29}


def test_a_loader_resumes_with_the_same_items_and_augmentations(filled):
    def noisy(batch):
        return batch | {"noise": torch.rand(len(batch.ids))}

    view = filled[0].steps(keys="reward").map(noisy, workers=True).map(Batch.as_dict)
    loader = view.loader(5, steps=4, seed=1)
    first, second = list(loader), list(loader)
    assert len(first) == len(loader) == 4 and not first[0]["_ids"].equal(second[0]["_ids"])
    loader.set_epoch(0)
    next(iter(loader))
    resumed = view.loader(5, steps=4)
    resumed.load_state_dict(loader.state_dict())
    assert_same((*resumed, *resumed), (*first[1:], *second))
    resumed = view.loader(5, steps=4, seed=1)
    batches = iter(resumed)
    resumed.sampler.set_epoch(1)  # As Lightning does on resuming.
    assert_same(tuple(batches), tuple(second))
    assert next(iter(view.loader(2, steps=1, device="meta")))["noise"].is_meta
    assert "noise" in view.sample(1) and "noise" in next(view.batches(1, steps=1))
    with pytest.raises(ValueError, match="needs steps="):
        view.loader(5)


def test_a_state_brings_back_every_shard_or_none(tmp_path):
    with ShardedBuffer(tmp_path, 2, seed=0) as buffer:
        writers, view = [buffer.writer(0), buffer.writer(1)], buffer.prioritized()
        for writer in writers:
            writer.extend(x=np.arange(5))
        replaced = buffer.state_dict("best")
        view.update([1, (1 << SHIFT) + 2], [9, 0])
        saved = buffer.state_dict("best")
        torch.save(saved, tmp_path / "run.pt")
        then = view.sample(50).as_dict()
        for writer in writers:
            writer.extend(x=np.arange(3))
        view.update([1], [0])
    with ShardedBuffer(tmp_path, 2) as buffer:
        partly = saved | {"shards": [saved["shards"][0], replaced["shards"][1]]}
        for wrong in (partly, saved["shards"][0]):
            with pytest.raises(NoCheckpointError):
                buffer.load_state_dict(wrong)
        assert len(buffer) == 16
        buffer.load_state_dict(torch.load(tmp_path / "run.pt"))
        assert_same(buffer.prioritized().sample(50).as_dict(), then)
        assert buffer.writer(0).add(x=7) == 5


@pytest.fixture(scope="module")
def lone(instance, tmp_path_factory):
    """One shard whose rows have no next_obs, so only their streams keep episodes apart."""
    path = tmp_path_factory.mktemp("lone")
    with ShardedBuffer(path, 1, output="numpy") as buffer:
        yield buffer, ReplayBuffer(path / "shard-0-of-1", mode="r", output="numpy")


def inside(buffer, shard, function):
    return ray.get(buffer._shards._actors[shard].__ray_call__.remote(function))


def doom(buffer, calls, *, after):
    """Have shard 0 die by SIGKILL in a later `extend`: just before the store's write, or after."""

    def arm(shard):
        extend, count = shard._buffer.extend, itertools.count()

        def dying(*arguments, **keywords):
            fatal = next(count) == calls
            if after or not fatal:
                extend(*arguments, **keywords)
            if fatal:
                os.kill(os.getpid(), signal.SIGKILL)

        shard._buffer.extend = dying
        return os.getpid()

    return inside(buffer, 0, arm)


@pytest.mark.parametrize("after", [False, True])
def test_a_killed_shard_has_every_acknowledged_row_once(lone, after):
    buffer, reader = lone
    known, pid = len(buffer), doom(buffer, 13, after=after)

    def collect(stream):
        values = 1000 * stream + np.arange(30).reshape(10, 3)
        ids = [buffer.writer(0).extend(obs=some, stream=stream) for some in values]
        return zip(np.concatenate(ids).tolist(), values.ravel().tolist(), strict=True)

    with ThreadPoolExecutor(4) as threads:
        acknowledged = dict(itertools.chain(*threads.map(collect, range(4))))
    assert inside(buffer, 0, lambda _: os.getpid()) != pid
    assert len(acknowledged) == 120
    assert dict(enumerate(reader[known:]["obs"].tolist(), known)) == acknowledged
    buffer.writer(0).end_episode()


def test_two_processes_on_one_stream_never_share_an_episode(lone):
    buffer, reader = lone
    writer, known = buffer.writer(0), len(reader.episodes())

    def other(writer):
        writer.add(obs=-1, stream=8)
        writer.end_episode()
        writer.extend(obs=[-2, -3], stream=9)

    writer.add(obs=1, stream=7)
    ray.get(ray.remote(other).remote(writer))
    writer.add(obs=2, stream=7)
    with pytest.warns(UserWarning, match="own stream"):
        writer.add(obs=3, stream=9)
    episodes = reader.episodes()
    found = [episodes[i]["obs"].tolist() for i in range(known, len(episodes))]
    assert found == [[1, 2], [-1], [-2, -3], [3]]
    endings = reader.episode_table()["ending"][known:].tolist()
    assert endings == ["open", "cut", "interrupted", "open"]


def test_a_batch_reaches_its_shard_without_its_padding(new, tmp_path):
    source = new(fields={"tokens": Field("int64", (None,))})
    source.extend(tokens=[[1, 2, 3], [5]])
    with ShardedBuffer(tmp_path / "sharded", shards=1, fields=source.schema) as buffer:
        buffer.writer(0).extend(source[:])
        batch = buffer.sample(64)
    assert set(batch.lengths["tokens"].tolist()) == {1, 3}


def test_shards_resume_and_must_all_be_there_and_agree(tmp_path):
    for shard, dtype in enumerate([np.int64, np.float32]):
        with ReplayBuffer(tmp_path / f"shard-{shard}-of-2") as store:
            store.extend(x=[shard] * 2, y=np.zeros(2, dtype), obs=[0, 1], next_obs=[1, 2])
            store.prioritized().update([0, 1], [0, 1])
    with ReplayBuffer(tmp_path / "shard-1-of-2"), pytest.raises(StoreLockedError):
        ShardedBuffer(tmp_path, 2)

    with ShardedBuffer(tmp_path, 2, output="numpy") as buffer:
        with pytest.raises(SchemaError, match=r"disagree.*'y'"):
            buffer.sample(4)
        view = buffer.steps(keys="x").prioritized()
        batch = view.sample(20)
        assert set(batch.ids.tolist()) == {1, (1 << SHIFT) + 1}
        assert np.array_equal(batch["x"], batch.source)
        view.update([0, 1], [1, 0])
        assert len(buffer.episodes(complete=True)) == 0
        buffer.writer(1).end_episode()
        assert len(buffer.episodes(complete=True)) == 1
    with pytest.raises(ValueError, match="closed"):
        view.sample(1)
    with ReplayBuffer(tmp_path / "shard-0-of-2") as store:
        assert store.prioritized().sample(20).ids.unique().tolist() == [0]

    shutil.rmtree(tmp_path / "shard-0-of-2")
    with pytest.raises(FileNotFoundError, match=r"shard 0 .* is on no node"):
        ShardedBuffer(tmp_path, 2)


def test_shards_whose_fields_were_changed_as_stores_go_on(tmp_path):
    for shard in range(2):
        with ReplayBuffer(tmp_path / f"shard-{shard}-of-2") as store:
            store.extend(obs=[shard], next_obs=[7], reward=[1.0], done=[True], junk=[0])
            store.rename_field("obs", "state")
            store.remove_field("junk")
            store.add_field("note", Field("str"), fill="old")
            store.add_field("big", Field("float32", (5000,)), fill=2)
    with ShardedBuffer(tmp_path, 2, output="numpy") as buffer:
        buffer.writer(1).add(state=1, next_state=7, reward=1.0, done=True, note="new")
        batch = buffer.transitions().sample(50)
    assert (
        set(batch) == {"state", "next_state", "reward", "done", "note", "big"}
        and (batch["big"] == 2).all()
    )
    assert np.array_equal(batch["state"], batch.source) and (batch["next_state"] == 7).all()
    assert batch["note"] == ["new" if id == (1 << SHIFT) + 1 else "old" for id in batch.ids]


def test_keys_may_name_a_label_that_every_shard_has(tmp_path):
    for shard in range(2):
        with ReplayBuffer(tmp_path / f"shard-{shard}-of-2") as store:
            store.extend(x=[0, 1, 2], note=["a", "b", "c"], done=[False, shard == 0, True])
            store.label(0, task=f"task {shard}", score=shard + 0.5, mixed=[1, "one"][shard])
            store.label(0, **{f"only_{shard}": True})
    readers = [ReplayBuffer(tmp_path / f"shard-{i}-of-2", mode="r") for i in range(2)]
    with ShardedBuffer(tmp_path, 2, seed=0) as buffer:
        for kind in ("steps", "episodes"):
            keys = ["x", "note", "task", "score"]
            batch = getattr(buffer, kind)(keys=keys).sample(50)
            local = mix(getattr(one, kind)(keys=keys) for one in readers).read(batch.ids)
            assert set(batch["task"]) == {"task 0", "task 1", ""}
            assert (batch["task"], batch["note"]) == (local["task"], local["note"])
            torch.testing.assert_close(batch["score"], local["score"], equal_nan=True)
        with pytest.raises(SchemaError, match=r"on shard 1, .*'only_0'.*some episode must have it"):
            buffer.steps(keys="only_0").sample(1)
        with pytest.raises(SchemaError, match=r"shards 0 and 1 .* disagree on \['mixed'\]"):
            buffer.steps(keys="mixed").sample(1)


def test_the_manuals_examples_run(tmp_path, monkeypatch, capsys):
    code = "\n".join(python_blocks("docs/ray.md")).replace("\nray.init()\n", "\n")
    assert "init" not in code  # It runs on the instance that is kept on loopback.
    monkeypatch.chdir(tmp_path)
    exec(code, names := {"__name__": "__main__"})
    assert names["batch"]["obs"].shape == (256,) and names["batch"].source.unique().numel() == 2
    assert "1.0" in capsys.readouterr().out.splitlines()


def test_a_store_is_read_as_a_dataset_in_parallel(tmp_path):
    rows = [row(1, number, 5) for number in range(130)]
    with ReplayBuffer(tmp_path, 120, fields={"cloud": Field(shape=(None, 2))}) as store:
        store.extend(rows, stream=np.arange(130) // 50)
        dataset = read_store(tmp_path, override_num_blocks=3)
        store.extend(rows[:5], stream=9)  # Too late to be read, and they evict five.
        dataset = dataset.materialize()
    found = sorted(dataset.iter_rows(), key=lambda got: got["_id"])
    assert dataset.num_blocks() >= 3
    assert [got["_id"] for got in found] == list(range(15, 130))
    for got in found:
        given = rows[number := got["_id"]]
        assert (got["_stream"], got["half"], got["name"]) == (number // 50, number, given["name"])
        assert got["terminated"] == given["terminated"]
        assert json.loads(got["info"]) == given["info"]
        assert np.array_equal(got["cloud"], given["cloud"])
        assert np.array_equal(got["next_obs/parts/1"], given["next_obs"].parts[1])


def test_a_dataset_may_be_empty_and_refuses_what_no_column_holds(tmp_path):
    with ReplayBuffer(tmp_path) as store:
        assert read_store(tmp_path).take_all() == []
        store.add(x=1, z=1j)
        with pytest.raises(SchemaError, match=r"'z' cannot be a column.*keys="):
            read_store(tmp_path)
        assert read_store(tmp_path, keys="x").take_all() == [{"x": 1, "_id": 0, "_stream": 0}]
        dataset = read_store(tmp_path, keys="x")
        store.rename_field("x", "y")
        with pytest.raises(SchemaError, match=r"no longer has the fields \['x'\]"):
            dataset.take_all()


def graphs(number):
    """A graph with a batching rule of its own, whose class no shard can import; a hetero one."""

    class Pair(Data):
        def __inc__(self, key, *arguments):
            return 10 * self.num_nodes if key == "pick" else super().__inc__(key, *arguments)

    nodes = 1 + number % 3
    x, edges = torch.full((nodes, 2), float(number)), torch.tensor([[0], [nodes - 1]])
    hetero = HeteroData(
        {"u": {"x": x}, "v": {"num_nodes": 4}, ("u", "to", "v"): {"edge_index": edges}}
    )
    return {
        "obs": Pair(x=x, edge_index=edges, pick=torch.tensor([1]), tag=str(number)),
        "h": hetero,
    }


@pytest.fixture(scope="module")
def two_nodes(instance):
    """A second node, on loopback too. The tests that use it come last."""
    address = ray.get_runtime_context().gcs_address
    options = {"num_cpus": 1, "resources": {"TPU": 0}, "object_store_memory": 100 << 20}
    parameters = RayParams(gcs_address=address, node_ip_address="127.0.0.1", **options)
    node = Node(parameters, head=False, shutdown_at_exit=False, spawn_reaper=False)
    yield
    node.kill_all_processes(check_alive=False, allow_graceful=True)


def test_shards_spread_over_nodes_restart_there_and_merge_graphs(two_nodes, tmp_path):
    def place(_):
        return ray.get_runtime_context().get_node_id(), os.getpid()

    with ShardedBuffer(tmp_path, 2, seed=0) as buffer:
        before = [inside(buffer, shard, place) for shard in range(2)]
        assert before[0][0] != before[1][0]
        for _, pid in before:
            os.kill(pid, signal.SIGKILL)
        for shard in range(2):
            buffer.writer(shard).extend([graphs(7 * shard + n) for n in range(3 + shard)])
            node, pid = inside(buffer, shard, place)
            assert node == before[shard][0] and pid != before[shard][1]

        readers = [ReplayBuffer(tmp_path / f"shard-{i}-of-2", mode="r") for i in range(2)]
        for make in (lambda b: b.steps(), lambda b: b.sequences(3, partial=True)):
            batch = make(buffer).sample(16)
            expected = mix(map(make, readers)).read(batch.ids)
            assert_same(batch.lengths, expected.lengths)
            for name in ("obs", "h"):
                for got, wanted in zip(batch[name].stores, expected[name].stores, strict=True):
                    assert_same(dict(sorted(got.items())), dict(sorted(wanted.items())))
