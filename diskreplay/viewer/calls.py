"""`Viewer`: answers the page's calls about a store, or about one of its checkpoints."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from diskreplay.errors import StoreMovedError
from diskreplay.inspection.drawing.pictures import Camera
from diskreplay.inspection.drawing.scales import evenly
from diskreplay.inspection.formatting import plain
from diskreplay.inspection.groups import by_label
from diskreplay.inspection.opening import Location
from diskreplay.store.folders import checkpoint_names, open_reader
from diskreplay.viewer import annotating, labelling, timeline
from diskreplay.viewer.catalog import Watcher
from diskreplay.viewer.checking import Checker
from diskreplay.viewer.editing import Editor
from diskreplay.viewer.listing import Listing

_READS = ("state", "episodes", "counts", "episode", "signal", "steps", "bands")
CALLS = (*_READS, "check", "drop", "label", "annotate", "undo")
"""The methods that are served as `POST api/NAME`, with their arguments as JSON."""
_SAMPLED_STEPS, _IDLE_SECONDS = 8, 60


class Viewer:
    """An episode's steps are counted back from its `last_id`, since eviction may take the first."""

    def __init__(self, source: Location, refusal: str, dataset: str) -> None:
        self._source, self._refusal, self._dataset = source, refusal, dataset
        self._title = dataset or source.title
        self._lock = threading.RLock()
        self._asked = time.monotonic()
        self._stamp = ""
        """Changes whenever the listing does, so that the page knows when to ask again."""
        self._open(Watcher(source))

    def _open(self, watcher: Watcher) -> None:
        self._watcher, self.checker = watcher, Checker(Location.of(watcher.store))
        self._editor = Editor(self._refusal)
        self._cameras: tuple[object, dict[str, Camera]] = None, {}
        """Those of the episode that was last played, and what they hold for."""
        self._latest: Listing | None = None

    def is_idle(self) -> bool:
        return time.monotonic() - self._asked > _IDLE_SECONDS

    def refresh(self) -> None:
        """Forget what is out of date, and open any store or checkpoint that has replaced this."""
        with self._lock:
            if (
                self._source.checkpoint
                and (now := Watcher(self._source)).identity != self._watcher.identity
            ):
                self.checker.stop()
                self._open(now)
            try:
                if self._watcher.forget_stale():
                    self._latest = None
            except StoreMovedError:
                self.checker.stop()
                try:
                    self._open(Watcher(self._source))
                except FileNotFoundError:
                    raise StoreMovedError(
                        f"{self._title} was deleted or moved. "
                        "A new store in its place will be opened."
                    ) from None

    @contextmanager
    def _listing(self, history: str | None = None) -> Iterator[Listing]:
        """An edit gives the `history` that came with its ids, which may since name other rows."""
        with self._lock:
            catalog = self._watcher.now()
            if history not in (None, catalog.history):
                raise ValueError("the store has been wound back or replaced, so nothing was done")
            latest, (self._check, checked) = self._latest, self.checker.refresh(catalog)
            if not (latest and latest.catalog is catalog and latest.checked is checked):
                latest, self._stamp = Listing(catalog, checked), str(time.monotonic_ns())
                self._latest = latest
            yield latest

    def state(self, stamp: str | None = None) -> dict[str, Any]:
        """With a summary, unless the page has that of this `stamp`."""
        self._asked = time.monotonic()
        self.refresh()
        with self._listing() as listing:
            catalog, store = listing.catalog, self._watcher.store
            present = open_reader(store.folder, check_tail=False) if store.checkpoint else store
            state = {
                "title": self._title,
                "stamp": self._stamp,
                "store": self._watcher.identity,
                "version": None if self._dataset else catalog.version,
                "checkpoint": store.checkpoint,
                "checkpoints": checkpoint_names(present),
                "check": self._check,
            }
            summary = listing.summary() if self._stamp != stamp else {}
            return state | self._editor.state(catalog) | summary

    def episodes(self, query: dict[str, Any]) -> dict[str, Any]:
        with self._listing() as listing:
            return listing.page(query) | {"history": listing.catalog.history}

    def counts(self) -> dict[str, Any]:
        with self._listing() as listing:
            catalog = listing.catalog
        # Not under the lock, or frames would wait while a million texts are sorted.
        groups: dict[str, Any] = plain(by_label(catalog.with_task, mask=~catalog.table["dropped"]))
        return groups

    def episode(self, id: int) -> dict[str, Any]:
        with self._listing() as listing:
            return timeline.episode(listing, id) | {"history": listing.catalog.history}

    def signal(self, last_id: int, length: int, field: str, dimensions: Any = None) -> Any:
        steps = evenly(length, timeline.READ_STEPS)
        with self._lock:
            catalog = self._watcher.now()
            ids = catalog.ids_of(last_id, length, steps)
        return timeline.signal(catalog.snapshot, field, dimensions, steps, ids)

    def steps(self, last_id: int, length: int, steps: list[int], faulty: Any = ()) -> Any:
        with self._lock:
            catalog = self._watcher.now()
            ids = catalog.ids_of(last_id, length, np.array(steps, np.int64))
            sample = catalog.ids_of(last_id, length, evenly(length, _SAMPLED_STEPS))
            shown = timeline.tracks(catalog.snapshot, faulty)
            key = catalog.snapshot.revision, sample[0], shown["pictures"]
            if self._cameras[0] != key:
                self._cameras = key, timeline.cameras(catalog.snapshot, shown["pictures"], sample)
            cameras = self._cameras[1]
        return timeline.rows(catalog.snapshot, ids, shown, cameras)

    def bands(self, last_id: int, length: int) -> Any:
        with self._lock:
            catalog = self._watcher.now()
            ids = catalog.ids_of(last_id, length, np.arange(min(length, timeline.READ_STEPS)))
        return annotating.lanes(catalog.snapshot, ids, length)

    def check(self) -> dict[str, Any]:
        with self._lock:
            self.checker.start(self._watcher.now())
        return {}

    def drop(self, dropped: bool, history: str | None = None, **target: Any) -> dict[str, Any]:
        with self._listing(history) as listing:
            positions = listing.target(**target)
            return self._editor.do(listing.catalog, labelling.drop, positions, dropped is True)

    def label(self, text: str, history: str | None = None, **target: Any) -> dict[str, Any]:
        with self._listing(history) as listing:
            positions = listing.target(**target)
            return self._editor.do(listing.catalog, labelling.label, positions, str(text))

    def annotate(self, history: str | None = None, **band: Any) -> dict[str, Any]:
        with self._listing(history) as listing:
            return self._editor.do(listing.catalog, annotating.annotate, annotating.Band(**band))

    def undo(self) -> dict[str, Any]:
        with self._lock:
            return self._editor.undo(self._watcher.now())
