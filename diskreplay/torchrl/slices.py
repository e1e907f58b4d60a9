"""What a `SliceSampler` asks for, drawn from a store's `sequences`."""

from typing import Any

import numpy as np
import torch

from diskreplay.buffer import ReplayBuffer
from diskreplay.errors import SchemaError
from diskreplay.fields.arguments import check_count
from diskreplay.reading.batch import Batch

_FOLLOWED = (None, ("collector", "traj_ids"), ("next", "done"))
_ADVICE = (
    "mark the last step of each trajectory in ('next', 'done'), or give their ids as "
    "('collector', 'traj_ids')"
)


class Slices:
    """Whole slices, one after another along the batch axis."""

    def __init__(self, sampler: Any) -> None:
        flat = getattr(sampler, "output_layout", "flat") == "flat"
        if not (sampler.strict_length and flat) or any(sampler.span):
            raise ValueError(
                "a SliceSampler must keep its default strict_length, span and output_layout here; "
                "for other windows, use store.sequences()"
            )
        ends = getattr(sampler, "end_keys", None) or [sampler.end_key]
        self._sampler, self._ends = sampler, [key for key in ends if key]
        if not (self._ends or sampler.traj_key):
            raise ValueError(f"a SliceSampler's ends and trajectories are not used; {_ADVICE}")

    def sample(self, buffer: ReplayBuffer, count: int) -> Batch:
        slices, length = self._sampler.num_slices, self._sampler.slice_len
        if check_count(count, "batch_size") % (slices or length):
            raise ValueError(f"batch_size must be a multiple of {slices or length}, got {count}")
        length = length or count // slices
        query, store = buffer.sequences(length).query, buffer.store
        with store.lock:
            drawn = query.draw(store.generator, count // length)
            [version], starts = drawn.versions, drawn.ids
            ids = store.index.follow(version).shift(
                version.table, starts[:, None], np.arange(length)
            )
            buffer.query.follow()  # It may not have seen a row yet.
            picks = buffer.query.pick([version], ids.reshape(-1))
        return buffer.query.read(picks)

    def mark(self, data: Any) -> None:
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
                    data.set(flag, flags := torch.zeros(count, 1, dtype=torch.bool))
                if is_set:
                    flags.numpy()[length - 1 :: length] = True
        if (key := getattr(sampler, "init_key", None)) and data.get(key, None) is not None:
            data.get(key).numpy()[::length] = True

    def _check(self, data: Any, length: int) -> None:
        """The store finds episodes by its own keys, and the sampler may go by others."""
        ids = self._sampler.traj_key or "episode"  # TorchRL's choice, after a collector's.
        if not self._sampler.traj_key and data.get(("collector", "traj_ids"), None) is not None:
            ids = None
        for key in (ids, *self._ends):
            if key not in _FOLLOWED and torch.is_tensor(values := data.get(key, None)):
                steps = values.reshape(len(values) // length, length, -1)
                if (steps != steps[:, :1] if key is ids else steps[:, :-1].all(-1)).any():
                    raise SchemaError(
                        f"a slice crosses the end of a trajectory by {key!r}, which the store "
                        f"does not go by; when adding, {_ADVICE}"
                    )
