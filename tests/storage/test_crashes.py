"""A short run of the crash rig, and proof that it would notice a missing sync."""

import re
from random import Random

import pytest

from diskreplay import CorruptStoreError
from tests.helpers import run_python
from tools.crash.checks import BrokenPromiseError
from tools.crash.disk import SYNCS
from tools.crash.losses import run_losses
from tools.crash.rows import FRAMES
from tools.crash.workload import small_chunks


def test_kills_and_power_losses_lose_and_tear_nothing():
    report = run_python("-m", "tools.crash", "--kills", 80, "--losses", 200, "--jobs", 1)
    for moment in ("create", "writing a commit", "before a state sync", "of cameras", "of graphs"):
        assert re.search(rf"[1-9]\d*  {moment}\n", report)
    assert re.search(r"[1-9]\d*  kills of a push to ", report) and "under a push" in report


@pytest.mark.parametrize("sync", SYNCS)
def test_the_rig_catches_a_removed_sync(in_memory, sync):
    faults = (BrokenPromiseError, CorruptStoreError, FileNotFoundError)
    with small_chunks(), pytest.raises(faults):
        run_losses(FRAMES, in_memory, 1000, Random(0), without=sync)
