"""What is in a store, and what is wrong with it: the data behind the `diskreplay` command."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from diskreplay.inspection.overview import info

if TYPE_CHECKING:
    from diskreplay.inspection.checks.faults import check
    from diskreplay.inspection.salvaging.rows import salvage
    from diskreplay.inspection.statistics import episodes, stats

__all__ = ["check", "episodes", "info", "salvage", "stats"]
_MODULES = {
    "check": "checks.faults",
    "episodes": "statistics",
    "salvage": "salvaging.rows",
    "stats": "statistics",
}


def __getattr__(name: str) -> Any:
    """These load on first use, so that `info` does not wait for them."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
