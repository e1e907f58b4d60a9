import re

from diskreplay import ReplayBuffer
from tests.helpers import run_warm


def test_the_demo_loses_no_row_and_learns_to_balance(tmp_path):
    path = tmp_path / "store"
    output = run_warm("-m", "tools.examples.demo", "--path", path, "--rows", 3000, "--steps", 200)
    acknowledged = int(re.search(r"after (\d+) steps", output)[1])
    with ReplayBuffer(path, mode="r") as buffer:
        assert 3000 <= acknowledged <= len(buffer) <= acknowledged + 1
    assert int(re.search(r"mean return: (\d+)", output)[1]) > 150
    assert "next_obs" in output.partition("diskreplay info")[2]
