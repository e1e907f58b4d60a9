"""The commands that revise a store in place. They need it to have no other writer."""

from pathlib import Path
from typing import Any

import click

from diskreplay.cli.filters import any_given, chosen_ids, episode_filters
from diskreplay.cli.terminal import STORE, say, usage_errors
from diskreplay.inspection.episode_table import EpisodeTable
from diskreplay.inspection.formatting import counted
from diskreplay.inspection.opening import open_for_writing
from diskreplay.inspection.typed import typed_label
from diskreplay.store.snapshot import Snapshot


def _require_choice(filters: dict[str, Any], every: bool) -> None:
    if not (every or any_given(filters)):
        raise click.UsageError("Choose episodes, as with --episode ID, or give --all.")


@click.command()
@click.argument("path", type=STORE)
@click.argument("labels", nargs=-1, required=True, metavar="NAME=VALUE...")
@episode_filters
@click.option("--all", "every", is_flag=True, help="Label every episode.")
def label(path: Path, labels: tuple[str, ...], every: bool, **filters: Any) -> None:
    """Set labels on chosen episodes.

    A new label holds text, unless its value is true, false or a plain number: so 007 and no stay
    as they are. NAME alone sets it to true. PATH is a store that no other process is writing to.

    \b
    Examples:
      diskreplay label robot.replay success=true task=stack -e 0 -e 412
      diskreplay label pong.replay expert --min-return 18
    """
    _require_choice(filters, every)
    with open_for_writing(path) as buffer:
        (ids,) = chosen_ids([buffer], filters)
        known = EpisodeTable.of(Snapshot(buffer.store)).labels()
        with usage_errors(ValueError):
            values = dict(typed_label(text, known) for text in labels)
        buffer.label(ids, **values)
    say(f"Labelled {counted(len(ids), 'episode')} of {path}")


@click.command()
@click.argument("path", type=STORE)
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
@episode_filters
@click.option("--all", "every", is_flag=True, help="Every episode, dropped ones too.")
def unlabel(path: Path, names: tuple[str, ...], every: bool, **filters: Any) -> None:
    """Take labels off chosen episodes.

    Once no episode has a label, it leaves the store, and may be given again with another type.
    PATH is a store that no other process is writing to.

    \b
    Examples:
      diskreplay unlabel robot.replay success -e 412
      diskreplay unlabel robot.replay score --all
    """
    _require_choice(filters, every)
    with open_for_writing(path) as buffer:
        known = list(Snapshot(buffer.store).has_labels())
        if unknown := [name for name in names if name not in known]:
            raise click.UsageError(f"There is no label {unknown[0]!r}; the labels are {known}.")
        ids = chosen_ids([buffer], filters)[0] if any_given(filters) else None
        for name in dict.fromkeys(names):
            buffer.remove_label(name, ids)
    which = "all episodes" if ids is None else counted(len(ids), "episode")
    say(f"Took {', '.join(names)} off {which} of {path}")


@click.command()
@click.argument("path", type=STORE)
@episode_filters
def drop(path: Path, **filters: Any) -> None:
    """Take chosen episodes out of a store.

    PATH is a store that no other process is writing to. `episodes`, given the same options, lists
    what would go. `undrop` brings dropped episodes back; `merge` into a new store frees their
    space.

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


@click.command()
@click.argument("path", type=STORE)
@episode_filters
@click.option("--all", "every", is_flag=True, help="Bring back every dropped episode.")
def undrop(path: Path, every: bool, **filters: Any) -> None:
    """Bring dropped episodes back, with their labels.

    PATH is a store that no other process is writing to. `episodes --dropped`, given the same
    options, lists what would come back.

    \b
    Examples:
      diskreplay undrop robot.replay -e 412
      diskreplay undrop robot.replay --all
    """
    _require_choice(filters, every)
    with open_for_writing(path) as buffer:
        (ids,) = chosen_ids([buffer], filters, dropped=True)
        buffer.undrop_episodes(ids)
    say(f"Brought back {counted(len(ids), 'episode')} of {path}")


COMMANDS = [label, unlabel, drop, undrop]
