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
    from diskreplay.view import View

Command = TypeVar("Command", bound=Callable[..., Any])
Filters = Mapping[str, Any]
_BOUNDS = ("min_return", "max_return", "min_length", "max_length")
FILTERS = (*_BOUNDS, "complete", "episode", "label")


def episode_filters(command: Command) -> Command:
    for option in (
        click.option("--complete", is_flag=True, help="Only those that are whole, and ended."),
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
            help="Only the episode that has this row. It can be given again.",
        ),
    ):
        command = option(command)
    return command


def any_given(filters: Filters) -> bool:
    lists = filters["complete"] or filters["episode"] or filters["label"]
    return bool(lists) or any(filters[name] is not None for name in _BOUNDS)


def assignment(text: str, table: Mapping[str, Array]) -> tuple[str, Any]:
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


def passing(
    path: Path, table: Mapping[str, Array], filters: Filters, episode_of: Callable[[Array], Array]
) -> Array:
    """A mask over the table. `episode_of` gives the episode's id for each row's, or -1."""
    mask: Array = table["complete"] | (not filters["complete"])
    for name in _BOUNDS:
        if (bound := filters[name]) is not None:
            side, column = name.split("_")
            if column not in table:
                raise click.UsageError(f"{path} has no reward, so its episodes have no return.")
            mask &= table[column] >= bound if side == "min" else table[column] <= bound
    for text in filters["label"]:
        name, value = assignment(text, table)
        if name not in table:
            raise click.UsageError(f"{path} has no label {name!r}; its columns are {list(table)}.")
        kind, given = table[name].dtype.kind, np.asarray(value).dtype.kind
        if kind != given and not {kind, given} <= set("if"):
            example = {"b": "true", "U": "TEXT"}.get(kind, "1")
            raise click.UsageError(f"{text!r} does not fit that label; try {name}={example}.")
        mask &= table[name] == value
    if filters["episode"]:
        ids = np.array(filters["episode"])
        if ((heads := episode_of(ids)) < 0).any():
            raise click.UsageError(f"{path} has no row with the id {ids[heads < 0][0]}.")
        mask &= np.isin(table["id"], heads)
    return mask


def chosen_ids(path: Path, buffer: "ReplayBuffer", filters: Filters) -> Array:
    from diskreplay.snapshot import Snapshot

    snapshot = Snapshot(buffer.store)
    table = snapshot.episode_table()
    ids: Array = table["last_id"][passing(path, table, filters, snapshot.episode_of)]
    return ids


def chosen_view(path: Path, filters: Filters) -> "View":
    from diskreplay.buffer import ReplayBuffer

    buffer = ReplayBuffer(path, mode="r", output="numpy")
    return (
        buffer.where(episodes=chosen_ids(path, buffer, filters)) if any_given(filters) else buffer
    )
