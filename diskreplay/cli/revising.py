"""The commands that revise a store in place. They need it to have no other writer."""

from pathlib import Path
from typing import Any

import click

from diskreplay.cli.filters import any_given, chosen_ids, episode_filters, parse_label
from diskreplay.cli.terminal import STORE, say
from diskreplay.inspection.formatting import counted
from diskreplay.inspection.opening import open_for_writing


@click.command()
@click.argument("path", type=STORE)
@click.argument("labels", nargs=-1, required=True, metavar="NAME=VALUE...")
@episode_filters
@click.option("--all", "every", is_flag=True, help="Label every episode.")
def label(path: Path, labels: tuple[str, ...], every: bool, **filters: Any) -> None:
    """Set labels on chosen episodes.

    A value is true, false, a number or text. NAME alone sets it to true. PATH is a store that no
    other process is writing to.

    \b
    Examples:
      diskreplay label robot.replay success=true task=stack -e 0 -e 412
      diskreplay label pong.replay expert --min-return 18
    """
    if not (every or any_given(filters)):
        raise click.UsageError("Choose episodes, as with --episode ID, or give --all.")
    with open_for_writing(path) as buffer:
        (ids,), table = chosen_ids([buffer], filters), buffer.episode_table()
        buffer.label(ids, **dict(parse_label(text, table) for text in labels))
    say(f"Labelled {counted(len(ids), 'episode')} of {path}")


@click.command()
@click.argument("path", type=STORE)
@episode_filters
def drop(path: Path, **filters: Any) -> None:
    """Take chosen episodes out of a store.

    PATH is a store that no other process is writing to. `episodes`, given the same options, lists
    what would go. `view --edit`, or an earlier checkpoint, brings dropped episodes back; `merge`
    into a new store frees their space.

    \b
    Examples:
      diskreplay drop robot.replay -e 412
      diskreplay drop robot.replay --label success=false
      diskreplay drop robot.replay --without-label success
    """
    if not any_given(filters):
        raise click.UsageError("Choose episodes, as with --episode ID or --label NAME=VALUE.")
    with open_for_writing(path) as buffer:
        (ids,) = chosen_ids([buffer], filters)
        buffer.drop_episodes(ids)
    say(f"Dropped {counted(len(ids), 'episode')} from {path}")


COMMANDS = [label, drop]
