"""`label` and `drop`, and choosing episodes by id and by label."""

import numpy as np
import pytest

from diskreplay import ReplayBuffer


def ids(run, store, *options):
    return [episode["id"] for episode in run("episodes", store, "--json", *options).json()]


def test_labels_are_set_listed_and_chosen_by(run, store):
    assert "2 episodes" in run("label", store, "good", "task=stack", "-e", 9, "-e", 17).out
    run("label", store, "task=7", "score=0.5", "--min-length", 10)
    assert ids(run, store, "--label", "good") == [5, 17]
    assert ids(run, store, "-l", "good=false", "-l", "task=7") == [20]
    assert ids(run, store, "-l", "score=0.5", "-e", 6) == [5]
    assert "stack" in run("episodes", store).out


def test_dropped_episodes_leave_listings_and_copies(run, store, tmp_path):
    run("label", store, "bad", "-e", 6)
    assert "1 episode" in run("drop", store, "--label", "bad").out
    assert ids(run, store) == [3, 17, 20]
    assert [row["id"] for row in run("show", store, "-p", "1:3", "--json").json()] == [4, 17]
    assert "15, and 12 dropped" in run("info", store).out
    run("merge", store, tmp_path / "one", "-e", 18)
    assert len(ReplayBuffer(tmp_path / "one", mode="r")) == 3
    run("export", store, tmp_path / "two.npz", "--format", "npz", "-e", 20, "-l", "bad=false")
    assert {len(values) for values in np.load(tmp_path / "two.npz").values()} == {10}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["drop"], "Choose episodes"),
        (["label", "good"], "--all"),
        (["drop", "-e", 1], "no row with the id 1"),
        (["drop", "-l", "good"], "no label 'good'"),
        (["drop", "-l", "complete=yes"], "try complete=true"),
    ],
)
def test_an_unclear_choice_changes_nothing(run, store, arguments, message):
    assert message in run(arguments[0], store, *arguments[1:], status=2).err
    assert ids(run, store) == [3, 5, 17, 20]
