"""The rows that the benchmarks store."""

from pathlib import Path

import numpy as np

from diskreplay import ReplayBuffer

EPISODE = 1000
FRAME = 84 * 84


def _rest(count: int, action: np.ndarray) -> dict[str, np.ndarray]:
    return {
        "action": action,
        "reward": np.ones(count, np.float32),
        "terminated": np.arange(count)[::-1] % EPISODE == 0,
        "truncated": np.zeros(count, bool),
    }


def small_rows(count: int) -> dict[str, np.ndarray]:
    """The size of HalfCheetah's: 17 observations and 6 actions, in episodes of 1,000 steps."""
    random = np.random.default_rng(0)
    obs = random.random((count + 1, 17), np.float32)
    return {"obs": obs[:-1], "next_obs": obs[1:]} | _rest(count, random.random((count, 6), "f4"))


def frame_rows(count: int = EPISODE) -> dict[str, np.ndarray]:
    """Atari's 84 x 84 frames, as noise, so that none is shared by chance."""
    frames = np.random.default_rng(0).integers(0, 256, (count + 1, 84, 84), np.uint8)
    return {"obs": frames[:-1], "next_obs": frames[1:]} | _rest(count, np.zeros(count, np.int64))


def vector_steps(envs: int, count: int) -> list[dict[str, np.ndarray]]:
    """Steps that follow one another in a cycle. An env whose episode ends is reset at once."""
    random = np.random.default_rng(0)
    obs, ends = random.random((count, envs, 48), "f4"), random.random((count, envs)) < 0.01
    return [
        {
            "obs": np.where(ends[t - 1, :, None], -obs[t - 1], obs[t - 1]),
            "action": random.random((envs, 12), "f4"),
            "reward": random.random(envs, "f4"),
            "next_obs": obs[t],
            "terminated": ends[t],
            "truncated": np.zeros(envs, bool),
        }
        for t in range(count)
    ]


def store(path: Path, rows: dict[str, np.ndarray], count: int, **options: object) -> ReplayBuffer:
    """A full ring of `count` rows, made by storing `rows` again and again."""
    buffer = ReplayBuffer(path, count, seed=0, **options)
    while len(buffer) < count:
        buffer.extend(rows)
    buffer.commit()
    return buffer


def warm(buffer: ReplayBuffer) -> None:
    """Read every row once, so that its pages are cached and mapped."""
    for start in range(0, len(buffer), 4096):
        buffer[start : start + 4096]
