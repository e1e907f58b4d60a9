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
from flask import request
from waitress.server import create_server
from werkzeug.exceptions import HTTPException

from diskreplay.errors import DiskReplayError
from diskreplay.inspection.opening import Inspected, Location
from diskreplay.viewer.calls import CALLS, Viewer

_HERE = Path(__file__).parent
_HEADERS = {
    # BokehJS writes its own style sheets. No script can be inline.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_REQUEST_BYTES, _TIDY_SECONDS = 1 << 20, 5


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


class Viewers:
    """The viewer of the store as it is, and those of the checkpoints that pages have open."""

    def __init__(self, source: Location, refusal: str, dataset: str) -> None:
        self._source, self._refusal, self._dataset = source, refusal, dataset
        self._lock = threading.Lock()
        self._open: dict[Any, Viewer] = {}
        self.at(None)

    def at(self, name: str | None) -> Viewer:
        """At a checkpoint; with "", as it is now; and with `None`, as the command was told."""
        path, given = self._source
        checkpoint = given if name is None else name or None
        with self._lock:
            if checkpoint not in self._open:
                refusal = "this is a checkpoint" if checkpoint else self._refusal
                self._open[checkpoint] = Viewer(Location(path, checkpoint), refusal, self._dataset)
            return self._open[checkpoint]

    def keep_up(self, stopped: threading.Event) -> None:
        """The page's next request reports any error that is met here."""
        with suppress(DiskReplayError, OSError):
            self.at(None).state()  # While the browser starts.
        # With no page open, evicted chunks and deleted checkpoints must still leave the disk.
        while not stopped.wait(_TIDY_SECONDS):
            with self._lock:
                idle = [at for at, own in self._open.items() if at and own.is_idle()]
                for checkpoint in idle:
                    self._open.pop(checkpoint).checker.stop()
                viewers = list(self._open.values())
            for viewer in viewers:
                with suppress(DiskReplayError, OSError):
                    viewer.refresh()

    def stop(self) -> None:
        for viewer in list(self._open.values()):
            viewer.checker.stop()


def application(viewers: Viewers, token: str) -> flask.Flask:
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

    @app.post(f"/{token}/api/<any({', '.join(CALLS)}):call>")
    def answer(call: str) -> Any:
        try:
            viewer = viewers.at(request.args.get("checkpoint"))
            return getattr(viewer, call)(**request.get_json())
        except HTTPException:
            raise
        except (LookupError, TypeError, ValueError, OverflowError, RecursionError) as error:
            return {"error": str(error)}, 400
        except (DiskReplayError, OSError) as error:
            return {"error": str(error)}, 409

    return app


@contextmanager
def serving(
    source: Inspected, refusal: str, listener: socket.socket, dataset: str = ""
) -> Iterator[str]:
    """Serve a store until the block ends, and give the page's address.

    `refusal` says why nothing may be edited, or is empty. A checkpoint never may be.
    `dataset` names the dataset that the store is a temporary copy of, if any.
    """
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # Reading ahead does queue up.
    viewers, token = Viewers(Location.of(source), refusal, dataset), secrets.token_hex(24)
    stopped = threading.Event()
    server: Any = create_server(
        application(viewers, token), sockets=[listener], max_request_body_size=_REQUEST_BYTES
    )
    threading.Thread(target=server.run, daemon=True).start()
    threading.Thread(target=viewers.keep_up, args=[stopped], daemon=True).start()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/{token}/"
    finally:
        stopped.set()
        server.task_dispatcher.shutdown()  # An edit that has begun is finished.
        # Another pull may run this early, and closing must not take the pipe from under this one.
        pulled = threading.Event()
        server.trigger.pull_trigger(lambda: pulled.wait() and server.close())
        pulled.set()
        viewers.stop()
