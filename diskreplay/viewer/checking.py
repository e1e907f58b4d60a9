"""`Checker`: runs `check` beside the page."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import numpy as np

from diskreplay import inspection
from diskreplay.common.types import Array
from diskreplay.errors import DiskReplayError
from diskreplay.inspection.opening import Location
from diskreplay.viewer.catalog import Catalog


class Checked(NamedTuple):
    """The findings of a check, and the store as it was when that began."""

    findings: Sequence[Mapping[str, Any]] = ()
    rewind_count: int = -1
    end: int = 0
    field_revisions: Mapping[str, int] | None = None
    drops: Array = np.zeros(0, np.int64)

    def covers(self, catalog: Catalog) -> Array:
        """Which episodes have not been added to, changed or restored since."""
        is_old = (catalog.table["last_id"] < self.end) & ~np.isin(catalog.keys, self.drops)
        return np.asarray(is_old & (catalog.field_revisions == self.field_revisions))


UNCHECKED = Checked()


class Checker:
    """A process does the work, since a thread would hold the GIL, and could not be stopped."""

    def __init__(self, source: Location) -> None:
        self._source, self._lock = source, threading.Lock()
        self._process: BaseProcess | None = None
        self._status, self._error, self._checked = "waiting", "", UNCHECKED

    def refresh(self, catalog: Catalog) -> tuple[dict[str, str], Checked]:
        """How the check stands, and the last one to have finished."""
        with self._lock:
            # The findings are void if the store has been wound back since, or had no rows.
            if self._checked is not UNCHECKED and (
                catalog.rewind_count != self._checked.rewind_count
                or self._checked.end == 0 < catalog.snapshot.end
            ):
                self._checked = UNCHECKED
                self._status = "waiting" if self._status == "done" else self._status
            return {"status": self._status, "error": self._error}, self._checked

    def start(self, catalog: Catalog) -> None:
        with self._lock:
            if self._status != "running":
                context = multiprocessing.get_context("spawn")
                ours, theirs = context.Pipe(duplex=False)
                self._process = context.Process(
                    target=_check, args=[self._source, theirs], daemon=True
                )
                self._process.start()
                theirs.close()
                self._status, self._error = "running", ""
                end, revisions = catalog.snapshot.end, catalog.field_revisions
                begun = Checked((), catalog.rewind_count, end, revisions, catalog.drops)
                threading.Thread(target=self._wait, args=[ours, begun], daemon=True).start()

    def _wait(self, pipe: Connection, begun: Checked) -> None:
        try:
            findings, error = pipe.recv()
        except (EOFError, OSError):
            findings, error = (), "its process died"
        with self._lock:
            self._checked = UNCHECKED if error else begun._replace(findings=findings)
            self._status, self._error = "failed" if error else "done", error

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.join()


def _check(source: Location, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the viewer, which then kills this.
    os.nice(10)
    try:
        findings = inspection.check(source)
    except (DiskReplayError, OSError) as error:
        return pipe.send(((), str(error)))
    pipe.send(([_shown(finding) for finding in findings], ""))


def _shown(finding: Mapping[str, Any]) -> dict[str, Any]:
    """A finding for the page. After the id `listed_to`, `ids` has only each episode's first."""
    kind, field, ids = finding["kind"], finding["field"], finding["ids"]
    # A fault of the whole store, such as a constant field, names no episode.
    known = [*ids, *finding["first_ids"]] if finding["episodes"] else []
    dimensions = [*finding["dimensions"], *finding["first_dimensions"]]
    return {
        "show": f"{kind}: {field}" if field else kind,
        "field": field,
        "message": finding["message"],
        "ids": np.unique(np.array(known, np.int64)),
        "dimensions": dict(zip(known, dimensions, strict=False)),
        "listed_to": ids[-1] if finding["count"] > len(ids) else np.inf,
    }
