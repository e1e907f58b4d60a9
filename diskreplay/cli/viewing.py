"""The commands that show a store in a browser."""

import signal
import socket
import sys
import tempfile
import threading
import webbrowser
from contextlib import suppress
from pathlib import Path

import click

from diskreplay.cli.group import diskreplay
from diskreplay.cli.terminal import FILE, say, source_argument
from diskreplay.common.extras import needing
from diskreplay.inspection.opening import Location, store_at


@diskreplay.command()
@source_argument
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, help="Serve here.  [default: any free port]"
)
@click.option("--no-browser", is_flag=True, help="Only print the address.")
@click.option("--edit", is_flag=True, help="Let the page label, annotate and drop episodes.")
def view(source: Location, port: int, no_browser: bool, edit: bool) -> None:
    """Watch episodes in a browser, and find the bad ones.

    The first line printed is the page's address. It works only on this machine, or through an SSH
    tunnel, until Ctrl-C. PATH is a store, or a dataset that `import` can read.

    \b
    Examples:
      diskreplay view robot.replay --edit
      diskreplay view run.replay --port 8765 --no-browser   # then: ssh -L 8765:127.0.0.1:8765 HOST
    """
    with needing("viewer"):
        from diskreplay.viewer.server import serving

    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise click.BadParameter(f"{error.strerror}.", param_hint="'--port'") from None
    for number in (signal.SIGTERM, signal.SIGHUP):  # So that temporary files are deleted.
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda *_: sys.exit())
    refusal = "" if edit else "start with --edit to label and drop"
    path, checkpoint = source
    with (
        listener,
        store_at(source, True, compact=True) as folder,
        tempfile.NamedTemporaryFile("w", prefix="diskreplay-", suffix=".html") as opener,
    ):
        if dataset := source.title * (folder != path):
            refusal = "this is a dataset; import it into a store to label and drop"
        with serving(Location(folder.resolve(), checkpoint), refusal, listener, dataset) as address:
            say(address)
            refusal = refusal if checkpoint is None else "this is a checkpoint"
            say(f"Read-only: {refusal}. " * bool(refusal) + "Ctrl-C stops the viewer.")
            if not no_browser:
                # Every user can read a browser's command line, so the token goes by a private file.
                print(f'<meta http-equiv="refresh" content="0;{address}">', file=opener, flush=True)
                link = Path(opener.name).as_uri()
                threading.Thread(target=webbrowser.open, args=[link], daemon=True).start()
            with suppress(KeyboardInterrupt):
                threading.Event().wait()


@diskreplay.command()
@source_argument
@click.option(
    "--output",
    "-o",
    type=FILE,
    required=True,
    help="The HTML file. An earlier report there is replaced; any other file is not.",
)
def report(source: Location, output: Path) -> None:
    """Write one HTML page with faults, plots and frames.

    The page needs no network. PATH is a store, or a dataset that `import` can read.

    \b
    Examples:
      diskreplay report pong.replay -o pong.html
      diskreplay report hopper.hdf5 -o hopper.html
    """
    from diskreplay.report import write_report

    write_report(source, output, progress=True)
    say(f"Wrote {output}")
