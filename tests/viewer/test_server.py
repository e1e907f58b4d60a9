import base64
import gc
import io
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import requests
import torch
from PIL import Image
from torch_geometric.data import Data

from diskreplay import Field, ReplayBuffer, inspection, merge
from diskreplay.inspection.opening import Location
from diskreplay.viewer import server
from tests.helpers import PATIENCE, ROOT
from tests.inspection.stores import episode, flip_value, with_episodes, writer
from tests.storage.stores import wait_until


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
    (picture,) = serve(tmp_path / "store")("steps", last_id=0, length=1, steps=[0])[0]["pictures"]
    drawing = base64.b64decode(picture["url"].partition(",")[2]).decode()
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


def test_filters_take_what_people_type_and_pass_no_episode_that_lacks_the_label(serve, robot):
    with writer(robot) as buffer:
        buffer.label([0, 20], good=[True, False], score=[1000, 2])
    ask = serve(robot)
    for *where, ids in [
        ("label:good", "=", "false", [20]),
        ("label:good", "is unset", "", [50, 60]),
        ("label:score", "≠", "1,000", [20]),
        ("label:task", "has", "PIC", [0, 50]),
        ("return", ">", "20", [50]),
    ]:
        assert ask.ids(where=[where]) == ids


def test_a_task_that_is_a_text_field_is_counted_as_by_stats_and_lists_its_episodes(serve, tmp_path):
    with writer(tmp_path) as buffer:
        buffer.extend(subtask=["a"] * 3, task=["7", "push", "7"], done=[True] * 3)
        buffer.label(0, multitask=True)
    ask = serve(tmp_path)
    assert ask("counts")["task"] == inspection.stats(tmp_path)["labels"]["task"]
    assert list(ask("counts")) == ["task", "label:multitask"]
    assert ask.ids(where=[["task", "=", "7"]]) == [0, 2]


def test_partly_evicted_episodes_are_marked_and_do_not_sort_as_the_worst(serve, tmp_path):
    path = with_episodes(tmp_path / "store", [10, 12, 5], capacity=20)
    merge([ReplayBuffer(path, mode="r")], tmp_path / "copy").close()
    for ask in (serve(path), serve(tmp_path / "copy")):
        rows = ask("episodes", query=ask.query(sort="length"))["rows"]
        marks = [(row["length"], row["evicted"]) for row in rows]
        assert marks == [(5, False), (12, False), (3, True)]


def test_findings_name_their_dimension_and_vouch_only_for_what_was_checked(serve, tmp_path):
    rng = np.random.default_rng(0)
    obs = (rng.normal(size=(301, 600)) * np.r_[1000, np.ones(599)]).astype(np.float32)
    action = obs[:300].copy()
    action[150, 550], obs[300, 77] = 90, np.nan  # Dimension 0 moves more, and is healthy.
    with writer(tmp_path / "store") as buffer:
        done = np.arange(300) % 100 == 99
        buffer.extend(obs=obs[:-1], next_obs=obs[1:], action=action, reward=~done, truncated=done)
        buffer.drop_episodes([0])
    ask = serve(tmp_path / "store")
    assert (ask.ids(show="clean"), ask.ids(show="unchecked")) == ([], [100, 200])
    ask.check()
    faults = [ask("episode", id=id)["faults"][0] for id in (100, 200)]
    places = [(fault["field"], fault["dimension"], fault["first"]) for fault in faults]
    assert places == [("action", 550, 50), ("next_obs", 77, 99)]
    ask("drop", id=0, dropped=False)
    ask("annotate", last_id=199, length=100, field="subtask", value="lift", steps=[0, 5])
    assert (ask.ids(show="clean"), ask.ids(show="unchecked")) == ([], [0])
    assert [row["faults"] for row in ask("episodes", query=ask.query())["rows"]] == [None, 1, 1]
    with writer(tmp_path / "store") as buffer:
        buffer.write([150], action=np.zeros(600))
    assert ask.ids(show="unchecked") == [0, 100, 200]


def test_what_is_cut_down_says_so(serve, tmp_path):
    graph = Data(edge_index=torch.randint(5000, (2, 20_000)), pos=torch.rand(5000, 2))
    still, text = np.zeros((2, 30)), "a line\n" * 500
    still[1, [12, 25]] = 1
    with writer(tmp_path / "store") as buffer:
        buffer.extend(obs=[graph] * 2, action=still, text=[text, "x" * 100_001])
    ask, episode = serve(tmp_path / "store"), {"last_id": 1, "length": 2}
    first, second = ask("steps", steps=[0, 1], **episode)
    assert re.fullmatch(r"120 of 5,000 nodes, \d+ of 20,000 edges", first["pictures"][0]["remark"])
    assert first["texts"] == [text]
    assert second["texts"][0].startswith("(the first 100,000 of 100,001 characters)")
    assert ask("signal", field="action", **episode)["dimensions"] == [12, 25]


def test_any_checkpoint_is_shown_with_its_version_and_is_read_only(serve, robot):
    with writer(robot) as buffer:
        buffer.checkpoint("v1")
        old = buffer.version
        buffer.drop_episodes([20])
        ask = serve(Location(robot, "v1"))
        ask.check()
        assert (ask.ids(), ask.ids(show="faulty")) == ([0, 20, 50, 60], [20])
        buffer.checkpoint("v 2")
        new = buffer.version
    states = [ask("state", at=at) for at in (None, "v 2", "")]
    assert [(s["title"], s["version"], s["episodes"], s["read_only"]) for s in states] == [
        ("robot at v1", old, 4, "this is a checkpoint"),
        ("robot at v 2", new, 3, "this is a checkpoint"),
        ("robot", new, 3, ""),
    ]
    assert all(state["checkpoints"] == ["v1", "v 2"] for state in states)
    ask("drop", 409, at="v1", id=0, dropped=True)
    assert "nope" in ask("state", 400, at="nope")["error"]
    with writer(robot) as buffer:
        buffer.checkpoint("v1")
    replaced = ask("state")
    assert (replaced["version"], replaced["store"] == states[0]["store"]) == (new, False)


def test_a_check_of_no_rows_does_not_vouch_for_the_first_ones(serve, tmp_path):
    with writer(tmp_path / "store") as buffer:
        ask = serve(tmp_path / "store")
        ask.check()
        status = ask("state")["check"]["status"]
        buffer.add(reward=np.nan)
        assert (status, ask("state")["check"]["status"]) == ("done", "waiting")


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
            assert (state["title"], state["rows"], state["version"]) == ("data.npz", 7, None)
            assert "import it" in state["read_only"]
            wait_until(opened.exists)
            link = Path(opened.read_text().strip().removeprefix("file://"))
            assert address in link.read_text()
            assert link.stat().st_mode & 0o077 == 0
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0
    assert not list(scratch.iterdir())


def test_a_picture_s_scale_follows_its_field(serve, tmp_path):
    with writer(tmp_path / "store") as buffer:
        buffer.extend(reward=[0.0], view=np.full((1, 16, 16), 200, np.uint8))
        ask = serve(tmp_path / "store")
        ask("steps", last_id=0, length=1, steps=[0])
        buffer.remove_field("view")
        buffer.add_field("view", Field("float32", (16, 16)), fill=0)
        buffer.write([0], view=np.eye(16, dtype=np.float32)[None] / 2)
        (row,) = ask("steps", last_id=0, length=1, steps=[0])
    picture = Image.open(io.BytesIO(base64.b64decode(row["pictures"][0]["url"].split(",")[1])))
    assert np.array_equal(picture.convert("L"), 255 * np.eye(16))
