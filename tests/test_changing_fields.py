"""Values of varying size that are written, and fields that are added, renamed or removed."""

import pickle
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from operator import getitem

import numpy as np
import pandas as pd
import pytest

from diskreplay import (
    CorruptStoreError,
    Field,
    ReplayBuffer,
    SchemaError,
    inspection,
    merge,
    mix,
    pull,
)
from diskreplay.datasets import export_dataset
from diskreplay.fields import written
from diskreplay.fields.schema import Schema
from diskreplay.fields.tree import flatten
from diskreplay.storage import edits, logwriter
from tests.helpers import ROOT, python_blocks

FIELDS = {"tokens": Field("int32", (None,)), "info": Field("json")}


def steps(start, stop, has_next_obs=True):
    ids = np.arange(start, stop)

    def obs(ids):
        return {"cam": np.repeat(ids[:, None], 400, 1).astype("u1"), "state": ids.astype("f4")}

    return {
        "obs": obs(ids),
        **({"next_obs": obs(ids + 1)} if has_next_obs else {}),
        "reward": ids.astype("f4"),
        "terminated": ids % 5 == 4,
        "text": [f"t{id}" for id in ids],
        "tokens": [np.arange(id % 4) + 1 for id in ids],
        "info": [{"id": int(id)} for id in ids],
    }


def at(row, name):
    return reduce(getitem, name.split("/"), row)


def unpadded(batch, name):
    return [row[:n].tolist() for row, n in zip(batch[name], batch.lengths[name], strict=True)]


@pytest.fixture
def buffer(new):
    buffer = new(fields=FIELDS)
    buffer.extend(steps(0, 10))
    return buffer


def reading(path, **options):
    return ReplayBuffer(path, mode="r", output="numpy", **options)


def change_in_every_way(buffer):
    buffer.attrs["names"] = {"obs/state": ["x"], "obs/cam": ["pixels"]}
    buffer.write([1, -1, 2], text=["é", None, ""], tokens=[[7] * 9, None, []], info=[[1], 0, None])
    buffer.add_field("obs/words", Field("int16", (None, 2), compress=True), fill=[[1, 2]])
    buffer.add_field("notes/first", Field("str"))
    buffer.add_field("spare", Field("json"), fill={"a": 1})
    buffer.write(3, obs={"words": np.full((300, 2), 5)}, notes={"first": "three"}, spare=1)
    buffer.rename_field("obs/state", "obs/joints")
    buffer.rename_field("text", "task")
    buffer.rename_field("reward", "score")
    buffer.remove_field("obs/cam")
    buffer.remove_field("spare")
    buffer.add_field("text", Field("json"), fill=[])
    buffer.add_field("spare", Field("int8"), fill=4)
    buffer.write(0, task="zero", text={"b": 2}, score=50)
    row = {"score": 1, "terminated": False, "task": "new", "tokens": [9], "info": None}
    buffer.add(row, obs={"joints": 10}, next_obs={"joints": 11}, text=None)
    obs, next_obs = ({"joints": joints, "words": []} for joints in (11, 12))
    buffer.add(row, obs=obs, next_obs=next_obs, notes={"first": "z"})


def assert_changed_in_every_way(buffer):
    rows = buffer[:]
    assert list(buffer.schema) == [
        *("obs/joints", "obs/words", "next_obs/joints", "next_obs/words", "score", "terminated"),
        *("task", "tokens", "info", "notes/first", "text", "spare"),
    ]
    assert rows["task"] == ["zero", "é", "", *(f"t{id}" for id in range(3, 10)), "new", "new"]
    assert unpadded(rows, "tokens")[:4] == [[], [7] * 9, [], [1, 2, 3]]
    assert rows["info"][:4] == [{"id": 0}, [1], None, {"id": 3}]
    assert rows["text"] == [{"b": 2}, *[[]] * 9, None, []]
    assert rows["notes"]["first"] == ["", "", "", "three", *[""] * 7, "z"]
    assert rows.lengths["obs/words"].tolist() == [1, 1, 1, 300, *[1] * 7, 0]
    assert rows["obs"]["words"].sum((1, 2)).tolist() == [3, 3, 3, 3000, *[3] * 7, 0]
    assert rows["next_obs"]["joints"].tolist() == list(range(1, 13))
    assert rows["spare"].tolist() == [4] * 12
    assert buffer.episode_table()["return"].tolist() == [60, 35, 2]
    assert buffer.transitions(n_step=2, gamma=1)[0]["score"] == 51
    assert buffer.attrs["names"] == {"obs/joints": ["x"]}
    buffer.verify()


def test_every_reader_and_copy_sees_the_changes_and_restore_undoes_them(buffer, new, tmp_path):
    reader, kept, before = reading(buffer.path), buffer.steps(), buffer.version
    reader[:], kept[:], buffer.checkpoint("raw"), buffer.push(tmp_path / "mirror")
    change_in_every_way(buffer)
    buffer.checkpoint("changed"), buffer.push(tmp_path / "mirror")
    pull(tmp_path / "mirror", tmp_path / "pulled")
    inspection.salvage(tmp_path / "mirror", tmp_path / "salvaged")
    merge(buffer, tmp_path / "merged").close()
    (extended := new()).extend(buffer)
    copies = [reading(tmp_path / name) for name in ("mirror", "pulled", "salvaged", "merged")]
    for handle in (buffer, reader, pickle.loads(pickle.dumps(buffer)), extended, *copies):
        assert_changed_in_every_way(handle)
    assert "task" in kept[0]
    assert inspection.info(buffer.path)["fields"]["obs/words"]["raw_bytes"] == 1240
    assert "obs/cam" in reading(buffer.path, checkpoint="raw").schema

    buffer.restore("raw")
    assert buffer.version == reader.version == before
    buffer.extend(steps(10, 12))
    assert reader[:]["text"] == kept[:]["text"] == steps(0, 12)["text"]
    assert reader[:]["obs"]["cam"][:, -1].tolist() == list(range(12))
    assert_changed_in_every_way(reading(buffer.path, checkpoint="changed"))
    buffer.restore("changed")
    buffer.close()
    with ReplayBuffer(buffer.path, output="numpy") as reopened:
        assert_changed_in_every_way(reopened)


def test_each_change_gives_another_version(buffer):
    versions = [buffer.version]
    for change in (
        lambda: buffer.write(0, text="a"),
        lambda: buffer.add_field("obs/x", Field("str")),
        lambda: buffer.rename_field("text", "task"),
        lambda: buffer.remove_field("obs/x"),
        lambda: buffer.remove_field("task"),
    ):
        change()
        versions.append(buffer.version)
    assert len(set(versions)) == len(versions)


@pytest.mark.parametrize("has_next_obs", [False, True])
def test_every_kind_of_view_reads_an_added_part_of_obs(new, has_next_obs):
    buffer, other = new(fields=FIELDS), new(fields=FIELDS)
    for store, offset in ((buffer, 0), (other, 100)):
        store.extend(steps(0, 10, has_next_obs))
        for group, later in (("obs", 0), ("next_obs", 1))[: 1 + has_next_obs]:
            store.add_field(f"{group}/wide", Field("float32", (300,)))
            store.add_field(f"{group}/words", Field("int32", (None,)))
            values = np.arange(10) + later + offset
            words = [[value] * (1 + value % 3) for value in values]
            store.write(
                range(10), {group: {"wide": values[:, None] * np.ones(300), "words": words}}
            )
    batch = buffer.transitions(n_step=2, stack=2)[[1, 5]]
    assert batch["obs"]["wide"][..., 0].tolist() == [[0, 1], [5, 5]]
    assert batch["next_obs"]["wide"][..., 0].tolist() == [[2, 3], [6, 7]]
    assert batch["next_obs"]["words"].sum(-1).tolist() == [[6, 3], [6, 14]]
    assert batch.lengths["next_obs/words"].tolist() == [[3, 1], [1, 2]]
    mixed = mix([buffer.transitions(), other.transitions()]).sample(64)
    going_on = ~mixed["terminated"]
    wanted = mixed["next_obs"]["state"] + 100 * mixed.source
    assert (mixed["next_obs"]["words"][:, 0] == wanted)[going_on].all()
    assert (mixed["next_obs"]["wide"][:, 0] == wanted)[going_on].all()
    assert (mixed.lengths["next_obs/words"] == 1 + wanted % 3)[going_on].all()


def test_write_reaches_every_real_step_of_sequences_that_overlap(buffer):
    ids = buffer.sequences(4, partial=True)[[2, 3]].row_ids
    assert ids.tolist() == [[2, 3, 4, -1], [3, 4, -1, -1]]
    texts = [["a", "b", "c", ""], ["d", "e", "", ""]]
    buffer.write(ids, text=texts, reward=-ids, tokens=[[[len(t)] for t in row] for row in texts])
    assert buffer[:6]["text"] == ["t0", "t1", "a", "d", "e", "t5"]
    assert buffer[:6]["reward"].tolist() == [0, 1, -2, -3, -4, 5]
    assert buffer.sequences(4, partial=True)[2]["text"] == ["a", "d", "e", ""]


def test_a_corrected_instruction_is_written_with_its_twin(new, tmp_path):
    def row(id, text):
        obs = [{"x": id + later, "text": text, "words": [len(text)]} for later in (0, 1)]
        return {"obs": obs[0], "next_obs": obs[1], "reward": 1, "terminated": False}

    buffer = new(fields={"obs/words": Field("int32", (None,))})
    buffer.extend([row(id, "pik") for id in range(4)])
    with pytest.raises(SchemaError, match="without its twin 'next_obs/text'"):
        buffer.write(range(4), obs={"text": "pick"})
    right = {"text": "pick", "words": [4]}
    buffer.write(range(4), obs=right, next_obs=right)
    buffer.add(buffer.pop())
    buffer.add(row(4, "pick"))
    buffer.rename_field("obs", "state")
    buffer.add(buffer.pop())
    merge(buffer, tmp_path / "merged").close()
    for store in (buffer, reading(tmp_path / "merged")):
        batch = store.transitions(n_step=2, stack=2)[:]
        assert batch["state"]["text"] == batch["next_state"]["text"] == [["pick"] * 2] * 5
        assert batch["next_state"]["words"].tolist() == [[[4]] * 2] * 5
        assert store.episode_table()["length"].tolist() == [5]
    buffer.add(buffer[0])
    assert buffer.episode_table()["length"].tolist() == [5, 1]


def test_a_new_field_under_the_rewards_first_name_is_the_reward(buffer):
    buffer.rename_field("reward", "env_reward")
    buffer.add_field("reward", Field("float32"), fill=9)
    assert buffer.transitions(n_step=2, gamma=1)[0]["reward"] == 18
    assert buffer.episode_table()["return"].tolist() == [45, 45]
    buffer.rename_field("terminated", "over")
    with pytest.raises(SchemaError, match="would be an end flag"):
        buffer.add_field("terminated", Field("bool"))


def test_one_value_does_for_all_ids(buffer):
    buffer.write([0, 1], text="both", info={"a": [1, 2]}, tokens=[5, 6])
    buffer.write([2, 3], text=np.array(["c", "d"]), info=None, tokens=np.array([[1, 2], [3, 4]]))
    buffer.write([], text=[], tokens=[])
    rows = buffer[:4]
    assert rows["text"] == ["both", "both", "c", "d"]
    assert rows["info"] == [{"a": [1, 2]}, {"a": [1, 2]}, None, None]
    assert unpadded(rows, "tokens") == [[5, 6], [5, 6], [1, 2], [3, 4]]
    assert buffer.where(rows=lambda row: row["text"] == "both")[:].ids.tolist() == [0, 1]


def test_extend_may_give_an_added_field_in_any_of_its_forms(new):
    buffer = new()
    buffer.add(obs={"x": 0})
    buffer.add_field("obs/y", Field("str"), fill="-")
    buffer.extend([{"obs": {"x": 1}}, {"obs": {"x": 2, "y": "b"}}])
    buffer.extend(obs=[{"x": 3, "y": "c"}, {"x": 4}, {"x": 5, "y": "e"}], where=[False, True, True])
    buffer.extend(obs={"x": [6, 7], "y": ["f", "g"]}, where=[False, True])
    buffer.extend(buffer[2:3])
    buffer.add({"obs": {"x": 8}, "obs/y": "h"})
    assert buffer[:]["obs"]["y"] == ["-", "-", "b", "-", "e", "g", "b", "h"]


def test_a_flat_key_that_release_1_1_added_stays_flat(new):
    buffer = new()
    buffer.add(obs={"x": 0})
    form = {"name": "a/b", "dtype": "int8", "shape": [], "compress": False, "fill": "07"}
    buffer.store.writer.edit(lambda state: edits.revise(state, fields=(form,)))
    buffer.add({"obs": {"x": 1}, "a/b": 8})
    buffer.add_field("obs/y", Field("int8"))
    buffer.add({"obs": {"x": 2, "y": 3}, "a/b": 9})
    assert buffer[0] == {"obs": {"x": 0, "y": 0}, "a/b": 7}
    assert reading(buffer.path)[:]["a/b"].tolist() == [7, 8, 9]


def test_compaction_and_eviction_keep_the_changes(new, monkeypatch):
    monkeypatch.setattr(logwriter, "SLACK", 0)
    buffer = new(12, fields=FIELDS)
    buffer.extend(steps(0, 10))
    change_in_every_way(buffer)
    buffer.add_field("large", Field("uint8", (None,)))
    for round in range(40):
        buffer.write(round % 2, large=np.full(50_000, round))
        buffer.commit()
    assert sum(file.stat().st_size for file in buffer.path.glob("revisions-*")) < 800_000
    assert buffer[:2]["large"][:, -1].tolist() == [38, 39]
    buffer.remove_field("large")
    assert_changed_in_every_way(reading(buffer.path))
    for _ in range(40):
        buffer.extend(buffer)
    assert_changed_in_every_way(reading(buffer.path))


def test_a_thread_never_reads_half_a_ragged_value(new):
    buffer = new(fields={"grid": Field("int32", (None, None))})
    buffer.extend(grid=[np.ones((1, 1))] * 64)
    done, reads = threading.Event(), 0

    def write():
        while not done.is_set():
            for shape in ((2, 3), (3, 2), (5, 1)):
                buffer.write(range(64), grid=[np.full(shape, shape[0])] * 64)

    with ThreadPoolExecutor(1) as pool:
        writing, shapes = pool.submit(write), set()
        try:
            while len(shapes) < 3 or (reads := reads + 1) < 100:
                batch = buffer.sample(2000)
                assert (batch["grid"][:, 0, 0] == batch.lengths["grid"][:, 0]).all()
                shapes |= set(batch["grid"][:, 0, 0].tolist()) - {1}
                assert not writing.done(), writing.result()
        finally:
            done.set()


def test_threads_agree_on_the_fields_of_the_first_row(new, monkeypatch):
    buffer, parse, seen = new(), Schema.parse, []
    reader = reading(buffer.path)
    buffer.add(x=1)

    def parse_after_another_thread(*arguments):
        monkeypatch.undo()
        with ThreadPoolExecutor(1) as pool:
            seen.extend(pool.submit(lambda: reader.store.schema().codecs).result())
        return parse(*arguments)

    reader.store.latest()
    monkeypatch.setattr(Schema, "parse", parse_after_another_thread)
    assert list(reader.store.schema().codecs) == seen == ["x"]


def test_damage_to_a_written_text_is_found(buffer):
    buffer.write(0, text="needle")
    buffer.close()
    (path,) = buffer.path.glob("revisions-*")
    data = path.read_bytes()
    for at in (data.index(b"needle"), data.index(b"needle") - 2):  # The text, and its length.
        path.write_bytes(data[:at] + b"\x7f" + data[at + 1 :])
        with pytest.raises(CorruptStoreError, match="damaged revisions"):
            reading(buffer.path).verify()


@pytest.mark.parametrize(
    ("old", "new_name", "wanted"),
    [
        ("obs", "state", ["state/cam", "state/state", "next_state/cam", "next_state/state"]),
        ("obs/cam", "front", ["front", "obs/state", "next_front", "next_obs/state"]),
        ("obs/cam", "obs/a/b", ["obs/a/b", "obs/state", "next_obs/a/b", "next_obs/state"]),
        ("obs", "obs/a", ["obs/a/cam", "obs/a/state", "next_obs/a/cam", "next_obs/a/state"]),
    ],
)
def test_a_renamed_observation_keeps_its_twin_and_shows_resets(buffer, old, new_name, wanted):
    buffer.pop()
    buffer.rename_field(old, new_name)
    assert list(buffer.schema)[:4] == wanted
    buffer.add(buffer.pop())
    buffer.add(buffer[0])
    assert buffer.episode_table()["length"].tolist() == [5, 4, 1]
    assert len(buffer.transitions(n_step=2, stack=2)[:].ids)


@pytest.mark.parametrize("name", ["obs/cam", "next_obs/cam", "next_obs", "obs", "terminated"])
def test_an_episode_goes_on_across_a_removal(new, name):
    buffer, source = new(fields=FIELDS), new(fields=FIELDS)
    buffer.extend(steps(0, 2))
    source.extend(steps(2, 4))
    buffer.remove_field(name)
    buffer.extend(source.steps(keys=list(buffer.schema))[:])
    assert ("obs/cam" in buffer.schema) == (not name.startswith("obs"))
    assert buffer.episode_table()["length"].tolist() == [4]
    buffer.verify()


@pytest.mark.parametrize(("gone", "kept"), [("terminated", "truncated"), ("truncated", "done")])
def test_a_copy_ends_episodes_as_a_removed_flag_did(new, tmp_path, gone, kept):
    buffer, flags = new(), {"terminated": [1, 0], "truncated": [0, 1], "done": [1, 1]}
    buffer.extend({name: flags[name] for name in (gone, kept)}, reward=[1, 1])
    buffer.remove_field(gone)
    merge(buffer, tmp_path / "merged").close()
    for store in (buffer, reading(tmp_path / "merged")):
        assert store.transitions(gamma=1)[:].discount.tolist() == [0, 1]


def test_removing_frees_space_in_new_rows_and_in_a_copy(new, tmp_path):
    def size(path):
        return sum(file.stat().st_size for file in path.iterdir())

    buffer, rng = new(), np.random.default_rng(0)
    buffer.extend(x=np.arange(100), image=rng.integers(256, size=(100, 50_000), dtype="u1"))
    buffer.remove_field("image")
    before = size(buffer.path)
    buffer.extend(x=np.arange(100))
    merge(buffer, tmp_path / "merged").close()
    assert size(tmp_path / "merged") < before / 10
    assert size(buffer.path) < 1.5 * before


def test_kept_views_follow_or_name_what_is_gone(buffer):
    whole, narrow = buffer.transitions(), buffer.steps(keys="text")
    chosen = buffer.where(rows=lambda row: row["reward"] > 4)
    assert [len(view[:].ids) for view in (whole, narrow, chosen)] == [10, 10, 5]
    buffer.rename_field("text", "task")
    buffer.remove_field("reward")
    for view, message in ((whole, "need a reward"), (narrow, "'text'"), (chosen, "'reward'")):
        with pytest.raises(SchemaError, match=message):
            view.sample(1)
    buffer.add_field("reward", Field("float32"), fill=9)
    assert whole[0]["task"] == "t0"
    assert len(chosen) == 10


def test_obs_cannot_move_into_next_obs(new):
    buffer = new()
    buffer.add(obs=1)
    with pytest.raises(SchemaError, match="both obs and next_obs"):
        buffer.rename_field("obs", "next_obs/x")


def test_tuples_and_flat_keys_keep_their_form(new):
    buffer = new()
    buffer.add({"obs": ({"a": 1}, 2, 3), "hand/left": 4})
    buffer.remove_field("obs/1")
    buffer.rename_field("obs/0/a", "obs/0/b")
    buffer.rename_field("hand/left", "hand/right")
    buffer.add_field("obs/0/c", Field("int8"))
    buffer.add_field("hand/x", Field("int8"))
    row = {"obs": ({"b": 5, "c": 6}, None, 7), "hand/right": 8, "hand/x": 9}
    buffer.add(row)
    assert buffer[1] == row
    with pytest.raises(SchemaError, match="part of a tuple"):
        buffer.add_field("obs/d", Field("int8"))
    buffer.rename_field("obs/2", "obs/d")
    assert buffer[1]["obs"] == {0: {"b": 5, "c": 6}, "d": 7}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: b.write([0, 1], reward=1, text=["a"]), r"shape \(2,\); got a list of 1"),
        (lambda b: b.write([0, 1], info=[1, 2, 3]), "a list of 3"),
        (lambda b: b.write([0, 1], info={"a": np.ones(2)}), "a dict for each id"),
        (lambda b: b.write(0, info={1j}), "takes JSON values"),
        (lambda b: b.write(0, tokens=[0.5]), "holds int32"),
        (lambda b: b.write([0, 1], tokens=b[1:3]["tokens"]), "may be padding"),
        (lambda b: b.write([1, 2], tokens=b.packed()[1:3]["tokens"]), "may be packed"),
        (lambda b: b.add_field("obs", Field("str")), "'obs' is taken"),
        (lambda b: b.add_field("text/x", Field("str")), r"rename_field\('text', 'text/value'\)"),
        (lambda b: b.add_field("a//b", Field("str")), "parts with slashes"),
        (lambda b: b.add_field("tokens.sizes", Field("str")), "is taken"),
        (lambda b: b.add_field("x", Field("str"), fill=1), "fill is one row's value"),
        (lambda b: b.add_field("next_text", Field("str")), "twin"),
        (lambda b: b.rename_field("x", "y"), "no field 'x'; the fields are"),
        (lambda b: b.rename_field("text", "info"), "'info' is taken"),
        (lambda b: b.rename_field("obs/cam", "obs/state"), "'obs/state' is taken"),
        (lambda b: b.rename_field("obs/state", "done"), "end flag"),
        (lambda b: b.rename_field("text", 3), "printable"),
        (lambda b: b.add({"obs/cam": 1}), r"nested, as in \{'obs': \{'cam'"),
        (lambda b: b.remove_field("ob"), "no field 'ob'"),
    ],
)
def test_what_does_not_fit_is_refused_whole(buffer, call, message):
    before = buffer.version, buffer.schema
    with pytest.raises(SchemaError, match=message):
        call(buffer)
    assert (buffer.version, buffer.schema) == before


def test_the_last_of_the_first_fields_stays(new):
    buffer = new()
    with pytest.raises(SchemaError, match="no fields yet"):
        buffer.remove_field("x")
    buffer.add(x=1)
    with pytest.raises(SchemaError, match="would be left"):
        buffer.remove_field("x")


def test_returns_are_summed_again_for_a_new_reward(buffer):
    assert buffer.episode_table()["return"].tolist() == [10, 35]
    buffer.remove_field("reward")
    buffer.add_field("reward", Field("float32"), fill=9)
    assert buffer.episode_table()["return"].tolist() == [45, 45]


def test_the_format_pages_reader_gives_the_present_fields(buffer):
    change_in_every_way(buffer)
    wanted, page = [{name: at(row, name) for name in buffer.schema} for row in buffer], {}
    buffer.close()
    exec("\n".join(python_blocks("docs/format.md")), page)
    np.testing.assert_equal(list(page["read_revised_rows"](buffer.path).values()), wanted)


@pytest.mark.parametrize("name", ["format-1", "cameras-1", "revisions-1", "store-1.1", "store-2.0"])
def test_every_field_of_a_released_store_can_be_renamed_and_removed(name, tmp_path):
    def values(buffer, names):
        rows = flatten(dict(buffer[:]))
        return [getattr(rows[name], "tobytes", rows[name].__repr__)() for name in names]

    def add_again(buffer):
        stream = int(buffer.locate(buffer[-1:].ids)["stream"][0])
        buffer.add(buffer.pop(), stream=stream)

    path = shutil.copytree(ROOT / "tests" / "stores" / name, tmp_path / name)
    with ReplayBuffer(path, output="numpy") as buffer:
        buffer.checkpoint("as it was")
        names, before = list(buffer.schema), values(buffer, buffer.schema)
        for top in {name.split("/")[0] for name in names if not name.startswith("next_")}:
            buffer.rename_field(top, f"{top}2")
        buffer.add_field("note", Field("str"), fill="none")
        add_again(buffer)
        *renamed, _ = buffer.schema
        assert not set(renamed) & set(names)
        assert values(buffer, renamed) == before
        for name in renamed[:0:-1]:
            buffer.remove_field(name)
        add_again(buffer)
    with ReplayBuffer(path, output="numpy") as buffer:
        buffer.verify()
        assert values(buffer, buffer.schema) == [before[0], repr(["none"] * len(buffer))]
        buffer.restore("as it was")
        assert values(buffer, names) == before


@pytest.mark.parametrize("has_next_obs", [False, True])
def test_checks_statistics_and_exports_take_the_present_fields(new, tmp_path, has_next_obs):
    buffer = new(fields=FIELDS, detect_resets=False)
    buffer.extend(steps(0, 10, has_next_obs))
    for group in ("obs", "next_obs")[: 1 + has_next_obs]:
        buffer.add_field(f"{group}/x", Field("float32"), fill=2)
    buffer.add_field("words", Field("int8", (None,)), fill=[1, 2])
    buffer.write(0, words=[9], tokens=[100] * 5, text="first")
    buffer.rename_field("obs/cam", "obs/front")
    buffer.remove_field("obs/state")
    merge(buffer, tmp_path / "merged").close()
    for look in (inspection.stats, inspection.check):
        own, copied = (repr(look(path)) for path in (buffer.path, tmp_path / "merged"))
        assert own.replace(str(buffer.path), str(tmp_path / "merged")) == copied
    assert buffer.sizes("tokens").tolist()[:2] == [5, 1]
    assert buffer.packed()[:2]["words"].tolist() == [9, 1, 2]
    export_dataset(
        buffer, tmp_path / "steps.parquet", format="parquet", skip=["tokens", "words", "info"]
    )
    table = pd.read_parquet(tmp_path / "steps.parquet")
    assert table["text"].tolist()[:2] == ["first", "t1"]
    assert not [name for name in table if "cam" in name or "state" in name]


@pytest.mark.parametrize(
    ("first", "later", "declared"),
    [
        (1, 0.5, "Field('float64')"),
        (np.uint8(1), np.int16(300), "Field('int16')"),
        (np.float32(1), 2**24 + 1, "Field('float64')"),
    ],
)
def test_the_declaration_that_an_error_gives_takes_both_rows(new, first, later, declared):
    buffer = new()
    buffer.add(x=first)
    for call in (lambda: buffer.add(x=later), lambda: buffer.extend(x=[first, later])):
        with pytest.raises(SchemaError, match=re.escape(f"fields={{'x': {declared}}}")):
            call()
    assert len(new(fields={"x": eval(declared)}).extend(x=[first, later])) == 2


def test_a_new_part_of_obs_comes_with_its_twin(new):
    buffer = new(fields=FIELDS)
    buffer.extend(steps(0, 8))
    buffer.add_field("obs/x", Field("int8"), fill=-1)
    assert buffer[:]["next_obs/x"].tolist() == [-1] * 8
    buffer.write([4, 3, 2], {"obs/x": [14, 13, 12]})
    buffer.drop_episodes([5])
    buffer.write([7, 6, 5], {"obs/x": [17, 16, 15]})
    buffer.undrop_episodes([5])
    assert buffer[:]["next_obs/x"].tolist() == [-1, 12, 13, 14, -1, 16, 17, -1]
    rows = steps(8, 10)
    rows["obs"]["x"] = np.array([18, 19])
    with pytest.raises(SchemaError, match="without its twin 'next_obs/x'"):
        buffer.extend(rows)
    rows["next_obs"]["x"] = np.array([19, 20])
    buffer.extend(rows)
    buffer.add(buffer.pop() | {"next_obs": None})
    assert buffer[8:]["obs/x"].tolist() == [18, 19] and buffer[8]["next_obs"]["x"] == 19
    with pytest.raises(SchemaError, match="is taken"):
        buffer.add_field("next_obs/x", Field("int16"))
    buffer.remove_field("obs/x")
    assert list(buffer[0]["next_obs"]) == ["cam", "state"]


@pytest.mark.parametrize("both", [False, True])
def test_text_in_obs_is_written_where_no_row_before_needs_it(new, both):
    buffer = new(fields=FIELDS)
    buffer.extend(steps(0, 3))
    buffer.add_field("obs/note", Field("str"))
    buffer.write([0], {"obs/note": ["a"]} | ({"next_obs/note": [""]} if both else {}))
    buffer.commit()
    buffer.verify()
    assert reading(buffer.path)[:]["obs/note"] == ["a", "", ""]


@pytest.mark.parametrize("name", ["reward", "text", "tokens", "info"])
def test_the_log_reads_back_an_entry_with_no_values(new, name):
    buffer = new(fields=FIELDS)
    buffer.extend(steps(0, 3))
    buffer.write(0, reward=7)
    nothing = written.change(buffer.store.schema().codecs[name], np.zeros(0, int), [])
    buffer.store.writer.revise([nothing])
    buffer.write(1, reward=8)
    buffer.close()
    reader = reading(buffer.path)
    reader.verify()
    assert reader[:]["reward"].tolist() == [7, 8, 2]


def test_no_name_is_mistaken_for_the_place_of_a_removed_field(new):
    buffer = new()
    buffer.add(x=1, y=2)
    buffer.remove_field("x")
    buffer.rename_field("y", "_row.removed0")
    buffer.add({"_row.removed0": 3})
    buffer.verify()
    assert reading(buffer.path)[:]["_row.removed0"].tolist() == [2, 3]


def test_rows_in_no_order_need_both_twins_written(new):
    buffer = new(fields=FIELDS, detect_resets=False)
    buffer.extend(steps(0, 3))
    buffer.add_field("obs/x", Field("int8"))
    with pytest.raises(SchemaError, match="'next_obs/x' would keep"):
        buffer.write([1], {"obs/x": 5})
    buffer.write([1], {"obs/x": 5, "next_obs/x": 6})
    assert buffer[:]["next_obs/x"].tolist() == [0, 6, 0]


def test_an_added_part_of_obs_can_outlast_those_of_the_first_row(new, tmp_path):
    buffer = new(fields=FIELDS)
    buffer.extend(steps(0, 3))
    buffer.add_field("obs/x", Field("int8"))
    buffer.remove_field("obs/cam")
    buffer.remove_field("obs/state")
    buffer.write([0, 1], {"obs/x": [10, 11]})
    buffer.write(2, {"obs/x": 12, "next_obs/x": 13})  # It sets the row before, too.
    buffer.extend(steps(3, 4) | {"obs": {"x": [13]}, "next_obs": {"x": [14]}})
    with merge([buffer], tmp_path / "copy") as copy:
        for own in (buffer, copy):
            assert own.transitions(2)[:2]["next_obs"]["x"].tolist() == [12, 13]
            assert own[:]["next_obs/x"].tolist() == [11, 12, 13, 14]


def test_a_second_try_at_a_first_copy_is_not_rounded_to_the_dtypes_of_the_first(new):
    source, target = new(), new()
    source.extend(x=np.full((300, 4000), 0.1))

    def halved(batch, fails_at=None):
        if batch.ids[-1] == fails_at:
            raise RuntimeError("the model ran out of memory")
        return batch | {"x": batch["x"][:, 0].astype("f2")}

    with pytest.raises(RuntimeError, match="out of memory"):
        target.extend(source.map(lambda batch: halved(batch, 299)))
    with pytest.raises(SchemaError, match=r"'x' as float16, .* mode='w'"):
        target.extend(source.map(lambda batch: batch | {"x": batch["x"][:, 0]}))
    assert len(target.extend(source.map(halved))) == 300


def test_a_new_field_called_reward_has_the_role_in_a_copy_too(new, tmp_path):
    (source := new()).extend(rewards=[1.0] * 4, done=[False] * 3 + [True])
    source.rename_field("rewards", "old")
    mapped = merge(source.map(lambda batch: batch | {"reward": batch["old"] * 5}), tmp_path / "m")
    (copy := new()).extend(source)
    for store in (source, copy):
        store.rename_field("old", "older")
        store.add_field("reward", Field("float32", ()), fill=5)
    for store in (source, copy, mapped):
        item = store.transitions(n_step=2, gamma=1)[0]
        assert (item["reward"], item["old" if store is mapped else "older"]) == (10, 1)


def test_a_new_field_called_reward_does_not_take_a_role_that_was_given(new):
    given, usual = new(roles={"reward": "score"}), new()
    given.extend(score=[1.0] * 3, done=[False, False, True])
    with pytest.raises(SchemaError, match="first rename 'score'"):
        given.add_field("reward", Field("float32", ()), fill=5)
    assert given.transitions(n_step=2, gamma=1)[0]["score"] == 2
    usual.extend(rewards=[1.0] * 3, done=[False, False, True])
    usual.add_field("reward", Field("float32", ()), fill=5)
    assert usual.transitions(n_step=2, gamma=1)[0]["reward"] == 10
