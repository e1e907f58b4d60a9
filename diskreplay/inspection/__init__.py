"""What is in a store, and what is wrong with it: the figures of the `diskreplay` command.

Each function takes a store's folder, an open buffer, or a dataset that `import_dataset` reads.
It returns plain data, the same that the command prints with `--json`.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from diskreplay.inspection.overview import info

__all__ = ["info"]

# Imported on first use, so that `info` does not wait for Numba.
_HOMES = {"info": "overview"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
