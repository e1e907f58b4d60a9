"""A batch of items."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from diskreplay.errors import SchemaError
from diskreplay.fields.inference import is_graph
from diskreplay.fields.numbers import as_tensor, is_tensor
from diskreplay.fields.tree import is_under, join


class Batch(dict[str, Any]):
    """The fields of some items, nested as they were added, with a leading batch axis.

    It owns its memory. What sampling adds is in attributes, which are `None` where they do not
    apply.

    Attributes:
        ids: The id of each item, int64.
        discount: For transitions: `gamma ** rows_used`, or 0 on termination. Float32.
        weights: For prioritized samples: the importance weights. Float32.
        mask: For sequences and episodes: which steps are real.
        lengths: For ragged fields, by flat name: their sizes before padding.
        source: For a mix: the index of each item's view.
    """

    ids: Any = None
    discount: Any = None
    weights: Any = None
    mask: Any = None
    lengths: Any = None
    source: Any = None

    def to(self, device: Any, non_blocking: bool = False) -> "Batch":
        """A batch of tensors on `device`. Dtypes stay as they are."""
        import torch

        device = torch.device(device)
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Batch":
        """A batch of tensors in page-locked memory."""
        return self._map(lambda tensor: tensor.pin_memory())

    def copy(self) -> "Batch":
        """A shallow copy, attributes included."""
        batch = Batch(self)
        vars(batch).update(vars(self))
        return batch

    def _map(self, change: Callable[[Any], Any]) -> "Batch":
        batch = Batch({key: _map_tensors(value, change) for key, value in self.items()})
        vars(batch).update(_map_tensors(vars(self), change))
        return batch


def _map_tensors(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, np.ndarray):
        return change(as_tensor(value))
    if is_tensor(value):
        return change(value)
    if is_graph(value):
        return value.__copy__().apply(change)
    if isinstance(value, dict):
        return {key: _map_tensors(part, change) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(_map_tensors(part, change) for part in value)
    return value  # Lists hold strings or JSON.


def by_agent(episode: Mapping[str, Any], *, shared: Collection[str] = ()) -> Any:
    """Turn `[T, agents, ...]` into `[agents, T, ...]`; in a `Batch`, after the batch axis.

    Args:
        episode: An item or a batch of `episodes` or `sequences`.
        shared: Fields that have no agent axis, which stay as they are. So do those with one
            number for each step, and strings, JSON and graphs.

    Raises:
        SchemaError: The fields do not agree on the number of agents.
    """
    time = int(isinstance(episode, Batch))
    agents: dict[str, int] = {}

    def swap(value: Any, name: str) -> Any:
        if name == "_lengths" or any(is_under(name, prefix) for prefix in shared):
            return value
        if isinstance(value, dict):
            return {key: swap(part, join(name, key)) for key, part in value.items()}
        if isinstance(value, tuple):
            return tuple(swap(part, join(name, index)) for index, part in enumerate(value))
        if (isinstance(value, np.ndarray) or is_tensor(value)) and value.ndim > time + 1:
            agents[name] = value.shape[time + 1]
            return value.swapaxes(time, time + 1)
        return value

    result = episode.copy() if isinstance(episode, Batch) else {}
    result.update(swap(dict(episode), ""))
    if len(set(agents.values())) > 1:
        raise SchemaError(f"the fields have {agents} agents; name those that have none in shared=")
    return result
