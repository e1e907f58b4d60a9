"""The same rows in diskreplay and in the buffers that it is compared with."""

from collections.abc import Callable
from pathlib import Path

import cpprb
import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.buffers import ReplayBuffer as SB3Buffer
from tensordict import TensorDict
from tianshou.data import ReplayBuffer as TianshouBuffer
from torchrl.data import LazyMemmapStorage
from torchrl.data import ReplayBuffer as TorchRLBuffer

Rows, Tensors = dict[str, np.ndarray], dict[str, torch.Tensor]


def sb3(rows: Rows, action_dtype: type = np.float32) -> SB3Buffer:
    obs, action = rows["obs"], rows["action"].reshape(len(rows["obs"]), -1)
    spaces = Box(0, 255, obs.shape[1:], obs.dtype), Box(0, 9, action.shape[1:], action_dtype)
    buffer = SB3Buffer(len(obs), *spaces, device="cpu")
    buffer.observations[:, 0], buffer.next_observations[:, 0] = obs, rows["next_obs"]
    buffer.actions[:, 0], buffer.rewards[:, 0] = action, rows["reward"]
    buffer.dones[:, 0], buffer.timeouts[:, 0] = rows["terminated"], rows["truncated"]
    buffer.full = True
    return buffer


def cpprb_buffer(rows: Rows, kind: type = cpprb.ReplayBuffer) -> cpprb.ReplayBuffer:
    forms = {name: {"shape": v.shape[1:] or 1, "dtype": v.dtype} for name, v in rows.items()}
    buffer = kind(len(rows["obs"]), forms)
    buffer.add(**rows)
    return buffer


def as_tensors(batch: Rows) -> Tensors:
    return {name: torch.from_numpy(values) for name, values in batch.items()}


def tianshou(rows: Rows) -> Callable[[int], object]:
    flags = rows["terminated"], rows["truncated"], rows["terminated"] | rows["truncated"]
    buffer = TianshouBuffer.from_data(
        rows["obs"], rows["action"], rows["reward"], *flags, rows["next_obs"]
    )
    return lambda count: buffer.sample(count)[0].to_torch_()


def torchrl(rows: Rows, folder: Path, **options: object) -> TorchRLBuffer:
    count = len(next(iter(rows.values())))
    buffer = TorchRLBuffer(storage=LazyMemmapStorage(count, scratch_dir=folder), **options)
    buffer.extend(TensorDict(as_tensors(rows), [count]))
    return buffer


class PlainTensors:
    """The buffer that people write by hand: a ring of preallocated tensors, and `index_select`.

    It starts full of `rows`. It writes through NumPy views, which is quicker than through torch.
    """

    def __init__(self, rows: Rows) -> None:
        self.tensors = {name: torch.tensor(values) for name, values in rows.items()}
        self._arrays = {name: tensor.numpy() for name, tensor in self.tensors.items()}
        self.capacity, self._next = len(next(iter(rows.values()))), 0

    def add(self, **row: object) -> None:
        at = self._next
        for name, array in self._arrays.items():
            array[at] = row[name]
        self._next = (at + 1) % self.capacity

    def extend(self, **rows: np.ndarray) -> None:
        start, count = self._next, len(next(iter(rows.values())))
        fit = min(count, self.capacity - start)
        for name, array in self._arrays.items():
            array[start : start + fit] = rows[name][:fit]
            if fit < count:
                array[: count - fit] = rows[name][fit:]
        self._next = (start + count) % self.capacity

    def sample(self, count: int) -> Tensors:
        return self.read(torch.randint(self.capacity, (count,)))

    def read(self, positions: torch.Tensor) -> Tensors:
        return {name: tensor.index_select(0, positions) for name, tensor in self.tensors.items()}

    def runs(self, starts: torch.Tensor, count: int, steps: torch.Tensor) -> Tensors:
        """`count` sequences, each of the rows at `steps` from one of the `starts`."""
        batch = self.read((starts.take(torch.randint(len(starts), (count, 1))) + steps).flatten())
        return {name: rows.view(count, -1, *rows.shape[1:]) for name, rows in batch.items()}


class PlainPriorities:
    """Prioritized replay by hand: a running sum of the priorities, and `searchsorted`."""

    def __init__(self, plain: PlainTensors, priorities: np.ndarray) -> None:
        self._plain, self._chances = plain, torch.tensor(priorities) ** 0.6

    def sample(self, count: int) -> Tensors:
        sums = self._chances.cumsum(0)
        positions = torch.searchsorted(sums, torch.rand(count, dtype=sums.dtype) * sums[-1])
        drawn = self._chances[positions]
        weights = (drawn.min() / drawn) ** 0.4
        return self._plain.read(positions) | {"ids": positions, "weights": weights}

    def update(self, positions: torch.Tensor, priorities: torch.Tensor) -> None:
        self._chances[positions] = priorities.double() ** 0.6
