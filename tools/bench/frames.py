"""Atari frames: stacked sampling, writing, disk use and compression."""

import itertools
import os
import shutil
import statistics
from pathlib import Path

import ale_py
import numpy as np

from diskreplay import Field, ReplayBuffer
from tools.bench import peers
from tools.bench.measure import folder_bytes, race, show, timed, verdict
from tools.bench.workloads import EPISODE, FRAME, frame_rows, store, warm

ROWS = 100_000
BATCH_BYTES = 32 * 8 * FRAME


def sampling(buffer: ReplayBuffer) -> None:
    stacks = np.random.default_rng(0).integers(0, 256, (ROWS // 4, 4, 84, 84), np.uint8)
    sb3 = peers.sb3(frame_rows(ROWS // 4) | {"obs": stacks, "next_obs": stacks})
    pieces = stacks.reshape(-1)[: stacks.size // BATCH_BYTES * BATCH_BYTES].reshape(-1, BATCH_BYTES)
    sources, target = itertools.cycle(pieces), pieces[0].copy()
    times = race(
        {
            "diskreplay": lambda: buffer.transitions(stack=4).sample(32),
            "memcpy from RAM": lambda: np.copyto(target, next(sources)),
            "memcpy from the CPU's cache": lambda: np.copyto(target, pieces[0]),
            "Stable-Baselines3 (25,000 rows)": lambda: sb3.sample(32),
        }
    )
    show("32 transitions out of 100,000, stack 4, obs and next_obs", times)
    ours, from_ram, from_cache, theirs = times.values()
    verdict("times a memcpy from RAM", ours / from_ram, at_most=1.25)
    verdict("times a memcpy from the CPU's cache", ours / from_cache, at_most=1.25)
    verdict("times SB3's speed", theirs / ours, at_least=1)


def writing(folder: Path) -> None:
    rows = frame_rows()

    def once() -> list[float]:
        with open(folder / "plain", "wb", buffering=0) as file:
            plain = timed(lambda: [file.write(rows["obs"]) for _ in range(ROWS // EPISODE)])
            plain_synced = plain + timed(lambda: os.fsync(file.fileno()))
        (folder / "plain").unlink()
        with ReplayBuffer(folder / "ring", ROWS) as buffer:

            def fill() -> None:
                for _ in range(ROWS // EPISODE):
                    buffer.extend(rows)

            filling = timed(fill)
            buffer.commit()
            turning = timed(lambda: (fill(), buffer.commit()))
        shutil.rmtree(folder / "ring")
        return [plain, filling, plain_synced, turning]

    medians = [statistics.median(runs) for runs in zip(*(once() for _ in range(5)), strict=True)]
    names = (
        "plain write",
        "extend, filling a ring",
        "plain write and fsync",
        "extend, turning, commit",
    )
    show("Writing 100,000 frames (706 MB)", dict(zip(names, medians, strict=True)))
    verdict("filling, of a plain write's speed", medians[0] / medians[1], at_least=0.5)
    verdict("turning, of a synced write's speed", medians[2] / medians[3], at_least=0.5)


def compression(folder: Path) -> None:
    envs, count = ale_py.AtariVectorEnv("breakout", 1, stack_num=1), 20_000
    with ReplayBuffer(folder / "breakout", fields={"obs": Field(compress=True)}) as buffer:
        obs, ended = envs.reset(seed=0)[0][:, 0].copy(), np.zeros(1, bool)
        for action in np.random.default_rng(0).integers(0, 4, (count, 1)):
            frames, reward, terminated, truncated, _ = envs.step(action)
            flags = {"terminated": terminated, "truncated": truncated, "where": ~ended}
            buffer.extend(obs=obs, action=action, reward=reward, next_obs=frames[:, 0], **flags)
            obs, ended = frames[:, 0].copy(), terminated | truncated
    with ReplayBuffer(folder / "breakout", mode="r") as buffer:
        times = race({"diskreplay": lambda: buffer.transitions(stack=4).sample(32)})
        show("32 stacked transitions of compressed Breakout frames", times)
        verdict("milliseconds", 1000 * times["diskreplay"], at_most=1)
        verdict("times smaller", len(buffer) * FRAME / folder_bytes(buffer.path), at_least=10)


def main(folder: Path) -> None:
    rows = frame_rows()
    with store(folder / "store", rows, ROWS) as buffer:
        sizes = []
        for _ in range(ROWS // EPISODE):
            buffer.extend(rows)
            buffer.commit()
            sizes.append(folder_bytes(buffer.path))
        warm(buffer)
        sampling(buffer)
        print("\nDisk for a full ring, at its largest after a commit while the ring turns once")
        verdict("times one copy of each frame", max(sizes) / (ROWS * FRAME), at_most=1.15)
    writing(folder)
    compression(folder)
