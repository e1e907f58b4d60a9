"""Programs that end without `close`."""

import gc
import json
import os
import subprocess
import sys
from unittest.mock import ANY

import pytest

from diskreplay import ReplayBuffer
from tests.helpers import PATIENCE, ROOT
from tests.mirror.stores import held_at, opened, rows
from tests.storage.stores import wait_until

# Each ending has a mirror of its own, so that one process can try them all.
ENDINGS = """
import multiprocessing, sys, tempfile, threading
import diskreplay

kept = []

def record(name, path=None):
    buffer = diskreplay.ReplayBuffer(path or name, output="numpy", mirror=f"{sys.argv[1]}/{name}")
    buffer.extend(x=range(5))
    buffer.prioritized().update([1, 3], [7.0, 9.0])
    return buffer

def keep(name, path=None):
    kept.append(record(name, path))

def leave_to_a_thread(name):
    buffer = diskreplay.ReplayBuffer(name, output="numpy", mirror=f"{sys.argv[1]}/{name}")
    def work():
        threading.main_thread().join()
        buffer.extend(x=range(5))
        buffer.prioritized().update([1, 3], [7.0, 9.0])
    kept.append(buffer)
    threading.Thread(target=work).start()

with diskreplay.ReplayBuffer("warm", output="numpy") as warm:
    warm.extend(x=range(5))
    warm.prioritized().update([1], [7.0])
for end in (keep, record, leave_to_a_thread):
    child = multiprocessing.get_context("fork").Process(target=end, args=[f"child-{end.__name__}"])
    child.start()
    child.join()
    assert child.exitcode == 0
folder = tempfile.TemporaryDirectory(dir=".")
keep("temporary", folder.name)
for end in (keep, leave_to_a_thread, record):
    end(end.__name__)
"""

LOSSES = """
import os, tempfile, warnings
import diskreplay

warnings.simplefilter("ignore")
with tempfile.TemporaryDirectory(dir=".") as folder:
    gone = diskreplay.ReplayBuffer(folder, output="numpy", mirror="far-gone")
    gone.extend(x=range(5))
    gone.checkpoint()
    gone.extend(x=range(3))
with tempfile.TemporaryDirectory(dir=".") as folder:
    whole = diskreplay.ReplayBuffer(folder, output="numpy", mirror="far-whole")
    whole.extend(x=range(5))
    whole.checkpoint()
os.mkdir("disk")
unmounted = diskreplay.ReplayBuffer("kept", output="numpy", mirror="disk/far")
unmounted.extend(x=range(4))
os.rmdir("disk")
"""


def stderr_of(program, *arguments, cwd):
    command, environment = [sys.executable, "-c", program, *arguments], dict(os.environ)
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=PATIENCE, cwd=cwd, env=environment
    )
    assert done.returncode == 0, done.stderr
    return done.stderr.splitlines()


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_the_mirror_has_every_row_and_priority_however_the_program_ends(
    tmp_path, request, monkeypatch, kind
):
    (far := tmp_path / "far").mkdir()
    if kind == "s3":
        far = request.getfixturevalue("s3")
        for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):  # A name must be looked up.
            monkeypatch.setenv(name, os.environ[name].replace("127.0.0.1", "localhost"))
        # As after a long run, in which the client's connections and addresses have expired.
        forgetful = {"connector_args": {"use_dns_cache": False, "keepalive_timeout": 0.001}}
        monkeypatch.setenv("FSSPEC_S3", json.dumps({"config_kwargs": forgetful}))
    said = stderr_of(ENDINGS, str(far), cwd=tmp_path)
    with opened(tmp_path / "closed", mirror=f"{far}/closed") as buffer:
        buffer.extend(x=range(5))
        buffer.prioritized().update([1, 3], [7.0, 9.0])
    names = ["keep", "record", "leave_to_a_thread"]
    names += ["temporary", *(f"child-{name}" for name in names)]
    expected = held_at(f"{far}/closed") | {"version": ANY, "origin": ANY}
    assert {name: held_at(f"{far}/{name}") for name in names} == dict.fromkeys(names, expected)
    assert [line.partition(" of ")[0] for line in said] == 7 * ["diskreplay: starting a new mirror"]


def test_what_a_last_push_could_not_send_is_said_on_stderr(tmp_path):
    unmounted, gone = (line for line in stderr_of(LOSSES, cwd=tmp_path) if "starting" not in line)
    assert "far-gone lacks" in gone and "3 rows" in gone and "was deleted" in gone
    assert "disk/far lacks" in unmounted and "4 rows" in unmounted
    assert "`diskreplay push`" in unmounted and not (tmp_path / "disk").exists()
    assert held_at(tmp_path / "far-gone")["x"] == list(range(5))


def test_a_handle_that_is_dropped_pushes_once_more(tmp_path):
    opened(tmp_path / "store", mirror=tmp_path / "copy").extend(rows(0, 2))
    gc.collect()
    wait_until((tmp_path / "copy").exists)
    assert held_at(tmp_path / "copy")["x"] == [0, 1]


LATE = """
import threading
import diskreplay

def work():
    threading.main_thread().join()
    with diskreplay.ReplayBuffer("store", output="numpy", mirror="far") as buffer:
        buffer.extend(obs=[0.0, 1.0, 2.0], terminated=[False, False, True])
        diskreplay.export_dataset(buffer, "out.npz", format="npz")
        mean = diskreplay.mean_std(buffer, "obs")[0]
    with diskreplay.import_dataset("out.npz", "back", output="numpy") as back:
        print(len(back), float(mean))

threading.Thread(target=work).start()
"""


def test_a_thread_may_begin_after_the_main_one_has_ended(tmp_path):
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", LATE]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, timeout=PATIENCE)
    assert done.stdout.split() == [b"3", b"1.0"], done.stderr
    assert len(ReplayBuffer(tmp_path / "far", mode="r", output="numpy")) == 3
