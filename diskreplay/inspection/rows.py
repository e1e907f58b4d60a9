"""Chooses single rows to show, or raises `LookupError`, and abridges their values."""

import json
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from diskreplay.common.types import Array
from diskreplay.fields.tree import is_under
from diskreplay.inspection import graphs
from diskreplay.inspection.formatting import counted, form, number, plain, visible
from diskreplay.stats.summaries import Moments
from diskreplay.store.snapshot import Snapshot

Choice = list[range | Array]
_CHARACTERS_PER_NUMBER = 10


class Graph(dict[str, Any]):
    """A graph's attributes by flat name."""

    def __init__(self, graph: graphs.RawGraph) -> None:
        super().__init__(graphs.attributes(graph))
        self.nodes, self.edges = graphs.sizes(graph)


def names_under(names: Collection[str], keys: Sequence[str], what: str = "field") -> list[str]:
    """The flat names that `keys` stand for. No keys stand for all."""
    for key in keys:
        if not any(is_under(name, key) for name in names):
            raise LookupError(f"There is no {what} {key!r}; there are {list(names)}")
    return [name for name in names if not keys or any(is_under(name, key) for key in keys)]


def _absent(snapshot: Snapshot) -> LookupError:
    held = f", with ids {snapshot.ids[0]} to {snapshot.ids[-1]}" if snapshot.rows else ""
    return LookupError(f"There is no such row: the store has {counted(snapshot.rows, 'row')}{held}")


def by_position(snapshot: Snapshot, spans: Sequence[slice]) -> Choice:
    chosen: Choice = [snapshot.ids[span] for span in spans]
    if not all(map(len, chosen)):
        raise _absent(snapshot)
    return chosen


def by_id(snapshot: Snapshot, spans: Sequence[slice]) -> Choice:
    def position(id: int | None) -> int | None:
        if id is not None and id < 0:
            raise _absent(snapshot)
        return None if id is None else bisect_left(snapshot.ids, id)

    return by_position(snapshot, [slice(position(s.start), position(s.stop)) for s in spans])


def episode_of(snapshot: Snapshot, id: int) -> int:
    """The id of the episode that has the row `id`."""
    if not (0 <= id < snapshot.end and snapshot.has(np.array([id]))[0]):
        raise _absent(snapshot)
    return int(snapshot.episode_of(np.array([id]))[0])


def read_rows(
    snapshot: Snapshot, chosen: Choice, names: list[str], limit: int | None
) -> Iterator[dict[str, Any]]:
    """Each row's `id`, `stream` and `fields`. One at a time, since a row may be large."""
    for id in map(int, islice(chain.from_iterable(chosen), limit)):
        fields = {name: snapshot.value(name, id) for name in names}
        for name in names:
            if snapshot.schema.codecs[name].kind == "graph":
                fields[name] = Graph(fields[name])
        yield {"id": id, "stream": snapshot.stream_of(id), "fields": fields}


def brief(value: Any, room: int) -> str:
    """A value in the space of about `room` numbers."""
    if isinstance(value, Graph):
        return f"graph of {counted(value.nodes, 'node')}, {counted(value.edges, 'edge')}"
    if not isinstance(value, np.ndarray | np.generic):
        return visible(json.dumps(value, ensure_ascii=False), room * _CHARACTERS_PER_NUMBER)
    if value.size <= room:
        return _spelled(plain(value))
    figures = Moments.of_finite(np.asarray(value)).plain()
    flaws = f", {figures['non_finite']:,} non-finite" if figures["non_finite"] else ""
    holds = form({"dtype": str(value.dtype), "shape": value.shape})
    return f"{holds} {number(figures['min'])} to {number(figures['max'])}{flaws}"


def _spelled(value: Any) -> str:
    if isinstance(value, list):
        return f"[{' '.join(map(_spelled, value))}]"
    return f"{value:.4g}" if isinstance(value, float) else str(value).lower()
