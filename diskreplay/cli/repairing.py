"""The commands that find damage, get past it, and go back to an earlier state."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from diskreplay import inspection
from diskreplay.cli.group import diskreplay
from diskreplay.cli.inspect import info_of_copy, print_checkpoints
from diskreplay.cli.terminal import (
    NEW,
    STORE,
    LocalPath,
    checkpoint_option,
    json_option,
    print_json,
    say,
)
from diskreplay.common.progress import progress_bar
from diskreplay.inspection.formatting import counted, visible
from diskreplay.inspection.opening import Location, open_for_writing
from diskreplay.inspection.overview import describe
from diskreplay.store import folders

if TYPE_CHECKING:
    from diskreplay.buffer import ReplayBuffer

yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")


@diskreplay.command()
@click.argument("path", type=STORE)
@checkpoint_option
def verify(path: Path, checkpoint: str | None) -> None:
    """Check every checksum, and name the damaged files and ids.

    PATH is the store. If it is damaged, the exit status is 1, and `salvage` copies what is intact.
    With --checkpoint, only the rows and revisions of that one are checked.

    \b
    Example:
      diskreplay verify pong.replay
    """
    store = folders.open_reader(path, checkpoint)
    row_range = store.latest()
    rows = row_range.end - row_range.first
    with progress_bar("Verifying", rows, True) as advance:
        if checkpoint is None:
            folders.verify_store(store, advance)
            which = counted(len(folders.checkpoint_names(store)), "checkpoint")
        else:
            folders.verify_checkpoint(store, advance)
            which = f"at {checkpoint!r}"
    say(f"{path} is intact: {counted(rows, 'row')}, {which}")


@diskreplay.command()
@click.argument("source", type=STORE)
@click.argument("path", type=NEW)
@checkpoint_option
@json_option
def salvage(source: Path, path: Path, checkpoint: str | None, as_json: bool) -> None:
    """Copy every intact row of a damaged store into a new one.

    SOURCE, the damaged store, is left as it is. PATH is the new one, which must not exist. The
    lost ids are listed, and no episode is joined across them.

    \b
    Example:
      diskreplay salvage pong.replay rescued.replay
    """
    found = inspection.salvage(source, path, checkpoint=checkpoint, progress=True)
    if as_json:
        return print_json(found)
    say(f"Copied {counted(found['rows'], 'row')} to {path}")
    say(f"Lost {counted(found['lost_rows'], 'row')}")
    for first, last in found["lost"]:
        say(f"  id {first}" if first == last else f"  ids {first} to {last}")
    for note in found["notes"]:
        say(f"Note: {note}")


@diskreplay.group()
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
@click.argument("path", type=LocalPath(exists=True, file_okay=False, or_url=True))
@json_option
def list_checkpoints(path: Path | str, as_json: bool) -> None:
    """List the checkpoints, oldest first, with the version and the disk space of each.

    PATH is a store, or the URL of a pushed copy, of which no row is fetched.

    \b
    Examples:
      diskreplay checkpoints list pong.replay
      diskreplay checkpoints list s3://bucket/run
    """
    found = info_of_copy(path) if isinstance(path, str) else describe(path, Location(path))
    if as_json:
        print_json(found["checkpoints"])
    elif found["checkpoints"]:
        print_checkpoints(found["checkpoints"])
    else:
        say("No checkpoints.")


@checkpoints.command()
@click.argument("path", type=STORE)
@click.argument("name")
@yes_option
def restore(path: Path, name: str, yes: bool) -> None:
    """Return the store at PATH to the checkpoint NAME.

    What it has now is first kept as a checkpoint, unless one holds it already. To read a
    checkpoint and change nothing, give --checkpoint to any command that reads.

    \b
    Example:
      diskreplay checkpoints restore pong.replay best
    """
    question = f"Replace the rows of {path} with those of {name!r}?"
    with _confirmed(path, name, question, yes) as buffer:
        kept = buffer.restore(name)
        say(f"Restored {name!r}: {counted(len(buffer), 'row')}")
        if kept:
            until = f", until {buffer.capacity:,} more rows are added" if buffer.capacity else ""
            say(f"What the store had is kept as {kept!r}{until}")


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
    folders.require_checkpoint(folders.open_reader(path, check_tail=False), name)
    if not yes:
        if not sys.stdin.isatty():
            raise click.UsageError("This changes the store, so outside a terminal it needs --yes.")
        click.confirm(visible(question), abort=True, err=True)
    return open_for_writing(path)
