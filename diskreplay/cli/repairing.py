"""The commands that find damage, and get past it."""

from pathlib import Path

import click

from diskreplay.cli.terminal import EXISTING, say
from diskreplay.inspection.progress import progress_bar
from diskreplay.inspection.wording import counted


@click.command()
@click.argument("path", type=EXISTING)
def verify(path: Path) -> None:
    """Check every checksum, and name the damaged files and ids.

    \b
    Example:
      diskreplay verify pong.replay
    """
    from diskreplay.storage import verify as checks
    from diskreplay.storage.reader import Reader

    reader = Reader(path)
    table, first, end = reader.window()
    with progress_bar("Verifying", end - first, True) as advance:
        checks.verify(reader, advance)
    pins = counted(len(table.state.checkpoints), "checkpoint")
    say(f"{path} is intact: {counted(end - first, 'row')}, {pins}")


COMMANDS = [verify]
