"""A public robot set is recorded further, while another process trains on a checkpoint of it."""

import json
import shutil
import subprocess
import sys
import zlib

import numpy as np
import pytest

from diskreplay import import_dataset
from tests.helpers import PATIENCE, ROOT, shared
from tests.mirror.stores import opened

# It takes one step for each line on stdin, so the test knows that it runs beside the recorder.
TRAINER = """
import json, sys, zlib
import numpy as np
from diskreplay import ReplayBuffer

path, mirror = sys.argv[1:]
with ReplayBuffer(path, mode="r", checkpoint="v1", mirror=mirror, output="numpy", seed=0) as data:
    view, mean = data.windows({"action": range(4)}), 0.0
    for step, _ in enumerate(sys.stdin, 1):
        batch = view.sample(4)
        mean += (batch["action"].mean() - mean) / step
        log = {"data": data.version, "rows": len(data), "newest": int(batch.ids.max())}
        actions = data.steps(keys=["action"])[:]["action"]
        log |= {"actions": zlib.crc32(actions.tobytes()), "mean": float(mean)}
        print(json.dumps(log), flush=True)
"""


@pytest.mark.filterwarnings("ignore:robot_sim.PickNPlace")
def test_nothing_is_lost_on_either_side(tmp_path):
    source, mirror = shared("lerobot/robot_sim.PickNPlace"), tmp_path / "mirror"
    import_dataset(source, tmp_path / "robot").close()
    shutil.copytree(tmp_path / "robot", tmp_path / "new-takes")

    def trainer(path):
        command = [sys.executable, "-c", TRAINER, path, mirror]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen(command, text=True, cwd=ROOT, **pipes)

    def step(process):
        print(file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    with (
        opened(tmp_path / "robot", mirror=mirror) as recorder,
        opened(tmp_path / "new-takes", mode="r") as takes,
    ):
        recorder.checkpoint("v1")
        first, count, actions = recorder.version, len(recorder), recorder.steps(keys=["action"])[:]
        # One trains on the recorder's own disk, and one on another machine.
        with trainer(recorder.path) as near, trainer(tmp_path / "cluster") as far:
            logs = [step(near), step(far)]
            for id in takes.episode_table()["id"]:
                recorder.extend(takes.where(episodes=[id]))
                recorder.write([0], action=np.zeros_like(actions["action"][0]))
                recorder.label([len(recorder) - 1], week=2)
                recorder.checkpoint("v2")
                logs += [step(near), step(far)]
            for process in (near, far):
                process.stdin.close()
                assert process.wait(PATIENCE) == 0
        second, newest = recorder.version, recorder[-1]

    checksum = zlib.crc32(actions["action"].tobytes())
    assert {(log["data"], log["rows"], log["actions"]) for log in logs} == {
        (first, count, checksum)
    }
    assert all(log["newest"] < count and np.isfinite(log["mean"]) for log in logs)
    for name in ("robot", "cluster"):
        with opened(tmp_path / name, mode="r", mirror=mirror) as buffer:
            buffer.verify()
            assert (buffer.version, len(buffer)) == (second, 2 * count) and second != first
            assert buffer.checkpoints() == ["v1", "v2"]
            assert buffer.episode_table()["week"][5:].tolist() == [2] * 5
            np.testing.assert_array_equal(
                buffer.steps(keys=["action"])[count:]["action"], actions["action"]
            )
            np.testing.assert_equal(buffer[-1], newest)
