import ale_py
import h5py
import numpy as np

from diskreplay import Field
from tests.helpers import folder_bytes


def test_breakout_frames_are_exact_and_ten_times_smaller(new):
    envs = ale_py.AtariVectorEnv("breakout", 1, stack_num=1)
    frames = [envs.reset(seed=0)[0][0, 0].copy()]
    for action in np.random.default_rng(0).integers(0, 4, (3000, 1)):
        frames.append(envs.step(action)[0][0, 0].copy())
    frames = np.stack(frames)
    buffer = new(fields={"obs": Field(compress=True)})
    buffer.extend(obs=frames[:-1], next_obs=frames[1:])
    batch = buffer.steps(stack=4).read(np.arange(3, 3000, 7))
    assert (batch["obs"] == frames[batch.ids[:, None] + np.arange(-3, 1)]).all()
    assert (batch["next_obs"] == frames[batch.ids[:, None] + np.arange(-2, 2)]).all()
    buffer.close()
    assert folder_bytes(buffer.path) < frames.nbytes / 10


def test_noise_takes_no_more_room_when_compressed(new):
    noise = np.random.default_rng(0).integers(0, 256, (2000, 1000), np.uint8)
    noise[::100] = 0
    buffer, lengths = new(fields={"x": Field(compress=True)}), []
    buffer.extend(x=noise)
    assert (buffer[:]["x"] == noise).all()
    buffer.close()
    for chunk in sorted(buffer.path.glob("*.h5")):
        with h5py.File(chunk, "r") as file:
            lengths += [length for _, length in file["rows"]["x"].tolist() if length]
    assert [length == 1000 for length in lengths] == noise.any(axis=1).tolist()
    assert max(lengths[::100]) < 50
