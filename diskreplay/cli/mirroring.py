"""The commands that keep a copy of a store elsewhere."""

from pathlib import Path

import click

from diskreplay.cli.group import diskreplay
from diskreplay.cli.terminal import NEW, STORE, URL_ERRORS, say, usage_errors


@diskreplay.command()
@click.argument("path", type=STORE)
@click.argument("target")
@click.option(
    "--single-writer",
    is_flag=True,
    help="No other job pushes to TARGET. Needed where files cannot be created atomically.",
)
def push(path: Path, target: str, single_writer: bool) -> None:
    """Copy a store to a folder or a URL, sending only what is new.

    PATH is the store; another process may go on writing to it. TARGET is always a whole copy, the
    old one or the new, and is never overwritten if it holds anything that the store does not.

    \b
    Examples:
      diskreplay push run.replay /shared/run.replay
      diskreplay push run.replay s3://bucket/run
    """
    from diskreplay.mirror import transfer

    with usage_errors(*URL_ERRORS):
        transfer.push(path, target, progress=True, single_writer=single_writer)
    say(f"Pushed {path} to {transfer.place_of(target).name}")


@diskreplay.command()
@click.argument("source")
@click.argument("path", type=NEW)
def pull(source: str, path: Path) -> None:
    """Fetch a pushed store, or bring an older copy up to date.

    SOURCE is the folder or URL that was pushed to, and PATH a local folder. If the command is cut
    short, run it again: it goes on from what had arrived.

    \b
    Example:
      diskreplay pull s3://bucket/run run.replay
    """
    from diskreplay.mirror import transfer

    with usage_errors(*URL_ERRORS):
        transfer.pull(source, path, progress=True)
    say(f"Pulled {transfer.place_of(source).name} to {path}")
