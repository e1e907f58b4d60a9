"""The on-disk experience store for reinforcement learning."""

import concurrent.futures.thread  # noqa: F401  # It cannot be imported once the main thread ends.
import importlib
import sys
from typing import TYPE_CHECKING, Any

from diskreplay.errors import (
    ClosedError,
    CorruptStoreError,
    DatasetError,
    DiskReplayError,
    NoCheckpointError,
    NoEpisodeError,
    NoFieldError,
    NoLocksError,
    NotEnoughDataError,
    NotLocalError,
    OvertakenError,
    ReadOnlyError,
    SchemaError,
    StoreLockedError,
    StoreMovedError,
    UnsupportedError,
    UploadedError,
)

if sys.platform == "win32":
    raise ImportError("diskreplay needs Linux or macOS; on Windows, run it under WSL 2")

if TYPE_CHECKING:
    from diskreplay.batch import Batch, by_agent
    from diskreplay.buffer import ReplayBuffer
    from diskreplay.common.threads import set_num_threads
    from diskreplay.copying import merge, split
    from diskreplay.datasets import export_dataset, import_dataset
    from diskreplay.fields.field import Field
    from diskreplay.loader import Loader
    from diskreplay.mirror.transfer import pull
    from diskreplay.stats.figures import mean_std
    from diskreplay.view import View, mix

__all__ = [
    "Batch",
    "ClosedError",
    "CorruptStoreError",
    "DatasetError",
    "DiskReplayError",
    "Field",
    "Loader",
    "NoCheckpointError",
    "NoEpisodeError",
    "NoFieldError",
    "NoLocksError",
    "NotEnoughDataError",
    "NotLocalError",
    "OvertakenError",
    "ReadOnlyError",
    "ReplayBuffer",
    "SchemaError",
    "StoreLockedError",
    "StoreMovedError",
    "UnsupportedError",
    "UploadedError",
    "View",
    "by_agent",
    "export_dataset",
    "import_dataset",
    "mean_std",
    "merge",
    "mix",
    "pull",
    "set_num_threads",
    "split",
]

# Imported on first use, since some of them import torch or h5py.
_HOMES = {
    "Batch": "batch",
    "Field": "fields.field",
    "Loader": "loader",
    "ReplayBuffer": "buffer",
    "View": "view",
    "by_agent": "batch",
    "export_dataset": "datasets",
    "import_dataset": "datasets",
    "mean_std": "stats.figures",
    "merge": "copying",
    "mix": "view",
    "pull": "mirror.transfer",
    "set_num_threads": "common.threads",
    "split": "copying",
}
_INTEGRATIONS = ("gym", "pettingzoo", "ray", "sb3", "torchrl")


def __getattr__(name: str) -> Any:
    if name in _INTEGRATIONS:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
