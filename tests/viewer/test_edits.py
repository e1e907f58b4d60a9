import shutil

import numpy as np
import pytest

from diskreplay import ReplayBuffer, export_dataset, import_dataset
from diskreplay.inspection.opening import snapshot_of
from tests.inspection.stores import contents, with_episodes, writer
from tests.storage.stores import wait_until


def table_of(path):
    return ReplayBuffer(path, mode="r", output="numpy").episode_table()


def everything(path):
    """The fields, the rows, the episodes, and which of those lack each label."""
    reader = ReplayBuffer(path, mode="r", output="numpy")
    with snapshot_of(path, False) as snapshot:
        given = snapshot.has_labels()
    return dict(reader.schema), dict(reader[:]), reader.episode_table(), given


def texts(path, field="subtask"):
    return list(ReplayBuffer(path, mode="r", output="numpy")[:][field])


def annotate(ask, steps, value, status=200, **more):
    """Of the episode of rows 20 to 49."""
    band = {"last_id": 49, "length": 30, "field": "subtask", "steps": steps, "value": value}
    return ask("annotate", status, **band | more)


def test_undo_gives_back_the_store_as_it_was_before_each_edit(serve, robot):
    ask, rng, before = serve(robot), np.random.default_rng(0), []
    labels = ["good", "good=false", "good=", "score=3", "score=", "task=push", "task="]
    for _ in range(40):
        then, kept = everything(robot), ask.ids()
        kind, id = rng.integers(6), int(rng.choice(kept))
        if kind == 0:
            id = int(rng.choice([0, 50, 60]))
            text = ask("drop", id=id, dropped=id in kept)["text"]
        elif kind < 4:
            target = ask.listed() if kind == 1 else {"id": id}
            text = ask("label", text=rng.choice(labels), **target)["text"]
        else:
            steps, field = (
                sorted(rng.integers(30, size=2).tolist()),
                rng.choice(["a", "instruction"]),
            )
            text = annotate(ask, steps, rng.choice(["", "lift", "é\n"]), field=field)["text"]
        before += [then] * (not text.startswith("No change"))
    assert len(before) > 25
    for then in reversed(before):
        ask("undo")
        np.testing.assert_equal(everything(robot), then)
    ask("undo", 400)


def test_labels_are_kept_as_typed_and_a_wrong_one_leaves_no_type_behind(serve, robot):
    ask = serve(robot)
    for text in ("operator=007", "code=0x10", "note=no", "score=7", "good=false"):
        ask("label", id=0, text=text)
    row = ask("episode", id=0)
    values = [row[f"label:{name}"] for name in ("operator", "code", "note", "score", "good")]
    assert values == ["007", "0x10", "no", 7, False]
    assert "not a number" in ask("label", 400, id=0, text="score=high")["error"]
    assert ask("label", id=0, text="score=")["text"] == "Took score off episode 0"
    ask("label", id=0, text="score=high")
    assert table_of(robot)["score"].tolist() == ["high", "", "", ""]


def test_undo_keeps_what_others_have_changed_since(serve, robot):
    ask = serve(robot)
    annotate(ask, [0, 3], "reach")
    ask("label", text="task=push", **ask.listed(where=[["length", "≥", "20"]]))
    with writer(robot) as buffer:
        buffer.label([60], task="pull")
        buffer.write([0], subtask="wait")
        buffer.drop_episodes([0])
    assert "but for 2 episodes changed" in ask("undo")["text"]
    assert table_of(robot)["task"].tolist() == ["place", "pick", "pull"]
    ask("undo")
    ask("drop", id=0, dropped=False)
    assert texts(robot) == ["wait"] + [""] * 99


def test_drop_all_reaches_no_episode_that_was_not_listed(serve, robot):
    ask = serve(robot)
    listed = ask.listed(where=[["label:task", "=", "pick"]])
    with writer(robot) as buffer:  # As many match as before.
        buffer.label([0, 20], task=["place", "pick"])
    assert "list has changed" in ask("drop", 400, dropped=True, **listed)["error"]
    assert len(table_of(robot)["id"]) == 4


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_ranges_reach_batches_and_the_lerobot_export(serve, robot, tmp_path):
    pytest.importorskip("av")
    ask = serve(robot)
    annotate(ask, [0, 9], "reach")
    annotate(ask, [10, 19], "grasp")
    annotate(ask, [8, 14], "grasp it", was=[10, 19])
    bands = [{"value": "reach", "steps": [0, 7]}, {"value": "grasp it", "steps": [8, 14]}]
    assert ask("bands", last_id=49, length=30) == [
        {"field": "subtask", "bands": bands, "end": None}
    ]
    expected = [""] * 20 + ["reach"] * 8 + ["grasp it"] * 7 + [""] * 65
    reader = ReplayBuffer(robot, mode="r", output="numpy", seed=0)
    batch = reader.sample(200)
    assert list(batch["subtask"]) == [expected[id] for id in batch.ids]
    export_dataset(reader, tmp_path / "set", format="lerobot")
    import_dataset(tmp_path / "set", tmp_path / "again").close()
    assert texts(tmp_path / "again") == expected


def test_a_range_that_does_not_fit_changes_nothing(serve, robot):
    ask, before = serve(robot), everything(robot)
    for steps in ([5, 4], [-1, 3], [0, 30], [0.5, 3], [0, None]):
        annotate(ask, steps, "reach", 400)
    assert "does not hold text" in annotate(ask, [0, 1], "1", 400, field="reward")["error"]
    annotate(ask, [0, 1], "reach", 400, field="")
    annotate(ask, [0, 1], "\ud800", 400)
    assert annotate(ask, [0, 1], "")["text"].startswith("No change")
    np.testing.assert_equal(everything(robot), before)


def test_a_next_twin_has_no_bands_and_is_not_lost_with_an_undo(serve, tmp_path):
    with writer(tmp_path) as buffer:
        buffer.extend(goal=["a", "a", "b"], next_goal=["a", "b", "b"], done=[False, False, True])
    ask, band = serve(tmp_path), {"last_id": 2, "length": 3, "value": "x", "steps": [0, 0]}
    assert [lane["field"] for lane in ask("bands", last_id=2, length=3)] == ["goal"]
    assert "must agree" in ask("annotate", 400, field="goal", **band)["error"]
    for field in ("next_plan", "plan"):
        ask("annotate", field=field, **band)
    ask("undo")
    assert list(ReplayBuffer(tmp_path, mode="r")[:]["next_plan"]) == ["x", "", ""]


def test_no_annotation_joins_an_observation_that_has_a_twin(serve, tmp_path):
    with writer(tmp_path) as buffer:
        buffer.extend(obs={"x": [0, 1]}, next_obs={"x": [1, 2]})
    ask, band = serve(tmp_path), {"last_id": 1, "length": 2, "value": "x", "steps": [0, 1]}
    for field in ("obs/note", "next_obs/note"):
        assert "must agree" in ask("annotate", 400, field=field, **band)["error"]
    assert list(ReplayBuffer(tmp_path, mode="r").schema) == ["obs/x", "next_obs/x"]


def test_undoing_a_drop_brings_that_episode_back_to_every_view(serve, tmp_path):
    path = with_episodes(tmp_path / "store", [5, 12, 3, 10], capacity=27)
    with writer(path) as buffer:
        buffer.prioritized().update(np.arange(3, 30), np.ones(27))
    ask, reader = serve(path), ReplayBuffer(path, mode="r", output="numpy", seed=0)
    views = [reader, reader.sequences(2), reader.transitions(n_step=2).prioritized()]

    def seen():
        return [set(view.sample(2000).ids.tolist()) for view in views]

    whole = seen()
    ask("drop", id=4, dropped=True)  # Its first rows are evicted.
    assert seen() == [ids - {3, 4} for ids in whole]
    with writer(path) as buffer:
        buffer.drop_episodes([17])
        buffer.label([5], good=True)
    assert ask.ids(show="dropped") == [3, 17]
    assert ask("undo") == {"text": "Undone: Dropped episode 3", "episode": 3}
    assert seen() == [ids - {17, 18, 19} for ids in whole]
    assert table_of(path)["good"].tolist() == [False, True, False]
    assert ask("undo", 400)["error"] == "There is nothing to undo."
    ask("drop", id=18, dropped=False)
    assert seen() == whole
    reader.verify()


def test_nothing_is_undone_across_a_restore(serve, robot):
    with writer(robot) as buffer:
        buffer.drop_episodes([20])
        buffer.checkpoint("without")
    ask = serve(robot)
    ask("drop", id=20, dropped=False)
    ask("drop", id=20, dropped=True)
    with writer(robot) as buffer:
        buffer.restore("without")
    ask("undo", 400)
    assert table_of(robot)["id"].tolist() == [0, 50, 60]


def test_many_edits_leave_few_files(serve, robot):
    ask = serve(robot)
    for score in range(40):
        ask("label", id=0, text=f"score={score}")
    assert len(list(robot.glob("revisions-*"))) < 20
    assert table_of(robot)["score"][0] == 39


def test_edits_need_leave_no_other_writer_and_the_same_store(serve, robot):
    before, drop = contents(robot), {"id": 0, "dropped": True}
    assert "read-only: just looking" in serve(robot, "just looking")("drop", 409, **drop)["error"]
    assert contents(robot) == before
    ask = serve(robot)
    with writer(robot):
        assert "another process is writing" in ask("drop", 409, **drop)["error"]
    assert ask("state")["read_only"] == ""
    shutil.rmtree(robot)
    ask("drop", 409, **drop)
    assert not robot.exists()


def test_an_edit_leaves_open_episodes_open(serve, tmp_path):
    with writer(tmp_path / "store") as buffer:
        buffer.extend(obs=[0, 1, 2], done=[True, False, False], stream=[0, 0, 1])
    ask = serve(tmp_path / "store")
    ask("label", id=1, text="good")
    ask("drop", id=0, dropped=True)
    assert table_of(tmp_path / "store")["ending"].tolist() == ["open", "open"]


def test_what_was_meant_for_a_replaced_store_is_not_done_to_the_new_one(serve, robot):
    ask, drop = serve(robot), {"id": 0, "dropped": True}
    drop["history"], store = ask("episode", id=0)["history"], ask("state")["store"]
    ask("drop", **drop)
    shutil.rmtree(robot)
    with_episodes(robot, [2, 3])
    ask("drop", 409, **drop | {"id": 20})
    wait_until(lambda: ask("state")["store"] != store)
    assert "replaced" in ask("drop", 400, **drop)["error"]
    ask("undo", 400)
    assert ask.ids() == table_of(robot)["id"].tolist() == [0, 2]
