"""What is in a store, and what is wrong with it: the data behind the `diskreplay` command."""

from typing import TYPE_CHECKING, Any

from diskreplay.inspection.checks.faults import check
from diskreplay.inspection.overview import info
from diskreplay.inspection.statistics import episodes, stats

if TYPE_CHECKING:
    from diskreplay.inspection.salvaging.rows import salvage

__all__ = ["check", "episodes", "info", "salvage", "stats"]


def __getattr__(name: str) -> Any:
    """`salvage` loads h5py and all that writes a store, for which `info` should not wait."""
    if name != "salvage":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from diskreplay.inspection.salvaging.rows import salvage

    return salvage
