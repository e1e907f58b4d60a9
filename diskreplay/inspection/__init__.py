"""What is in a store, and what is wrong with it: the data behind the `diskreplay` command.

All but `salvage` take a store's folder, an open buffer, or a dataset that `import_dataset` reads.
With `progress=True` they draw a bar, if stderr is a terminal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from diskreplay.inspection.faults import check
    from diskreplay.inspection.figures import episodes, stats
    from diskreplay.inspection.overview import info
    from diskreplay.inspection.salvaging import salvage

__all__ = ["check", "episodes", "info", "salvage", "stats"]

# Imported on first use, so that `info` does not wait for Numba.
_HOMES = {
    "check": "faults",
    "episodes": "figures",
    "info": "overview",
    "salvage": "salvaging",
    "stats": "figures",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
