"""`follow=True`: no item twice, and none never unless it is counted as missed."""

import io
import json
import shutil
import threading
import time
from itertools import islice

import numpy as np
import pytest
import torch

from diskreplay import NotEnoughDataError, ReplayBuffer, mix
from diskreplay.loader import pacing, queue
from tests.loader.rows import checked_ids, flat, rows

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
WAYS = [{}, {"device": "cpu", "num_workers": 2}]


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(pacing, "_LOOK_SECONDS", 0)


def drained(loader):
    """The batches that there are now."""
    batches, loader.timeout = [], 0.004
    with pytest.raises(NotEnoughDataError, match="none came"):
        for batch in loader:
            batches.append(batch)
    return batches


def values(batches, key="x"):
    return [value for batch in batches for value in batch[key].tolist()]


def ids_of(batches):
    return flat(batch.ids.tolist() for batch in batches)


def resumed(loader, view, *arguments, **options):
    torch.save(json.loads(json.dumps(loader.state_dict())), file := io.BytesIO())
    file.seek(0)
    fresh = view.loader(*arguments, follow=True, **options)
    fresh.load_state_dict(torch.load(file, weights_only=True))
    return fresh


@pytest.mark.parametrize("options", WAYS, ids=str)
def test_a_reader_waits_for_full_batches_from_an_empty_store_on(new, options):
    buffer = new(output="torch")
    loader = ReplayBuffer(buffer.path, mode="r").loader(8, follow=True, **options)

    def act():
        for start in range(0, 80, 5):
            time.sleep(0.003)
            buffer.extend(rows(start, start + 5))

    batches = iter(loader)
    buffer.extend(rows(0, 0))
    (actor := threading.Timer(0.2, act)).start()
    assert checked_ids(islice(batches, 10)) == np.arange(80).reshape(10, 8).tolist()
    actor.join()
    assert loader.missed == 0


def test_passes_go_on_from_each_other_and_the_rest_comes_after_a_pause(buffer):
    loader = buffer.loader(30, follow=True, steps=2)
    assert flat(checked_ids(loader)) == list(range(60))
    strict = resumed(loader, buffer, 30, drop_last=True)
    assert checked_ids(drained(strict)) == [list(range(60, 90))]
    assert [len(ids) for ids in checked_ids(drained(resumed(loader, buffer, 30)))] == [30, 10]
    buffer.extend(rows(100, 120))
    assert checked_ids(drained(strict)) == [list(range(90, 120))]


def test_two_loops_over_one_loader_share_its_items(buffer):
    loader = buffer.loader(10, follow=True)
    turns = [iter(loader), iter(loader)] * 5
    assert flat(checked_ids(map(next, turns))) == list(range(100))


@pytest.mark.parametrize("line", [4, 1 << 16])
@pytest.mark.parametrize("kind", ["episodes", "sequences", "crossing", "transitions"])
def test_items_of_interleaved_streams_come_as_they_became_items(new, monkeypatch, kind, line):
    monkeypatch.setattr(queue, "_LINE", line)
    buffer, random, expected = new(), np.random.default_rng(0), []
    view = {
        "episodes": lambda: buffer.episodes(complete=True),
        "sequences": lambda: buffer.sequences(3, stride=2),
        "crossing": lambda: buffer.sequences(4, cross_episodes=True),
        "transitions": buffer.transitions,
    }[kind]()
    for id in range(150):
        stream, ends = random.choice(3, p=[0.6, 0.3, 0.1]), random.random() < 0.2
        buffer.add(obs=float(id), reward=1.0, terminated=ends, stream=stream)
        expected += sorted({*view[:].ids.tolist()} - {*expected})
    assert expected != sorted(expected)
    assert ids_of(drained(view.loader(3, follow=True))) == expected


@pytest.mark.parametrize(
    "view_of",
    [
        lambda store: store.transitions(n_step=4, gamma=1.0),
        lambda store: store.windows({"reward": range(3)}, pad="zeros"),
        lambda store: store.episodes(),
        lambda store: store.sequences(4, partial=True, stride=4),
        lambda store: store.sequences(4, partial=True, stride=4, cross_episodes=True),
    ],
)
def test_an_item_waits_for_its_rows_until_the_writer_is_gone(new, view_of):
    buffer = new()
    view, got = view_of(ReplayBuffer(buffer.path, mode="r", output="numpy")), []
    loader = view.loader(1, follow=True)
    for start in range(0, 25, 5):  # An actor that pauses within its episodes.
        buffer.extend(rows(start, start + 5))
        got += drained(loader)
    buffer.close()
    got += drained(loader)
    assert ids_of(got) == view[:].ids.tolist()
    assert values(got, "reward") == values((view.read(batch.ids) for batch in got), "reward")


def test_a_sequence_does_not_wait_to_run_on_past_a_dropped_episode(new):
    (buffer := new()).extend(rows(0, 30))
    buffer.drop_episodes([10])
    view = buffer.sequences(4, partial=True, stride=4, cross_episodes=True)
    assert ids_of(drained(view.loader(1, follow=True))) == [0, 4, 8, 20, 24]


def test_a_sequence_does_not_wait_to_run_on_into_the_other_side(new):
    (buffer := new()).extend(rows(0, 60))
    for side in buffer.sequences(4, partial=True, cross_episodes=True).split(0.5):
        ready = [id for id in side[:].ids.tolist() if id < 57]  # The rest may yet fill out.
        got = drained(side.loader(1, follow=True))
        assert ids_of(got) == ready
        assert [batch.row_ids[0].tolist() for batch in got] == side.read(ready).row_ids.tolist()


@pytest.mark.parametrize(("length", "stride"), [(4, 4), (3, 2), (6, 1)])
def test_the_sequences_of_a_ring_that_passed_unseen_are_counted(new, length, stride):
    ring, whole = new(capacity=140), new()
    loader = ring.sequences(length, stride=stride).loader(1, follow=True)
    for store in (ring, whole):
        store.extend(done=np.isin(np.arange(1400) % 14, [1, 13]))  # Episodes of 2 and 12 rows.
    delivered = len(drained(loader))
    assert delivered + loader.missed == len(whole.sequences(length, stride=stride))


@pytest.mark.parametrize("options", WAYS, ids=str)
def test_an_episode_comes_once_it_is_labelled_or_brought_back(buffer, options):
    buffer.label([0], good=False)
    view = buffer.episodes().where(episodes=lambda table: table["good"] == 1)
    loader = view.loader(2, follow=True, **options)
    batches = iter(loader)
    buffer.label([50, 70, 80, 90, 60], good=True)
    assert next(batches).ids.tolist() == [50, 60]
    buffer.drop_episodes([80])
    assert next(batches).ids.tolist() == [70, 90]
    buffer.label([10], good=True)
    buffer.undrop_episodes([80])
    buffer.label([50], good=False)
    assert next(batches).ids.tolist() == [10, 80]
    buffer.label([50, 20], good=True)
    assert ids_of(drained(resumed(loader, view, 2))) == [20]


@pytest.mark.parametrize("more", [35, 100, 433])
@pytest.mark.parametrize("kind", ["steps", "episodes", "sequences", "newest"])
def test_evicted_items_are_counted(buffer, new, kind, more):
    def view_of(store):
        views = {"sequences": store.sequences(4), "episodes": store.episodes(complete=True)}
        return views.get(kind, store)

    whole = new()
    whole.extend(rows(0, 103 + more))
    view = buffer.where(newest=50) if kind == "newest" else view_of(buffer)
    loader = view.loader(2, follow=True)
    batches = iter(loader)
    buffer.extend(rows(100, 103))
    early = next(batches).ids.tolist()
    buffer.extend(rows(103, 103 + more))
    left = view[:].ids.tolist()
    after = resumed(loader, view, 2)
    assert ids_of(drained(after)) == left
    assert next(batches).ids.tolist() == left[:2]
    total = len(view_of(whole)) - 50 * (kind == "newest")
    assert loader.missed == after.missed == total - len(early) - len(left) > 0


def test_an_episode_that_loses_its_first_rows_does_not_come_again(buffer):
    buffer.extend(rows(100, 110))
    buffer.resize(97)
    loader = buffer.episodes().loader(5, follow=True)
    assert ids_of(drained(loader)) == [13, *range(20, 110, 10)]
    for start in range(110, 130, 5):
        buffer.extend(rows(start, start + 5))
        assert ids_of(drained(loader)) == [start - 5] * (start % 10 == 5)
    assert loader.missed == 0


def test_a_learner_that_a_fast_actor_outruns_gets_full_batches(new):
    buffer, end = new(capacity=400), 400
    buffer.extend(rows(0, end))

    def slow(batch):
        nonlocal end
        buffer.extend(rows(end, end := end + 20))
        return batch

    loader = buffer.map(slow, workers=True).loader(8, follow=True, steps=10)
    got = flat(checked_ids(loader))
    assert len(got) == 80 and got == sorted(set(got))
    assert loader.missed == got[-1] + 1 - 80


@pytest.mark.parametrize("capacity", [None, 24])
@pytest.mark.parametrize("seed", range(3))
def test_rows_come_once_through_pops_restores_and_resumes(new, seed, capacity):
    buffer, random = new(capacity=capacity), np.random.default_rng(seed)
    buffer.add(x=0)
    view = ReplayBuffer(buffer.path, mode="r")
    loader, seen, count, names = view.loader(3, follow=True), [], 1, []
    batches = iter(loader)
    for _ in range(80):
        due = [x for x in buffer[:]["x"].tolist() if x not in seen]
        match random.integers(9):
            case 0 | 1:
                buffer.extend(x=range(count, count := count + random.integers(1, 6)))
            case 2 if len(buffer):
                buffer.pop()
            case 3:
                names.append(buffer.checkpoint(f"c{len(names)}"))
            case 4 if names:
                buffer.restore(f"c{random.integers(len(names))}")
            case 5:
                batches = iter(loader := resumed(loader, view, 3))
            case 6 | 7 if len(due) >= 3 and not loader.missed:
                loader.timeout = 0.01
                seen += (got := next(batches)["x"].tolist())
                assert got == due[:3] or loader.missed
    seen += values(drained(loader))
    assert len(seen) == len(set(seen))
    assert len({*buffer[:]["x"].tolist()} - {*seen}) <= loader.missed * bool(capacity)


def test_a_visit_to_rows_that_it_never_saw_does_not_make_it_forget_others(new):
    buffer = new()
    for x, name in enumerate(["start", "unseen", "delivered"]):
        buffer.add(x=x)
        buffer.checkpoint(name)
        buffer.restore("start")
    buffer.restore("delivered")
    loader = buffer.loader(1, follow=True)
    assert values(drained(loader)) == [0, 2]
    for name, wanted in [("unseen", [1]), ("delivered", []), ("unseen", [])]:
        buffer.restore(name)
        assert values(drained(loader)) == wanted


def test_rows_from_before_its_start_come_once_when_they_are_restored(new):
    buffer = new(capacity=3)
    buffer.extend(x=[0, 1])
    buffer.checkpoint("first")
    buffer.pop()
    buffer.add(x=2)
    buffer.checkpoint("second")
    buffer.extend(x=[3, 4])
    loader = buffer.loader(1, follow=True)
    assert values(drained(loader)) == [2, 3, 4]
    for name, wanted in [("second", [0]), ("first", [1])]:
        buffer.restore(name)
        assert values(drained(loader)) == wanted


def test_rows_that_take_the_place_of_lost_ones_are_new(tmp_path):
    with ReplayBuffer(tmp_path / "store") as buffer:
        buffer.extend(x=range(5))
        buffer.commit()
        shutil.copytree(buffer.path, tmp_path / "behind")
        buffer.extend(x=range(5, 10))
        loader = buffer.loader(5, follow=True, steps=2)
        assert values(loader) == list(range(10))
    for claim in (tmp_path / "behind").glob("*claim*"):
        claim.unlink()
    with ReplayBuffer(tmp_path / "behind") as behind:
        behind.extend(x=range(100, 108))
        assert values(drained(resumed(loader, behind, 5))) == list(range(100, 108))


@pytest.mark.parametrize("options", WAYS, ids=str)
def test_a_mix_takes_turns_and_outlives_its_stores(new, options):
    a, b, c = stores = [new(output="torch") for _ in range(3)]
    for store, start, count in zip(stores, (100, 200, 300), (9, 3, 2), strict=True):
        store.extend(x=range(start, start + count))
    loader = mix([a, b]).loader(3, follow=True, **options)
    assert values(islice(loader, 1)) == [100, 200, 101]
    assert values(islice(resumed(loader, mix([a, b]), 3), 2)) == [201, 102, 202, 103, 104, 105]
    changed = resumed(loader, mix([c, a]), 4)
    assert sorted(values(drained(changed))) == [*range(102, 109), 300, 301]
    assert values(drained(resumed(changed, mix([a, b, c]), 4))) == [201, 202]
    assert values(drained(resumed(loader, mix([c]), 4))) == [300, 301]


def test_the_state_stays_small(new):
    buffer = new()
    buffer.extend(rows(0, 200_000))
    for view in (buffer, buffer.sequences(4, keys="pixel")):
        loader = view.loader(20_000, follow=True, steps=5)
        assert len(ids_of(loader)) == 100_000
        assert len(json.dumps(loader.state_dict())) < 1500


def test_what_cannot_be_followed_is_refused(buffer, new):
    for view in (buffer.prioritized(), mix([buffer, buffer], [1, 2])):
        with pytest.raises(ValueError, match="follow=True gives each item once"):
            view.loader(4, follow=True, steps=3)
    loader = buffer.loader(4, follow=True)
    with pytest.raises(TypeError, match="steps="):
        len(loader)
    with pytest.raises(ValueError, match="another store"):
        resumed(loader, new(), 4)
    with pytest.raises(ValueError, match="view='steps'"):
        resumed(loader, buffer.episodes(), 4)
    with pytest.raises(ValueError, match="follow=False"):
        resumed(buffer.loader(4), buffer, 4)
    with pytest.raises(ValueError, match="follow=True"):
        buffer.loader(4).load_state_dict(loader.state_dict())


def test_a_queue_waits_for_the_first_label_of_a_live_actor(new):
    actor = new()
    loader = ReplayBuffer(actor.path, mode="r").steps(keys="task").loader(1, follow=True)
    actor.add(x=0)
    (labelling := threading.Timer(0.2, lambda: actor.label([0], task="lift"))).start()
    assert next(iter(loader))["task"] == ["lift"]
    labelling.join()
