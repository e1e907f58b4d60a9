"""What goes in comes out, or is refused by name."""

import collections
import contextlib

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch

from diskreplay import Field, ReplayBuffer, SchemaError
from diskreplay.fields import inference, schema
from diskreplay.fields.field import DTYPES
from diskreplay.fields.tree import flatten
from diskreplay.gym import Record, RecordVector
from tests.helpers import folder_bytes


@pytest.mark.parametrize("name", DTYPES)
@pytest.mark.parametrize("shape", [(), (0,), (3,), (20, 30)])
def test_tensors_keep_their_dtype_and_shape(new, name, shape):
    values = (torch.rand((3, *shape)) * 100).to(getattr(torch, name))
    buffer = new(output="torch")
    buffer.add(x=values[0])
    buffer.extend(x=values[1:])
    assert buffer[:]["x"].dtype == values.dtype
    assert buffer[:]["x"].tolist() == values.tolist()
    assert buffer[2]["x"].tolist() == values[2].tolist()


@pytest.mark.parametrize("many", [False, True])
def test_python_numbers(new, many):
    buffer, row = new(), {"b": True, "i": 1, "f": 0.1, "reward": 123456789, "v": [1, 2.5]}
    buffer.extend({name: [value] for name, value in row.items()}) if many else buffer.add(row)
    dtypes = [str(field.dtype) for field in buffer.schema.values()]
    assert dtypes == ["bool", "int64", "float64", "float32", "float64"]


def test_inputs_are_copied_and_detached_whatever_their_layout(new):
    buffer, base = new(), np.arange(600.0).reshape(20, 30)
    learned = torch.ones(2, requires_grad=True) * 2
    for view in (base.T, base.T.astype(">f8"), base.reshape(30, 20)[::-1]):
        expected = view.copy()
        buffer.add(x=view, h=learned, agents=[learned, learned])
        base += 1
        assert (buffer[-1]["x"] == expected).all()
    assert buffer[0]["agents"].tolist() == [[2, 2], [2, 2]]


def test_a_batch_owns_its_memory(new):
    buffer = new()
    buffer.add(x=np.zeros(500))
    first = buffer[:]["x"]
    first += 1
    assert not buffer[:]["x"].any() and first.all()


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("int64", 0.7),
        ("int64", float("nan")),
        ("int64", 2.0**63),
        ("int64", 1 << 63),
        ("int64", 1 << 70),
        ("uint8", 300),
        ("uint8", -1),
        ("uint64", np.int64(-1)),
        ("int8", np.uint8(200)),
        ("bool", 2),
        ("float32", 1e39),
        ("float16", np.float32(1e5)),
        ("bfloat16", 1e39),
        ("float32", (1 << 24) + 1),
        ("float64", (1 << 53) + 1),
        ("float64", 1j),
        ("float64", "1"),
        ("float64", None),
        ("float64", np.ma.masked),
    ],
)
def test_a_cast_that_changes_a_value_is_refused(new, dtype, value):
    buffer = new(fields={"action": Field(dtype), "pair": Field(dtype)})
    buffer.add(action=0, pair=[0, 0])
    for write, name in [
        (lambda: buffer.add(action=value, pair=[0, 0]), "action"),
        (lambda: buffer.extend(action=[0.0, value], pair=[[0, 0]] * 2), "action"),
        (lambda: buffer.add(action=0, pair=[value, value]), "pair"),
    ]:
        with pytest.raises(SchemaError, match=name):
            write()
    assert len(buffer) == 1


@pytest.mark.parametrize(
    ("dtype", "value", "stored"),
    [
        ("float32", 0.1, np.float32(0.1)),
        ("float32", float("-inf"), float("-inf")),
        ("int64", 3.0, 3),
        ("uint8", 255, 255),
        ("bool", 1.0, True),
        ("float16", torch.tensor(1.5, dtype=torch.bfloat16), 1.5),
        ("uint64", (1 << 64) - 1, (1 << 64) - 1),
    ],
)
def test_a_harmless_cast_is_made(new, dtype, value, stored):
    buffer = new(fields={"x": Field(dtype)})
    buffer.add(x=value)
    buffer.extend(x=[value])
    assert buffer[:]["x"].tolist() == [stored, stored]


def test_large_integers_in_a_list_are_not_rounded(new):
    hashes = [(1 << 63) + 1, 5]
    buffer = new(fields={"pair": Field("uint64")})
    buffer.extend(hash=hashes, pair=[hashes] * 2)
    buffer.add(hash=0, pair=hashes)
    assert buffer[:]["hash"].tolist() == [*hashes, 0]
    assert buffer[:]["pair"].tolist() == [hashes] * 3
    for pair in ([(1 << 53) + 1, 1.0], [(1 << 63) + 1, -1]):
        with pytest.raises(SchemaError, match="'pair'"):
            new().add(pair=pair)
    floats = new()
    floats.add(pair=[1e18, 1])
    assert floats[0]["pair"].tolist() == [1e18, 1]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"obs": {"a": [1, 2]}}, "'reward' is missing"),
        ({"obs": {"a": [1, 2], "b": 1}, "reward": 0}, "'obs/b' is not in this store"),
        ({"obs": {"a": [1]}, "reward": 0}, r"'obs/a' holds shape \(2,\), got \(1,\)"),
        ({"obs": {"a": 1}, "reward": 0}, r"'obs/a' holds shape \(2,\), got \(\)"),
        ({"obs": [1, 2], "reward": 0}, "'obs' is a dict"),
        ({"obs": {"a": [1, 2]}, "reward": 0, "hidden": 1}, "'hidden' is not in this store"),
    ],
)
def test_the_first_row_fixes_the_fields(new, row, message):
    buffer = new()
    buffer.add(obs={"a": [1, 2]}, reward=0, hidden=None)
    buffer.add(obs={"a": [3, 4]}, reward=0)
    buffer.add(obs={"a": [5, 6]}, reward=0, hidden=None)
    with pytest.raises(SchemaError, match=message):
        buffer.add(row)
    assert buffer[:]["obs"]["a"].tolist() == [[1, 2], [3, 4], [5, 6]]


def test_nesting_reads_back_as_it_was_added(new):
    State = collections.namedtuple("State", "h c")
    buffer = new()
    buffer.add(obs=(1, {"b": (2, None, "x")}), by={0: 3, "log/a": 4}, rnn=State(5, 6), none={})
    buffer.extend(
        obs=([7], {"b": ([8], None, ["y"])}),
        by=[{0: 9, "log/a": 10}],
        rnn=State([11], [12]),
        none={},
    )
    assert list(buffer.schema) == [
        "obs/0",
        "obs/1/b/0",
        "obs/1/b/2",
        "by/0",
        "by/log/a",
        "rnn/h",
        "rnn/c",
    ]
    assert ReplayBuffer(buffer.path, mode="r", output="numpy")[1] == {
        "obs": (7, {"b": (8, None, "y")}),
        "by": {0: 9, "log/a": 10},
        "rnn": {"h": 11, "c": 12},
        "none": {},
    }
    assert buffer.steps(keys=["obs/1/b/0", "rnn/c"])[0] == {
        "obs": {1: {"b": {0: 2}}},
        "rnn": {"c": 6},
    }


@pytest.mark.parametrize("compress", [False, True])
def test_strings_and_json(new, compress):
    buffer = new(fields={"text": Field(compress=compress), "info": Field(compress=compress)})
    texts = ["", "naïve 🎮\0\udc80", "long " * 999]
    infos = [{}, {"x": np.float32(1), "t": torch.ones(2)}, None]
    buffer.add(text=texts[0], info=infos[0])
    buffer.extend(text=texts[1:], info=infos[1:])
    buffer.extend(
        text=np.array(["a", "b"]), info={"lives": np.array([3, 2]), "more": {"y": [1, 2]}}
    )
    assert buffer[:]["text"] == [*texts, "a", "b"]
    assert buffer[:]["info"][:3] == [{}, {"x": 1.0, "t": [1.0, 1.0]}, None]
    assert buffer[-1]["info"] == {"lives": 2, "more": {"y": 2}}
    with pytest.raises(SchemaError, match=r"'info'.*set"):
        buffer.add(text="", info={"x": {1}})
    with pytest.raises(SchemaError, match="'text' holds strings"):
        buffer.add(text=1, info={})


def test_info_is_nested_arrays_if_declared_so(new):
    buffer = new(fields={"info/lives": Field("uint8")})
    buffer.add(info={"lives": 3})
    assert buffer[:]["info"]["lives"].dtype == np.uint8


@pytest.mark.parametrize("compress", [False, True])
def test_ragged_arrays_are_padded_and_keep_their_lengths(new, compress):
    fields = {"obs": Field("float32", (None, 2), compress), "grid": Field(None, (None, None))}
    buffer, ones = new(fields=fields), np.ones((300, 2))
    buffer.add(obs=[], next_obs=ones, grid=np.ones((1, 2), int))
    buffer.extend(obs=[ones], next_obs=[[[5, 6]]], grid=[[[1], [2]]])
    batch = buffer[:]
    assert batch["next_obs"].shape == (2, 300, 2)
    assert batch["next_obs"][1, :2].tolist() == [[5, 6], [0, 0]]
    assert batch["grid"].tolist() == [[[1, 1], [0, 0]], [[1, 0], [2, 0]]]
    lengths = {name: sizes.tolist() for name, sizes in batch.lengths.items()}
    assert lengths == {"obs": [0, 300], "next_obs": [300, 1], "grid": [[1, 2], [2, 1]]}
    assert buffer[1]["next_obs"].tolist() == [[5, 6]]
    assert buffer.episodes()[0]["_lengths"]["obs"].tolist() == [0, 300]
    with pytest.raises(SchemaError, match=r"'obs' holds shape \(None, 2\)"):
        buffer.add(obs=np.ones((1, 3)), next_obs=ones, grid=[[1]])


def test_a_value_far_larger_than_a_chunk(new):
    buffer, large = new(fields={"x": Field(shape=(None,))}), np.arange(3_000_000)
    buffer.extend(x=[[1], large, [2]])
    assert (buffer[1]["x"] == large).all() and buffer[2]["x"].tolist() == [2]


def test_next_x_reads_back_exactly_even_where_it_is_not_the_next_x(new):
    buffer = new()
    buffer.extend(h=[0.0, 1.0, 5.0], next_h=[1.0, float("nan"), -0.0])
    assert buffer[:]["next_h"].tobytes() == np.array([1.0, float("nan"), -0.0]).tobytes()
    assert len(buffer.episodes()) == 1


@pytest.mark.parametrize(("kind", "dtype"), [(round, "f8"), (np.float32, "f4")])
def test_obs_and_next_obs_get_one_dtype_and_so_show_resets(new, kind, dtype):
    buffer, second = new(), 1 if kind is round else 1.1
    for obs, next_obs in [(0, second), (second, 2.1), (7, 8)]:
        buffer.add(obs=kind(obs), next_obs=float(next_obs))
    assert buffer.schema["obs"] == buffer.schema["next_obs"] == Field(dtype, ())
    assert buffer.episode_table()["length"].tolist() == [2, 1]


def test_next_obs_of_another_shape_is_refused_unless_both_are_declared(new):
    with pytest.raises(SchemaError, match="declare both"):
        new().add(obs=[0, 1], next_obs=2)
    buffer = new(fields={"obs": Field(), "next_obs": Field()})
    buffer.add(obs=[0, 1], next_obs=2)
    np.testing.assert_equal(buffer[0], {"obs": [0, 1], "next_obs": 2})
    with pytest.raises(SchemaError, match="differ in form"):
        buffer.steps(stack=2)


def nested(depth):
    value = 1
    for _ in range(depth):
        value = {"a": value}
    return value


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({}, "at least one field"),
        ({"x": object()}, "'x' takes numbers"),
        ({"x": b"bytes"}, "'x' takes numbers"),
        ({"x": [[1], [1, 2]]}, "shape=.None"),
        ({"x": np.datetime64("2020")}, "'x' takes numbers"),
        ({"x": {1.5: 1}}, "keys of 'x'"),
        ({"a/b": 1, "a": {"b": 1}}, "two fields"),
        ({"_mask": 1}, "taken"),
        ({"done": "yes"}, "ends episodes"),
        ({"terminated": [True] * 2, "truncated": [True] * 3}, "same agents"),
        (nested(5000), "nested more than 32"),
        ({"info": nested(101)}, "nested more than 100"),
        ({"info": nested(50_000)}, "nested more than 100"),
        ({f"f{index}": 1 for index in range(1001)}, "1000 arrays"),
    ],
)
def test_what_cannot_be_stored_is_refused(new, row, message):
    with pytest.raises(SchemaError, match=message):
        new().add(row)


@pytest.mark.parametrize("value", [np.ones((1, 2), "f4"), np.ones(2, bool), np.ones(1, "c16"), "a"])
@pytest.mark.parametrize("width", [4, 300])
def test_as_many_fields_as_are_accepted_can_be_stored(new, value, width):
    buffer = new()
    for count in range(1000, 0, -20):
        with contextlib.suppress(SchemaError):
            buffer.add({str(index).zfill(width): value for index in range(count)})
            break
    assert len(buffer[0]) == count >= (600 if width == 4 else 140)


@pytest.mark.parametrize(
    "options",
    [{"fields": {"typo": Field()}}, {"roles": {"reward": "typo"}}, {"roles": {"typo": "x"}}],
)
def test_a_misspelt_declaration_is_refused(new, options):
    with pytest.raises(SchemaError, match="typo"):
        new(**options).add(x=1)


def test_a_tensordict_may_be_the_first_rows(new):
    tensordict = pytest.importorskip("tensordict")
    rows = tensordict.TensorDict({"obs": {"x": torch.arange(2)}, "reward": torch.ones(2)}, [2])
    buffer = new()
    buffer.extend(rows)
    buffer.add(rows[0])
    assert buffer[:]["obs"]["x"].tolist() == [0, 1, 0]


NULLS = [np.nan, np.float32("nan"), None, pd.NA]
COLUMNS_WITH_A_NULL = [
    *([0, null, 0] for null in NULLS),
    [None, 0, 0],
    np.array([0, np.nan, 0], np.float32),
    torch.tensor([0, np.nan, 0], dtype=torch.bfloat16),
    *(pd.Series([0, None, 0], dtype=dtype) for dtype in ("float64", "Int64", "boolean", "object")),
]


@pytest.mark.parametrize("flag", ["done", "terminated", "truncated"])
@pytest.mark.parametrize("earlier", [None, False, 0, 0.0])
def test_a_null_end_flag_is_refused(new, flag, earlier):
    buffer, steps = new(), 0 if earlier is None else 3
    for _ in range(steps):
        buffer.extend({"x": [1, 2, 3], flag: np.full(3, earlier)}, stream=range(3))
    # In a first row, None leaves a field out.
    for null in (null for null in NULLS if steps or null is not None):
        with pytest.raises(SchemaError, match=f"'{flag}'"):
            buffer.add({"x": 1, flag: null})
    for column in COLUMNS_WITH_A_NULL:
        for stream in (0, range(3)):
            with pytest.raises(SchemaError, match=f"'{flag}'"):
                buffer.extend({"x": [1, 2, 3], flag: column}, stream=stream)
    assert len(buffer) == 3 * steps
    assert bool(buffer.schema) == bool(steps)


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("null", NULLS)
def test_a_null_flag_of_one_agent_is_refused(new, first, null):
    named, stacked = new(roles={"done": "over"}), new()
    if not first:
        named.add(over={"a": 0.0, "b": 0.0})
        stacked.add(done=[0.0, 0.0])
    with pytest.raises(SchemaError, match="'over/b'"):
        named.extend(over={"a": [1.0, 1.0], "b": [0.0, null]})
    with pytest.raises(SchemaError, match="'done'"):
        stacked.add(done=[1.0, null])
    assert len(named) == len(stacked) == (not first)


def test_flags_may_be_any_numbers_and_rows_that_are_left_out_may_have_nulls(new):
    buffer = new()
    buffer.extend(done=np.array([0, np.nan, 2]), where=[True, False, True])
    buffer.extend(done=pd.Series([False, True], dtype="boolean"))
    assert buffer.episode_table()["length"].tolist() == [2, 2]


@pytest.mark.parametrize("null", NULLS)
@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize(("place", "flag"), [(2, "terminated"), (3, "truncated")])
def test_a_recorder_refuses_a_null_end_flag(new, monkeypatch, null, vector, steps, place, flag):
    buffer = new()
    inner = gymnasium.make_vec("CartPole-v1", 2) if vector else gymnasium.make("CartPole-v1")
    env, real_step = (RecordVector if vector else Record)(inner, buffer), inner.step

    def step(action):
        result = list(real_step(action))
        result[place] = [False, null] if vector else null
        return tuple(result)

    env.reset(seed=0)
    for _ in range(steps):
        env.step(env.action_space.sample())
    monkeypatch.setattr(inner, "step", step)
    with pytest.raises(SchemaError, match=f"'{flag}'"):
        env.step(env.action_space.sample())
    assert len(buffer) == steps * (2 if vector else 1)


@pytest.mark.parametrize("null", NULLS)
@pytest.mark.parametrize("envs", [1, 2])
def test_sb3_refuses_a_null_end_flag(tmp_path, null, envs):
    from diskreplay.sb3 import DiskReplayBuffer

    space, zeros = gymnasium.spaces.Box(0, 1, (1,)), np.zeros((envs, 1), np.float32)
    buffer = DiskReplayBuffer(10, space, space, "cpu", envs, path=tmp_path / "store")
    step = zeros, zeros, zeros, np.zeros(envs)
    with pytest.raises(SchemaError, match="'done'"):
        buffer.add(*step, np.array([null] * envs), [{}] * envs)
    with pytest.raises(SchemaError, match=r"'TimeLimit\.truncated'"):
        buffer.add(*step, np.ones(envs, bool), [{"TimeLimit.truncated": null}] * envs)
    assert buffer.size() == 0
    buffer.close()


def test_a_store_that_holds_a_nan_flag_is_still_read_and_copied(new, monkeypatch):
    old, copy = new(), new()
    with monkeypatch.context() as patch:  # As version 1.0 wrote it.
        patch.setattr("diskreplay.fields.encoding.as_flags", lambda values, name: values)
        old.extend(obs=[1, 2, 3], reward=[1, 1, 1], done=[0, np.nan, 0])
    copy.extend(old)
    for buffer in (ReplayBuffer(old.path, mode="r", output="numpy"), copy):
        np.testing.assert_array_equal(buffer[:]["done"], [0, np.nan, 0])
        assert buffer.episode_table()["length"].tolist() == [2, 1]
        assert buffer.transitions(2)[0]["reward"] == pytest.approx(1.99)


@pytest.mark.parametrize("compress", [False, True, "jpeg"])
@pytest.mark.parametrize("nest", [lambda x: {"observation": x}, lambda x: {"a": {"b": x}}])
def test_a_field_under_next_shares_its_bytes(new, nest, compress):
    frames = np.random.default_rng(0).integers(256, size=(201, 64, 64, 3), dtype=np.uint8)
    (name,), sizes = flatten(nest(0)), []
    for key in ("next", "other"):
        fields = dict.fromkeys([name] if key == "next" else [name, key], Field(compress=compress))
        buffer = new(fields=fields)
        buffer.extend(nest(frames[:-1]) | {key: nest(frames[1:])})
        batch = buffer[:]
        assert (batch[name][1:] == batch[f"{key}/{name}"][:-1]).all()
        assert compress == "jpeg" or (batch[f"{key}/{name}"] == frames[1:]).all()
        buffer.close()
        sizes.append(folder_bytes(buffer.path))
    assert sizes[0] < 0.65 * sizes[1]


def test_fields_that_only_share_bytes_are_written_apart(new):
    buffer, values = new(), np.arange(8.0).reshape(4, 2)
    buffer.extend(x=values[:-1], next={"x": values[1:]})
    buffer.write([1], x=[[-1, -1]])
    assert buffer[:]["x"][:, 0].tolist() == [0, -1, 4]
    assert buffer[:]["next/x"][:, 0].tolist() == [2, 4, 6]


def test_a_store_whose_fields_under_next_were_stored_apart_takes_more_rows(tmp_path, monkeypatch):
    def own(ids):
        return {"small": ids, "large": ids[:, None] + np.arange(99), "zip": ids * 1.0}

    def rows(ids):
        return own(ids) | {"next": own(ids + 1)}

    with monkeypatch.context() as patch:
        for module in (inference, schema):
            patch.setattr(module, "find_sharing", schema.find_successors)
        fields = {"zip": Field(compress=True), "next/zip": Field()}
        with ReplayBuffer(tmp_path, fields=fields) as buffer:
            buffer.extend(rows(np.arange(3)))
    with ReplayBuffer(tmp_path, output="numpy") as buffer:
        buffer.extend(rows(np.arange(3, 6)))
        buffer.verify()
        np.testing.assert_equal(dict(buffer[:]), rows(np.arange(6)))
