"""The options that choose episodes and fields, which the commands share."""

import functools
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click
import numpy as np

from diskreplay._native.lookup import ENDINGS
from diskreplay.cli.terminal import usage_errors
from diskreplay.common.types import MAX_IDS, Array
from diskreplay.fields.tree import is_under
from diskreplay.inspection.episode_table import EpisodeTable, episode_of
from diskreplay.inspection.groups import with_task
from diskreplay.inspection.typed import UNSET, typed_filter, typed_number
from diskreplay.store.snapshot import Snapshot

if TYPE_CHECKING:
    from diskreplay.view import View

ID = click.IntRange(0, MAX_IDS - 1)
Test = tuple[Any, ...]
"""For `EpisodeTable.passing`: a column, a test, and the values of which one must pass."""
_BOUNDS = {
    "min_return": ("return", "≥"),
    "max_return": ("return", "≤"),
    "min_length": ("length", "≥"),
    "max_length": ("length", "≤"),
}


def _bound(flag: str, words: str) -> Any:
    help = f"Only episodes {words}."
    return click.option(flag, type=typed_number, multiple=True, metavar="N", help=help)


def _any_of(*flags: str, words: str, **options: Any) -> Any:
    help = f"Only {words}. Repeat it for several."
    return click.option(*flags, multiple=True, help=help, **options)


def _ids(*flags: str, words: str) -> Any:
    return _any_of(*flags, type=ID, metavar="ID", words=f"the episode {words}")


_OPTIONS = (
    _ids("--episode", "-e", words="with this id, that of its first row"),
    _ids("--row", words="that has this row"),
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
        "--without-label", multiple=True, metavar="NAME", help="Only episodes that lack this label."
    ),
    _bound("--min-return", "with at least this return"),
    _bound("--max-return", "with at most this return"),
    _bound("--min-length", "of at least so many rows"),
    _bound("--max-length", "of at most so many rows"),
    _any_of("--ending", type=click.Choice(ENDINGS), words="those that ended so"),
    _any_of("--stream", type=int, words="those of this stream (one env of a vector)"),
    click.option("--complete", is_flag=True, help="Only ended episodes with all their rows."),
)


def episode_filters(command: Callable[..., Any]) -> Callable[..., Any]:
    """Give a command the options that choose episodes. It gets them as one, `filters`."""

    @functools.wraps(command)
    def run(**options: Any) -> Any:
        tests: list[Test] = [(*test, v) for key, test in _BOUNDS.items() for v in options.pop(key)]
        tests += [(name, "=", *v) for name in ("ending", "stream") if (v := options.pop(name))]
        tests += [("complete", "=", True)] * options.pop("complete")
        tests += [(name, UNSET, "") for name in options.pop("without_label")]
        filters = Filters(tests, *map(options.pop, ("where", "episode", "row")))
        return command(filters=filters, **options)

    return functools.reduce(lambda command, option: option(command), reversed(_OPTIONS), run)


class Filters(NamedTuple):
    """An episode must pass them all. `any(filters)` tells whether one was given."""

    tests: list[Test]
    typed: Sequence[str]
    episodes: Sequence[int]
    rows: Sequence[int]

    def choose(
        self, snapshots: Sequence[Snapshot], *columns: str, dropped: bool = False
    ) -> list[tuple[EpisodeTable, Array]]:
        """Each store's table, with these `columns`, and which pass, or which `dropped` ones do."""
        named = {*(name for name, *_ in self._tests(())), *columns}
        tables = [_table(snapshot, named) for snapshot in snapshots]
        known = list(dict.fromkeys(name for table in tables for name in table))
        for name in (*(name for name, *_ in self._tests(known)), *columns):
            for snapshot in snapshots:
                if name == "return" and not snapshot.schema.rewards:
                    raise click.UsageError(f"{snapshot.folder} has no reward, and so no returns.")
            # Some stores may lack a label, but one that none has is a typing error.
            if name not in known:
                raise click.UsageError(f"There is no label {name!r}; the columns are {known}.")
        return [(t, self._mask(s, t, dropped)) for s, t in zip(snapshots, tables, strict=True)]

    def _tests(self, names: Collection[str]) -> list[Test]:
        return self.tests + [typed_filter(text, names) for text in self.typed]

    def _mask(self, snapshot: Snapshot, table: EpisodeTable, dropped: bool) -> Array:
        mask = np.ones(len(table["id"]), np.bool_)
        if dropped:
            mask &= np.isin(snapshot.episode_keys, snapshot.dropped_keys())
        for name, test, *values in self._tests(table):
            passing = (table.passing(name, test, value) for value in values)
            with usage_errors(ValueError):
                mask &= np.any([*passing], axis=0) if name in table else test == UNSET
        if heads := episode_heads(snapshot, self.episodes, self.rows):
            mask &= np.isin(table["id"], heads)
        return mask

    def views(self, paths: Sequence[Path], at: str | None) -> Sequence["View"]:
        """For each store, `at` any checkpoint, the rows of the episodes that pass."""
        from diskreplay.buffer import ReplayBuffer

        if len(paths) > 1 and (self.episodes or self.rows):
            raise click.UsageError("An id belongs to one store, so --episode and --row take one.")
        buffers = [ReplayBuffer(path, mode="r", checkpoint=at, output="numpy") for path in paths]
        if not any(self):
            return buffers
        chosen = zip(buffers, self.choose([Snapshot(own.store) for own in buffers]), strict=True)
        return [buffer.where(episodes=table["last_id"][mask]) for buffer, (table, mask) in chosen]


def _table(snapshot: Snapshot, named: set[str]) -> EpisodeTable:
    """`origin` and a task that is a text field are slow to read, so they come only if named."""
    table = EpisodeTable.of(snapshot, origins="origin" in named)
    return table if named <= set(table) else with_task(table, snapshot)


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


def names_under(names: Collection[str], keys: Sequence[str], what: str = "field") -> list[str]:
    """The flat names that the keys of `--field` stand for. No keys stand for all."""
    for key in keys:
        if not any(is_under(name, key) for name in names):
            raise click.UsageError(f"There is no {what} {key!r}; there are {list(names)}.")
    return [name for name in names if not keys or any(is_under(name, key) for key in keys)]
