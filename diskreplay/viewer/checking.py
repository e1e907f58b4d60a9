"""`Checker`: runs `check` beside the page."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np

from diskreplay import inspection
from diskreplay.errors import DiskReplayError
from diskreplay.inspection.opening import Location
from diskreplay.viewer.catalog import Catalog

Findings = Sequence[Mapping[str, Any]]


class Checker:
    """A process does the work, since a thread would hold the GIL, and could not be stopped."""

    def __init__(self, source: Location) -> None:
        self._source, self._lock = source, threading.Lock()
        self._process: BaseProcess | None = None
        self._checked = -1, 0, ""
        self._status, self._error = "waiting", ""
        self._drops = np.zeros(0, np.int64)
        self._findings: Findings = ()

    def refresh(self, catalog: Catalog) -> tuple[dict[str, Any], Findings]:
        """How the check stands. It is stale once rows have been added, changed or restored."""
        with self._lock:
            rewind_count, end, _ = self._checked
            # The findings are void if the store has been wound back since, or had no rows.
            if self._status == "done" and (
                catalog.rewind_count != rewind_count or end == 0 < catalog.snapshot.end
            ):
                self._status, self._findings = "waiting", ()
            stale = (
                catalog.rewind_count,
                catalog.snapshot.end,
                catalog.snapshot.revision,
            ) != self._checked
            stale |= not np.isin(self._drops, catalog.drops).all()
            return {"status": self._status, "error": self._error, "stale": stale}, self._findings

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
                self._status, self._error, self._drops = "running", "", catalog.drops
                self._checked = (
                    catalog.rewind_count,
                    catalog.snapshot.end,
                    catalog.snapshot.revision,
                )
                threading.Thread(target=self._wait, args=[ours], daemon=True).start()

    def _wait(self, pipe: Connection) -> None:
        try:
            findings, error = pipe.recv()
        except (EOFError, OSError):
            findings, error = (), "its process died"
        with self._lock:
            self._findings, self._error = findings, error
            self._status = "failed" if error else "done"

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
    return {
        "show": f"{kind}: {field}" if field else kind,
        "field": field,
        "message": finding["message"],
        "ids": np.unique(np.array(known, np.int64)),
        "listed_to": ids[-1] if finding["count"] > len(ids) else np.inf,
    }
