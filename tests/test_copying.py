"""New stores from chosen episodes, and statistics of a field."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch_geometric.data import Data

from diskreplay import (
    CorruptStoreError,
    DatasetError,
    Field,
    NotEnoughDataError,
    ReplayBuffer,
    SchemaError,
    export_dataset,
    inspection,
    mean_std,
    merge,
    mix,
    split,
)
from tests.helpers import folder_bytes, run_warm

EPISODES = [[0, 2], [1, 3, 5], [4, 6, 8, 10], [7], [9, 11]]
"""Terminated, cut, truncated, cut and open, on two streams that take turns."""


def fill(path, offset=0):
    with ReplayBuffer(path, roles={"reward": "pay"}) as buffer:
        buffer.attrs["offset"] = offset
        for id in range(12):
            ends = {"terminated": id == 2, "truncated": id == 10}
            buffer.add(obs=id + offset, pay=float(id), stream=id % 2, **ends)
            if id in (5, 7):
                buffer.end_episode(1)
    return path


def episodes_of(buffer):
    with buffer:
        return [episode["obs"].tolist() for episode in buffer.episodes()]


def test_merge_keeps_every_episode_apart(tmp_path):
    ReplayBuffer(tmp_path / "empty").close()
    sources = [tmp_path / "empty", fill(tmp_path / "a"), fill(tmp_path / "b", 100)]
    merged = merge(sources, tmp_path / "new", output="numpy")
    assert merged.attrs["offset"] == 0
    assert merged.transitions(n_step=2, gamma=1)[0]["pay"] == 2
    merged.add(obs=500, pay=0.0, terminated=False, truncated=False)
    shifted = [[obs + 100 for obs in episode] for episode in EPISODES]
    assert episodes_of(merged) == [*EPISODES, *shifted, [500]]


@pytest.mark.parametrize(
    ("options", "positions"),
    [
        ({"min_return": 9}, [1, 2, 4]),
        ({"min_return": 7, "max_return": 9}, [1, 3]),
        ({"min_length": 2, "max_length": 3}, [0, 1, 4]),
        ({"complete": True}, [0, 1, 2, 3]),
    ],
)
def test_filters(tmp_path, options, positions):
    merged = merge(fill(tmp_path / "a"), tmp_path / "new", output="numpy", **options)
    assert episodes_of(merged) == [EPISODES[position] for position in positions]


def test_each_source_may_choose_its_episodes_by_id(tmp_path):
    a, b = ReplayBuffer(fill(tmp_path / "a")), ReplayBuffer(fill(tmp_path / "b", 100))
    sources = [a.where(episodes=a.episode_table()["id"][4:]), b.where(episodes=[0])]
    merged = merge(sources, tmp_path / "new", output="numpy")
    assert episodes_of(merged) == [[9, 11], [100, 102]]


def test_returns_of_episodes_longer_than_a_slab(tmp_path):
    with ReplayBuffer(tmp_path / "a") as buffer:
        rows = np.arange(700_000)
        buffer.extend(reward=np.ones(len(rows)), done=np.isin(rows, [9, 500_009]))
        with merge(buffer, tmp_path / "new", min_return=500_000, max_return=500_000) as merged:
            assert (len(merged), len(merged.episodes())) == (500_000, 1)


def test_every_kind_of_value_is_copied_and_frames_shrink(tmp_path):
    def row(n):
        frame = np.full((256, 256), n, np.uint8)
        obs = (frame, {"say": "a" * n})
        return {"obs": obs, "points": np.ones((n, 2)), "info": {f"key{n}": n}, "n": n}

    with ReplayBuffer(tmp_path / "a", 100, fields={"points": Field(shape=(None, 2))}) as buffer:
        for n in range(1, 121):
            buffer.add(row(n))
            if n % 7 == 0:
                buffer.end_episode()
        merge(buffer, tmp_path / "plain").close()
        with merge(buffer, tmp_path / "new", compress=True, output="numpy") as merged:
            assert (merged.capacity, len(merged.episodes())) == (None, len(buffer.episodes()))
            for position in range(100):
                copied = {k: v for k, v in merged[position].items() if k != "_lengths"}
                np.testing.assert_equal(copied, row(position + 21))
            assert merged.schema["obs/0"].compress
            assert not merged.schema["n"].compress
    assert folder_bytes(tmp_path / "new") < folder_bytes(tmp_path / "plain")


def test_graphs_are_copied(tmp_path):
    with ReplayBuffer(tmp_path / "a") as buffer:
        for n in range(2, 6):
            graph = Data(x=torch.full((n, 1), n), edge_index=torch.tensor([[0], [n - 1]]))
            buffer.add(obs=graph, done=n == 3)
    with merge(ReplayBuffer(tmp_path / "a").where(episodes=[2]), tmp_path / "new") as merged:
        assert merged[:]["obs"].edge_index.tolist() == [[0, 4], [3, 8]]


def test_refusals_leave_nothing_behind(tmp_path):
    source = fill(tmp_path / "a")
    with ReplayBuffer(tmp_path / "b", roles={"reward": "pay"}) as other:
        other.add(obs=0.5, pay=0.0, terminated=False, truncated=False)
    with pytest.raises(SchemaError, match=r"'obs' is int64 in .*a, but float64 in .*b"):
        merge([source, tmp_path / "b"], tmp_path / "new")
    with pytest.raises(NotEnoughDataError, match="none of the 5 episodes"):
        merge(source, tmp_path / "new", min_return=99)
    with pytest.raises(FileExistsError):
        split(source, tmp_path / "new", tmp_path / "b")
    with pytest.raises(NotEnoughDataError, match="two episodes"):
        split(tmp_path / "b", tmp_path / "new", tmp_path / "other")
    with pytest.raises(DatasetError, match="separate paths"):
        split(source, tmp_path / "new", tmp_path / "new")
    with pytest.raises(DatasetError, match="fraction"):
        split(source, tmp_path / "new", tmp_path / "other", fraction=10)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_split_gives_each_episode_to_one_side_as_the_seed_says(tmp_path):
    source = fill(tmp_path / "a")
    held_out = []
    for n, (seed, fraction, count) in enumerate(
        [(0, 0.4, 2), (0, 0.4, 2), (1, 0.4, 2), (0, 0.01, 1)]
    ):
        paths = tmp_path / f"train{n}", tmp_path / f"validation{n}"
        train, validation = map(episodes_of, split(source, *paths, fraction=fraction, seed=seed))
        assert sorted(train + validation) == EPISODES
        assert len(validation) == count
        held_out.append(validation)
    assert held_out[0] == held_out[1] != held_out[2]


def test_mean_std_keeps_its_precision_over_slabs(tmp_path):
    rng = np.random.default_rng(0)
    values = 1e9 + rng.normal(size=(5000, 2, 300)) + np.arange(5000)[:, None, None] / 1000
    pixels = rng.integers(0, 256, 5000, np.uint8)
    with ReplayBuffer(tmp_path / "a", capacity=4500) as buffer:
        buffer.extend(obs={"x": values, "pixel": pixels}, text=["a"] * 5000)
        for key, kept in (("obs/x", values[500:]), ("obs/pixel", pixels[500:])):
            mean, std = mean_std(buffer, key)
            assert mean.shape == std.shape == kept.shape[1:] and mean.dtype == std.dtype == "f8"
            assert_allclose(mean, kept.mean(axis=0), rtol=1e-13)
            assert_allclose(std, kept.std(axis=0), rtol=1e-5)
        with pytest.raises(SchemaError, match=r"the fields are .*'obs/x'"):
            mean_std(buffer, "obs")
        with pytest.raises(SchemaError, match="not real numbers"):
            mean_std(buffer, "text")


def test_the_offline_example_runs():
    printed = run_warm("-m", "tools.examples.offline_td3bc", "--steps", 20, "--episodes", 2)
    assert "mean return of the policy: -" in printed


COPIES = {
    "merge": lambda source, path: merge(source, path),
    "mapped": lambda source, path: merge(ReplayBuffer(source, mode="r").map(dict), path),
    "split": lambda source, path: split(source, path, path.with_name("other"), fraction=0.5),
    "extend": lambda source, path: ReplayBuffer(path).extend(ReplayBuffer(source, mode="r")),
    "mean_std": lambda source, path: mean_std(source, "obs"),
    "stats": lambda source, path: ReplayBuffer(source, mode="r").stats("obs"),
    "inspection": lambda source, path: inspection.stats(source),
} | {
    format: lambda source, path, format=format: export_dataset(source, path, format=format)
    for format in ("d4rl", "minari", "npz")
}


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("marker", [np.float64(7.25), np.float32(1234.5)], ids=["heap", "record"])
def test_a_flipped_bit_is_never_passed_on(tmp_path, copy, marker):
    with ReplayBuffer(tmp_path / "a") as buffer:
        obs, action = np.arange(11)[:, None] + np.full(3, 0.25), np.arange(10, dtype="f4") + 1230.5
        done = np.arange(10) % 5 == 4
        buffer.extend(obs=obs[:-1], next_obs=obs[1:], action=action, reward=np.ones(10), done=done)
    (chunk,) = (tmp_path / "a").glob("*.h5")
    data = bytearray(chunk.read_bytes())
    data[data.index(marker.tobytes())] ^= 1
    chunk.write_bytes(data)
    with pytest.raises(CorruptStoreError, match=f"{chunk.name} has damaged rows"):
        COPIES[copy](tmp_path / "a", tmp_path / "new")
    assert copy == "extend" or not (tmp_path / "new").exists()


def test_a_copy_is_of_the_rows_as_they_were_when_it_began(new, tmp_path):
    buffer, done = new(), np.arange(10) == 9
    buffer.extend(reward=np.zeros(10), done=done)
    buffer.checkpoint("early")
    buffer.extend(reward=np.full(10, 100.0), done=done)

    def sources():
        yield buffer
        buffer.restore("early")
        buffer.extend(reward=np.zeros(10), done=done)

    with merge(sources(), tmp_path / "new", min_return=1000) as merged:
        assert merged.episode_table()["return"].tolist() == [1000]
    assert buffer.episode_table()["return"].tolist() == [0, 0]


def test_rows_that_are_left_out_cut_their_episode(new, tmp_path):
    source = ReplayBuffer(fill(tmp_path / "a"), mode="r", output="numpy")
    view = source.where(rows=lambda rows: ~np.isin(rows["obs"], [3, 6, 9]))
    runs = [[0, 2], [1], [4], [5], [7], [8, 10], [11]]
    assert episodes_of(merge(view, tmp_path / "new")) == runs
    assert episodes_of(merge(view, tmp_path / "whole", complete=True)) == [[0, 2], [7]]
    assert episodes_of(merge(view, tmp_path / "best", min_return=11)) == [[8, 10], [11]]
    sides = split(view, tmp_path / "one", tmp_path / "two")
    assert sorted(episodes_of(sides[0]) + episodes_of(sides[1])) == runs
    out = new()
    assert len(out.extend(view)) == 9 and out.episode_table()["stream"].tolist() == [
        0,
        1,
        0,
        1,
        1,
        0,
        1,
    ]
    assert episodes_of(out) == runs
    with pytest.warns(UserWarning, match="marked truncated"):
        export_dataset(view.map(lambda b: b | {"obs": -b["obs"]}), tmp_path / "x.npz", format="npz")
    file = np.load(tmp_path / "x.npz")
    assert (-file["observations"]).tolist() == [obs for run in runs for obs in run]
    assert (file["terminals"] | file["timeouts"]).sum() == len(runs)
    assert mean_std(view.where(newest=2).map(lambda b: {"y": 2 * b["obs"]}), "y") == (21, 1)
    assert episodes_of(merge(mix([source.where(episodes=[7])] * 2), tmp_path / "twice")) == [
        [7],
        [7],
    ]


@pytest.mark.parametrize("output", ["torch", "numpy"])
def test_fields_are_renamed_resized_dropped_and_declared_into_a_new_store(new, tmp_path, output):
    fields = {"image": Field(compress=True), "points": Field("int64", (None,))}
    source = new(output=output, fields=fields, roles={"reward": "pay"})
    for n in range(1, 40):
        image, info = np.full((64, 64), n, np.uint8), {"n": n}
        source.add(image=image, points=[n] * (n % 4), info=info, pay=1.0, x=n / 4, done=n % 7 == 0)

    def rewrite(batch):
        assert isinstance(batch["x"], np.ndarray) == (output == "numpy")
        kept = {"lidar": batch["points"], "notes": batch["info"], "x": batch["x"]}
        return kept | {"image": batch["image"][:, ::2, ::2], "points": 2 * batch["points"]}

    with merge(source.map(rewrite), tmp_path / "new", fields={"x": Field("float16")}) as copy:
        assert copy.schema == {
            "lidar": Field("int64", (None,)),
            "notes": Field("json"),
            "x": Field("float16", ()),
            "image": Field("uint8", (32, 32), compress=True),
            "points": Field("int64", (None,)),
        }
        assert copy.episode_table()["length"].tolist() == [7] * 5 + [4]
        for n, row in enumerate(copy, 1):
            assert (row["lidar"].tolist(), row["notes"], row["x"]) == (
                [n] * (n % 4),
                {"n": n},
                n / 4,
            )
            assert row["points"].tolist() == [2 * n] * (n % 4) and (row["image"] == n).all()
    with merge(source.steps(keys=["pay", "done"]), tmp_path / "few") as copy:
        assert list(copy.schema) == ["pay", "done"] and copy.transitions(9, 1)[0]["pay"] == 7


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda b: b.transitions(), TypeError, "not a view of transitions"),
        (lambda b: b.steps(2), TypeError, "not a view of stacks"),
        (lambda b: b.map(lambda batch: batch["obs"]), SchemaError, "must give a mapping"),
        (lambda b: b.map(lambda batch: batch[:1]), SchemaError, "to leave rows out, use where"),
        (lambda b: b.map(lambda batch: batch[::-1]), SchemaError, "keep the rows in order"),
        (lambda b: b.map(lambda x: {f"n{len(x.ids)}": x["obs"]}), SchemaError, "same fields"),
    ],
)
def test_views_that_cannot_be_copied(tmp_path, make, error, message):
    with pytest.raises(error, match=message):
        merge(make(ReplayBuffer(fill(tmp_path / "a"), mode="r")), tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_the_padding_of_a_ragged_field_is_never_stored(new, tmp_path):
    source = new(fields={"p": Field("int64", (None,))})
    source.extend(p=[[1, 1, 1], [1], [1, 1]])
    with pytest.raises(SchemaError, match=r"set batch.lengths\['q'\]"):
        merge(source.map(lambda batch: {"q": batch["p"] + 1}), tmp_path / "new")

    def renamed(batch):
        batch.lengths["q"] = batch.lengths["p"]
        return {"q": batch["p"] + 1, "total": batch["p"].sum(1)}

    with merge(source.map(renamed), tmp_path / "new") as copy:
        assert [row["q"].tolist() for row in copy] == [[2, 2, 2], [2], [2, 2]]
        assert copy[:]["total"].tolist() == [3, 1, 2]


@pytest.fixture(params=["numpy", "torch"])
def pairs(new, request):
    """In every batch that a copy reads, both fields are padded to one width."""
    buffer = new(fields={name: Field("int64", (None,)) for name in "ab"}, output=request.param)
    buffer.extend(a=[[1, 2, 3], [4], [5, 6, 7]], b=[[11, 12, 13], [14, 15, 16], [17]])
    return buffer


def shortened(batch):
    batch.lengths["a"] = batch.lengths["a"].clip(0, 2)
    return batch


def shortened_in_place(batch):
    batch.lengths["a"] -= 1
    return batch


def padded_anew(batch):
    batch.lengths["a"] = batch.lengths["a"].tolist()
    return {"a": np.tile(np.arange(9), (len(batch.ids), 1))}


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda batch: {"a": batch["b"], "b": batch["a"]}, [[11, 12, 13], [14, 15, 16], [17]]),
        (shortened, [[1, 2], [4], [5, 6]]),
        (shortened_in_place, [[1, 2], [], [5, 6]]),
        (padded_anew, [[0, 1, 2], [0], [0, 1, 2]]),
        (lambda batch: {"a": batch["a"][:, 1:]}, [[2, 3], [], [6, 7]]),
        (lambda batch: {"a": batch["b"] + 1}, [[12, 13, 14], [15, 16, 17], [18]]),
        (lambda batch: {"a": batch["a"][:, 1:, None]}, [[[2], [3]], [], [[6], [7]]]),
        (lambda batch: {"a": batch["a"][:, -1]}, [3, 4, 7]),
        (lambda batch: {"a": (1.0 * batch["a"]).mean(1)}, [2, 4, 6]),
        (lambda batch: {"a": batch["a"].sum(1) / batch.lengths["a"]}, [2, 4, 6]),
    ],
)
def test_a_mapped_ragged_field_is_cut_to_its_own_lengths(pairs, tmp_path, function, expected):
    with merge(pairs.map(function), tmp_path / "copy") as copy:
        assert [copy[row]["a"].tolist() for row in range(3)] == expected


def test_a_copy_has_what_its_map_gives_each_row_alone(new, tmp_path):
    source = new(fields={"grid": Field("int64", (None, 2, None))})
    for n in range(40):
        grid, graph = np.full((1 + n % 3, 2, 1 + n % 2), n), Data(x=torch.full((1 + n % 4, 1), n))
        source.add(grid=grid, graph=graph, text=str(n), info={"n": n}, done=n % 7 == 6)

    def rewrite(batch):
        batch.lengths["digits"] = [len(text) for text in batch["text"]]
        digits = np.array([list(map(int, text.ljust(4, "9"))) for text in batch["text"]])
        return batch | {"least": batch["grid"].min((1, 2, 3)), "digits": digits}

    with merge(source.map(rewrite), tmp_path / "copy") as copy:
        assert copy.episode_table()["length"].tolist() == [7] * 5 + [5]
        for n, row in enumerate(copy):
            assert row["grid"].tolist() == source[n]["grid"].tolist()
            assert (row["least"], row["text"], row["info"]) == (n, str(n), {"n": n})
            assert row["digits"].tolist() == list(map(int, str(n)))
            assert row["graph"].x.tolist() == [[n]] * (1 + n % 4)


def test_a_map_may_join_rows_that_it_reads_from_another_store(new, tmp_path):
    source, other = new(), new()
    source.extend(x=[1, 2])
    other.extend(y=[0, 10, 20])
    with merge(source.map(lambda b: other.read(b.ids + 1) | b), tmp_path / "copy") as copy:
        assert [(row["x"], row["y"]) for row in copy] == [(1, 10), (2, 20)]


def test_the_maps_of_a_mix_see_its_sources_and_ids_in_a_copy(new, tmp_path):
    first, second = new(), new(output="torch")
    first.extend(x=[1, 2])
    second.extend(x=[3])

    def tagged(name):
        return lambda batch: batch | {name: batch.source, f"{name}_id": batch.ids}

    inner = mix([second, first.map(dict)]).map(tagged("inner"))
    view = mix([inner, inner]).map(tagged("outer"))
    with merge(view, tmp_path / "copy") as copy:
        assert copy[:]["outer"].tolist() == [0, 1, 1, 2, 3, 3]
        for name, values in view[:].items():
            assert copy[:][name].tolist() == values.tolist()
