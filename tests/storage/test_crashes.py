"""A short run of the crash rig, and proof that it would notice a missing sync."""

import re
from random import Random

import pytest

from diskreplay import CorruptStoreError
from tests.helpers import run_warm
from tools.crash.checks import BrokenPromiseError
from tools.crash.disk import SYNCS
from tools.crash.kills import run_kills
from tools.crash.losses import run_losses
from tools.crash.pushes import run_pushes
from tools.crash.rows import FRAMES, NUMBERS
from tools.crash.workload import small_chunks


def test_kills_and_power_losses_lose_and_tear_nothing():
    report = run_warm("-m", "tools.crash", "--kills", 80, "--losses", 200, "--jobs", 1)
    for moment in ("before a state sync", "power losses under a push", "of cameras", "of graphs"):
        assert re.search(rf"[1-9]\d*  {moment}\n", report)


def test_kills_land_inside_the_calls_that_they_aim_at(in_memory):
    """Where one lands is up to the clock, so it goes on until they have."""
    random = Random(0)

    def lands(run, count, moment):
        return any(run(NUMBERS, in_memory, count, random)[moment] for _ in range(100))

    with small_chunks():
        assert lands(run_kills, 4, "create")
        assert lands(run_kills, 16, "writing a commit")
        assert lands(run_pushes, 1, "kills of a push to folder")


@pytest.mark.parametrize("sync", SYNCS)
def test_the_rig_catches_a_removed_sync(in_memory, sync):
    faults = (BrokenPromiseError, CorruptStoreError, FileNotFoundError)
    with small_chunks(), pytest.raises(faults):
        run_losses(FRAMES, in_memory, 1000, Random(0), without=sync)
