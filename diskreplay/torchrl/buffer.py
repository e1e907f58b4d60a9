"""`DiskReplayBuffer`: the interface of TorchRL's `TensorDictReplayBuffer` over a store."""

import json
import os
import threading
import uuid
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NoReturn, Self

import numpy as np
import torch
from tensordict import TensorDictBase
from torch.nn.parameter import is_lazy
from torchrl.data import RandomSampler, SliceSampler
from torchrl.envs import Compose, MultiStepTransform

from diskreplay.buffer import ReplayBuffer
from diskreplay.common.urls import local_path
from diskreplay.errors import SchemaError
from diskreplay.fields.arguments import check_count, check_exponent
from diskreplay.fields.field import Field
from diskreplay.fields.numbers import as_array
from diskreplay.fields.roles import FLAGS
from diskreplay.store.atomic import staged
from diskreplay.torchrl.keys import (
    check_flags,
    group_roles,
    options_of,
    present_layout,
    put_together,
    take_apart,
)
from diskreplay.torchrl.slices import Slices
from diskreplay.torchrl.streams import TRAJECTORY, Boundaries, Streams

_LAYOUT, _SAVE_FILE = "torchrl_layout", "diskreplay.json"
_MEDIAN = partial(np.quantile, q=0.5, method="lower")  # Torch's, which is no mean of two.
_REDUCTIONS: dict[str, Any] = {"max": np.max, "min": np.min, "mean": np.mean, "median": _MEDIAN}


class DiskReplayBuffer:
    """Replaces `TensorDictReplayBuffer` or, with `alpha`, `TensorDictPrioritizedReplayBuffer`.

    A row is one step of one env, and its `"index"` is its id. The rows that the store already
    holds are sampled too.

    Args:
        path: The store's folder.
        capacity: Rows kept. `None`: a new store is unbounded, and an existing one keeps its own.
        batch_size: The steps in a sample, unless `sample` is given another number.
        alpha: The exponent of the priorities. `None`: draws are uniform.
        beta: The exponent of a sample's `"priority_weight"`. It and `alpha` can be set later.
        eps: What is added to each priority.
        priority_key: The key of a TensorDict that holds its priorities.
        reduction: Makes one priority of a step's several: `"max"`, `"min"`, `"mean"` or `"median"`.
        sampler: A `SliceSampler`, for slices of episodes. It cannot go with `alpha`.
        transform: As for `append_transform`.
        device: Where samples go.
        pin_memory: Whether samples are put in page-locked memory.
        prefetch: It has no effect, and is taken so that a script need not change.
        fields: As for `ReplayBuffer`, as in `{"pixels": Field(compress=True)}`.
        seed: Seeds the sampling. `None`: it is drawn from torch's global generator.

    Attributes:
        store: The `diskreplay.ReplayBuffer` that holds the rows.

    Raises:
        TypeError: `sampler` is neither a `RandomSampler` nor a `SliceSampler`.
        SchemaError: The store has rows that did not come from TorchRL.
        StoreLockedError: Another buffer is writing to the store.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        capacity: float | None = None,
        *,
        batch_size: int | None = None,
        alpha: float | None = None,
        beta: float = 0.4,
        eps: float = 1e-8,
        priority_key: Any = "td_error",
        reduction: str = "max",
        sampler: Any = None,
        transform: Any = None,
        device: torch.device | str | None = None,
        pin_memory: bool = False,
        prefetch: int | None = None,
        fields: Mapping[str, Field] | None = None,
        seed: int | None = None,
    ) -> None:
        if sampler is not None and type(sampler) not in (RandomSampler, SliceSampler):
            raise TypeError(
                f"sampler takes a RandomSampler or a SliceSampler, got {type(sampler).__name__}; "
                "for priorities, pass alpha= and beta="
            )
        if reduction not in _REDUCTIONS:
            raise ValueError(f"reduction must be one of {list(_REDUCTIONS)}, got {reduction!r}")
        self._slices = Slices(sampler) if type(sampler) is SliceSampler else None
        if self._slices and alpha is not None:
            raise ValueError("slices cannot be prioritized here; leave out alpha or sampler")
        self.batch_size = None if batch_size is None else check_count(batch_size, "batch_size")
        self.alpha = None if alpha is None else check_exponent(alpha, "alpha")
        self.beta, self._eps = check_exponent(beta, "beta"), eps
        self._sampler = RandomSampler() if sampler is None else sampler
        self.priority_key, self._reduce = priority_key, _REDUCTIONS[reduction]
        self._device, self._pins = device, pin_memory
        self.transform: Any = None
        if transform is not None:
            self.append_transform(transform)
        self._lock = threading.Lock()
        self.store = buffer = ReplayBuffer(path, capacity, fields=fields, seed=seed)
        self._inner = buffer.store
        buffer.appender.trust()
        if seed is None:
            self._inner.generator.state = int(torch.randint(1 << 62, (), device="cpu"))
        self._layout: Any = self.store.attrs.get(_LAYOUT)
        self._present: tuple[object, Any] = None, {"shape": [], "keys": {}}
        """A schema, and the layout of its samples."""
        self._streams: Streams | None = None
        self._boundaries, self._left_out = Boundaries(sampler), set[str]()
        if self._layout is None and self._inner.schema().fixed:
            self.close()
            raise SchemaError(f"{path} has rows that did not come from TorchRL; give another path")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a DiskReplayBuffer cannot be pickled or copied, since its store has one writer. To "
            "save it, use state_dict or dumps; with a collector of several processes, call extend "
            "yourself; to read elsewhere, pass on its store"
        )

    def __len__(self) -> int:
        return len(self.store)

    def __iter__(self) -> Iterator[TensorDictBase]:
        """Samples without end."""
        while True:
            yield self.sample()

    def __getitem__(self, index: Any) -> Any:
        """Rows by an int or a slice, 0 the oldest, or by their `"index"`; or one key of all."""
        if isinstance(index, str | tuple):
            return self[:][index]
        if isinstance(index, slice):
            return self._finished(self._tensordict(self.store[index]))
        if isinstance(index, int | np.integer):
            return self._finished(self._tensordict(self.store[[int(index)]]))[0]
        ids = as_array(index, "index")
        return self._finished(self._tensordict(self.store.read(ids.reshape(-1)))).reshape(ids.shape)

    @property
    def sampler(self) -> Any:
        """For TorchRL's `Trainer`, which would take this buffer for one without priorities."""
        if self.alpha is not None:
            raise AttributeError(
                "a prioritized DiskReplayBuffer has no sampler: set its own alpha and beta, and "
                "call update_tensordict_priority from the training loop"
            )
        return self._sampler

    @property
    def write_count(self) -> int:
        """How many rows were ever added."""
        return self._inner.latest().end

    def append_transform(self, transform: Any) -> Self:
        """Apply a transform or a function to each sample, and its inverse to what is added."""
        self.transform = self.transform or Compose()
        self.transform.append(transform)
        return self

    def add(self, data: TensorDictBase) -> Any:
        """Store one step, and return its index: an int, unless a transform holds it back."""
        if _checked(data).batch_dims:
            raise SchemaError(f"add takes one step, got a batch of {list(data.shape)}; use extend")
        index = self.extend(data)
        return int(index) if index.numel() == 1 else index

    def extend(self, data: TensorDictBase, *, update_priority: bool | None = None) -> torch.Tensor:
        """Store a batch of any shape, all or none. Time is its axis of that name, or its last.

        Args:
            data: The steps, as a collector gives them.
            update_priority: Unless it is `False`, any `priority_key` in `data` sets the priorities.

        Returns:
            Each stored step's index, which `data` gets too if there is no transform. It is -1 for
            a collector's padding.

        Raises:
            SchemaError: A key is missing, or its value does not fit the store.
        """
        steps = self.transform.inv(_checked(data)) if self.transform else _checked(data)
        if steps is None:  # `MultiStepTransform` waits for the steps that follow.
            return torch.zeros(0, 1, dtype=torch.int64, device="cpu")
        axis = steps.names.index("time") if "time" in steps.names else steps.batch_dims - 1
        steps = steps.transpose(axis, -1) if steps.batch_dims else steps
        index = torch.full(steps.shape, -1, device="cpu")
        rows, envs = steps.exclude("index").reshape(-1), np.arange(index.numel())
        envs //= max(steps.shape[-1:].numel(), 1)
        real = np.ones(len(envs), np.bool_)
        for key, is_real in (("mask", np.asarray), ("traj_ids", lambda ids: ids >= 0)):
            if (values := rows.get(("collector", key), None)) is not None:
                real &= is_real(as_array(values, key)).reshape(len(envs))
        if real.any():
            rows = rows if real.all() else rows[torch.from_numpy(real)]
            priorities = None if update_priority is False else self._priorities(rows)
            ids = self._append(rows, envs[real])
            index.view(-1).numpy()[real] = ids
            if priorities is not None:
                self.update_priority(ids, priorities)
        index = index.transpose(axis, -1) if steps.batch_dims else index
        if not (data.is_locked or self.transform):
            data.set("index", index)
        return index

    def _append(self, rows: TensorDictBase, envs: Any) -> Any:
        columns: dict[str, Any] = {}
        layout, buffer = take_apart(rows, columns), self.store
        with self._lock:
            is_new = not buffer.store.schema().fixed
            roles, renamed = group_roles(columns)
            if renamed and (is_new or renamed.keys().isdisjoint(buffer.schema)):
                layout = take_apart(rows, columns := {}, renamed)
            if is_new:
                buffer.store.declare(options_of(columns, roles))
                self._layout = buffer.attrs[_LAYOUT] = layout
            elif layout != self._layout:
                self._leave_out_late_keys(columns)
            # Set aside, so that after a refusal the streams are read from the store again.
            streams, self._streams = self._streams or Streams(buffer), None
            if TRAJECTORY in columns:
                flag = buffer.store.schema().roles.names["done"]
                done = as_array(columns.get(flag, np.zeros(len(envs))), flag)
                trajectories = as_array(columns[TRAJECTORY], TRAJECTORY).reshape(len(envs))
                ended = np.asarray(done.reshape(len(envs), -1).all(axis=1))
                envs = streams.of(envs, trajectories, ended)
            flags, last = self._boundaries.flags(rows, envs)
            ids = buffer.appender.extend(columns, envs, None, flags)
            self._streams = streams
            self._boundaries.last |= last
        return ids

    def _leave_out_late_keys(self, columns: dict[str, Any]) -> None:
        """A policy's own outputs start only after a collector's `init_random_frames`.

        Keys that say what a step led to, or where episodes end, are left for the store to refuse.
        """
        known = {*self.store.schema, *FLAGS, "reward", TRAJECTORY}
        late = {name for name in columns.keys() - known if not name.startswith("next_")}
        for name in late:
            del columns[name]
        if new := sorted(late - self._left_out):
            self._left_out |= late
            warnings.warn(f"{new} are not stored, since the first batch lacked them", stacklevel=4)

    def sample(self, batch_size: int | None = None, return_info: bool = False) -> Any:
        """A TensorDict of `batch_size` steps, with `"index"` and any `"priority_weight"`.

        With `return_info`, a dict of those two keys is returned beside it.

        Raises:
            NotEnoughDataError: The store is empty, or no episode is as long as a slice.
        """
        if (count := self.batch_size if batch_size is None else batch_size) is None:
            raise ValueError("give batch_size, to sample() or when making the buffer")
        if self._slices:
            with self._lock:  # Or a row that was drawn could be evicted before it is read.
                batch = self._slices.sample(self.store, count)
        elif self.alpha is not None:
            batch = self.store.prioritized(self.alpha).sample(count, self.beta)
        else:
            batch = self.store.sample(count)
        data = self._tensordict(batch)
        info = {"index": batch.ids[:, None] if self._slices else batch.ids}  # As TorchRL shapes it.
        if batch.weights is not None:
            info["priority_weight"] = batch.weights
        if self._slices:
            self._slices.flag_ends(data)
        for key, value in info.items():
            data.set(key, value)
        data = self._finished(data)
        return (data, info) if return_info else data

    def _tensordict(self, batch: Any) -> TensorDictBase:
        if batch and (schema := self._inner.schema()) is not self._present[0]:
            check_flags(self._layout, schema)
            self._present = schema, present_layout(self._layout, schema)
        return put_together(self._present[1], batch, len(batch.ids))

    def _finished(self, data: TensorDictBase) -> TensorDictBase:
        data = data.pin_memory() if self._pins else data
        data = data if self._device is None else data.to(self._device)
        return self.transform(data) if self.transform else data

    def update_priority(self, index: Any, priority: Any) -> None:
        """Set the priorities of the rows that remain. Without `alpha` it does nothing."""
        if self.alpha is not None:
            ids, values = as_array(index, "index"), as_array(priority, "priority")
            values = values.astype(np.float64).reshape(-1 if values.size != 1 else ())
            self.store.prioritized(self.alpha).update(ids.reshape(-1), values + self._eps)

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Set priorities from a sample's `"index"` and `priority_key`."""
        if self.alpha is not None:
            if (priorities := self._priorities(data)) is None:
                raise KeyError(f"the priority_key {self.priority_key!r} is not in this TensorDict")
            self.update_priority(data["index"], priorities)

    def _priorities(self, data: TensorDictBase) -> Any:
        if self.alpha is None or (given := data.get(self.priority_key, None)) is None:
            return None
        values = as_array(given, "priority").astype(np.float64).reshape(data.shape.numel(), -1)
        reduced = self._reduce(values, axis=1)
        if not ((reduced >= 0) & (reduced < np.inf)).all():
            raise ValueError(f"{self.priority_key!r} must be finite and not negative")
        return reduced

    def empty(self) -> None:
        """Remove all rows."""
        self.store.clear()
        self._streams, self._boundaries.last = None, {}

    def state_dict(self, name: str | None = None) -> dict[str, Any]:
        """Make a checkpoint. Returns a few strings that refer to it, and any transform's state."""
        own = self.transform.state_dict(keep_vars=True) if self.transform else {}
        own = {key: value for key, value in own.items() if not is_lazy(value)}
        return self.store.state_dict(name) | ({"transform": own} if own else {})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go back to the rows, priorities, sampling generator and transform of a `state_dict`."""
        self.store.load_state_dict(state_dict)
        if self._layout:  # A checkpoint from before the first row has none, yet the fields stay.
            self.store.attrs[_LAYOUT] = self._layout
        self._streams, self._boundaries.last = None, {}
        for module in self.transform.modules() if self.transform else ():
            if isinstance(module, MultiStepTransform):
                _forget_steps(module)
        if self.transform and (saved := state_dict.get("transform")):
            # Not strictly, since what was not yet initialized was not saved.
            _, odd = self.transform.load_state_dict(saved, strict=False)
            if odd:
                raise ValueError(f"the saved transform had {odd}; give the buffer the same one")

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Write a `state_dict` into the folder `path`. No row is copied.

        The checkpoint of an earlier `dumps` to that folder is deleted.
        """
        file = local_path(path) / _SAVE_FILE
        before = json.loads(file.read_text())["checkpoint"] if file.exists() else None
        state = self.state_dict(name := f"torchrl-{uuid.uuid4().hex[:8]}")
        with staged(file.with_name(name)) as draft:
            draft.write_text(json.dumps(state, default=_plain_tensor))
        file.with_name(name).replace(file)
        if before in self.store.checkpoints():
            self.store.delete_checkpoint(str(before))

    def loads(self, path: str | os.PathLike[str]) -> None:
        """Go back to what `dumps` saved in the folder `path`."""
        text = (local_path(path) / _SAVE_FILE).read_text()
        self.load_state_dict(json.loads(text, object_hook=_tensor_of))

    def close(self) -> None:
        """Commit, and release the store."""
        self.store.close()


def _forget_steps(transform: Any) -> None:
    """Or those that it holds back would be joined to the next batch. It has no call for this."""
    names = ("n_steps", "gamma", "reward_keys", "done_key", "done_keys", "mask_key")
    MultiStepTransform.__init__(transform, **{name: getattr(transform, name) for name in names})


def _plain_tensor(tensor: torch.Tensor) -> dict[str, Any]:
    """For JSON, so that `loads` unpickles nothing."""
    data = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
    return {"_tensor": [str(tensor.dtype).removeprefix("torch."), tensor.shape, data.hex()]}


def _tensor_of(entry: dict[str, Any]) -> Any:
    if "_tensor" not in entry:
        return entry
    dtype, shape, text = entry["_tensor"]
    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    tensor.flatten().view(torch.uint8).numpy()[:] = bytearray.fromhex(text)
    return tensor


def _checked(data: Any) -> TensorDictBase:
    if not isinstance(data, TensorDictBase):
        raise TypeError(f"this buffer takes a TensorDict, got {type(data).__name__}")
    return data
