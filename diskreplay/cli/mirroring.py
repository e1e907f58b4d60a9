"""The commands that keep a copy of a store elsewhere."""

import click

from diskreplay.cli.terminal import say
from diskreplay.urls import local_path


def _send(source: str, target: str, local: str) -> tuple[str, str]:
    from diskreplay.mirroring.transfer import place_of, send

    try:
        local_path(local)
        places = place_of(source), place_of(target)
    except ValueError as error:
        raise click.UsageError(f"PATH must be a local folder. {error}.") from None
    try:
        send(*places, progress=True)
    except ImportError as error:
        raise click.ClickException(str(error)) from None
    return places[0].name, places[1].name


@click.command()
@click.argument("path")
@click.argument("target")
def push(path: str, target: str) -> None:
    """Copy a store to a folder or a URL, sending only what is new.

    It works beside a live writer. TARGET is always a whole copy, the old one or the new, and
    is never overwritten if it holds anything that the store does not.

    \b
    Examples:
      diskreplay push run.replay /shared/run.replay
      diskreplay push run.replay s3://bucket/run
    """
    say("Pushed {} to {}".format(*_send(path, target, local=path)))


@click.command()
@click.argument("source")
@click.argument("path")
def pull(source: str, path: str) -> None:
    """Fetch a pushed store, or bring an older copy up to date.

    If it is cut short, run it again: it goes on from what had arrived.

    \b
    Example:
      diskreplay pull s3://bucket/run run.replay
    """
    say("Pulled {} to {}".format(*_send(source, path, local=path)))


COMMANDS = [push, pull]
