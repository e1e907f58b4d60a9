"""What a `SliceSampler` asks for, drawn from a store's `sequences`."""

from typing import Any

import numpy as np
import torch

from diskreplay.batch import Batch
from diskreplay.buffer import ReplayBuffer
from diskreplay.errors import SchemaError
from diskreplay.fields.arguments import check_count
from diskreplay.torchrl.streams import Boundaries


class Slices:
    """Whole slices, one after another along the batch axis."""

    def __init__(self, sampler: Any) -> None:
        flat = getattr(sampler, "output_layout", "flat") == "flat"
        if not (sampler.strict_length and flat) or any(sampler.span):
            raise ValueError(
                "a SliceSampler must keep its default strict_length, span and output_layout here; "
                "for other windows, use store.sequences()"
            )
        self._sampler, self._boundaries = sampler, Boundaries(sampler)
        if not (self._boundaries.end_keys or sampler.traj_key):
            raise ValueError(
                "a SliceSampler's ends and trajectories are not used; put them in the batches, "
                "and name their key as end_key or traj_key"
            )

    def sample(self, buffer: ReplayBuffer, count: int) -> Batch:
        slices, length = self._sampler.num_slices, self._sampler.slice_len
        if check_count(count, "batch_size") % (slices or length):
            raise ValueError(f"batch_size must be a multiple of {slices or length}, got {count}")
        length = length or count // slices
        starts = buffer.sequences(length).query.draw(buffer.store.generator, count // length).ids
        return buffer.read(buffer.shift(starts[:, None], np.arange(length)).reshape(-1))

    def flag_ends(self, data: Any) -> None:
        """Flag where each slice starts and ends, as TorchRL's losses and RNNs expect."""
        sampler, count = self._sampler, data.shape[0]
        length = sampler.slice_len or count // sampler.num_slices
        self._check(data, length)
        if key := sampler.truncated_key:
            group = key[:-1] if isinstance(key, tuple) else ()
            for flag, is_set in (
                (key, True),
                ((*group, "done"), True),
                ((*group, "terminated"), False),
            ):
                if (flags := data.get(flag, None)) is None:
                    data.set(flag, flags := torch.zeros(count, 1, dtype=torch.bool, device="cpu"))
                if is_set:
                    flags.numpy()[length - 1 :: length] = True
        if (key := getattr(sampler, "init_key", None)) and data.get(key, None) is not None:
            data.get(key).numpy()[::length] = True

    def _check(self, data: Any, length: int) -> None:
        """Refuse a slice that crosses an end: rows may have been added under another sampler."""
        if (tags := self._boundaries.tags(data)) is not None:
            before, after = (tag.reshape(-1, length, tag.shape[-1]) for tag in tags)
            if (before[:, 1:] != after[:, :-1]).any():
                raise SchemaError(
                    "a slice crosses the end of a trajectory by the sampler's traj_key or "
                    "end_key; a store goes by those only if it is filled with that sampler"
                )
