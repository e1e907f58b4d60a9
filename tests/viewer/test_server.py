import base64
import gc
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import requests
import torch
from torch_geometric.data import Data

from diskreplay import ReplayBuffer
from diskreplay.inspection.opening import Location
from diskreplay.viewer import server
from tests.helpers import PATIENCE, ROOT
from tests.inspection.stores import contents, episode, flip_value, with_episodes, writer
from tests.storage.stores import wait_until


def table_of(path):
    return ReplayBuffer(path, mode="r", output="numpy").episode_table()


def test_episodes_are_filtered_sorted_and_paged_as_numpy_would(serve, tmp_path):
    rng = np.random.default_rng(0)
    rewards = rng.normal(size=9000)
    rewards[[4, 5000]] = np.nan, 99
    with writer(tmp_path / "store") as buffer:
        buffer.extend(reward=rewards, done=rng.random(9000) < 0.5)
        ids = buffer.episode_table()["id"]
        buffer.label(ids, faults=rng.choice(["ab", "b", "c"], len(ids)), dropped=ids % 2 == 0)
        table = buffer.episode_table()
    ask = serve(tmp_path / "store")
    assert ask.ids(start=250) == ids[200:300].tolist()
    assert ask.ids(around=int(table["last_id"][1234])) == ids[1200:1300].tolist()
    order = np.argsort(-table["return"], kind="stable")
    assert ask.ids(sort="return", descending=True) == ids[order[:100]].tolist()
    assert ask.ids(sort="return", descending=True, start=10**6)[-1] == ids[ids <= 4][-1]
    assert (
        ask.ids(sort="label:faults", descending=True) == ids[table["faults"] == "c"][:100].tolist()
    )
    where = [["length", "≥", 4], ["label:faults", "has", "b"], ["label:dropped", "=", True]]
    passing = (table["length"] >= 4) & (table["faults"] != "c") & table["dropped"]
    assert ask.ids(where=where) == ids[passing][:100].tolist()
    dots = ask("episodes", query=ask.query(plot="return"))["dots"]
    assert len(dots["ids"]) < len(ids) / 2
    assert max(dots["values"]) == np.nanmax(table["return"])
    assert "no column 'nope'" in ask("episodes", 400, query=ask.query(sort="nope"))["error"]
    for id in (1.5, "1", 2**70):
        ask("episode", 400, id=id)


def test_a_spike_shows_in_a_long_episode_of_interleaved_streams(serve, tmp_path):
    values = np.zeros((20_000, 2), np.float32)
    values[12_345, 1], values[12_346, 1] = 500, 900
    with writer(tmp_path / "store") as buffer:
        buffer.extend(action=values, stream=np.arange(20_000) % 2)
    ask = serve(tmp_path / "store")
    found = ask("episode", id=12_345)
    assert (found["id"], found["step"], found["length"]) == (1, 6172, 10_000)
    chart = ask("signal", last_id=found["last_id"], length=10_000, field="action", dimensions=[1])
    assert (len(chart["steps"]), max(chart["series"][0])) == (2000, 500)
    assert abs(chart["steps"][np.argmax(chart["series"][0])] - 6172) <= 10


def test_the_nodes_of_a_graph_in_several_pieces_do_not_cover_each_other(serve, tmp_path):
    ring = torch.stack([torch.arange(10), torch.arange(10).roll(1)])
    with writer(tmp_path / "store") as buffer:
        buffer.add(obs=Data(edge_index=torch.cat([ring, ring + 10], dim=1), num_nodes=22))
    (url,) = serve(tmp_path / "store")("steps", last_id=0, length=1, steps=[0])[0]["pictures"]
    drawing = base64.b64decode(url.partition(",")[2]).decode()
    places = np.array(re.findall(r'cx="(.+?)" cy="(.+?)" r="5"', drawing), float)
    assert len(places) == 22
    assert torch.pdist(torch.from_numpy(places)).min() > 10


@pytest.mark.parametrize("fps", ["30", -1, True, 1e300])
def test_attrs_that_do_not_fit_are_ignored(serve, tmp_path, fps):
    with writer(tmp_path / "store") as buffer:
        buffer.add(a=np.zeros(2), b=np.zeros(2), c=np.zeros(2))
        buffer.attrs.update(fps=fps, names={"a": ["x"], "b": {"x": 0, "y": 1}, "c": "xy"})
    found = serve(tmp_path / "store")("episode", id=0)
    assert found["fps"] is None
    assert [track["names"] for track in found["tracks"]["signals"]] == [["0", "1"]] * 3


def test_undoing_a_drop_brings_that_episode_back_to_every_view(serve, tmp_path):
    path = with_episodes(tmp_path / "store", [5, 12, 3, 10], capacity=27)
    with writer(path) as buffer:
        buffer.prioritized().update(np.arange(3, 30), np.ones(27))
    ask, reader = serve(path), ReplayBuffer(path, mode="r", output="numpy", seed=0)
    views = [reader, reader.sequences(2), reader.transitions(n_step=2).prioritized()]

    def seen():
        return [set(view.sample(2000).ids.tolist()) for view in views]

    whole = seen()
    ask("edit", id=4, column="dropped", value=True)  # Its first rows are evicted.
    assert seen() == [ids - {3, 4} for ids in whole]
    with writer(path) as buffer:
        buffer.drop_episodes([17])
        buffer.label([5], good=True)
    assert ask.ids(show="dropped") == [3, 17]
    assert ask("undo") == {"text": "Undone: Dropped episode 3", "episode": 3}
    assert seen() == [ids - {17, 18, 19} for ids in whole]
    assert table_of(path)["good"].tolist() == [False, True, False]
    assert ask("undo", 400)["error"] == "There is nothing to undo."
    ask("edit", id=18, column="dropped", value=False)
    assert seen() == whole
    reader.verify()


def test_undo_gives_each_label_its_old_value_and_keeps_later_changes(serve, robot):
    ask = serve(robot)
    chosen = ask.query(where=[["length", "≥", 20]])
    assert (
        "list has changed"
        in ask("edit", 400, query=chosen, total=2, column="dropped", value=True)["error"]
    )
    assert "holds strings" in ask("edit", 400, id=0, column="label:task", value=3)["error"]
    for column in ("length", 3, None, ["label:task"]):
        assert "only labels" in ask("edit", 400, id=0, column=column, value=3)["error"]
    ask("edit", id=55, column="label:score", value=3)
    assert ask("edit", id=55, column="label:score", value=3)["text"] == "No change to episode 50"
    ask("edit", query=chosen, total=3, column="label:task", value="push")
    assert table_of(robot)["task"].tolist() == ["push", "push", "pick", "push"]
    with writer(robot) as buffer:
        buffer.label([60], task="pull")
    assert "but for 1 episode changed" in ask("undo")["text"]
    assert table_of(robot)["task"].tolist() == ["pick", "place", "pick", "pull"]
    assert table_of(robot)["score"][2] == 3
    ask("undo")
    assert np.isnan(table_of(robot)["score"]).all()


def test_an_episode_that_lacks_a_label_passes_no_test_of_its_value(serve, robot):
    with writer(robot) as buffer:
        buffer.label([0, 20], good=[True, False], score=[1, 2])
    ask = serve(robot)
    assert ask.ids(where=[["label:good", "=", False]]) == [20]
    assert ask.ids(where=[["label:score", "≠", 1]]) == [20]
    assert ask.ids(where=[["label:good", "is unset", ""]]) == [50, 60]
    assert "Labelled" in ask("edit", id=50, column="label:good", value=False)["text"]
    assert ask.ids(where=[["label:good", "=", False]]) == [20, 50]
    assert "it is false in 1 episode" in ask("undo")["text"]


def test_nothing_is_undone_across_a_restore(serve, robot):
    with writer(robot) as buffer:
        buffer.drop_episodes([20])
        buffer.checkpoint("without")
    ask = serve(robot)
    ask("edit", id=20, column="dropped", value=False)
    ask("edit", id=20, column="dropped", value=True)
    with writer(robot) as buffer:
        buffer.restore("without")
    ask("undo", 400)
    assert table_of(robot)["id"].tolist() == [0, 50, 60]


def test_a_check_of_no_rows_does_not_vouch_for_the_first_ones(serve, tmp_path):
    with writer(tmp_path / "store") as buffer:
        ask = serve(tmp_path / "store")
        ask("check")
        while (status := ask("state")["check"]["status"]) == "running":
            time.sleep(0.1)
        buffer.add(reward=np.nan)
        assert (status, ask("state")["check"]["status"]) == ("done", "waiting")


def test_many_edits_leave_few_files(serve, robot):
    ask = serve(robot)
    for score in range(40):
        ask("edit", id=0, column="label:score", value=score)
    assert len(list(robot.glob("revisions-*"))) < 20
    assert table_of(robot)["score"][0] == 39


def test_edits_need_leave_no_other_writer_and_the_same_store(serve, robot):
    before, drop = contents(robot), {"id": 0, "column": "dropped", "value": True}
    assert "read-only: just looking" in serve(robot, "just looking")("edit", 409, **drop)["error"]
    assert contents(robot) == before
    ask = serve(robot)
    with writer(robot):
        assert "another process is writing" in ask("edit", 409, **drop)["error"]
    assert ask("state")["read_only"] == ""
    shutil.rmtree(robot)
    ask("edit", 409, **drop)
    assert not robot.exists()


def test_an_edit_leaves_open_episodes_open(serve, tmp_path):
    with writer(tmp_path / "store") as buffer:
        buffer.extend(obs=[0, 1, 2], done=[True, False, False], stream=[0, 0, 1])
    ask = serve(tmp_path / "store")
    ask("edit", id=1, column="label:good", value=True)
    ask("edit", id=0, column="dropped", value=True)
    assert table_of(tmp_path / "store")["ending"].tolist() == ["open", "open"]


def test_what_was_meant_for_a_replaced_store_is_not_done_to_the_new_one(serve, robot):
    ask, drop = serve(robot), {"id": 0, "column": "dropped", "value": True}
    ask("edit", **drop)
    shutil.rmtree(robot)
    with_episodes(robot, [2, 3])
    ask("edit", 409, **drop | {"id": 20})
    wait_until(lambda: ask("state")["replaced"])
    assert "replaced" in ask("edit", 400, **drop)["error"]
    ask("undo", 400)
    assert ask.ids() == table_of(robot)["id"].tolist() == [0, 2]


def test_a_checkpoint_is_shown_and_checked_beside_a_writer(serve, robot):
    with writer(robot) as buffer:
        buffer.checkpoint("v1")
        buffer.drop_episodes([20])
        ask = serve(Location(robot, "v1"), "this is a checkpoint")
        ask("check")
        wait_until(lambda: ask("state")["check"]["status"] != "running")
        assert (ask.ids(), ask.ids(show="faulty")) == ([0, 20, 50, 60], [20])
        assert ask("state")["read_only"] == "this is a checkpoint"


def test_other_tokens_hosts_origins_and_files_are_refused(serve, robot):
    address = serve(robot).address
    root, token = address.rstrip("/").rsplit("/", 1)

    def status(url, method="GET", **headers):
        return requests.request(method, url, headers=headers, json={}, timeout=60).status_code

    assert status(address) == status(address, Host="localhost:9") == 200
    assert status(f"{address}api/state", "POST", Origin=root) == 200
    for url in (f"{root}/", f"{root}/{token[:-1]}/", f"{root}/é/", f"{root}/api/state"):
        assert status(url) == status(url, "POST") == 403
    for host in ("example.com", "127.0.0.1.example.com", "localhost:80.example.com"):
        assert status(address, Host=host) == 403
    for origin in ("http://example.com", "null", "http://127.0.0.1:9"):
        assert status(f"{address}api/state", "POST", Origin=origin) == 403
    for name in ("server.py", "..%2fserver.py", "%2fetc%2fpasswd", "state", "api/keep_up"):
        assert status(address + name) == 404


def test_a_damaged_row_is_an_error_and_its_neighbours_play(serve, tmp_path):
    rows = episode(np.random.default_rng(0), 5)
    with writer(tmp_path / "store") as buffer:
        buffer.extend(rows)
    chunk = flip_value(tmp_path / "store", rows["reward"][2].tobytes())
    ask = serve(tmp_path / "store")
    assert chunk.name in ask("steps", 409, last_id=4, length=5, steps=[2])["error"]
    assert ask("steps", last_id=4, length=5, steps=[3])[0]["signals"][-1] == [rows["reward"][3]]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_idle_viewer_lets_evicted_chunks_go(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(server, "_TIDY_SECONDS", 0.05)
    path = with_episodes(tmp_path / "ring", [100], capacity=1000)
    serve(path)("steps", last_id=99, length=100, steps=[0])
    with writer(path) as buffer:
        buffer.extend(episode(np.random.default_rng(0), 1000))
        while (path / "chunk-00000001.h5").exists():
            buffer.extend(episode(np.random.default_rng(0), 1000))
    gc.collect()
    wait_until(lambda: f"{path}/chunk-00000001.h5" not in Path("/proc/self/maps").read_text())


def test_the_command_serves_a_dataset_and_leaves_nothing_behind(tmp_path):
    np.savez(tmp_path / "data.npz", **episode(np.random.default_rng(0), 7))
    (scratch := tmp_path / "scratch").mkdir()
    opened = tmp_path / "opened"
    (browser := tmp_path / "browser").write_text(
        f'#!/bin/sh\necho "$1" > {opened}.new\nmv {opened}.new {opened}'
    )
    browser.chmod(0o700)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "diskreplay", "view", tmp_path / "data.npz", "--edit"]
    with subprocess.Popen(
        [*command, "--port", str(port)],
        stdout=subprocess.PIPE,
        text=True,
        cwd=ROOT,
        env=os.environ | {"TMPDIR": str(scratch), "BROWSER": str(browser)},
    ) as process:
        try:
            address = process.stdout.readline().strip()
            assert address.startswith(f"http://127.0.0.1:{port}/")
            state = requests.post(f"{address}api/state", json={}, timeout=PATIENCE).json()
            assert (state["title"], state["rows"]) == ("data.npz", 7)
            assert "import it" in state["read_only"]
            wait_until(opened.exists)
            link = Path(opened.read_text().strip().removeprefix("file://"))
            assert address in link.read_text()
            assert link.stat().st_mode & 0o077 == 0
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0
    assert not list(scratch.iterdir())
