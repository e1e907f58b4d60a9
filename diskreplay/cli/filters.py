"""The options that choose episodes, which all commands that work on episodes share."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
import numpy as np

from diskreplay._native.lookup import ENDINGS
from diskreplay.cli.terminal import usage_errors
from diskreplay.common.types import MAX_IDS, Array
from diskreplay.inspection.episode_table import EpisodeTable
from diskreplay.inspection.groups import with_task
from diskreplay.inspection.rows import episode_of
from diskreplay.inspection.typed import UNSET, typed_filter, typed_number
from diskreplay.store.snapshot import Snapshot

if TYPE_CHECKING:
    from diskreplay.buffer import ReplayBuffer
    from diskreplay.view import View

Command = TypeVar("Command", bound=Callable[..., Any])
Filters = Mapping[str, Any]
"""The values of the options of `episode_filters`, by their names in `FILTERS`."""
_TESTS = {
    "min_return": ("return", "≥"),
    "max_return": ("return", "≤"),
    "min_length": ("length", "≥"),
    "max_length": ("length", "≤"),
    "ending": ("ending", "="),
    "stream": ("stream", "="),
}
_OTHERS = ("complete", "episode", "row", "where", "without_label")
FILTERS = (*_TESTS, *_OTHERS)
ID = click.IntRange(0, MAX_IDS - 1)


def _bound(flag: str, words: str) -> Callable[[Command], Command]:
    return click.option(flag, type=typed_number, metavar="N", help=f"Only episodes {words}.")


def episode_filters(command: Command) -> Command:
    """Give a command the options that choose episodes."""
    for option in (
        click.option("--complete", is_flag=True, help="Only ended episodes with all their rows."),
        click.option("--stream", type=int, help="Only those of this stream (one env of several)."),
        click.option("--ending", type=click.Choice(ENDINGS), help="Only those that ended so."),
        _bound("--max-length", "of at most so many rows"),
        _bound("--min-length", "of at least so many rows"),
        _bound("--max-return", "with at most this return"),
        _bound("--min-return", "with at least this return"),
        click.option(
            "--without-label",
            multiple=True,
            metavar="NAME",
            help="Only episodes that were not given this label.",
        ),
        click.option(
            "--where",
            "--label",
            "-l",
            multiple=True,
            metavar="FILTER",
            help="Only episodes that pass this test of a label or a column, such as success, "
            "task=stack, 'return > 0.7' or 'task has cube'. Repeat it to require several.",
        ),
        click.option(
            "--row",
            type=ID,
            multiple=True,
            metavar="ID",
            help="Only the episode that has this row. Repeat it for several.",
        ),
        click.option(
            "--episode",
            "-e",
            type=ID,
            multiple=True,
            metavar="ID",
            help="Only the episode with this id, that of its first row. Repeat it for several.",
        ),
    ):
        command = option(command)
    return command


def any_given(filters: Filters) -> bool:
    return any(filters[name] for name in _OTHERS) or any(
        filters[name] is not None for name in _TESTS
    )


def episode_heads(snapshot: Snapshot, episodes: Sequence[int], rows: Sequence[int]) -> list[int]:
    """The ids of the episodes that `--episode` and `--row` name."""
    with usage_errors(LookupError):
        heads = [episode_of(snapshot, id) for id in (*episodes, *rows)]
    for id, head in zip(episodes, heads, strict=False):
        if head != id:
            raise click.UsageError(
                f"No episode has the id {id}: that is a row of episode {head}. An episode's id is "
                f"that of its first row, as `episodes` lists it; --row {id} chooses by any row."
            )
    return heads


def _typed_tests(filters: Filters, names: Collection[str]) -> list[tuple[str, str, Any]]:
    tests = [typed_filter(text, names) for text in filters["where"]]
    return tests + [(name, UNSET, "") for name in filters["without_label"]]


def table_for(snapshot: Snapshot, filters: Filters, *others: str) -> EpisodeTable:
    """`origin` and a task that is a text field are slow to read, so they come only if named."""
    named = {*(name for name, *_ in _typed_tests(filters, ())), *others}
    table = EpisodeTable.of(snapshot, origins="origin" in named)
    return table if named <= set(table) else with_task(table, snapshot)


def require_columns(filters: Filters, tables: Sequence[EpisodeTable], *others: str) -> None:
    """Some episodes may lack a label, but one that no store has is a typing error."""
    columns = list(dict.fromkeys(name for table in tables for name in table))
    for name in (*(name for name, *_ in _typed_tests(filters, columns)), *others):
        if name == "return" and name not in columns:
            raise click.UsageError("The store has no reward, so its episodes have no return.")
        if name not in columns:
            raise click.UsageError(f"There is no label {name!r}; the columns are {columns}.")


def chosen_mask(snapshot: Snapshot, table: EpisodeTable, filters: Filters, dropped: bool) -> Array:
    """Which episodes of a snapshot's table pass every filter, and are `dropped` if that is set."""
    mask: Array = table["complete"] | (not filters["complete"])
    if dropped:
        mask &= np.isin(snapshot.episode_keys, snapshot.dropped_keys())
    tests = [(*test, filters[name]) for name, test in _TESTS.items() if filters[name] is not None]
    for name, test, value in tests + _typed_tests(filters, table):
        if name == "return" and name not in table:
            raise click.UsageError(f"{snapshot.folder} has no reward, and so no returns.")
        with usage_errors(ValueError):
            mask &= table.passing(name, test, value) if name in table else test == UNSET
    if filters["episode"] or filters["row"]:
        mask &= np.isin(table["id"], episode_heads(snapshot, filters["episode"], filters["row"]))
    return mask


def chosen_ids(
    buffers: Sequence["ReplayBuffer"], filters: Filters, dropped: bool = False
) -> list[Array]:
    """For each store, the id of a row of each episode that `chosen_mask` chooses."""
    snapshots = [Snapshot(buffer.store, with_dropped=dropped) for buffer in buffers]
    tables = [table_for(snapshot, filters) for snapshot in snapshots]
    require_columns(filters, tables)
    return [
        table["last_id"][chosen_mask(snapshot, table, filters, dropped)]
        for snapshot, table in zip(snapshots, tables, strict=True)
    ]


def chosen_views(paths: Sequence[Path], at: str | None, filters: Filters) -> Sequence["View"]:
    """For each store, `at` any checkpoint, the rows of the episodes that pass every filter."""
    from diskreplay.buffer import ReplayBuffer

    if len(paths) > 1 and (filters["episode"] or filters["row"]):
        raise click.UsageError("An id belongs to one store, so --episode and --row take one.")
    buffers = [ReplayBuffer(path, mode="r", checkpoint=at, output="numpy") for path in paths]
    if not any_given(filters):
        return buffers
    chosen = zip(buffers, chosen_ids(buffers, filters), strict=True)
    return [buffer.where(episodes=ids) for buffer, ids in chosen]
