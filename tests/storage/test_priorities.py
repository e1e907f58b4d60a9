"""Saving priorities while they change, and following them from a reader."""

import os
import shutil
import signal
import threading
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

from diskreplay import CorruptStoreError, DiskReplayError, ReplayBuffer, inspection
from diskreplay._native import sumtree
from diskreplay.sampling.priorities import Priorities, parse
from tests.helpers import PATIENCE, ROOT
from tests.storage.stores import fork, opened, status_of
from tests.storage.test_interrupts import ctrl_c, interrupted

NOT_COPIED = "checkpoints and priorities are not copied"
# What version 1.0 gives for tests/stores/priorities-1: priorities, and draws after a restore.
RELEASED = [1e-300, 9, 9, 0.5, 9, 9]
RELEASED_CHECKPOINTS = {
    "unset": ([1, 1, 1, 1], [3, 3, 2, 3, 3, 1, 2, 3]),
    "early": ([9, 0.1, 0, 3], [3, 3, 3, 3, 3, 0, 0, 3]),
    "grown": ([0, 3, 9, 9, 9, 9], [7, 7, 6, 6, 7, 5, 6, 7]),
    "late": ([0, 3, 1e-300, 9, 9, 5], [7, 7, 6, 6, 7, 5, 6, 7]),
}


def priorities_of(buffer):
    return parse(buffer.prioritized().state_dict()["priorities"][0])[1].tolist()


def test_a_reader_takes_the_writers_priorities_for_rows_that_it_has_not_updated(new):
    actor = new()
    actor.extend(x=[0, 1])
    reader = ReplayBuffer(actor.path, mode="r")
    reader.prioritized().update([0], [0])
    actor.extend(x=[2, 3])
    assert priorities_of(reader) == [0, 1, 1, 1]
    for high in (1000, 50):
        actor.prioritized().update(range(4), [5, 0, high, 0])
        actor.commit()
        assert priorities_of(reader) == [0, 0, high, 0]
        assert set(reader.prioritized().sample(20).ids.tolist()) == {2}


def test_a_live_reader_has_a_new_ones_priorities_after_a_restore(new):
    buffer = new()
    buffer.extend(x=range(100))
    buffer.checkpoint("even")
    reader = ReplayBuffer(buffer.path, mode="r")
    buffer.prioritized().update(range(1, 100), 0)
    buffer.commit()
    assert len(reader.prioritized().sample(999, replace=False).ids) == 1
    buffer.restore("even")
    assert len(reader.prioritized().sample(999, replace=False).ids) == 100


@pytest.mark.parametrize(("capacity", "own"), [(None, 1), (4, 1), (None, 0.5)])
def test_rows_that_a_reader_saw_before_a_commit_get_the_priority_that_it_implies(
    new, capacity, own
):
    buffer = new(capacity)
    buffer.extend(x=range(4))
    buffer.prioritized().update([0], [1])
    buffer.commit()
    reader = ReplayBuffer(buffer.path, mode="r")
    view = reader.prioritized(1)
    buffer.prioritized().update([1], [1000])
    buffer.extend(x=range(2))
    if own != 1:
        view.update([3], [own])
    assert max(priorities_of(reader)) == 1
    buffer.commit()
    assert priorities_of(reader)[-4:] == [1, own, 1000, 1000]
    assert (view.sample(1000).ids >= 4).sum() > 600


def test_a_dropped_episodes_priority_is_not_passed_on_and_comes_back_with_it(new):
    buffer = new(8)
    buffer.extend(x=range(4), done=[False, False, False, True], stream=[0, 0, 1, 1])
    reader = ReplayBuffer(buffer.path, mode="r")
    buffer.prioritized().update(range(4), [1e6, 1, 2, 3])
    buffer.drop_episodes(0)
    buffer.add(x=4, done=False, stream=0)
    buffer.prioritized().update([1, 4], [1e7, 1e8])  # Late, from a batch that was drawn before.
    buffer.commit()
    buffer.add(x=5, done=False, stream=1)
    for handle in (reader, ReplayBuffer(buffer.path, mode="r"), buffer):
        assert priorities_of(handle) == [1e6, 1e7, 2, 3, 1e8, 3]
    buffer.undrop_episodes(0)
    buffer.add(x=6, done=False, stream=1)
    buffer.commit()
    for handle in (reader, ReplayBuffer(buffer.path, mode="r"), buffer):
        assert priorities_of(handle) == [1e6, 1e7, 2, 3, 1e8, 3, 1e8]


def test_a_dropped_episodes_priority_is_not_passed_on_once_it_is_evicted(new):
    with new(4) as buffer:
        buffer.extend(x=range(4), done=[False, False, True, True])
        buffer.prioritized().update(range(4), [1, 1, 1e6, 2])
        buffer.drop_episodes(0)
        buffer.extend(x=range(3), done=[True] * 3)
    assert priorities_of(ReplayBuffer(buffer.path, mode="r")) == [2] * 4


def test_pops_in_a_row_save_no_priorities_again(new):
    with new() as buffer:
        buffer.extend(x=range(43))
        buffer.prioritized().update([1, 2], [3, 4])
        buffer.pop()
        files = sorted(buffer.path.glob("revisions-*"))
        for _ in range(39):
            buffer.pop()
        assert sorted(buffer.path.glob("revisions-*")) == files
    assert priorities_of(ReplayBuffer(buffer.path, mode="r")) == [1, 3, 4]


@pytest.mark.parametrize("overtake", [False, True])
def test_a_background_commit_saves_what_changed_while_it_copied(new, monkeypatch, overtake):
    buffer, take = new(8), Priorities._take
    buffer.extend(x=range(11))
    buffer.prioritized().update([3], [1])
    buffer.commit()
    buffer.prioritized().update(range(3, 11), np.arange(3.0, 11))

    def take_then_go_on(*arguments):
        monkeypatch.undo()
        take(*arguments)
        buffer.extend(x=range(3))
        buffer.prioritized().update([7, 12], [0.5, 0.25])
        if overtake:
            buffer.commit()

    monkeypatch.setattr(Priorities, "_take", take_then_go_on)
    buffer.store.writer._commit_in_background()
    saved = priorities_of(ReplayBuffer(buffer.path, mode="r"))
    assert saved == priorities_of(buffer) == [6, 0.5, 8, 9, 10, 10, 0.25, 10]


@pytest.mark.parametrize(
    ("edit", "kept"),
    [(lambda b: b.resize(8), 4), (lambda b: b.resize(None), 4), (ReplayBuffer.pop, 3)],
)
def test_an_edit_in_the_middle_of_the_first_background_save_keeps_new_rows_priorities(
    new, edit, kept
):
    buffer = new(4)
    buffer.extend(x=range(2))
    buffer.write([0], {"x": [7]})  # So there is a log, with no priorities in it yet.
    buffer.prioritized().update([0, 1], [0.5, 4])
    buffer.extend(x=range(9))
    buffer.store.writer._save_priorities()  # The background thread's next step needs the lock.
    edit(buffer)
    assert priorities_of(ReplayBuffer(buffer.path, mode="r")) == priorities_of(buffer) == [4] * kept


def test_an_edit_saves_no_priorities_once_they_are_cleared(new):
    buffer = new(4)
    buffer.extend(x=range(2))
    buffer.prioritized().update([0], [4])
    buffer.clear()
    buffer.extend(x=range(3))
    buffer.resize(2)
    assert not list(buffer.path.glob("revisions-*"))  # They would need room.


def test_the_disk_holds_what_changed_and_stays_bounded(new):
    buffer, random, used = new(20_000), np.random.default_rng(0), []
    buffer.extend(x=np.arange(20_000))
    reader, view = ReplayBuffer(buffer.path, mode="r"), buffer.prioritized()
    for count in [20_000, 3, *[10_000] * 30]:
        view.update(view.sample(count).ids, random.random(count))
        buffer.extend(x=np.arange(count // 10))
        buffer.commit()
        used.append(sum(file.stat().st_size for file in buffer.path.glob("revisions-*")))
        assert priorities_of(reader) == priorities_of(buffer)
        if count == 3:
            assert buffer.store.reader.current.table.log.spans[-1].stop % 2**36 < 1 << 16
    assert max(used) < 2.5e6
    assert priorities_of(ReplayBuffer(buffer.path, mode="r")) == priorities_of(buffer)


@pytest.mark.parametrize("damage", ["value", "id", "cut", "lost"])
def test_damaged_priorities_stop_only_those_who_use_them(new, damage):
    buffer = new()
    buffer.extend(x=range(9))
    buffer.checkpoint("early")
    buffer.prioritized().update([0], [123.5])
    buffer.close()
    (file,) = buffer.path.glob("revisions-*")
    data = bytearray(file.read_bytes())
    data[data.index(np.float64(123.5).tobytes()) - 8 * (damage == "id")] ^= 1
    file.unlink() if damage == "lost" else file.write_bytes(data[: 9 if damage == "cut" else None])
    salvaged = inspection.salvage(buffer.path, buffer.path.with_name("salvaged"))
    assert salvaged["rows"] == 9 and salvaged["notes"] == [NOT_COPIED]
    with ReplayBuffer(buffer.path) as buffer:
        assert buffer.stats("x")["max"] == 8 and len(buffer.sample(2)["x"]) == 2
        for use in (buffer.verify, partial(priorities_of, buffer)):
            with pytest.raises(CorruptStoreError, match=file.name):
                use()
        buffer.restore("early")
        assert priorities_of(buffer) == [1] * 9


@pytest.mark.parametrize("edit", ["pop", "update"])
def test_the_releases_priorities_move_into_the_log_and_its_checkpoints_keep_them(tmp_path, edit):
    path = shutil.copytree(ROOT / "tests" / "stores" / "format-1", tmp_path / "store")
    with ReplayBuffer(path) as buffer:
        buffer.checkpoint("old")
        buffer.pop() if edit == "pop" else buffer.prioritized().update([5], [3])
    with ReplayBuffer(path) as buffer:
        assert priorities_of(buffer) == ([0] * 7 if edit == "pop" else [0, 3, 0, 0, 0, 0, 0, 2])
        buffer.restore("old")
        assert priorities_of(buffer) == [0] * 7 + [2]
        buffer.delete_checkpoint("old")
        buffer.prioritized().update([4], [1])
    assert not list(path.glob("priorities-*"))
    assert priorities_of(ReplayBuffer(path, mode="r")) == [1] + [0] * 6 + [2]


def write_with_priorities(path):
    """How version 1.0 made tests/stores/priorities-1. It is never made again."""
    with ReplayBuffer(path, 6, seed=0) as buffer:
        buffer.extend(x=np.arange(4))
        buffer.checkpoint("unset")
        buffer.prioritized().update(range(4), [9, 0.1, 0, 3])
        buffer.checkpoint("early")
        buffer.extend(x=np.arange(4, 8))
        buffer.checkpoint("grown")
        buffer.prioritized().update([4, 7], [1e-300, 5])
        buffer.checkpoint("late")
        buffer.prioritized().update([2, 7], [7, 0.5])
        buffer.commit()
        buffer.extend(x=np.arange(8, 10))


def released(path):
    return shutil.copytree(ROOT / "tests" / "stores" / "priorities-1", path)


def assert_restores_as_released(buffer):
    buffer.verify()
    for name, (priorities, drawn) in RELEASED_CHECKPOINTS.items():
        buffer.restore(name)
        assert priorities_of(buffer) == priorities
        assert buffer.prioritized().sample(8).ids.tolist() == drawn
        buffer.prioritized().update(drawn[:1], [77])
        buffer.commit()
        assert priorities_of(opened(buffer.path, mode="r")) == priorities_of(buffer)


@pytest.mark.parametrize("age", ["released", "moved", "new"])
def test_checkpoints_keep_their_priorities_through_a_push_and_salvage_works(in_memory, age):
    path = in_memory / "store"
    write_with_priorities(path) if age == "new" else released(path)
    with opened(path, mode="r") as reader:
        assert priorities_of(reader) == RELEASED
        reader.push(in_memory / "copy")
        if age == "moved":
            with opened(path) as buffer:
                buffer.prioritized().update([9], [2])
            reader.push(in_memory / "copy")
        wanted = [*RELEASED[:-1], 2] if age == "moved" else RELEASED
        assert priorities_of(reader) == wanted
    assert inspection.salvage(path, in_memory / "salvaged")["notes"] == [NOT_COPIED]
    with opened(in_memory / "salvaged") as buffer:
        assert buffer[:]["x"].tolist() == list(range(4, 10)) and priorities_of(buffer) == [1] * 6
    for name in ("store", "copy"):
        with opened(in_memory / name) as buffer:
            assert priorities_of(buffer) == wanted
            assert_restores_as_released(buffer)


def test_a_kill_while_released_priorities_move_loses_none(in_memory, kills=8):
    def move(path, point):
        with opened(path) as buffer:
            buffer.prioritized().update([5, 9], [4, 2])
            return interrupted(buffer.commit, point, lambda: os.kill(os.getpid(), signal.SIGKILL))

    move(released(in_memory / "warm"), 0)
    points, found = move(released(in_memory / "whole"), 0), []
    for point in np.linspace(1, points, kills).astype(int):
        path = released(in_memory / str(point))
        assert status_of(fork(partial(move, path, point))) in (-signal.SIGKILL, 0)
        found.append(priorities_of(opened(path, mode="r")))
        with opened(path) as buffer:
            assert priorities_of(buffer) == found[-1]
            assert_restores_as_released(buffer)
    before = found.count(RELEASED)
    assert 0 < before < kills and found[before:] == [[1e-300, 4, 9, 0.5, 9, 2]] * (kills - before)


def test_an_update_that_is_interrupted_anywhere_is_saved_as_it_stands(in_memory):
    with ReplayBuffer(in_memory / "store") as buffer:
        buffer.extend(x=range(4))
        update = partial(buffer.prioritized().update, [0, 1])
        update([1, 1])
        for point in range(1, interrupted(partial(update, [2, 2]), 0, ctrl_c) + 1):
            interrupted(partial(update, [point + 2] * 2), point, ctrl_c)
            buffer.commit()
            assert priorities_of(ReplayBuffer(buffer.path, mode="r")) == priorities_of(buffer)


def test_a_handler_that_checkpoints_during_an_update_does_not_deadlock(new, monkeypatch):
    buffer = new()
    buffer.extend(x=range(4))
    update, other = sumtree.update, threading.Thread(target=buffer.commit, daemon=True)

    def handler(*arguments):
        other.start()
        other.join(0.2)
        with suppress(DiskReplayError):
            buffer.checkpoint()
        update(*arguments)

    buffer.prioritized().update([1], [1])
    monkeypatch.setattr(sumtree, "update", handler)
    main = threading.Thread(target=buffer.prioritized().update, args=([0], [3]), daemon=True)
    main.start()
    main.join(PATIENCE)
    other.join(PATIENCE)
    assert not main.is_alive() and not other.is_alive()
    assert priorities_of(buffer) == [3, 1, 1, 1]
