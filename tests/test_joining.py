"""Copies keep what episodes and rows mean, and join only stores that mean the same."""

import numpy as np
import pytest

from diskreplay import SchemaError, export_dataset, import_dataset, merge, split
from diskreplay.storage.layout import FIRST
from diskreplay.store import snapshot

COPIES = ["merge", "split", "extend"]


def table(buffer, *names):
    return list(zip(*(buffer.episode_table()[name].tolist() for name in names), strict=True))


@pytest.fixture
def copied(new, tmp_path_factory):
    """Copies a view in one of three ways, and gives columns of its episodes by their first `x`."""

    def copy(how, view, *names):
        folder = tmp_path_factory.mktemp("copy")
        if how == "extend":
            (stores := [new()])[0].extend(view)
        else:
            paths = [folder / "a", folder / "b"]
            stores = [merge(view, paths[0])] if how == "merge" else split(view, *paths)
        found = {}
        for store in stores:
            with store:
                firsts = store.read(store.episode_table()["id"])["x"].tolist()
                found |= dict(zip(firsts, table(store, *names), strict=True))
        return found

    return copy


@pytest.fixture
def takes(new):
    """Partly evicted, terminated, cut, interrupted and open, the last two taking turns."""
    buffer = new(14)
    buffer.extend(x=np.arange(9), done=np.isin(np.arange(9), [2, 6]))
    buffer.end_episode()
    buffer.extend(x=np.arange(9, 15), done=np.zeros(6, bool), stream=[0, 1] * 3)
    buffer.store.interrupt([0])
    return buffer


@pytest.mark.parametrize("how", COPIES)
@pytest.mark.parametrize("through", [lambda b: b, lambda b: b.map(dict)], ids=["plain", "map"])
def test_an_episode_is_as_complete_in_a_copy_and_in_its_copy(new, takes, copied, how, through):
    wanted = {
        1: (2, "terminated", False),
        3: (4, "terminated", True),
        7: (2, "cut", True),
        9: (3, "interrupted", False),
        10: (3, "interrupted", False),
    }
    (again := new()).extend(takes)
    for source in (takes, again):
        assert copied(how, through(source), "length", "ending", "complete") == wanted


@pytest.mark.parametrize("how", COPIES)
def test_a_part_of_an_episode_is_incomplete(takes, copied, how):
    view = takes.where(rows=[3, 4, 6, 7, 8])
    wanted = {3: ("interrupted", False), 6: ("terminated", False), 7: ("cut", True)}
    assert copied(how, view, "ending", "complete") == wanted


def test_a_copy_interrupts_the_open_episodes_of_its_streams_unless_it_is_refused(new):
    source, target = new(), new()
    source.extend(x=[1, 300], done=[False, True])
    target.extend(x=np.uint8([0, 0]), done=[False, False], stream=[0, 1])
    with pytest.raises(SchemaError, match="300"):
        target.extend(source)
    assert table(target, "ending") == [("open",), ("open",)]
    target.extend(source.where(rows=[0]))
    assert table(target, "length", "ending") == [
        (1, "interrupted"),
        (1, "open"),
        (1, "interrupted"),
    ]


@pytest.mark.parametrize(
    ("obs", "wanted"), [(2, [(3, "terminated", True)]), (7, [(2, "interrupted", False)])]
)
def test_a_copied_open_episode_goes_on_only_from_its_next_obs(new, obs, wanted):
    source, target = new(), new()
    source.extend(obs=[0, 1], next_obs=[1, 2], done=[False, False])
    target.extend(source)
    target.add(obs=obs, next_obs=9, done=True)
    assert table(target, "length", "ending", "complete")[:1] == wanted


def in_place(batch):
    batch["done"][np.isin(batch["x"], [1, 4, 11])] = True
    return batch


@pytest.mark.parametrize("how", COPIES)
@pytest.mark.parametrize(
    "function",
    [
        in_place,
        lambda b: b | {"terminated": b["done"] | np.isin(b["x"], [1, 4, 11])},
        lambda b: {"x": b["x"], "dones": b["done"] | np.isin(b["x"], [1, 4, 11])},
    ],
)
def test_an_end_flag_from_a_map_splits_an_episode_and_its_labels(takes, copied, how, function):
    takes.label([1, 3, 9], task=["a", "b", "c"])
    assert copied(how, takes.map(function), "length", "task", "complete") == {
        1: (1, "a", False),
        2: (1, "a", True),
        3: (2, "b", True),
        5: (2, "b", True),
        7: (2, "", True),
        9: (2, "c", True),
        13: (1, "c", False),
        10: (3, "", False),
    }


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_export_splits_where_a_map_ends_an_episode(new, tmp_path):
    source = new()
    source.extend(obs=np.arange(6), action=np.ones((6, 2)), done=np.arange(6) == 5)
    source.label(0, task="lift")
    view = source.map(lambda b: b | {"done": b["obs"] % 3 == 2})
    export_dataset(view, tmp_path / "out.parquet", format="parquet")
    with import_dataset(tmp_path / "out.parquet", tmp_path / "back") as back:
        assert table(back, "length", "task") == [(3, "lift")] * 2


def test_end_flags_that_depend_on_the_batch_are_refused(takes, tmp_path):
    random = np.random.default_rng(0)
    with pytest.raises(SchemaError, match="same end flags"):
        merge(takes.map(lambda b: b | {"done": random.random(len(b.ids)) < 0.5}), tmp_path / "new")


def test_a_label_that_an_episode_lacks_is_not_set_in_a_copy(takes, tmp_path):
    takes.label([3, 7], success=[False, True])
    with merge(takes, tmp_path / "new") as copy:
        label = copy.store.latest().table.log.newest().labels["success"]
        assert [column.tolist() for column in label.columns()] == [[2, 6], [False, True]]


@pytest.fixture
def robot(new):
    def make(**attrs):
        buffer = new()
        buffer.extend(action=[[0.0, 0.0], [1.0, 2.0]], obs=np.ones((2, 2)), done=[False, True])
        buffer.attrs.update(attrs)
        return buffer

    return make


ARM, SWAPPED = {"action": ["elbow", "gripper"]}, {"action": ["gripper", "elbow"]}


@pytest.mark.parametrize(("key", "one", "two"), [("fps", 30, 10), ("names", ARM, SWAPPED)])
def test_stores_that_mean_different_things_are_not_joined(new, robot, tmp_path, key, one, two):
    silent, first, second, target = robot(), robot(**{key: one}), robot(**{key: two}), new()
    with pytest.raises(SchemaError, match=f"{key}.*attrs="):
        merge([silent, first, second], tmp_path / "new", attrs={"note": "both"})
    target.extend(first)
    target.extend(silent)
    with pytest.raises(SchemaError, match=key):
        target.extend(second)
    assert len(target) == 4 and target.attrs == {key: one}
    for n, (sources, attrs, wanted) in enumerate(
        [
            ([silent, first], None, {key: one}),
            ([first, second], {key: two}, {key: two}),
            ([first, second], {key: None}, {}),
        ]
    ):
        with merge(sources, tmp_path / f"new{n}", attrs=attrs) as merged:
            assert len(merged) == 4 and merged.attrs == wanted


def test_numbered_annotations_need_the_same_tasks(new, tmp_path):
    stores = [new(), new()]
    for store, task in zip(stores, ["lift", "drop"], strict=True):
        store.add(annotation={"task": 0})
        store.attrs["source"] = {"metadata": {"tasks": [task]}}
    with pytest.raises(SchemaError, match="list of tasks"):
        merge(stores, tmp_path / "new")


def test_a_map_keeps_only_the_names_that_still_hold(robot, tmp_path):
    def swap(batch):
        batch["action"][:] = batch["action"][:, ::-1].copy()
        return batch

    source = robot(fps=30, names=SWAPPED | {"obs": ["x", "y"]})
    for n, (views, names) in enumerate(
        [
            ([source.map(swap)], {"obs": ["x", "y"]}),
            ([source.map(swap), robot(fps=30.0, names=ARM)], {"obs": ["x", "y"]} | ARM),
            ([source.map(lambda b: {"move": b["action"]})], {"move": SWAPPED["action"]}),
            ([source.steps(keys=["action"])], SWAPPED),
        ]
    ):
        with merge(views, tmp_path / f"new{n}") as merged:
            assert merged.attrs == {"fps": 30, "names": names}


@pytest.mark.parametrize("seed", range(8))
def test_copies_agree_with_a_list_of_the_rows(new, copied, monkeypatch, seed):
    monkeypatch.setattr(snapshot, "_PIECE_BYTES", 60)  # So that episodes span pieces.
    random, source = np.random.default_rng(seed), new(50)
    for x in range(70):
        source.add(x=x, done=random.random() < 0.1, stream=(stream := int(random.integers(3))))
        if random.random() < 0.2:
            source.label(x, tag=x)
        if random.random() < 0.1:
            (source.end_episode if x % 2 else lambda s: source.store.interrupt([s]))(stream)
    kept, flagged = random.random(70) < 0.85, random.random(70) < 0.15
    wanted = {}
    for episode, (ending, tag) in zip(
        source.episodes(), table(source, "ending", "tag"), strict=True
    ):
        xs, part = episode["x"].tolist(), []
        has_start = bool(source.store.latest().table.header(xs[0])["flags"] & FIRST)
        for x, following in zip(xs, [*xs[1:], None], strict=True):
            part += [x] * int(kept[x])
            has_end = flagged[x] or (following is None and ending not in ("open", "interrupted"))
            if part and (has_end or following is None or not kept[following]):
                wanted[part[0]] = len(part), bool(has_start and has_end), tag
                part = []
            if not part:
                has_start = kept[x] and flagged[x]
    view = source.where(rows=lambda rows: kept[rows["x"]])
    view = view.map(lambda b: b | {"done": b["done"] | flagged[b["x"]]})
    for how in COPIES:
        np.testing.assert_equal(copied(how, view, "length", "complete", "tag"), wanted)
