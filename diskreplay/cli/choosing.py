"""The options that choose episodes, by id, by label, and by return or length."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
import numpy as np

from diskreplay.storage.layout import MAX_IDS, Array

if TYPE_CHECKING:
    from diskreplay.buffer import ReplayBuffer
    from diskreplay.snapshot import Snapshot
    from diskreplay.view import View

Command = TypeVar("Command", bound=Callable[..., Any])
Filters = Mapping[str, Any]
"""The values of the options of `episode_filters`, by their names in `FILTERS`."""
_BOUNDS = ("min_return", "max_return", "min_length", "max_length")
FILTERS = (*_BOUNDS, "complete", "episode", "label")


def episode_filters(command: Command) -> Command:
    """Give a command the options that choose episodes."""
    for option in (
        click.option("--complete", is_flag=True, help="Only ended episodes with all their rows."),
        click.option("--max-length", type=int, help="Only episodes of at most so many rows."),
        click.option("--min-length", type=int, help="Only episodes of at least so many rows."),
        click.option("--max-return", type=float, help="Only episodes with at most this return."),
        click.option("--min-return", type=float, help="Only episodes with at least this return."),
        click.option(
            "--label",
            "-l",
            multiple=True,
            metavar="NAME[=VALUE]",
            help="Only episodes whose label has this value; by default, true.",
        ),
        click.option(
            "--episode",
            "-e",
            type=click.IntRange(0, MAX_IDS - 1),
            multiple=True,
            metavar="ID",
            help="Only the episode that has the row with this id. Repeat it for several.",
        ),
    ):
        command = option(command)
    return command


def any_given(filters: Filters) -> bool:
    lists = filters["complete"] or filters["episode"] or filters["label"]
    return bool(lists) or any(filters[name] is not None for name in _BOUNDS)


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


def chosen_mask(
    path: Path, snapshot: "Snapshot", table: Mapping[str, Array], filters: Filters
) -> Array:
    """Which episodes of a snapshot's table pass every filter."""
    mask: Array = table["complete"] | (not filters["complete"])
    for name in _BOUNDS:
        if (bound := filters[name]) is not None:
            side, column = name.split("_")
            if column not in table:
                raise click.UsageError(f"{path} has no reward, so its episodes have no return.")
            mask &= table[column] >= bound if side == "min" else table[column] <= bound
    for text in filters["label"]:
        name, value = parse_label(text, table)
        if name not in table:
            raise click.UsageError(f"{path} has no label {name!r}; its columns are {list(table)}.")
        kind, given = table[name].dtype.kind, np.asarray(value).dtype.kind
        if kind != given and not {kind, given} <= set("if"):
            example = {"b": "true", "U": "TEXT"}.get(kind, "1")
            raise click.UsageError(f"{text!r} does not fit that label; try {name}={example}.")
        mask &= table[name] == value
    if filters["episode"]:
        ids = np.array(filters["episode"])
        if ((heads := snapshot.episode_of(ids)) < 0).any():
            raise click.UsageError(f"{path} has no row with the id {ids[heads < 0][0]}.")
        mask &= np.isin(table["id"], heads)
    return mask


def chosen_ids(path: Path, buffer: "ReplayBuffer", filters: Filters) -> Array:
    """The id of a row of each episode that passes every filter."""
    from diskreplay.snapshot import Snapshot

    snapshot = Snapshot(buffer.store)
    table = snapshot.episode_table()
    ids: Array = table["last_id"][chosen_mask(path, snapshot, table, filters)]
    return ids


def chosen_view(path: Path, filters: Filters) -> "View":
    """The rows of the episodes that pass every filter."""
    from diskreplay.buffer import ReplayBuffer

    buffer = ReplayBuffer(path, mode="r", output="numpy")
    return (
        buffer.where(episodes=chosen_ids(path, buffer, filters)) if any_given(filters) else buffer
    )
