"""A store as a Ray dataset."""

import os
from typing import TYPE_CHECKING, Any

from diskreplay.buffer import ReplayBuffer
from diskreplay.ray.cluster import require_ray
from diskreplay.sampling.item_spec import Keys, steps

if TYPE_CHECKING:
    from ray.data import Dataset


def read_store(path: str | os.PathLike[str], *, keys: Keys = None, **options: Any) -> "Dataset":
    """The rows that a store has now, as a dataset that Ray's tasks read in parallel.

    Each field is a column under its flat name, and `_id` and `_stream` are added. JSON comes as
    text, and bfloat16 as float32. Rows that a live writer evicts in the meantime are left out.
    Call `ray.init` first.

    Args:
        path: The store's folder, which the nodes that read must see.
        keys: The fields to read. `None`: all.
        **options: For `ray.data.read_datasource`, such as `override_num_blocks`.

    Returns:
        A `ray.data.Dataset`, with a row for each of the store's.

    Raises:
        DiskReplayError: Ray is not running in this process.
        SchemaError: A field holds graphs or complex numbers, which Arrow cannot.
    """
    require_ray()
    # Here, so that a shard that restarts does not wait for Ray Data, pandas and Arrow.
    from ray.data import read_datasource

    from diskreplay.ray.datasource import StoreSource

    source = StoreSource(ReplayBuffer(path, mode="r").store, steps(1, "repeat", keys))
    dataset: Dataset = read_datasource(source, **options)
    return dataset
