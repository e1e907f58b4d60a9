"""`write`, `add_field`, `label` and `drop_episodes`. The state machine tries them in any order."""

import os
import pickle
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import h5py
import numpy as np
import pytest
import torch

import diskreplay
from diskreplay import (
    CorruptStoreError,
    DiskReplayError,
    Field,
    ReplayBuffer,
    SchemaError,
    inspection,
    merge,
)
from diskreplay.report import write_report
from diskreplay.storage import logwriter
from diskreplay.storage.entries import Change, Kind
from diskreplay.storage.log import DROPPED
from diskreplay.store.snapshot import Snapshot
from tests.helpers import ROOT, copy_live, python_blocks, shared
from tests.storage.stores import fork, status_of
from tests.storage.test_interrupts import interrupted
from tools.crash.workload import small_log_files


def steps(start, stop):
    """Episodes of five rows."""
    ids = np.arange(start, stop)
    frames = np.repeat(ids[:, None], 400, 1).astype(np.uint8)
    return {"obs": frames, "reward": ids.astype(np.float32), "terminated": ids % 5 == 4}


@pytest.fixture
def buffer(new):
    buffer = new()
    buffer.extend(steps(0, 20))
    return buffer


def reading(path):
    return ReplayBuffer(path, mode="r", output="numpy")


def revise_in_every_way(buffer):
    """On `steps(0, 20)`. tests/stores/revisions-1 was made so, and is never made again."""
    buffer.write([0, 19], reward=[100, 200])
    buffer.prioritized().update(range(1, 20), 0)
    buffer.checkpoint("early")
    buffer.add_field("value", Field("float32", (2,)), fill=np.nan)
    buffer.write(1, value=[1, 2], obs=np.full(400, 255))
    buffer.label([0, 15], success=[True, False], task=["stack", "é"], score=0.5)
    buffer.drop_episodes(7)
    buffer.add({name: values[0] for name, values in steps(20, 21).items()}, value=[3, 4])


def assert_revised_in_every_way(buffer):
    rows, table = buffer[:], buffer.episode_table()
    assert rows["reward"].tolist() == [100, 1, 2, 3, 4, *range(10, 19), 200, 20]
    assert rows["obs"][:3, -1].tolist() == [0, 255, 2]
    assert rows["value"][[1, -1]].tolist() == [[1, 2], [3, 4]]
    assert np.isnan(rows["value"]).sum() == 28
    assert table["return"].tolist() == [110, 60, 266, 20]
    assert table["success"].tolist() == [True, False, False, False]
    assert table["task"].tolist() == ["stack", "", "é", ""]
    assert np.array_equal(table["score"], [0.5, np.nan, 0.5, np.nan], equal_nan=True)


def test_the_kept_store_opens_whole_and_restore_undoes_later_revisions(tmp_path):
    shutil.copytree(ROOT / "tests" / "stores" / "revisions-1", tmp_path / "store")
    with ReplayBuffer(tmp_path / "store", output="numpy") as buffer:
        buffer.verify()
        assert_revised_in_every_way(buffer)
        assert buffer.episode_table()["ending"][-1] == "interrupted"
        buffer.restore("early")
        assert buffer[:]["reward"].tolist() == [100, *range(1, 19), 200]
        assert buffer.prioritized().sample(9).ids.tolist() == [0] * 9
        assert "value" not in buffer[:] and "task" not in buffer.episode_table()


def test_readers_workers_and_copies_see_every_revision(buffer, new, tmp_path):
    reader = reading(buffer.path)
    assert len(reader.sample(4)["obs"]) == 4
    revise_in_every_way(buffer)
    extended, other = new(), new()
    extended.extend(buffer)
    other.extend(steps(0, 1))
    other.add_field("value", Field("float32", (2,)))
    other.clear()
    other.extend(buffer)
    inspection.salvage(copy_live(buffer.path, tmp_path / "copy"), tmp_path / "salvaged")
    with merge(buffer, tmp_path / "merged", output="numpy") as merged:
        copies = [extended, other, merged, reading(tmp_path / "salvaged")]
        for handle in (buffer, reader, pickle.loads(pickle.dumps(buffer)), *copies):
            assert_revised_in_every_way(handle)
    assert not np.isin(reader.sample(500).ids, range(5, 10)).any()
    loaded = np.concatenate([batch["reward"] for batch in buffer.loader(4, num_workers=1)])
    assert loaded.sum() == 456


def test_figures_and_the_report_see_every_revision(buffer, tmp_path):
    revise_in_every_way(buffer)
    info, stats = inspection.info(buffer.path), inspection.stats(buffer.path)
    assert (info["rows"], info["dropped_rows"], info["episodes"]) == (16, 5, 4)
    assert (stats["rows"], "value" in info["fields"]) == (16, True)
    assert stats["fields"]["obs"]["mean"] == pytest.approx(buffer[:]["obs"].mean())
    assert buffer.stats("reward")["mean"] == pytest.approx(456 / 16)
    assert [(fault["field"], fault["count"]) for fault in inspection.check(buffer)[:1]] == [
        ("value", 14)
    ]
    write_report(buffer.path, tmp_path / "report.html")
    assert "266" in (tmp_path / "report.html").read_text()


@pytest.mark.filterwarnings("ignore:.*was inferred from the rows")
def test_exports_leave_out_what_is_dropped_and_keep_labels_where_they_can(new, tmp_path):
    buffer = new()
    buffer.extend(steps(0, 15) | {"action": np.arange(15)})
    buffer.write(0, reward=9)
    buffer.label(10, task="stack")
    buffer.drop_episodes(5)
    diskreplay.export_dataset(buffer, tmp_path / "out.npz", format="npz")
    rewards = next(v for k, v in np.load(tmp_path / "out.npz").items() if k.startswith("reward"))
    assert rewards.tolist() == [9, 1, 2, 3, 4, 10, 11, 12, 13, 14]
    with pytest.warns(UserWarning, match="derived"):
        diskreplay.export_dataset(buffer, tmp_path / "m-v0", format="minari", derive_next_obs=True)
    with h5py.File(tmp_path / "m-v0" / "data" / "main_data.hdf5") as file:
        assert [group.attrs.get("task") for group in file.values()] == [None, "stack"]


def test_write_takes_the_shapes_of_batches_and_nested_fields(new):
    buffer = new(output="torch")
    buffer.extend(state={"h": np.zeros((6, 2), np.float32)}, done=np.arange(6) == 3)
    batch = buffer.sequences(3, partial=True).read([2, 4])
    ids = buffer.shift(batch.ids[:, None], range(3))
    buffer.write(ids, state={"h": torch.arange(12.0, requires_grad=True).reshape(2, 3, 2)})
    buffer.write([0, 0], {"state/h": [[5, 5], [7, 7]]})
    assert buffer[:]["state"]["h"][:, 0].tolist() == [7, 0, 0, 2, 6, 8]


def test_a_store_without_rewards_can_be_given_them(new):
    buffer = new()
    buffer.extend(obs=np.arange(4.0), terminated=np.arange(4) == 3)
    buffer.add_field("reward", Field("float32"), fill=1)
    buffer.write(3, reward=10)
    assert buffer.transitions(n_step=3, gamma=1)[:]["reward"].tolist() == [3, 12, 11, 10]
    assert buffer.episode_table()["return"].tolist() == [13]


def test_extend_may_give_an_added_field_in_some_rows(new):
    buffer = new()
    buffer.add(x=0)
    buffer.add_field("y", Field("int8"), fill=-1)
    buffer.extend([{"x": 1}, {"x": 2, "y": 2}, {"x": 3, "y": None}])
    buffer.extend(x=[4, 5], y=[4, 5], where=[False, True])
    with pytest.raises(SchemaError, match="'y'"):
        buffer.extend(x=[6, 7], y=[6])
    assert buffer[:]["y"].tolist() == [-1, -1, 2, -1, 5]


def test_each_store_of_a_mix_has_its_own_revisions(buffer, new):
    other = new()
    other.extend(steps(0, 5))
    both = diskreplay.mix([buffer, other])
    both.sample(2)
    other.write(1, reward=-1)
    buffer.drop_episodes([0, 5, 10])
    assert both[:]["reward"].tolist() == [15, 16, 17, 18, 19, 0, -1, 2, 3, 4]
    assert set(both.sample(300)["reward"].tolist()) == set(both[:]["reward"].tolist())
    with pytest.raises(SchemaError, match="id of a mix"):
        other.write(both[:].ids, reward=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: b.write(0, reward=1, obs=1.0), "'obs' cannot be written.*twin.*add_field"),
        (lambda b: b.write(0, next_obs=1.0), "'next_obs' cannot be written"),
        (lambda b: b.write(0, done=True), "'done' cannot be written: it ends episodes"),
        (lambda b: b.write(0, reward=1, text=3), "'text' holds strings"),
        (lambda b: b.write(0, packed=[1, 2]), "'packed' cannot be written: it is compressed"),
        (lambda b: b.write(0, other=1), "no field 'other'.*add_field"),
        (lambda b: b.write([0, 0], reward=[[1], [2]]), r"'reward'.*take \(2,\), got \(2, 1\)"),
        (lambda b: b.write(0, reward=1, action=0.5), "'action' holds int64"),
        (lambda b: b.write(0), "needs a field"),
        (lambda b: b.add_field("reward", Field("float32")), "'reward' is taken"),
        (lambda b: b.add_field("truncated", Field(bool)), "end flag"),
        (lambda b: b.add_field("next_action", Field("int64")), "twin"),
        (lambda b: b.add_field("x", Field("graph")), "holds no graphs"),
        (lambda b: b.add_field("x", Field("int8"), fill=300), "cannot hold 300"),
        (lambda b: b.label(0, task="x", success=1.0), "'success' holds bools, got numbers"),
        (lambda b: b.label(0, length=3), "'length' would hide"),
        (lambda b: b.label([0, 0], x=["a", 1]), "'x' takes bools"),
        (lambda b: b.label(0, x=None), "'x' takes bools"),
        (lambda b: b.label(0, x=2**60 + 1), "'x' takes bools"),
        (lambda b: b.label(0, x=[1, 2]), "one for each id"),
    ],
)
def test_a_bad_revision_is_refused_whole(new, call, message):
    buffer = new(fields={"packed": Field(compress=True)})
    buffer.add(obs=0.0, next_obs=1.0, action=1, reward=0.0, done=False, text="a", packed=[0, 0])
    buffer.label(0, success=True)
    before = repr((buffer[0], buffer.episode_table()))
    with pytest.raises(SchemaError, match=message):
        call(buffer)
    assert repr((buffer[0], buffer.episode_table())) == before


def test_readers_cannot_revise_and_dropped_rows_are_gone(buffer):
    with pytest.raises(PermissionError):
        reading(buffer.path).label(0, good=True)
    buffer.drop_episodes(17)
    for call in (buffer.read, buffer.locate):
        with pytest.raises(KeyError):
            call([15])
    with pytest.raises(DiskReplayError, match="dropped episode"):
        buffer.pop()
    assert buffer.where(episodes=np.array([False, False, True]))[:].ids.tolist() == [*range(10, 15)]


def test_a_snapshot_keeps_the_values_of_its_moment(buffer):
    buffer.write(0, reward=5)
    snapshot = Snapshot(buffer.store)
    for value in range(5000):
        buffer.write([0, 1], reward=-value, obs=np.zeros(400, np.uint8))
    buffer.commit()
    assert buffer[0]["reward"] == -4999
    assert snapshot.rewards(np.arange(2)).tolist() == [5, 1]


def test_disk_use_is_bounded_and_no_read_meets_half_a_value(new):
    buffer, sizes, seen, done = new(), [], set(), threading.Event()
    buffer.extend(h=np.zeros((16, 1000), np.int32))
    reader = reading(buffer.path)

    def watch():
        while not done.is_set():
            seen.update(np.ptp(handle.sample(8)["h"], axis=1).max() for handle in (buffer, reader))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        for value in range(1000):
            buffer.write(range(16), h=np.full(1000, value))
            if value % 100 == 99:
                buffer.commit()
                sizes.append(sum(file.stat().st_size for file in buffer.path.glob("rev*.bin")))
        assert watcher.is_alive()
    finally:
        done.set()
        watcher.join()
    assert seen == {0} and max(sizes) < 2 << 20
    assert (reader[:]["h"] == 999).all()


def test_a_label_outlasts_the_row_that_it_was_set_by(new):
    buffer = new(6)
    buffer.extend(x=range(10), stream=[0, 1] * 5)
    buffer.label([8, 9], task=["left", "right"])
    for turn in range(20):
        buffer.extend(x=[0, 0], stream=[0, 1])
        buffer.end_episode(1)
        if turn % 3 == 0:
            buffer.commit()
    for handle in (buffer, reading(buffer.path)):
        assert handle.episode_table()["task"].tolist() == ["left", "", "", ""]


@pytest.mark.parametrize("has_next_obs", [False, True])
def test_an_episode_that_a_kill_ended_is_interrupted(tmp_path, has_next_obs):
    def step(buffer, stream, obs):
        buffer.add({"obs": obs} | ({"next_obs": obs + 1} if has_next_obs else {}), stream=stream)

    def killed():
        buffer = ReplayBuffer(tmp_path / "store")
        step(buffer, 0, 0)
        step(buffer, 1, 0)
        os.kill(os.getpid(), signal.SIGKILL)

    assert status_of(fork(killed)) == -signal.SIGKILL
    with ReplayBuffer(tmp_path / "store") as buffer:
        step(buffer, 0, 1)
        step(buffer, 1, 50)
    with ReplayBuffer(tmp_path / "store") as buffer:
        buffer.end_episode()
        endings = ["cut" if has_next_obs else "interrupted", "interrupted", "cut", "cut"]
        table = buffer.episode_table()
        assert table["ending"].tolist() == endings[: 4 - has_next_obs]
        whole = table["id"][table["ending"] == "cut"].tolist()
        assert table["id"][table["complete"]].tolist() == whole
        assert buffer.episodes(complete=True)[:].ids.tolist() == whole


def test_damage_to_a_revision_is_found_and_salvage_keeps_the_rest(buffer, tmp_path):
    buffer.write(0, reward=12345.5)
    buffer.write(1, reward=-1)
    buffer.close()
    (file,) = buffer.path.glob("revisions-*")
    whole = file.read_bytes()
    at = whole.index(np.float32(12345.5).tobytes())
    file.write_bytes(whole[:at] + b"\1" + whole[at + 1 :])
    for call in (reading(buffer.path).verify, lambda: merge(buffer.path, tmp_path / "merged")):
        with pytest.raises(CorruptStoreError, match=f"{file.name} has damaged revisions of 'rew"):
            call()
    assert "1 damaged values" in inspection.salvage(buffer.path, tmp_path / "new")["notes"][0]
    assert reading(tmp_path / "new")[:3]["reward"].tolist() == [0, -1, 2]
    for damaged in (whole[:8] + b"\1\1" + whole[10:], whole[:50], None):
        file.write_bytes(damaged) if damaged else file.unlink()
        with pytest.raises(CorruptStoreError, match=file.name):
            reading(buffer.path)[:]
    assert inspection.salvage(buffer.path, tmp_path / "bare")["rows"] == 20


def test_a_store_of_format_1_can_be_revised(tmp_path):
    path = shutil.copytree(ROOT / "tests" / "stores" / "format-1", tmp_path / "store")
    with ReplayBuffer(path) as buffer:
        buffer.write(4, reward=-4.0, large=np.zeros(100))
        buffer.label(4, early=True)
    with ReplayBuffer(path) as buffer:
        buffer.verify()
        assert (buffer[0]["reward"], buffer[0]["large"].sum()) == (-4, 0)
        assert buffer.episode_table()["early"].tolist() == [True, False, False, False]


def test_a_store_lists_what_its_reader_must_know(buffer):
    assert b'"features":["versions"]' in (buffer.path / "state").read_bytes()
    buffer.label(0, good=True)
    buffer.commit()
    assert b'"features":["versions","revision-log"]' in (buffer.path / "state").read_bytes()


def test_the_format_pages_reader_gives_revised_values(buffer):
    revise_in_every_way(buffer)
    buffer.write(20, reward=7)
    buffer.pop()
    buffer.extend(steps(20, 21) | {"value": [[3, 4]]})
    wanted, page = buffer[:], {}
    buffer.close()
    exec("\n".join(python_blocks("docs/format.md")), page)
    rows = page["read_revised_rows"](buffer.path)
    for name, values in wanted.items():
        assert np.array_equal([rows[id][name] for id in wanted.ids], values, equal_nan=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_robomimic_masks_follow_their_episodes(tmp_path):
    file = shared("robomimic/bctraj_10train_1valid.hdf5")
    with diskreplay.import_dataset(file, tmp_path / "all") as buffer:
        table = buffer.episode_table()
        assert np.flatnonzero(table["valid"]).tolist() == [10] and table["train"].sum() == 10
        with merge(buffer.where(episodes=table["id"][[3, 10]]), tmp_path / "some") as some:
            assert some.episode_table()["train"].tolist() == [True, False]


def test_a_view_that_has_been_read_sees_the_next_revision_by_id(new):
    buffer = new()
    buffer.extend(x=[1, 2, 3], done=[True, False, True])
    assert buffer.read([0, 1])["x"].tolist() == [1, 2]
    buffer.write([1], x=[7])
    assert buffer.read([1])["x"].tolist() == [7]
    buffer.drop_episodes([0])
    with pytest.raises(KeyError, match="id 0 "):
        buffer.read([0])


def test_a_thread_samples_on_while_another_drops_and_labels(new):
    """The other thread takes its turn at each point of a sample, and goes on until it must wait."""

    def episode():
        return buffer.extend(obs=np.zeros(10), terminated=np.arange(10) == 9)[:1]

    def curate(kept, dropped, is_locked):
        if is_locked:  # What is left of a drop once it has found its episode, and a label's start.
            store.writer.revise([Change(Kind.DROPPED, DROPPED, dropped, np.ones(1, bool))])
            store.reader.current.table.log.newest()
        else:
            buffer.drop_episodes(dropped)
            buffer.label(kept, good=True)

    def take_turn(*episodes):
        if not store.reader.current.table.log.replay.lock._is_owned():
            pool.submit(curate, *episodes, store.lock._is_owned()).result(60)

    def sample():
        assert (view.sample(64).ids % 10 < 8).all()

    buffer = new(40)
    store, view, point, points = buffer.store, buffer.sequences(3), 0, 0
    curate(episode(), episode(), False)
    sample()
    with ThreadPoolExecutor(1) as pool:
        while point <= points:
            curate(episode(), episode(), False)
            turn = partial(take_turn, episode(), episode())
            points, point = max(points, interrupted(sample, point, turn)), point + 1
    assert points > 20


def test_an_interrupted_episode_that_is_dropped_comes_back_interrupted(new, tmp_path):
    buffer = new()
    buffer.extend(x=[0, 1])
    with ReplayBuffer(copy_live(buffer.path, tmp_path / "killed")) as buffer:
        buffer.end_episode()
        buffer.add(x=2)
        buffer.drop_episodes(0)
        reader = ReplayBuffer(buffer.path, mode="r")
        assert reader.episode_table()["ending"].tolist() == ["open"]
        buffer.undrop_episodes(0)
        assert reader.episode_table()["ending"].tolist() == ["interrupted", "open"]


def test_a_label_is_taken_off_and_with_its_last_episode_out_of_the_store(new):
    buffer = new(capacity=8)
    buffer.extend(x=range(8), terminated=[False, True] * 4)
    reader = reading(buffer.path)
    buffer.label([0, 2, 4, 6], note=["a", "b", "c", "d"], good=True)
    buffer.checkpoint("labelled")
    buffer.remove_label("note", [3, 5, -1])
    buffer.label(4, note="again")
    assert reader.episode_table()["note"].tolist() == ["a", "", "again", "d"]
    buffer.extend(x=[8, 9], terminated=[False, True])  # It evicts the first.
    buffer.remove_label("note", [4, 6])
    buffer.remove_label("good")
    assert not {"note", "good"} & reader.episode_table().keys()
    with pytest.raises(SchemaError, match="no label 'good'"):
        buffer.remove_label("good")
    buffer.label(2, note=1.5)
    assert (
        reading(buffer.path).episode_table()["note"][0] == reader.episode_table()["note"][0] == 1.5
    )
    buffer.restore("labelled")
    assert reader.episode_table()["note"].tolist() == ["a", "b", "c", "d"]


def test_any_row_brings_its_dropped_episode_back(new):
    buffer = new(capacity=5)
    buffer.extend(x=range(5), terminated=[False, True, False, True, False])
    buffer.label(0, note="kept")
    buffer.drop_episodes([0, 2])
    buffer.add(x=5, terminated=True)
    version = buffer.version
    buffer.undrop_episodes([0, 4, -1, 99])
    assert buffer.version == version
    buffer.undrop_episodes(1)
    assert buffer[:].ids.tolist() == [1, 4, 5]
    assert buffer.episode_table()["note"].tolist() == ["kept", ""]


def test_a_write_back_loop_keeps_every_value_while_its_oldest_files_are_compacted(new, monkeypatch):
    monkeypatch.setattr(logwriter, "_PER_ENTRY", 0)  # Or so small a log is compacted whole.
    buffer, random = new(600), np.random.default_rng(0)
    buffer.extend(x=np.arange(600), terminated=np.arange(600) % 10 == 9)
    fields = {"latent": Field("int64", (256,)), "score": Field("int32"), "note": Field("str")}
    for name, field in fields.items():
        buffer.add_field(name, field)
    buffer.write(range(600), latent=np.zeros(256, int), score=0, note="0" * 500)
    buffer.label(595, good=True)
    buffer.prioritized().update([599], [7.0])
    reader, turns, partly = reading(buffer.path), np.zeros(1000, int), 0

    def check(view, turns):
        batch = view[:]
        own = turns[batch.ids]
        assert (batch["latent"] == own[:, None]).all() and (batch["score"] == own).all()
        assert batch["note"] == [str(turn) * 500 for turn in own]
        assert view.episode_table()["good"].sum() == 1

    for turn in range(1, 200):
        before = buffer.store.latest().table.log.files.keys()
        ids = random.choice(buffer[:].ids[20:], 40)  # The oldest rows keep their first values.
        buffer.write(ids, latent=np.full(256, turn), score=turn, note=str(turn) * 500)
        turns[ids] = turn
        after = buffer.store.latest().table.log.files.keys()
        partly += bool(before - after and before & after)
        if turn % 10 == 0:
            buffer.extend(x=[0, 0], terminated=[False, True], note=["0" * 500] * 2)
            buffer.pop()
            turns[buffer[-1:].ids[0] + 1 :] = 0
        if turn == 100:
            buffer.checkpoint("then")
            then = turns.copy()
        check(reader, turns)
    assert partly > 5
    buffer.commit()  # Or the background thread may delete a file during the copy.
    check(buffer, turns)
    check(reading(copy_live(buffer.path, buffer.path.with_name("copy"))), turns)
    buffer.restore("then")
    check(buffer, then)
    buffer.verify()
    batch = buffer.prioritized(alpha=1).sample(5000, beta=1)
    assert batch.weights.min() == pytest.approx(1 / 7)


def test_a_removed_field_leaves_the_disk_at_the_next_revision(new):
    buffer = new()
    buffer.extend(x=np.zeros(1000))
    buffer.add_field("latent", Field("float32", (2048,)))
    for ids in np.arange(1000).reshape(20, -1):
        buffer.write(ids, latent=np.ones(2048, np.float32))
    buffer.remove_field("latent")
    buffer.write(0, x=1.0)
    buffer.commit()
    assert sum(file.stat().st_size for file in buffer.path.glob("revisions-*")) < 2 << 20


def test_labels_keep_their_order_through_compaction(new):
    buffer = new()
    buffer.extend(x=np.zeros((2, 1000)))
    with small_log_files():
        buffer.label(0, first=True)
        for turn in range(40):
            buffer.label(0, second=turn)
            buffer.write(0, x=np.full(1000, turn))
            assert list(buffer.episode_table())[-2:] == ["first", "second"]


def test_the_priorities_of_rows_that_resize_evicted_are_not_copied_at_every_write(new):
    buffer = new()
    buffer.extend(x=np.zeros(200_000))
    buffer.prioritized().update([5], [3.0])
    buffer.resize(10)
    buffer.write(199_999, x=1.0)
    newest = max(buffer.store.latest().table.log.files)
    for _ in range(10):
        buffer.write(199_999, x=2.0)
    assert max(buffer.store.latest().table.log.files) <= newest + 1


def test_compaction_gives_no_damaged_value_a_new_checksum(new):
    for name, value in (("latent", np.full(256, 0x0123456789)), ("score", 0x12345678)):
        buffer = new()
        buffer.extend(latent=np.zeros((600, 256), int), score=np.zeros(600, np.int32))
        buffer.write(range(600), latent=np.ones(256, int))
        buffer.write(0, {name: value})
        for file in buffer.path.glob("revisions-*.bin"):
            if (at := file.read_bytes().find(np.int32(np.ravel(value)[0]).tobytes())) >= 0:
                with open(file, "r+b") as opened:
                    os.pwrite(opened.fileno(), b"?", at)
        with pytest.raises(CorruptStoreError, match=f"damaged revisions of '{name}'.*salvage"):
            for turn in range(200):
                buffer.write(range(1 + turn % 5, 600, 5), latent=np.full(256, turn))


def test_a_label_for_no_episode_may_be_an_empty_array_of_text(new):
    buffer = new()
    buffer.add(x=0)
    buffer.label([], note=np.array([], str))
    assert "note" not in buffer.episode_table()


def test_a_dropped_episode_can_be_labelled(new):
    (buffer := new()).extend(done=[True, True])
    buffer.label([0, 1], checked=True)
    buffer.drop_episodes([0])
    buffer.label([0], reason="blurred")
    buffer.remove_label("checked", [0])
    buffer.undrop_episodes([0])
    table = buffer.episode_table()
    assert (table["reason"].tolist(), table["checked"].tolist()) == (["blurred", ""], [False, True])
