import re

import numpy as np
import pytest

from diskreplay import export_dataset
from tools.examples import pusht


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_policy_learns_where_a_dot_is_from_frames_alone(new, tmp_path, capsys):
    places = np.random.default_rng(0).integers(0, 16, (600, 2)).repeat(2, axis=0)
    frames = np.zeros((len(places), 16, 16, 3), np.uint8)
    frames[np.arange(len(places)), *places.T] = 255
    buffer = new()
    buffer.extend(obs={"img": frames}, action=places * 32.0, truncated=np.arange(1200) % 2)
    export_dataset(buffer, tmp_path / "dots.zarr.zip", format="zarr")
    pusht.main([str(tmp_path / "dots.zarr.zip"), "--epochs=8"])
    untrained, *losses = map(float, re.findall(r"validation loss (\S+)", capsys.readouterr().out))
    assert losses[-1] < 0.3 * untrained
