"""The options that choose episodes, by id, by label, and by return or length."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
import numpy as np

from diskreplay.cli.terminal import usage_errors
from diskreplay.common.types import MAX_IDS, Array
from diskreplay.inspection.episode_table import EpisodeTable
from diskreplay.inspection.rows import episode_of
from diskreplay.store.snapshot import Snapshot

if TYPE_CHECKING:
    from diskreplay.buffer import ReplayBuffer
    from diskreplay.view import View

Command = TypeVar("Command", bound=Callable[..., Any])
Filters = Mapping[str, Any]
"""The values of the options of `episode_filters`, by their names in `FILTERS`."""
_BOUNDS = {
    "min_return": ("return", "≥"),
    "max_return": ("return", "≤"),
    "min_length": ("length", "≥"),
    "max_length": ("length", "≤"),
}
_OTHERS = ("complete", "episode", "row", "label", "without_label")
FILTERS = (*_BOUNDS, *_OTHERS)
ID = click.IntRange(0, MAX_IDS - 1)


def episode_filters(command: Command) -> Command:
    """Give a command the options that choose episodes."""
    for option in (
        click.option("--complete", is_flag=True, help="Only ended episodes with all their rows."),
        click.option("--max-length", type=int, help="Only episodes of at most so many rows."),
        click.option("--min-length", type=int, help="Only episodes of at least so many rows."),
        click.option("--max-return", type=float, help="Only episodes with at most this return."),
        click.option("--min-return", type=float, help="Only episodes with at least this return."),
        click.option(
            "--without-label",
            multiple=True,
            metavar="NAME",
            help="Only episodes that were not given this label.",
        ),
        click.option(
            "--label",
            "-l",
            multiple=True,
            metavar="NAME[=VALUE]",
            help="Only episodes that were given this value of the label; by default, true.",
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
        filters[name] is not None for name in _BOUNDS
    )


def parse_label(text: str, table: Mapping[str, Array]) -> tuple[str, Any]:
    """`NAME=VALUE`. The value is a bool or a number if it looks so, unless the label is text."""
    name, equals, value = text.partition("=")
    if not equals:
        return name, True
    if name in table and table[name].dtype.kind == "U":
        return name, value
    try:
        parsed = json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return name, value
    return name, parsed if isinstance(parsed, bool | int | float | str) else value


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


def require_labels(filters: Filters, tables: Sequence[Mapping[str, Array]]) -> None:
    """Some episodes may lack a label, but one that no store has is a typing error."""
    columns = list(dict.fromkeys(name for table in tables for name in table))
    for name in (*(text.partition("=")[0] for text in filters["label"]), *filters["without_label"]):
        if name not in columns:
            raise click.UsageError(f"There is no label {name!r}; the columns are {columns}.")


def require_column(path: Path, table: EpisodeTable, name: str) -> None:
    """Of the columns that an option can name, only `return` may be absent."""
    if name not in table:
        raise click.UsageError(f"{path} has no reward, so its episodes have no return.")


def chosen_mask(path: Path, snapshot: Snapshot, table: EpisodeTable, filters: Filters) -> Array:
    """Which episodes of a snapshot's table pass every filter."""
    mask: Array = table["complete"] | (not filters["complete"])
    for option, (column, test) in _BOUNDS.items():
        if (value := filters[option]) is not None:
            require_column(path, table, column)
            mask &= table.passing(column, test, value)
    for text in filters["label"]:
        name, value = parse_label(text, table)
        if name not in table:
            return np.zeros_like(mask)
        kind, given = table[name].dtype.kind, np.asarray(value).dtype.kind
        if kind != given and not {kind, given} <= set("if"):
            example = {"b": "true", "U": "TEXT"}.get(kind, "1")
            raise click.UsageError(f"{text!r} does not fit that label; try {name}={example}.")
        mask &= table.passing(name, "=", value)
    for name in filters["without_label"]:
        mask &= table.lacking(name)
    if filters["episode"] or filters["row"]:
        mask &= np.isin(table["id"], episode_heads(snapshot, filters["episode"], filters["row"]))
    return mask


def chosen_ids(buffers: Sequence["ReplayBuffer"], filters: Filters) -> list[Array]:
    """For each store, the id of a row of each episode that passes every filter."""
    snapshots = [Snapshot(buffer.store) for buffer in buffers]
    tables = [EpisodeTable.of(snapshot) for snapshot in snapshots]
    require_labels(filters, tables)
    return [
        table["last_id"][chosen_mask(buffer.path, snapshot, table, filters)]
        for buffer, snapshot, table in zip(buffers, snapshots, tables, strict=True)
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
