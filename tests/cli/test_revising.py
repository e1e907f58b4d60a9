"""`label` and `drop`, and choosing episodes by id and by label."""

import shutil

import numpy as np
import pytest

from diskreplay import ReplayBuffer
from tests.inspection.stores import with_episodes, writer


def ids(run, store, *options):
    return [episode["id"] for episode in run("episodes", store, "--json", *options).json()]


def test_labels_are_set_listed_and_chosen_by(run, store):
    assert "2 episodes" in run("label", store, "good", "task=stack", "--row", 9, "-e", 17).out
    run("label", store, "task=7", "score=0.5", "--min-length", 10)
    assert ids(run, store, "--label", "good") == [5, 17]
    assert ids(run, store, "--without-label", "good", "-l", "task=7") == [20]
    assert ids(run, store, "-l", "score=0.5", "--row", 6) == [5]
    assert "stack" in run("episodes", store).out
    origins = ReplayBuffer(store, mode="r").episode_table()["origin"].tolist()
    assert [row["origin"] for row in run("episodes", store, "--json").json()] == origins
    assert ids(run, store, "--where", f"origin={origins[1]}") == [5]
    run("label", store, "origin=5", "--all")
    assert ReplayBuffer(store, mode="r").episode_table()["origin"].tolist() == [5] * 4


def test_no_repeated_option_is_ignored(run, store):
    assert ids(run, store, "--min-length", 11, "--min-length", 3) == [5]
    every = ids(run, store)
    assert ids(run, store, "--stream", 0, "--stream", 1) == every
    assert ids(run, store, "--ending=terminated", "--ending=truncated", "--ending=open") == every


def test_dropped_episodes_leave_listings_and_copies(run, store, tmp_path):
    run("label", store, "bad", "--row", 6)
    assert "1 episode" in run("drop", store, "--label", "bad").out
    assert ids(run, store) == [3, 17, 20]
    assert [row["id"] for row in run("show", store, "-p", "1:3", "--json").json()] == [4, 17]
    assert "15, and 12 dropped" in run("info", store).out
    run("merge", store, tmp_path / "one", "-e", 17)
    assert len(ReplayBuffer(tmp_path / "one", mode="r")) == 3
    run(
        "export", store, tmp_path / "two.npz", "--format", "npz", "-e", 20, "--without-label", "bad"
    )
    assert {len(values) for values in np.load(tmp_path / "two.npz").values()} == {10}


def test_an_episode_that_lacks_a_label_matches_no_value_of_it(run, store, tmp_path):
    other = with_episodes(tmp_path / "other", [4])
    run("label", store, "success=false", "note=late", "score=1", "-e", 3)  # It is partly evicted.
    run("label", store, "success", "-e", 17)
    assert ids(run, store, "-l", "success=false") == ids(run, store, "-l", "score=1") == [3]
    assert ids(run, store, "-l", "note=") == []
    assert ids(run, store, "--without-label", "success") == [5, 20]
    assert ids(run, store, "--without-label", "note", "--without-label", "score") == [5, 17, 20]
    lines = run("episodes", store).out.splitlines()
    assert [line.split()[-3] for line in lines] == ["success", "no", "-", "yes", "-"]
    assert "2 rows in 1" in run("merge", other, store, tmp_path / "a", "-l", "success=false").out
    assert "26 rows" in run("merge", other, store, tmp_path / "b", "--without-label", "success").out
    run("merge", store, other, tmp_path / "both")
    assert ids(run, tmp_path / "both", "-l", "success=false") == [0]
    run("drop", store, "--label", "success=false")
    assert ids(run, store) == [5, 17, 20]
    run("drop", store, "--without-label", "success")
    assert ids(run, store) == [17]


def test_all_commands_choose_by_the_same_options(run, store, tmp_path):
    run("label", store, "operator=007", "code=0x10", "note=no", "score=2", "-e", 17)
    run("label", store, "score=1,000", "--where", "length>10")
    (typed,) = run("episodes", store, "--json", "-l", "code has X1").json()
    assert [typed[name] for name in ("operator", "code", "note")] == ["007", "0x10", "no"]
    assert ids(run, store, "--sort", "score", "--max-length", "1,000") == [17, 5, 3, 20]
    assert ids(run, store, "--sort", "operator") == [17, 3, 5, 20]
    assert "3 rows" in run("merge", store, tmp_path / "a", "--stream", 0, "-l", "score != 1000").out
    assert "0 episodes" in run("drop", store, "--ending", "interrupted").out
    assert "4 episodes" in run("drop", store, "--ending", "terminated", "--stream", 0).out


def test_drops_are_listed_and_undone_and_labels_removed(run, store):
    run("label", store, "score=1", "good", "--max-length", 3)
    run("drop", store, "--where", "length ≠ 12")
    assert ids(run, store, "--dropped") == [3, 17, 20]
    assert "1 episode" in run("undrop", store, "-l", "good", "--row", 4).out  # Partly evicted.
    assert (ids(run, store, "-l", "good"), ids(run, store, "--dropped")) == ([3], [17, 20])
    run("unlabel", store, "good", "-e", 3)
    run("unlabel", store, "score", "--all")
    assert "2 episodes" in run("undrop", store, "--all").out
    assert (ids(run, store, "-l", "good"), ids(run, store, "--dropped")) == ([17], [])
    run("label", store, "score=high", "-e", 5)
    assert ids(run, store, "--without-label", "score") == [3, 17, 20]


def test_a_task_that_is_a_text_field_chooses_and_sorts_episodes(run, tmp_path):
    with writer(tmp_path) as buffer:
        buffer.extend(instruction=["push", "", "Lift it", "lift"], done=[True] * 4)
    assert ids(run, tmp_path, "--sort", "instruction", "--reverse") == [0, 3, 2, 1]
    run("drop", tmp_path, "--where", "instruction has lift")
    assert ids(run, tmp_path) == [0, 1]


def test_stats_counts_by_label_and_says_what_it_groups(run, store):
    for id, task in ((3, "push"), (5, "push"), (17, "stack")):
        run("label", store, f"task={task}", "-e", id)
    returns = ReplayBuffer(store, mode="r").episode_table()["return"]
    groups = run("stats", store, "--json").json()["labels"]["task"]
    found = [(group["value"], group["episodes"], group["mean_return"]) for group in groups]
    assert found == [("push", 2, returns[1]), ("stack", 1, returns[2]), (None, 1, returns[3])]
    printed = run("stats", store, "--limit", 1).out
    assert all(text in printed for text in ("push", "(1 other value)", "(unset)", "see --limit"))


@pytest.mark.parametrize("with_next_obs", [False, True])
def test_labelling_and_dropping_leave_open_episodes_open(run, tmp_path, with_next_obs):
    with writer(tmp_path) as buffer:
        rows = {"obs": [0, 1, 2], "done": [True, False, False]}
        buffer.extend(rows | ({"next_obs": [3, 4, 5]} if with_next_obs else {}), stream=[0, 0, 1])
    run("label", tmp_path, "good", "--all")
    run("drop", tmp_path, "-e", 0)
    listed = run("episodes", tmp_path, "--json").json()
    assert [(e["ending"], e["complete"], e["good"]) for e in listed] == [("open", False, True)] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["drop"], "Choose episodes"),
        (["label", "good"], "--all"),
        (["drop", "-e", 1], "no such row"),
        (["drop", "-e", 3, "-e", 4], "that is a row of episode 3"),
        (["label", "good", "-e", 6], "--row 6"),
        (["drop", "--without-label", "good"], "no label 'good'"),
        (["drop", "-l", "good"], "no label 'good'"),
        (["drop", "-l", "complete=2"], "not true or false"),
        (["drop", "-l", "length"], "length=VALUE"),
        (["drop", "--where", "length > 1,5"], "not a number"),
        (["drop", "--min-return", "nan"], "not a number"),
        (["label", "note=", "--all"], "no value"),
        (["undrop"], "--all"),
        (["unlabel", "length", "--all"], "no label 'length'"),
    ],
)
def test_an_unclear_choice_changes_nothing(run, store, arguments, message):
    assert message in run(arguments[0], store, *arguments[1:], status=2).err
    assert ids(run, store) == [3, 5, 17, 20]


def test_after_a_kill_episodes_lists_what_drop_would_choose(run, tmp_path):
    with writer(tmp_path / "live") as buffer:
        buffer.extend(x=np.arange(8), done=np.arange(8) == 3)
        buffer.checkpoint("v1")
        assert ids(run, buffer.path, "--ending", "open") == [4]
        unclaimed = shutil.ignore_patterns("*claim*", "writer*")
        killed = shutil.copytree(buffer.path, tmp_path / "killed", ignore=unclaimed)
    assert ids(run, buffer.path, "--ending", "open") == [4]
    assert ids(run, killed, "--ending", "open", "--checkpoint", "v1") == [4]
    assert ids(run, killed, "--ending", "interrupted") == [4]
    assert "1 episode" in run("drop", killed, "--ending", "interrupted").out
    assert "besides 4 of dropped episodes" in run("show", killed, "--id", 5, status=2).err


def test_labels_and_clocks_are_printed_so_that_they_can_be_told_apart(run, tmp_path):
    with writer(tmp_path / "store") as buffer:
        buffer.label(buffer.add(timestamp=1_700_000_000.125), score=1234.56, at=1.7e12 + 5)
    assert run("episodes", buffer.path).out.split()[-2:] == ["1234.56", "1700000000005"]
    assert "1700000000.125" in run("show", buffer.path).out
