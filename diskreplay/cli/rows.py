"""`show`: prints single rows."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import chain, islice
from typing import Any

import click

from diskreplay.cli.filters import ID, episode_heads, names_under
from diskreplay.cli.group import diskreplay
from diskreplay.cli.terminal import (
    json_option,
    limit_option,
    print_json_list,
    print_table,
    say,
    source_argument,
)
from diskreplay.inspection import graphs
from diskreplay.inspection.episode_table import no_such_row
from diskreplay.inspection.formatting import brief, counted
from diskreplay.inspection.opening import Location, snapshot_of
from diskreplay.store.snapshot import Snapshot


class _Span(click.ParamType):  # type: ignore[type-arg]  # Click 8.2 takes no parameter.
    """One number, or a range `A:B` that excludes `B`."""

    name = "N|A:B"

    def convert(self, value: Any, param: Any, ctx: Any) -> slice:
        start, colon, stop = str(value).partition(":")
        try:
            if not colon:
                return slice(int(start), int(start) + 1 or None)
            return slice(int(start) if start else None, int(stop) if stop else None)
        except ValueError:
            self.fail(f"{value!r} is not a number, or a range such as 10:20.", param, ctx)


@diskreplay.command()
@source_argument
@click.option("--id", "ids", type=_Span(), multiple=True, help="Rows by id; A:B leaves out B.")
@click.option(
    "--position",
    "-p",
    "positions",
    type=_Span(),
    multiple=True,
    help="Rows by position; 0 is the oldest, and -1 the newest.",
)
@click.option("--episode", "-e", type=ID, metavar="ID", help="The episode with this id.")
@click.option("--row", "member", type=ID, metavar="ID", help="The whole episode that has this row.")
@click.option("--field", "-f", "keys", multiple=True, help="Only this field. Repeat it for more.")
@limit_option()
@json_option
def show(
    source: Location,
    ids: tuple[slice, ...],
    positions: tuple[slice, ...],
    episode: int | None,
    member: int | None,
    keys: tuple[str, ...],
    limit: int | None,
    as_json: bool,
) -> None:
    """Print rows: by id, by position, or those of one episode.

    PATH is a store, or a dataset that `import` can read. The table shortens large values; --json
    gives them whole.

    \b
    Examples:
      diskreplay show pong.replay --id 261
      diskreplay show pong.replay --position -10: -f action -f reward
      diskreplay show pong.replay --row 5000 --json
    """
    named = [[] if id is None else [id] for id in (episode, member)]
    if sum(map(bool, (ids, positions, *named))) > 1:
        raise click.UsageError("Give only one of --id, --position, --episode and --row.")
    with snapshot_of(source, True) as snapshot:
        names = names_under(snapshot.schema.codecs, keys)
        chosen = [snapshot.ids[span] for span in (*positions, *_positions(snapshot, ids))]
        if not all(map(len, chosen)):
            raise click.UsageError(f"{no_such_row(snapshot)}.")
        chosen += map(snapshot.episode_ids, episode_heads(snapshot, *named))
        chosen = chosen or [snapshot.ids]
        total = sum(map(len, chosen))
        room = None if as_json else 64 if total == 1 else 4
        # One at a time, since a row may be large.
        rows = (
            (id, snapshot.stream_of(id), {name: _value(snapshot, name, id, room) for name in names})
            for id in map(int, islice(chain.from_iterable(chosen), limit))
        )
        if as_json:
            return print_json_list({"id": id, "stream": s, "fields": own} for id, s, own in rows)
        table = [(id, stream, *fields.values()) for id, stream, fields in rows]
    if total == 1:
        return print_table(["", ""], zip(["id", "stream", *names], table[0], strict=True))
    print_table([">id", ">stream", *(f"<{name}" for name in names)], table)
    if len(table) < total:
        say(f"and {total - len(table):,} more; see --limit")


def _positions(snapshot: Snapshot, spans: Sequence[slice]) -> list[slice]:
    """Spans of ids, as spans of positions."""

    def position(id: int | None) -> int | None:
        if id is not None and id < 0:
            raise click.UsageError(f"{no_such_row(snapshot)}.")
        return None if id is None else bisect_left(snapshot.ids, id)

    return [slice(position(span.start), position(span.stop)) for span in spans]


def _value(snapshot: Snapshot, name: str, id: int, room: int | None) -> Any:
    """Whole, or as text in the space of about `room` numbers."""
    value = snapshot.value(name, id)
    if snapshot.schema.codecs[name].kind != "graph":
        return brief(value, room) if room else value
    nodes, edges = graphs.sizes(value)
    text = f"graph of {counted(nodes, 'node')}, {counted(edges, 'edge')}"
    return text if room else graphs.attributes(value)
