"""The commands that revise a store in place. They need it to have no other writer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from diskreplay.cli.filters import Filters, episode_filters
from diskreplay.cli.group import diskreplay
from diskreplay.cli.terminal import STORE, say, usage_errors
from diskreplay.common.types import Array
from diskreplay.inspection.episode_table import EpisodeTable
from diskreplay.inspection.formatting import counted
from diskreplay.inspection.opening import open_for_writing
from diskreplay.inspection.typed import typed_label
from diskreplay.store.snapshot import Snapshot

if TYPE_CHECKING:
    from diskreplay.buffer import ReplayBuffer


def _filters_or_all(command: Callable[..., None]) -> Callable[..., None]:
    every = click.option("--all", "every", is_flag=True, help="Choose every episode.")
    return episode_filters(every(command))


@contextmanager
def _chosen(
    path: Path, filters: Filters, every: bool | None, dropped: bool = False
) -> Iterator[tuple["ReplayBuffer", EpisodeTable, Array]]:
    """The open store, its table, and a row of each chosen episode. `every` is `--all`, if any."""
    if not (every or any(filters)):
        rest = "or --label NAME=VALUE" if every is None else "or give --all"
        raise click.UsageError(f"Choose episodes, as with --episode ID, {rest}.")
    with open_for_writing(path) as buffer:
        snapshot = Snapshot(buffer.store, with_dropped=dropped)
        ((table, mask),) = filters.choose([snapshot], dropped=dropped)
        yield buffer, table, table["last_id"][mask]


@diskreplay.command()
@click.argument("path", type=STORE)
@click.argument("labels", nargs=-1, required=True, metavar="NAME=VALUE...")
@_filters_or_all
def label(path: Path, labels: tuple[str, ...], every: bool, filters: Filters) -> None:
    """Set labels on chosen episodes.

    A new label holds text, unless its value is true, false or a plain number: so 007 and no stay
    as they are. NAME alone sets it to true. PATH is a store that no other process is writing to.

    \b
    Examples:
      diskreplay label robot.replay success=true task=stack -e 0 -e 412
      diskreplay label pong.replay expert --min-return 18
    """
    with _chosen(path, filters, every) as (buffer, table, ids):
        with usage_errors(ValueError):
            values = dict(typed_label(text, table.labels()) for text in labels)
        buffer.label(ids, **values)
    say(f"Labelled {counted(len(ids), 'episode')} of {path}")


@diskreplay.command()
@click.argument("path", type=STORE)
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
@_filters_or_all
def unlabel(path: Path, names: tuple[str, ...], every: bool, filters: Filters) -> None:
    """Take labels off chosen episodes.

    Once no episode has a label, it leaves the store, and may be given again with another type.
    --all includes the dropped ones. PATH is a store that no other process is writing to.

    \b
    Examples:
      diskreplay unlabel robot.replay success -e 412
      diskreplay unlabel robot.replay score --all
    """
    with _chosen(path, filters, every) as (buffer, _, ids):
        known = list(Snapshot(buffer.store).has_labels())
        if unknown := [name for name in names if name not in known]:
            raise click.UsageError(f"There is no label {unknown[0]!r}; the labels are {known}.")
        for name in dict.fromkeys(names):
            buffer.remove_label(name, ids if any(filters) else None)
    which = counted(len(ids), "episode") if any(filters) else "all episodes"
    say(f"Took {', '.join(names)} off {which} of {path}")


@diskreplay.command()
@click.argument("path", type=STORE)
@episode_filters
def drop(path: Path, filters: Filters) -> None:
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
    with _chosen(path, filters, None) as (buffer, _, ids):
        buffer.drop_episodes(ids)
    say(f"Dropped {counted(len(ids), 'episode')} from {path}")


@diskreplay.command()
@click.argument("path", type=STORE)
@_filters_or_all
def undrop(path: Path, every: bool, filters: Filters) -> None:
    """Bring dropped episodes back, with their labels.

    PATH is a store that no other process is writing to. `episodes --dropped`, given the same
    options, lists what would come back.

    \b
    Examples:
      diskreplay undrop robot.replay -e 412
      diskreplay undrop robot.replay --all
    """
    with _chosen(path, filters, every, dropped=True) as (buffer, _, ids):
        buffer.undrop_episodes(ids)
    say(f"Brought back {counted(len(ids), 'episode')} of {path}")
