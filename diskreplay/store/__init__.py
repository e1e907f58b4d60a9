"""An open store: adding and revising rows, checkpoints, and snapshots to copy rows from.

The layers above reach storage only through this package, so it passes on the names that they need.
"""

from diskreplay.storage.checkpoints import Reference
from diskreplay.storage.extents import RowRange
from diskreplay.storage.layout import FIRST, HEADER_NAME, INTERRUPTS, PARTIAL, TERMINATED
from diskreplay.storage.statefile import STATE_FILE

__all__ = [
    "FIRST",
    "HEADER_NAME",
    "INTERRUPTS",
    "PARTIAL",
    "STATE_FILE",
    "TERMINATED",
    "Reference",
    "RowRange",
]
