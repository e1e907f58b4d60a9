"""Pages that need no network: one about a store, and one that plays an episode in a notebook."""

from diskreplay.common.extras import needing

with needing("report", __name__):
    from diskreplay.report.notebook import play
    from diskreplay.report.page import write_report

__all__ = ["play", "write_report"]
