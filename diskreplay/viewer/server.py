"""Serves the page and its figures on loopback, to whoever has the token."""

import logging
import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import flask
import numpy as np
from flask import request
from waitress.server import create_server
from werkzeug.exceptions import HTTPException

from diskreplay.errors import DiskReplayError, StoreMovedError
from diskreplay.inspection.drawing.scales import evenly
from diskreplay.inspection.opening import Inspected, Location
from diskreplay.viewer import timeline
from diskreplay.viewer.catalog import Watcher
from diskreplay.viewer.checking import Checker
from diskreplay.viewer.editing import Editor
from diskreplay.viewer.listing import Listing

_HERE = Path(__file__).parent
_HEADERS = {
    # BokehJS writes its own style sheets. No script can be inline.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_REQUEST_BYTES, _TIDY_SECONDS, _SAMPLED_STEPS = 1 << 20, 5, 8


def _files() -> dict[str, Path]:
    """All that is ever served. Of Bokeh, only its JavaScript is used, so it is not imported."""
    if not (bokeh := find_spec("bokeh")) or not bokeh.origin:
        raise ModuleNotFoundError("No module named 'bokeh'", name="bokeh")
    charts = Path(bokeh.origin).parent / "server/static/js"
    shared = [
        charts / "bokeh.min.js",
        charts / "bokeh-api.min.js",
        _HERE.parent / "report/page.css",
    ]
    return {file.name: file for file in (*shared, *(_HERE / "static").iterdir())}


_FILES = _files()


class Viewer:
    """Answers the page. Each of `CALLS` is `POST api/NAME`, with its arguments as JSON."""

    CALLS = ("state", "episodes", "episode", "signal", "steps", "check", "edit", "undo")

    def __init__(self, source: Location, title: str, refusal: str) -> None:
        self._source, self._title, self._refusal = source, title, refusal
        self._lock = threading.RLock()
        self._stamp = 0
        """Rises whenever the listing changes, so that the page knows when to ask again."""
        self._replaced = 0
        """How many times the store was deleted and made again."""
        self._open(Watcher(source))

    def _open(self, watcher: Watcher) -> None:
        self._watcher, self.checker = watcher, Checker(Location.of(watcher.store))
        self._editor, self._painter = Editor(self._refusal), timeline.Painter()
        self._latest: Listing | None = None

    def _refresh(self) -> None:
        """Forget what is out of date, and open any store that has replaced this one."""
        try:
            if self._watcher.forget_stale():
                self._latest = None
        except StoreMovedError:
            self.checker.stop()
            try:
                self._open(Watcher(self._source))
            except FileNotFoundError:
                raise StoreMovedError(
                    f"{self._title} was deleted or moved. A new store in its place will be opened."
                ) from None
            self._replaced += 1

    @contextmanager
    def _listing(self) -> Iterator[Listing]:
        with self._lock:
            catalog = self._watcher.now()
            latest, (self._check, findings) = self._latest, self.checker.refresh(catalog)
            if not (latest and latest.catalog is catalog and latest.findings is findings):
                latest = self._latest = Listing(catalog, findings)
                self._stamp += 1
            yield latest

    def keep_up(self, stopped: threading.Event) -> None:
        """The page's next request reports any error that is met here."""
        with suppress(DiskReplayError, OSError):
            self.state()  # While the browser starts.
        # With no page open, a live ring's evicted chunks must still leave the disk.
        while not stopped.wait(_TIDY_SECONDS):
            with self._lock, suppress(DiskReplayError, OSError):
                self._refresh()

    def state(self, stamp: int | None = None) -> dict[str, Any]:
        """With a summary, unless the page has that of this `stamp`."""
        with self._lock:
            self._refresh()
            with self._listing() as listing:
                state = {"title": self._title, "stamp": self._stamp, "check": self._check}
                state |= {"replaced": self._replaced} | self._editor.state(listing.catalog)
                return state | (listing.summary() if self._stamp != stamp else {})

    def episodes(self, query: dict[str, Any]) -> dict[str, Any]:
        with self._listing() as listing:
            return listing.page(query)

    def episode(self, id: int) -> dict[str, Any]:
        with self._listing() as listing:
            return timeline.episode(listing, id)

    def signal(self, last_id: int, length: int, field: str, dimensions: list[int]) -> Any:
        steps = timeline.plotted_steps(length)
        with self._lock:
            catalog = self._watcher.now()
            ids = catalog.shift(last_id, steps - (length - 1))
        return timeline.signal(catalog.snapshot, field, dimensions, steps, ids)

    def steps(self, last_id: int, length: int, steps: list[int]) -> Any:
        """Steps are counted back from the last row, since eviction may take the first."""
        with self._lock:
            catalog = self._watcher.now()
            ids = catalog.shift(last_id, np.array(steps, np.int64) - (length - 1))
            sample = catalog.shift(last_id, evenly(length, _SAMPLED_STEPS) - (length - 1))
        return self._painter.rows(catalog.snapshot, ids, sample)

    def check(self) -> dict[str, Any]:
        with self._lock:
            self.checker.start(self._watcher.now())
        return {}

    def edit(
        self,
        column: str,
        value: Any,
        id: int = -1,
        query: Any = None,
        total: int = 1,
        replaced: int = 0,
    ) -> dict[str, Any]:
        """One episode, or the `total` that pass a `query`. `replaced` is as the page saw it."""
        with self._listing() as listing:
            if replaced != self._replaced:
                raise ValueError("the store has been replaced, so nothing was done")
            positions = (
                listing.chosen(query) if query else np.array(listing.catalog.position(id)[:1])
            )
            if len(positions) != total or not total:
                raise ValueError("the list has changed, so nothing was done; look at it again")
            return {"text": self._editor.set(listing.catalog, positions, column, value)}

    def undo(self) -> dict[str, Any]:
        with self._lock:
            return self._editor.undo(self._watcher.now())


def application(viewer: Viewer, token: str) -> flask.Flask:
    app = flask.Flask(__name__, static_folder=None)
    app.json.sort_keys = False  # type: ignore[attr-defined]

    @app.before_request
    def refuse_strangers() -> None:
        # Any port will do, since a tunnel may have another at its near end.
        host = request.headers.get("Host", "")
        name = host.rpartition(":")[0] if host.rpartition(":")[2].isdigit() else host
        is_local = name in ("127.0.0.1", "localhost", "[::1]")
        if not is_local or request.origin not in (None, f"http://{host}"):
            flask.abort(403, "The viewer answers only its own page, on this machine.")
        if not secrets.compare_digest(request.path.split("/")[1].encode(), token.encode()):
            flask.abort(403, "Open the address that `diskreplay view` printed, with its token.")

    @app.after_request
    def add_headers(response: flask.Response) -> flask.Response:
        response.headers.update(_HEADERS)
        return response

    @app.get(f"/{token}/")
    @app.get(f"/{token}/<name>")
    def file(name: str = "index.html") -> flask.Response:
        return flask.send_file(_FILES.get(name) or flask.abort(404))

    @app.post(f"/{token}/api/<any({', '.join(Viewer.CALLS)}):call>")
    def answer(call: str) -> Any:
        try:
            return getattr(viewer, call)(**request.get_json())
        except HTTPException:
            raise
        except (LookupError, TypeError, ValueError, OverflowError, RecursionError) as error:
            return {"error": str(error)}, 400
        except (DiskReplayError, OSError) as error:
            return {"error": str(error)}, 409

    return app


@contextmanager
def serving(source: Inspected, title: str, refusal: str, listener: socket.socket) -> Iterator[str]:
    """Serve a store until the block ends, and give the page's address.

    `refusal` says why nothing may be edited, or is empty.
    """
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # Reading ahead does queue up.
    viewer, token = Viewer(Location.of(source), title, refusal), secrets.token_hex(24)
    stopped = threading.Event()
    server: Any = create_server(
        application(viewer, token), sockets=[listener], max_request_body_size=_REQUEST_BYTES
    )
    threading.Thread(target=server.run, daemon=True).start()
    threading.Thread(target=viewer.keep_up, args=[stopped], daemon=True).start()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/{token}/"
    finally:
        stopped.set()
        server.task_dispatcher.shutdown()  # An edit that has begun is finished.
        server.trigger.pull_trigger(server.close)
        viewer.checker.stop()
