"""The commands that find damage, get past it, and go back to an earlier state."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from diskreplay import inspection
from diskreplay.cli.looking import print_checkpoints
from diskreplay.cli.terminal import NEW, STORE, json_option, print_json, say
from diskreplay.inspection.overview import describe
from diskreplay.inspection.wording import counted, visible
from diskreplay.storage.reader import Reader

if TYPE_CHECKING:
    from diskreplay.buffer import ReplayBuffer

yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")


@click.command()
@click.argument("path", type=STORE)
def verify(path: Path) -> None:
    """Check every checksum, and name the damaged files and ids.

    PATH is the store. If it is damaged, the exit status is 1, and `salvage` copies what is intact.

    \b
    Example:
      diskreplay verify pong.replay
    """
    from diskreplay.progress import progress_bar
    from diskreplay.storage import verify as checks

    reader = Reader(path)
    table, first, end = reader.latest()
    with progress_bar("Verifying", end - first, True) as advance:
        checks.verify(reader, advance)
    pins = counted(len(table.state.checkpoints), "checkpoint")
    say(f"{path} is intact: {counted(end - first, 'row')}, {pins}")


@click.command()
@click.argument("source", type=STORE)
@click.argument("path", type=NEW)
@json_option
def salvage(source: Path, path: Path, as_json: bool) -> None:
    """Copy every intact row of a damaged store into a new one.

    SOURCE, the damaged store, is left as it is. PATH is the new one, which must not exist. The
    lost ids are listed, and no episode is joined across them.

    \b
    Example:
      diskreplay salvage pong.replay rescued.replay
    """
    found = inspection.salvage(source, path, progress=True)
    if as_json:
        return print_json(found)
    say(f"Copied {counted(found['rows'], 'row')} to {path}")
    say(f"Lost {counted(found['lost_rows'], 'row')}")
    for first, last in found["lost"]:
        say(f"  id {first}" if first == last else f"  ids {first} to {last}")
    for note in found["notes"]:
        say(f"Note: {note}")


@click.group()
def checkpoints() -> None:
    """List, restore and delete checkpoints.

    A checkpoint is a named earlier state of a store, which the store can return to.

    \b
    Examples:
      diskreplay checkpoints list pong.replay
      diskreplay checkpoints restore pong.replay best
      diskreplay checkpoints delete pong.replay best --yes
    """


@checkpoints.command("list")
@click.argument("path", type=STORE)
@json_option
def list_checkpoints(path: Path, as_json: bool) -> None:
    """List the checkpoints, oldest first, with the disk space that each holds.

    \b
    Example:
      diskreplay checkpoints list pong.replay
    """
    pins = describe(path, path)["checkpoints"]
    if as_json:
        print_json(pins)
    elif pins:
        print_checkpoints(pins)
    else:
        say("No checkpoints.")


@checkpoints.command()
@click.argument("path", type=STORE)
@click.argument("name")
@yes_option
def restore(path: Path, name: str, yes: bool) -> None:
    """Return the store at PATH to the checkpoint NAME.

    Rows added since are lost, unless another checkpoint holds them.

    \b
    Example:
      diskreplay checkpoints restore pong.replay best
    """
    question = f"Replace the rows of {path} with those of {name!r}?"
    with _confirmed(path, name, question, yes) as buffer:
        buffer.restore(name)
        say(f"Restored {name!r}: {counted(len(buffer), 'row')}")


@checkpoints.command()
@click.argument("path", type=STORE)
@click.argument("name")
@yes_option
def delete(path: Path, name: str, yes: bool) -> None:
    """Delete the checkpoint NAME, and free the disk space that only it held.

    \b
    Example:
      diskreplay checkpoints delete pong.replay best
    """
    with _confirmed(path, name, f"Delete the checkpoint {name!r} of {path}?", yes) as buffer:
        buffer.delete_checkpoint(name)
    say(f"Deleted {name!r}")


def _confirmed(path: Path, name: str, question: str, yes: bool) -> "ReplayBuffer":
    """Open the store for writing. That is itself a change, so check and ask first."""
    from diskreplay.buffer import ReplayBuffer
    from diskreplay.storage.checkpoints import find

    find(Reader(path, check_tail=False).latest().table.state, name)
    if not yes:
        if not sys.stdin.isatty():
            raise click.UsageError("This cannot be undone, so outside a terminal it needs --yes.")
        click.confirm(visible(question), abort=True, err=True)
    return ReplayBuffer(path, output="numpy")


COMMANDS = [verify, salvage, checkpoints]
