"""`mirror=`, and jobs that share one."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from diskreplay import DiskReplayError, pull
from diskreplay.mirror import source
from diskreplay.storage import system
from tests.helpers import copy_live
from tests.mirror.stores import ALSO_ON_S3, held, held_at, opened, rows
from tests.storage.stores import wait_until
from tools.crash.pushes import Objects

REFUSED = "changes that .* does not have"


@ALSO_ON_S3
def test_a_requeued_job_restores_an_earlier_checkpoint_and_goes_on(tmp_path, target, small_chunks):
    with opened(tmp_path / "first", 30, mirror=target) as first:
        first.extend(rows(0, 25))
        saved, expected = first.state_dict("saved"), first.sample(8)["x"].tolist()
        assert held_at(target) == held(first)
        first.extend(rows(25, 100))
    with opened(tmp_path / "second", 30, mirror=target) as second:
        assert second[-1]["x"] == 99
        second.load_state_dict(saved)
        assert second.sample(8)["x"].tolist() == expected
        second.checkpoint()
        second.extend(rows(1000, 1003))
        final = held(second)
    with pytest.warns(UserWarning, match="checkpoint 'before-"):
        behind = opened(tmp_path / "first", mode="r", mirror=target)
    with behind:
        assert held(behind) == final
    with pytest.raises(FileExistsError):
        opened(tmp_path / "third", mode="x", mirror=target)


def test_a_store_that_is_ahead_keeps_its_rows(tmp_path, target):
    with opened(tmp_path / "store", mirror=target) as buffer:
        buffer.extend(rows(0, 5))
    for start in range(5, 8):
        with opened(tmp_path / "store") as buffer:
            buffer.extend(rows(start, start + 1))
    with pytest.raises(DiskReplayError, match=REFUSED):
        pull(target, tmp_path / "store")
    opened(tmp_path / "store", mirror=target).close()
    assert held_at(target)["x"] == list(range(8))


@pytest.mark.parametrize(
    "change",
    [
        lambda buffer: buffer.extend(rows(100, 102)),
        lambda buffer: buffer.write([1], score=9.0),
        lambda buffer: buffer.prioritized().update([1], [9.0]),
        lambda buffer: buffer.checkpoint("mine"),
    ],
    ids=["rows", "revision", "priority", "checkpoint"],
)
@pytest.mark.parametrize("winner", [0, 1])
def test_of_two_jobs_the_second_to_push_is_refused(tmp_path, small_chunks, change, winner):
    target = tmp_path / "copy"
    jobs = [opened(tmp_path / "0", 10, mirror=target)]
    jobs[0].extend(rows(0, 5))
    jobs[0].push(target)
    jobs.append(opened(tmp_path / "1", mirror=target))
    change(jobs[winner])
    jobs[winner].push(target)
    pushed, loser = held(jobs[winner]), jobs[1 - winner]
    loser.extend(rows(200, 300))  # Further on, and with no chunk in common.
    for call in (loser.checkpoint, loser.close):
        with pytest.raises(DiskReplayError, match=REFUSED):
            call()
    assert held_at(target) == pushed
    with pytest.raises(DiskReplayError, match="each hold"):
        opened(loser.path, mirror=target)
    assert held_at(loser.path)["x"][-1] == 299
    jobs[winner].close()


def test_opening_and_closing_are_no_changes(tmp_path, target):
    with opened(tmp_path / "first") as first:
        first.extend(rows(0, 5))
        first.write([0], score=1.0)
        first.prioritized().update([1], [9.0])
        first.push(target)
        opened(tmp_path / "idle", mirror=target).close()
        first.write([1], score=2.0)  # In a file that the idle job took to be finished.
        first.push(target)
    with opened(tmp_path / "second", mirror=target) as second:
        assert second[:2]["score"].tolist() == [1, 2]
        second.extend(rows(5, 7))
    for name in ("first", "idle"):
        opened(tmp_path / name).close()
        pull(target, tmp_path / name)
        assert held_at(tmp_path / name) == held_at(tmp_path / "second")


def test_a_folder_copied_by_hand_is_another_job(tmp_path):
    with opened(tmp_path / "a") as buffer:
        buffer.extend(rows(0, 5))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    with opened(tmp_path / "a") as a, opened(tmp_path / "b") as b:
        a.extend(rows(5, 6))
        a.push(tmp_path / "copy")
        b.extend(rows(50, 60))
        with pytest.raises(DiskReplayError, match=REFUSED):
            b.push(tmp_path / "copy")


def test_a_store_that_lost_pushed_rows_with_its_power_is_behind(tmp_path, target):
    with opened(tmp_path / "store") as writer, opened(writer.path, mode="r") as reader:
        writer.extend(rows(0, 5))
        for name in ("mirrored", "plain"):
            copy_live(writer.path, tmp_path / name)
        writer.extend(rows(5, 8))
        reader.push(target)
    with opened(tmp_path / "plain") as buffer:
        buffer.extend(rows(50, 60))
        with pytest.raises(DiskReplayError, match=REFUSED):
            buffer.push(target)
    with opened(tmp_path / "mirrored", mirror=target) as buffer:
        assert buffer[:]["x"].tolist() == list(range(8))


@ALSO_ON_S3
@pytest.mark.parametrize("related", [True, False])
def test_of_two_pushes_at_once_one_is_refused(tmp_path, target, monkeypatch, related):
    if related:
        with opened(tmp_path / "0", mirror=target) as buffer:
            buffer.extend(rows(0, 5))
        pull(target, tmp_path / "1")
    both, verify = threading.Barrier(2), source.FolderSource.verify

    def meet(self, file):
        """Both have judged the same copy, unless a lock keeps one of them out."""
        if "://" in target:
            both.wait(60)
        verify(self, file)

    with opened(tmp_path / "0") as a, opened(tmp_path / "1") as b, ThreadPoolExecutor(2) as pool:
        a.extend(rows(100, 102))
        b.extend(rows(200, 202))
        with monkeypatch.context() as patch:
            patch.setattr(source.FolderSource, "verify", meet)
            errors = [f.exception() for f in [pool.submit(job.push, target) for job in (a, b)]]
        (refusal,) = filter(None, errors)
        assert isinstance(refusal, DiskReplayError) and "left as it is" in str(refusal)
        assert held_at(target) == held(b if errors[0] else a)


def test_a_slow_push_does_not_undo_later_ones(tmp_path, monkeypatch):
    target, verify = f"objects://{tmp_path}/far", source.FolderSource.verify

    def be_overtaken(self, file):
        monkeypatch.setattr(source.FolderSource, "verify", verify)
        for start in (6, 7):
            buffer.extend(rows(start, start + 1))
            buffer.push(target)

    with opened(tmp_path / "store") as buffer:
        buffer.extend(rows(0, 6))
        monkeypatch.setattr(source.FolderSource, "verify", be_overtaken)
        buffer.push(target)
        assert held_at(target)["x"] == list(range(8))


def test_a_background_push_that_fails_warns_and_is_tried_again(tmp_path, monkeypatch, recwarn):
    url = f"objects://{tmp_path}/far"

    def unreachable(*arguments, **options):
        raise ConnectionError("the network is down")

    with opened(tmp_path / "store", mirror=url, mirror_every=0.02) as buffer:
        wait_until(lambda: list(tmp_path.glob("far/state.*")))
        with monkeypatch.context() as patch:
            patch.setattr(Objects, "pipe_file", unreachable)
            buffer.extend(rows(0, 5))
            wait_until(lambda: any("network is down" in str(w.message) for w in recwarn))
            with pytest.raises(OSError, match="network is down"):
                buffer.checkpoint("kept")
            buffer.extend(rows(5, 9))
        wait_until(lambda: held_at(url) == held(buffer))
        monkeypatch.setattr(Objects, "pipe_file", unreachable)
        with pytest.raises(OSError, match="network is down"):
            buffer.close()
    with opened(tmp_path / "store") as buffer:
        assert len(buffer) == 9 and buffer.checkpoints() == ["kept"]


def test_no_call_waits_for_a_background_push(tmp_path, monkeypatch):
    stuck, freed, send = threading.Event(), threading.Event(), Objects.pipe_file

    def hang(*arguments, **options):
        if threading.current_thread() is not threading.main_thread():
            stuck.set()
            assert freed.wait(60)
        send(*arguments, **options)

    monkeypatch.setattr(Objects, "pipe_file", hang)
    url = f"objects://{tmp_path}/far"
    with opened(tmp_path / "store", 20, mirror=url, mirror_every=0.01) as buffer:
        assert stuck.wait(60)
        buffer.extend(rows(0, 50))
        buffer.prioritized().update(buffer.sample(4).ids, [2.0] * 4)
        buffer.commit()
        buffer.pop()
        assert not list(tmp_path.glob("far/*"))
        freed.set()
        expected = held(buffer)
    assert held_at(url) == expected


def test_many_readers_pull_into_one_folder_at_once(tmp_path, target, small_chunks):
    def read(_):
        with opened(tmp_path / "node", mode="r", mirror=target) as reader:
            return reader[:]["x"].tolist()

    with opened(tmp_path / "store") as writer, ThreadPoolExecutor(4) as pool:
        for stop in (20, 40):
            writer.extend(rows(stop - 20, stop))
            writer.push(target)
            assert list(pool.map(read, range(4))) == [list(range(stop))] * 4


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), "60", None])
def test_bad_settings_are_refused_before_anything_is_made(tmp_path, seconds):
    with pytest.raises(ValueError, match="mirror_every"):
        opened(tmp_path / "store", mirror=tmp_path / "copy", mirror_every=seconds)
    with pytest.raises(DiskReplayError, match="own mirror"):
        opened(tmp_path / "store", mirror=tmp_path / "store")
    assert not list(tmp_path.iterdir())


def test_a_power_loss_after_clear_is_no_change_that_the_mirror_lacks(tmp_path, monkeypatch):
    own, target, lost, synced = tmp_path / "own", tmp_path / "copy", tmp_path / "lost", {}
    monkeypatch.setattr(system, "sync_file", lambda path: synced.update({path: path.read_bytes()}))
    with opened(own) as buffer:
        buffer.extend(rows(0, 1))
        buffer.commit()
        buffer.extend(rows(1, 2))
        buffer.clear()
        buffer.push(target)
    with opened(own):
        copy_live(own, lost)
    for chunk in own.glob("chunk-*"):
        (lost / chunk.name).write_bytes(synced[chunk])
    with opened(tmp_path / "other", mirror=target) as other:
        other.extend(rows(2, 4))
    with opened(lost, mirror=target) as buffer:
        assert buffer[:]["x"].tolist() == [2, 3]
