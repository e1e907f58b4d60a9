"""One machine restores a checkpoint, and another follows it through the mirror."""

from random import Random

import pytest

from diskreplay import DiskReplayError, pull
from diskreplay.mirror import keeping
from tests.mirror.stores import ALSO_ON_S3, held, held_at, opened, rows
from tools.crash.checks import BrokenPromiseError
from tools.crash.hops import hop
from tools.crash.rows import NUMBERS
from tools.crash.workload import small_chunks as rig_chunks

pytestmark = pytest.mark.filterwarnings("error")
RESTORED = "was restored to a checkpoint"


def record(path, target, capacity=None):
    """20 rows, a checkpoint, and 30 more that are revised and labelled."""
    with opened(path, capacity, mirror=target) as recorder:
        recorder.extend(rows(0, 20))
        saved = recorder.state_dict("v1")
        recorder.extend(rows(20, 50))
        recorder.write([25], score=-1.0)
        recorder.label([45], task="stack")
        recorder.prioritized().update([30], [9.0])
        return saved, data_of(recorder)


def data_of(buffer):
    return {key: value for key, value in held(buffer).items() if key != "checkpoints"}


def data_at(path, checkpoint):
    with opened(path, mode="r", checkpoint=checkpoint) as reader:
        return data_of(reader)


def go_back(path, target, *, forget):
    with opened(path, mirror=target) as job:
        kept = job.restore("v1")
        if forget:
            job.delete_checkpoint(kept)
    return kept


def named_in(caught):
    (warning,) = caught
    return str(warning.message).split("'")[1]


@ALSO_ON_S3
@pytest.mark.parametrize("forget", [False, True])
def test_the_recorder_keeps_what_a_job_discarded_and_is_told(
    tmp_path, target, small_chunks, forget
):
    _, recorded = record(tmp_path / "recorder", target)
    kept = go_back(tmp_path / "job", target, forget=forget)
    with pytest.warns(UserWarning, match=RESTORED) as caught:
        recorder = opened(tmp_path / "recorder", mirror=target)
    name = named_in(caught)
    with recorder:
        assert len(recorder) == 20 and recorder.checkpoints() == ["v1", name]
    assert name.startswith("before-") and (name == kept) != forget
    pull(target, tmp_path / "fresh")
    assert data_at(recorder.path, name) == data_at(tmp_path / "fresh", name) == recorded
    with opened(recorder.path, mirror=target) as recorder:
        recorder.restore(name)
        recorder.extend(rows(50, 60))
    assert held_at(target)["x"] == list(range(60))


def test_what_a_pull_kept_outlasts_later_pulls_and_locks_no_job_out(tmp_path, target, small_chunks):
    _, recorded = record(tmp_path / "recorder", target)
    go_back(tmp_path / "job", target, forget=True)
    with opened(tmp_path / "job", mirror=target) as job:
        with pytest.warns(UserWarning, match=RESTORED) as caught:
            pull(target, tmp_path / "recorder")
        for start, mode in ((100, "r"), (110, "a"), (120, "a")):
            job.extend(rows(start, start + 10))
            job.write([start - 90], score=-2.0)
            job.checkpoint("newest")
            with opened(tmp_path / "recorder", mode=mode, mirror=target) as recorder:
                assert data_of(recorder) == data_of(job)
            assert data_at(recorder.path, named_in(caught)) == recorded
    with opened(recorder.path, mirror=target) as recorder:
        recorder.delete_checkpoint(named_in(caught))
    assert held_at(target)["checkpoints"] == ["v1", "newest"]


def test_the_job_may_have_added_more_before_it_went_back(tmp_path, target):
    record(tmp_path / "recorder", target)
    with opened(tmp_path / "job", mirror=target) as job:
        job.extend(rows(50, 60))
        job.label([5], task="push")
        kept = job.restore("v1")
    with pytest.warns(UserWarning, match=kept):
        pull(target, tmp_path / "recorder")
    assert held_at(tmp_path / "recorder")["checkpoints"] == ["v1", kept]


@pytest.mark.parametrize(
    "change",
    [lambda b: b.label([3], good=True), lambda b: b.attrs.update(fps=30)],
    ids=["label", "attrs"],
)
def test_a_change_that_added_no_row_is_kept_too(tmp_path, target, change):
    with opened(tmp_path / "recorder", mirror=target) as recorder:
        recorder.extend(rows(0, 20))
        recorder.checkpoint("v1")
        change(recorder)
        recorded = data_of(recorder)
    go_back(tmp_path / "job", target, forget=True)
    with pytest.warns(UserWarning, match=RESTORED) as caught:
        pull(target, recorder.path)
    assert data_at(recorder.path, named_in(caught)) == recorded


@pytest.mark.parametrize("forget", [False, True])
def test_going_back_by_one_row_is_not_taken_for_a_pop(tmp_path, target, forget):
    with opened(tmp_path / "recorder", mirror=target) as recorder:
        recorder.extend(rows(0, 20))
        recorder.checkpoint("v1")
        recorder.extend(rows(20, 21))
        recorded = data_of(recorder)
    go_back(tmp_path / "job", target, forget=forget)
    with pytest.warns(UserWarning, match=RESTORED) as caught:
        pull(target, recorder.path)
    assert data_at(recorder.path, named_in(caught)) == recorded


def test_a_users_checkpoint_is_not_taken_for_one_that_a_pull_kept(tmp_path, target):
    with opened(tmp_path / "first", mirror=target) as first:
        first.extend(rows(0, 20))
    with opened(tmp_path / "second", mirror=target) as second:
        second.checkpoint("before-pull-task")
    with opened(first.path, mirror=target) as first:
        assert first.checkpoints() == ["before-pull-task"]


def test_pops_and_a_restore_that_discards_nothing_of_the_folder_keep_nothing(tmp_path, target):
    record(tmp_path / "recorder", target)
    with opened(tmp_path / "job", mirror=target) as job:
        job.pop(), job.pop()
        job.checkpoint("v2")
        pull(target, tmp_path / "recorder")
        job.extend(rows(48, 60))
        job.delete_checkpoint(job.restore("v2"))
    pull(target, tmp_path / "recorder")
    assert held_at(tmp_path / "recorder")["checkpoints"] == ["v1", "v2"]


def test_in_a_ring_what_was_kept_expires(tmp_path, target, small_chunks):
    record(tmp_path / "recorder", target, 50)
    pull(target, tmp_path / "late")
    go_back(tmp_path / "job", target, forget=True)
    with pytest.warns(UserWarning, match=RESTORED):
        pull(target, tmp_path / "recorder")
    for start, stop, count in ((100, 149, 2), (149, 150, 1)):
        with opened(tmp_path / "job", mirror=target) as job:
            job.extend(rows(start, stop))
        pull(target, tmp_path / "recorder")
        assert len(held_at(tmp_path / "recorder")["checkpoints"]) == count
    pull(target, tmp_path / "late")
    assert held_at(tmp_path / "late") == held_at(target)


@pytest.mark.parametrize("first", [5, 10])
def test_two_folders_that_hold_one_file_at_two_lengths_lose_nothing(tmp_path, target, first):
    with opened(tmp_path / "job", mirror=target) as job:
        job.checkpoint("empty")
        for length in (5, 10):
            job.extend(rows(len(job), length))
            job.push(tmp_path / str(length))
        job.extend(rows(10, 5000))  # Into another chunk, so that the mirror drops the first.
        job.delete_checkpoint(job.restore("empty"))
    with pytest.warns(UserWarning, match=RESTORED) as caught:
        opened(tmp_path / str(first), mirror=target).close()
    if first == 5:
        with pytest.raises(DiskReplayError, match="pull into a new folder"):
            opened(tmp_path / "10", mirror=target)
        assert held_at(tmp_path / "10")["x"] == list(range(10))
    else:
        with pytest.warns(UserWarning, match=named_in(caught)):
            opened(tmp_path / "5", mirror=target).close()
        assert data_at(tmp_path / "5", named_in(caught))["x"] == list(range(10))
    pull(target, tmp_path / "fresh")
    assert data_at(tmp_path / "fresh", named_in(caught))["x"] == list(range(first))


@ALSO_ON_S3
def test_an_end_of_episode_alone_is_pulled(tmp_path, target):
    def walk(start, stop):
        return {"obs": range(start, stop), "next_obs": range(start + 1, stop + 1)}

    with opened(tmp_path / "first", mirror=target) as first:
        first.extend(walk(0, 3))
    with opened(tmp_path / "second", mirror=target) as second:
        second.end_episode()
    with opened(first.path, mirror=target) as first:
        first.extend(walk(3, 5))
        assert first.episode_table()["length"].tolist() == [3, 2]


def test_a_new_machine_reads_a_checkpoint_from_the_mirror_and_changes_nothing(tmp_path, target):
    saved, _ = record(tmp_path / "recorder", target)
    before = held_at(target)
    for checkpoint in ("v1", saved):
        with opened(tmp_path / "job", mode="r", checkpoint=checkpoint, mirror=target) as reader:
            assert reader[:]["x"].tolist() == list(range(20))
            assert reader.version == data_at(tmp_path / "recorder", "v1")["version"]
    assert held_at(target) == held_at(tmp_path / "job") == before


def test_the_rig_catches_a_pull_that_keeps_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(keeping, "keep", lambda folder, old, new: (new, None))
    with rig_chunks(), pytest.raises(BrokenPromiseError, match="no checkpoint holds"):
        for seed in range(50):
            hop(NUMBERS, tmp_path / "run", Random(seed), lambda *_: False)
