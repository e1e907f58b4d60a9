import re

import pytest

from tests.helpers import shared
from tools.examples import curating


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_learnt_rewards_keep_the_better_half_of_a_real_set(capsys):
    curating.main(["--dataset", str(shared("d3rlpy/pendulum_v1.1.0.h5")), "--steps", "200"])
    before, after, error = map(float, re.findall(r": (\S+)\n", capsys.readouterr().out))
    assert after > before + 50 and error < 0.9
