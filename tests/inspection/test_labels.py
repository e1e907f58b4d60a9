"""Labels and filters as they are typed, and episodes counted by label."""

import numpy as np
import pytest

from diskreplay import inspection
from diskreplay.inspection.drawing.lines import as_lines, moving_dimensions
from diskreplay.inspection.episode_table import EpisodeTable
from diskreplay.inspection.groups import by_label
from diskreplay.inspection.typed import typed_filter, typed_label
from diskreplay.store.snapshot import Snapshot
from tests.inspection.stores import writer


def table_of(path, rewards, **labels):
    with writer(path) as buffer:
        for own in rewards:
            buffer.extend(reward=np.float32(own), done=np.arange(len(own)) == len(own) - 1)
        for name, values in labels.items():
            buffer.label(buffer.episode_table()["id"][: len(values)], **{name: values})
        return EpisodeTable.of(Snapshot(buffer.store))


def test_a_new_label_is_text_unless_plainly_a_number_or_a_bool():
    texts = ["007", "0x10", "no", "yes", "NaN", "Infinity", "1,000", "1_0", "1e999", "null", "٣"]
    for text in [*texts, "+49", "12345678901234567890", '"hi"', "a=b"]:
        assert typed_label(f"x={text}", {}) == ("x", text)
    others = {"7": 7.0, "-0.50": -0.5, "1e-3": 0.001, "true": True, "False": False, '"7"': "7"}
    for text, value in others.items():
        assert repr(typed_label(f"x = {text}", {})) == repr(("x", value))


def test_a_known_label_keeps_its_kind(tmp_path):
    table = table_of(tmp_path, [[1]], good=[True], score=[1.0], note=["a"])
    typed = dict(typed_label(text, table) for text in ("good=no", "score=1,000", "note=true"))
    assert typed == {"good": False, "score": 1000, "note": "true"}
    for text in ("good=2", "score=0x10", "score=1,5", "score=0,500", "score", "note="):
        with pytest.raises(ValueError, match=text.partition("=")[0]):
            typed_label(text, table)


def test_filters_pass_what_people_mean(tmp_path):
    rewards = [[0.7], [0.1] * 7, [-0.1] * 993 + [100], [0.6999], [16_000_001, 1], [16_000_001]]
    labels = {"task": ["Stack the CUBE", "push"], "a>b": [True], "score": np.float32([0.7, 0.8])}
    table = table_of(tmp_path, rewards, **labels)
    cases = {
        "return ≥ 0.7": [0, 1, 2, 4, 5],
        "return<=0.7": [0, 1, 2, 3],
        "return = 0.7": [0, 1, 2],
        "return>0.7": [4, 5],
        "return < 0.7": [3],
        "return > 16,000,001": [4],
        "length == 994": [2],
        "score >= 0.7": [0, 1],
        "score != 0.7": [1],
        "task has cube": [0],
        "task ≠ push": [0],
        "task=Stack the CUBE": [0],
        "task != 'push'": [0],
        'task="Stack the CUBE"': [0],
        "task has 'cube'": [0],
        "task != pull and push": [0, 1],
        "task != 'push and score>1'": [0, 1],
        "ending has term": [0, 1, 2, 3, 4, 5],
        "task is unset": [2, 3, 4, 5],
        "a>b": [0],
        "a>b=false": [],
    }
    for text, passing in cases.items():
        assert np.flatnonzero(table.passing(*typed_filter(text, table))).tolist() == passing, text
    longer = ["push and score>1", "push or a>b", "'push' || 'Stack the CUBE'", "=push"]
    for text in (*(f"task!={rest}" for rest in longer), "task<>push", "ending!=terminal"):
        with pytest.raises(ValueError, match=r"one test|no ending"):
            table.passing(*typed_filter(text, table))


def test_a_text_that_an_episode_has_is_taken_as_it_is(tmp_path):
    tasks = ["'push'", "push", "push, push", "=push"]
    table = table_of(tmp_path, [[1]] * 4, task=tasks)
    assert [table.passing("task", "=", task).tolist() for task in tasks] == np.eye(4).tolist()


def test_means_by_label_are_of_complete_episodes_and_every_episode_is_counted(tmp_path):
    with writer(tmp_path, capacity=9) as buffer:
        rewards, done = (
            [9, 9, 1, 2, 5, np.nan, 7, 4, 8, 100],
            np.bool_([0, 1, 0, 1, 1, 1, 1, 0, 1, 0]),
        )
        buffer.extend(reward=np.float32(rewards), done=done)
        buffer.label([1, 2], good=[True, False])
        buffer.label([1, 2, 4, 5, 6, 9], task=["b", "b", "b", "b", "a", "c"])
        table = EpisodeTable.of(Snapshot(buffer.store))
    found = by_label(table)
    assert list(found) == ["task", "good"]
    keys = ("title", "episodes", "rows", "complete", "non_finite", "mean_return")
    assert [tuple(group[key] for key in keys) for group in found["task"]] == [
        ("b", 4, 5, 3, 1, 4),
        ("a", 1, 1, 1, 0, 7),
        ("c", 1, 1, 0, 0, None),
        ("(unset)", 1, 2, 1, 0, 12),
    ]
    assert [(g["value"], g["episodes"]) for g in found["good"]] == [
        (False, 1),
        (True, 1),
        (None, 5),
    ]
    assert list(by_label(table, mask=table["id"] > 2)) == ["task"]


def test_a_label_with_thousands_of_values_is_cut_down_and_says_so(tmp_path):
    with writer(tmp_path) as buffer:
        ids = np.arange(3000)
        buffer.extend(reward=ids / 1, done=ids >= 0)
        buffer.label(ids, score=ids / 2, name=[f"n{min(id, 2900)}" for id in ids])
        table = EpisodeTable.of(Snapshot(buffer.store))
    found = by_label(table, 5)
    (first, *_, rest), scores = found["name"], found["score"]
    assert (first["value"], first["episodes"], first["mean_return"]) == ("n2900", 100, 2949.5)
    assert (rest["title"], rest["episodes"]) == ("(2,896 other values)", 2896)
    assert (scores[0]["title"], scores[0]["mean_return"]) == ("0 to 299.5 (600 values)", 299.5)
    assert [group["episodes"] for group in scores] == [600] * 5
    assert len(by_label(table, None)["score"]) == 3000


def test_a_task_that_is_a_text_field_is_counted_too(tmp_path):
    with writer(tmp_path) as buffer:
        obs = {"instruction": ["push", "lift", "lift", "lift", ""]}
        buffer.extend(obs=obs, reward=[1.0, 2, 4, 6, 8], done=[False, True, True, True, True])
    groups = inspection.stats(tmp_path)["labels"]["obs/instruction"]
    found = [(group["title"], group["mean_return"]) for group in groups]
    assert found == [("lift", 5), ("push", 3), ("(unset)", 8)]


def test_the_dimensions_that_move_are_chosen():
    values = np.ones((10, 12))
    assert moving_dimensions(values, 2) == [0, 1]
    values[5, [3, 8, 9, 11]], values[6, 9] = [2, np.inf, 5, -4], np.nan
    lines = as_lines([values[:6], values[6:]])
    assert (moving_dimensions(lines, 2), moving_dimensions(lines)) == ([9, 11], [3, 9, 11])
