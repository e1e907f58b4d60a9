import re
import shlex
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest

from diskreplay import Field, inspection
from tests.helpers import ROOT, python_blocks, run_python
from tests.inspection.graph_stores import with_graphs
from tests.inspection.stores import contents, writer

LOOKING = ["info", "stats", "episodes", "show", "check", "verify"]


def test_json_is_what_python_gives(run, store):
    for name in ("info", "stats", "check"):
        assert run(name, store, "--json").json() == getattr(inspection, name)(store)
    assert {"rows", "capacity", "episodes", "fields", "bytes"} <= set(inspection.info(store))


def test_attrs_that_json_has_no_number_for_are_strings(run, store):
    with writer(store) as buffer:
        buffer.attrs["space"] = {"low": [-np.inf, 0.5]}
    assert run("info", store, "--json").json()["attrs"] == {"space": {"low": ["-inf", 0.5]}}


def test_the_manual_s_commands_and_example_run(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "inspecting.md").read_text()
    for line in re.findall(r"^diskreplay (?!view)(.*)", page, re.MULTILINE):  # That never ends.
        run(*shlex.split(line))
    exec("\n".join(python_blocks("docs/inspecting.md")), {})
    assert inspection.info("rescued.replay")["rows"] == 10_000


def test_tables_have_the_figures(run, store):
    assert re.search(r"rows +27 \(ids 3 to 29\)", run("info", store).out)
    assert re.search(r"obs +float32\[3\]", run("info", store).out)
    assert re.search(r"length +3 +12 +8.333 ", run("stats", store).out)
    assert run("check", store).out == "No faults found.\n"
    assert "is intact: 27 rows" in run("verify", store).out


def test_stats_lists_dimensions_by_name(run, store):
    with writer(store) as buffer:
        buffer.attrs["names"] = {"obs": ["hip", "knee\x1b", "foot"]}
    out = run("stats", store).out
    assert "obs[knee\\x1b]" in out
    assert "next_obs[" not in out
    out = run("stats", store, "-f", "next_obs", "-q", "0.025").out
    assert re.search(r"min +2.5% +max\n *next_obs\[hip\]", out)


def test_looking_changes_no_file(run, store, tmp_path):
    before = contents(store)
    for command in LOOKING:
        run(command, store)
    run("checkpoints", "list", store)
    assert contents(store) == before


def test_looking_imports_no_torch_and_info_nothing_slow(tmp_path):
    script = """
import sys
from diskreplay.cli import main
def run(*arguments):
    try:
        main([*arguments, sys.argv[1]])
    except SystemExit as stop:
        assert stop.code == 0, arguments
run("info")
assert not {"h5py", "ml_dtypes", "torch"} & set(sys.modules)
for command in sys.argv[2:]:
    run(command)
run("report", "-o", sys.argv[1] + ".html")
assert "torch" not in sys.modules
"""
    out = run_python("-c", script, with_graphs(tmp_path / "store"), *LOOKING)
    assert "graph of 11 nodes, 11 edges" in out


def test_looking_works_while_a_ring_turns(run, tmp_path):
    script = """
import itertools, sys, time
import numpy as np
from diskreplay import ReplayBuffer
buffer = ReplayBuffer(sys.argv[1], 200, output="numpy")
for id in itertools.count():
    buffer.add(n=id, frame=np.full(4000, id, np.float32), done=id % 7 == 0 or id % 11 == 0)
    if id == 200:
        print(flush=True)
"""
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path], stdout=subprocess.PIPE
    ) as child:
        try:
            child.stdout.readline()
            for _ in range(5):
                assert run("info", tmp_path, "--json").json()["writer"]
                fields = run("stats", tmp_path, "--json").json()["fields"]
                assert fields["n"]["max"] - fields["n"]["min"] == 199
                assert fields["frame"] == pytest.approx(fields["n"])
                for command in ("check", "show", "episodes", "verify"):
                    run(command, tmp_path)
        finally:
            child.kill()
    found = run("info", tmp_path, "--json").json()
    assert (found["rows"], found["writer"]) == (200, False)


@pytest.mark.parametrize(
    ("options", "ids"),
    [
        ([], [3, 5, 17, 20]),
        (["--sort", "length"], [3, 17, 20, 5]),
        (["--sort", "length", "--reverse", "-n", 2], [5, 20]),
        (["--complete", "--max-length", 10], [17, 20]),
        (["--min-length", 11, "--ending", "terminated", "--stream", 0], [5]),
        (["--ending", "open"], []),
    ],
)
def test_episodes_are_sorted_and_filtered(run, store, options, ids):
    assert [row["id"] for row in run("episodes", store, "--json", *options).json()] == ids


def test_episodes_by_return_put_nan_last(run, tmp_path):
    with writer(tmp_path) as buffer:
        buffer.extend(reward=[2.0, np.nan, 5.0, -1.0], done=[True] * 4)
    ranked = run("episodes", tmp_path, "--sort", "return", "-r", "--json").json()
    assert [row["return"] for row in ranked] == [5, 2, -1, "nan"]
    chosen = run("episodes", tmp_path, "--min-return", 0, "--max-return", 3, "--json").json()
    assert [row["id"] for row in chosen] == [0]


@pytest.mark.parametrize(
    ("options", "ids"),
    [
        (["--id", 7, "--id", "0:5"], [7, 3, 4]),
        (["--position", 0, "-p", -1], [3, 29]),
        (["--position", "-2:"], [28, 29]),
        (["--episode", 17], [17, 18, 19]),
        (["--row", 18], [17, 18, 19]),
        (["--limit", 2], [3, 4]),
    ],
)
def test_show_picks_rows(run, store, options, ids):
    rows = run("show", store, "--json", "-f", "obs", *options).json()
    with writer(store) as buffer:
        expected = [{"obs": obs.tolist()} for obs in buffer.read(ids)["obs"]]
    assert [(row["id"], row["fields"]) for row in rows] == list(zip(ids, expected, strict=True))


def test_show_follows_one_stream_through_an_episode(run, tmp_path):
    with writer(tmp_path) as buffer:
        buffer.extend(x=[np.inf] * 6, done=[False] * 3 + [True] * 3, stream=[0, 1] * 3)
    rows = run("show", tmp_path, "--row", 3, "--json").json()
    assert [(row["id"], row["fields"]["x"]) for row in rows] == [(1, "inf"), (3, "inf")]


def test_names_and_strings_from_a_store_stay_text(run, tmp_path):
    odd = "[/red]:smile:\x1b]0;title\x07\x9b\n\u202e"
    with writer(tmp_path, fields={"info": Field("json")}) as buffer:
        buffer.extend({odd: [np.nan] * 20, "text": [odd] * 20, "info": [{odd: odd}] * 20})
        buffer.attrs[odd] = odd
        buffer.checkpoint(odd)
    for command in (["info"], ["stats"], ["show"], ["show", "-p", 0], ["checkpoints", "list"]):
        out = run(*command, tmp_path).out
        assert r"[/red]:smile:\x1b]0;title\x07\x9b\n\u202e" in out
        assert out.replace("\n", "").isprintable()
    assert run("check", tmp_path, status=1).out.replace("\n", "").isprintable()


def test_help_has_examples_and_there_is_a_version(run):
    listed = re.findall(r"^  (\w+)  ", run("--help").out.split("Commands:")[1], re.MULTILINE)
    assert len(listed) == 20
    for command in listed:
        assert f"\n    diskreplay {command} " in run(command, "--help").out
    assert run_python("-m", "diskreplay", "--version") == f"diskreplay {version('diskreplay')}\n"
