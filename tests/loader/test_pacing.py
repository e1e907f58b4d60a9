"""`samples_per_insert`, beside real actors."""

import subprocess
import sys
import threading
import time

import pytest

from diskreplay import NotEnoughDataError, ReplayBuffer, mix
from diskreplay.loader import pacing
from tests.helpers import PATIENCE, ROOT, run_warm
from tests.loader.rows import checked_ids, rows

ACTOR = """
import sys, diskreplay
buffer = diskreplay.ReplayBuffer(sys.argv[1])
while True:
    buffer.extend(x=range(10))
    print(flush=True)
    input()
"""


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(pacing, "GRACE_SECONDS", 0.1)


def delivered(loader, message):
    count = 0
    with pytest.raises(NotEnoughDataError, match=message):
        for batch in loader:
            count += len(batch.ids)
    return count


@pytest.mark.parametrize("options", [{}, {"device": "meta"}, {"num_workers": 1}], ids=str)
def test_a_learner_waits_for_an_actor_from_an_empty_store_on(new, options):
    buffer = new(capacity=8, output="torch")

    def act():
        for id in range(40):
            time.sleep(0.003)
            buffer.extend(rows(id, id + 1))

    actor = threading.Thread(target=act)
    loader = buffer.loader(6, steps=5, samples_per_insert=1.5, **options)
    actor.start()
    added = [int(buffer[-1:].ids) + 1 for _ in range(2) for _ in loader]
    actor.join()
    assert len(added) == 10
    assert all(6 * step <= 1.5 * count for step, count in enumerate(added, 1))


def test_a_mix_counts_each_store_once_and_outlives_its_actors(tmp_path):
    with ReplayBuffer(tmp_path / "finished") as finished:
        finished.extend(x=range(20))
    command = [sys.executable, "-c", ACTOR, tmp_path / "live"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as actor:
        try:
            actor.stdout.readline()
            readers = [ReplayBuffer(tmp_path / n, mode="r") for n in ("finished", "live", "live")]
            loader = mix(readers).loader(10, steps=100, samples_per_insert=2)
            loader.timeout = 0.6
            assert delivered(loader, "none came for 0.6 s") == 60
            actor.stdin.write(b"\n")
            actor.stdout.readline()
        finally:
            actor.kill()
    loader.timeout = 0
    assert delivered(loader, "after 80 items from 40, and no actor is left") == 20


def test_a_timeout_waits_for_an_actor_that_is_slow_to_start(tmp_path):
    def act():
        with ReplayBuffer(tmp_path) as buffer:
            buffer.extend(x=range(10))

    ReplayBuffer(tmp_path).close()
    loader = ReplayBuffer(tmp_path, mode="r").loader(5, steps=2, samples_per_insert=1)
    assert delivered(loader, "to wait for one, set loader.timeout") == 0
    loader.timeout, actor = PATIENCE, threading.Timer(0.7, act)
    actor.start()
    assert len(list(loader)) == 2
    actor.join()


def test_a_learner_that_is_the_only_writer_does_not_wait_for_itself(tmp_path):
    code = f"""
import diskreplay, diskreplay.loader.pacing
diskreplay.loader.pacing.GRACE_SECONDS = 0.1
buffer = diskreplay.ReplayBuffer({str(tmp_path / "store")!r})
buffer.extend(x=range(10))
try:
    list(buffer.loader(4, steps=9, samples_per_insert=1, device="meta"))
except diskreplay.NotEnoughDataError as error:
    print(error)
"""
    assert "after 8 items from 10, and no actor is left" in run_warm("-c", code)


def test_the_count_is_resumed_and_a_last_small_batch_counts_as_it_is(buffer):
    reader = ReplayBuffer(buffer.path, mode="r")
    loader, resumed = (reader.loader(32, samples_per_insert=1) for _ in range(2))
    assert [len(ids) for ids in checked_ids(loader)] == [32, 32, 32, 4]
    resumed.load_state_dict(loader.state_dict())
    buffer.extend(rows(100, 140))
    buffer.close()
    assert delivered(resumed, "no actor is left") == 32


def test_the_rows_of_a_store_that_left_the_mix_still_count(buffer, new):
    (other := new(output="torch")).extend(rows(0, 50))
    loader = mix([other, buffer]).loader(10, steps=20, samples_per_insert=1)
    loader.timeout = 0.01
    assert delivered(loader, "none came") == 150
    resumed = mix([buffer]).loader(10, steps=20, samples_per_insert=1)
    resumed.load_state_dict(loader.state_dict())
    resumed.timeout = 0.01
    buffer.extend(rows(100, 120))
    assert delivered(resumed, "none came") == 20


def test_no_row_is_awaited_at_a_checkpoint(buffer):
    past = ReplayBuffer(buffer.path, mode="r", checkpoint=buffer.checkpoint())
    assert delivered(past.loader(60, steps=2, samples_per_insert=1), "no actor is left") == 60


def test_stalled_actors_are_warned_of(buffer, monkeypatch):
    monkeypatch.setattr(pacing, "WARN_SECONDS", 0.1)
    loader = ReplayBuffer(buffer.path, mode="r").loader(200, steps=1, samples_per_insert=1)
    loader.timeout = 0.7
    with pytest.warns(UserWarning, match="stalled"):
        assert delivered(loader, "none came") == 0


@pytest.mark.parametrize("ratio", [0, -1, float("nan"), float("inf")])
def test_a_bad_ratio_is_refused(buffer, ratio):
    with pytest.raises(ValueError, match="samples_per_insert"):
        buffer.loader(4, samples_per_insert=ratio)
