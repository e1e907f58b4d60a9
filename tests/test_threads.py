"""Several threads read a large batch, and it is the same whatever their number."""

import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from torch.utils.data import DataLoader

import diskreplay
from diskreplay import CorruptStoreError, Field
from diskreplay.common import threads
from tests.fields.footage import frames
from tests.helpers import chunk_of

SHAPE = (120, 160, 3)
LARGE = 1 << 30


@pytest.fixture(autouse=True)
def default_threads():
    yield
    diskreplay.set_num_threads(None)


@pytest.fixture
def workers(monkeypatch):
    """How many helpers were asked for."""
    asked, pool = [], threads._pool
    monkeypatch.setattr(threads, "_pool", lambda: asked.append(1) or pool())
    return asked


def filled(new, compress):
    buffer = new(fields={"obs": Field(compress=compress)})
    film, steps = frames(range(31), 0, SHAPE), np.arange(30)
    film ^= np.random.default_rng(0).integers(0, 2, SHAPE, np.uint8)
    buffer.extend(obs=film[:-1], next_obs=film[1:], reward=steps / 2, done=steps % 11 == 10)
    buffer.write([3, 29], reward=[7.0, 8.0])
    return buffer


@pytest.mark.parametrize("compress", [False, True, "jpeg", "video"])
def test_results_do_not_depend_on_the_number_of_threads(new, workers, compress):
    buffer, ids = filled(new, compress), np.random.default_rng(0).integers(30, size=47)
    for view in (buffer.transitions(3, stack=2), buffer.windows({"obs": [-2, 1]}, pad="zeros")):
        batches = []
        for count in (1, 3):
            diskreplay.set_num_threads(count)
            workers.clear()
            batches.append(view.read(ids).as_dict())
            assert len(workers) == count - 1
        np.testing.assert_equal(*batches)
        workers.clear()
        view.read(ids[:1])
        assert not workers


def test_small_compressed_values_are_shared_out_too(new, workers):
    buffer = new(fields={"obs": Field(compress=True)})
    values = (np.arange(700)[:, None] + np.arange(4000) // 50).astype(np.int16)
    buffer.extend(obs=values)
    diskreplay.set_num_threads(2)
    workers.clear()
    assert np.array_equal(buffer[:]["obs"], values) and len(workers) == 2


@pytest.mark.parametrize("compress", [False, "video"])
def test_damage_that_any_thread_meets_is_reported(new, compress):
    buffer = filled(new, compress)
    diskreplay.set_num_threads(3)
    chunk, slot = chunk_of(buffer, 29)
    np.memmap(chunk.path, offset=chunk.rows_offset + slot * chunk.record_size)[36] ^= 1
    with pytest.raises(CorruptStoreError, match="ids 29"):
        buffer.read(np.arange(90) // 3)


def test_a_helpers_error_is_raised_once_all_have_stopped():
    both, done = threading.Barrier(2, timeout=60), []

    def job(_):
        both.wait()
        if threading.current_thread() is not threading.main_thread():
            raise ZeroDivisionError
        done.append(1)

    with pytest.raises(ZeroDivisionError):
        threads.spread(job, range(2), 2)
    assert done == [1]


def test_ranks_share_the_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12), raising=False)
    for ranks, each in (("1", 8), ("4", 3), ("16", 1)):
        monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
        assert threads.threads_for(LARGE) == each


def test_a_helper_that_never_started_holds_nothing(monkeypatch):
    def job(_):
        pass

    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(threads, "_pool", lambda: pool)
        pool.submit((is_over := threading.Event()).wait)
        threads.spread(job, range(2), 2)
        left, job = weakref.ref(job), None
        is_held = left() is not None
        is_over.set()
    assert not is_held


class Counts:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        inherited, both = threads.threads_for(LARGE), threading.Barrier(2, timeout=60)
        diskreplay.set_num_threads(2)
        threads.spread(lambda _: both.wait(), range(2), threads.threads_for(LARGE))
        return inherited


def test_a_worker_uses_one_thread_unless_it_asks():
    diskreplay.set_num_threads(4)
    threads.spread(str, range(99), 4)
    assert list(DataLoader(Counts(), None, num_workers=1, multiprocessing_context="fork")) == [1]


@pytest.mark.parametrize("count", [0, -1, 1.5, True, "2"])
def test_a_senseless_count_is_refused(count):
    with pytest.raises(ValueError, match="whole number"):
        diskreplay.set_num_threads(count)
