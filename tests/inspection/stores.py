"""Small stores, and ways to damage them."""

import numpy as np

from diskreplay import ReplayBuffer


def writer(path, *arguments, **options):
    return ReplayBuffer(path, *arguments, output="numpy", **options)


def episode(rng, length, ending="terminated", shape=(3,)):
    """The columns of a clean episode. `ending` is the flag set on its last row, or None."""
    states = rng.normal(size=(length + 1, *shape)).astype(np.float32)
    last = np.arange(length) == length - 1
    return {
        "obs": states[:-1],
        "action": rng.integers(0, 4, length),
        "reward": rng.normal(size=length).astype(np.float32),
        "next_obs": states[1:].copy(),
        "terminated": last & (ending == "terminated"),
        "truncated": last & (ending == "truncated"),
    }


def with_episodes(path, lengths, ending="terminated", **options):
    rng = np.random.default_rng(0)
    with writer(path, **options) as buffer:
        for length in lengths:
            buffer.extend(episode(rng, length, ending))
    return path


def flip(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 0x10]))


def flip_value(folder, value):
    """Damage the one place in a store that has these bytes."""
    (chunk,) = [file for file in folder.glob("chunk-*") if value in file.read_bytes()]
    flip(chunk, chunk.read_bytes().index(value))
    return chunk


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}
