"""All that the loader takes from torch's private names, to be checked at each new torch."""

from typing import Any

# Torch documents these as the way to extend `default_collate`, but exports them nowhere else.
from torch.utils.data._utils.collate import collate, default_collate_fn_map

__all__ = ["collate", "default_collate_fn_map", "stop_workers"]


def stop_workers(iterator: Any) -> None:
    """End a `DataLoader`'s workers now. Torch waits for `__del__`, which a traceback delays."""
    iterator._shutdown_workers()  # noqa: SLF001
