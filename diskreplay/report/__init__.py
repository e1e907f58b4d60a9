"""One HTML page about a store, which needs no network."""

from diskreplay.report.page import write_report

__all__ = ["write_report"]
