import re

import numpy as np
import pytest

from tests.helpers import shared
from tools.examples import action_chunks


@pytest.mark.filterwarnings("ignore:.*skipped each episode's seed")
def test_the_loss_on_held_out_demonstrations_falls(capsys):
    action_chunks.main([str(shared("minari/D4RL/door/human-v2")), "--epochs=6"])
    output = capsys.readouterr().out
    assert sum(map(int, re.search(r"(\d+) windows.* (\d+) held out", output).groups())) == 6729
    untrained, *losses = map(float, re.findall(r"validation loss (\S+)", output))
    assert len(losses) == 6
    assert losses[-1] < 0.5 * untrained
    assert losses[-1] < 0.85 * losses[0]


def test_padding_is_left_out_of_the_loss(new):
    buffer = new(output="torch")
    for step in range(3):
        buffer.add(obs=np.zeros(1), action=np.full(1, step + 1.0), terminated=step == 2)
    batch = buffer.windows(action_chunks.OFFSETS)[:]
    errors = action_chunks.errors(lambda obs: 0, batch)
    assert errors.tolist() == [1, 4, 9, 4, 9, 9]
