"""A dataset at a glance: its episodes counted, and their returns averaged, by each label."""

from typing import Any

import numpy as np

from diskreplay.common.types import Array
from diskreplay.fields.codec import Form
from diskreplay.inspection.episode_table import EpisodeTable, is_task
from diskreplay.inspection.formatting import SHOWN_VALUES, counted, spelled
from diskreplay.store.snapshot import Snapshot

_RANGES = 5


def with_task(table: EpisodeTable, snapshot: Snapshot) -> EpisodeTable:
    """If the task is a text field and no label, the first step's stands for one."""
    codecs = snapshot.schema.codecs
    name = next((name for name in codecs if is_task(name) and codecs[name].kind == "str"), None)
    if name is None or any(map(is_task, table.unset)) or not len(table["id"]):
        return table
    # Unverified, as the rest of the table is: a checksum covers the row's frames too.
    texts = snapshot.store.read(snapshot.row_range, table["id"], [name], Form.RAW)[name]
    column = np.array(texts, object)
    return EpisodeTable(table | {name: column}, {name: column == "", **table.unset})


def by_label(
    table: EpisodeTable, limit: int | None = SHOWN_VALUES, mask: Array | None = None
) -> dict[str, list[dict[str, Any]]]:
    """For each label, the task first, groups that hold each episode in `mask` once.

    A group is one value. Past `limit` values, numbers are grouped in ranges, and the rarer texts
    share a group. The episodes that lack the label come last. `stats` lists a group's keys.
    """
    kept = np.ones(len(table["id"]), np.bool_) if mask is None else mask
    found = {}
    for name in table.labels():
        if (labelled := kept & ~table.unset[name]).any():
            places, groups = _grouped(table[name][labelled], limit)
            group_of = np.full(len(kept), len(groups))
            group_of[labelled] = places
            if (kept & ~labelled).any():
                groups.append(_group("(unset)", None, 0))
            figures = _figures(table, kept, group_of, len(groups))
            found[name] = [group | own for group, own in zip(groups, figures, strict=True)]
    return found


def _group(title: str, value: Any, values: int) -> dict[str, Any]:
    return {"title": title, "value": value, "values": values}


def _grouped(column: Array, limit: int | None) -> tuple[Array, list[dict[str, Any]]]:
    """The group of each episode, and the groups. Texts go from the commonest down."""
    values, places, counts = np.unique(column, return_inverse=True, return_counts=True)
    if column.dtype.kind == "f" and limit is not None and len(values) > limit:
        before = np.cumsum(counts) - counts
        ranges = np.unique(before * min(_RANGES, limit) // len(column), return_inverse=True)[1]
        parts = np.split(values, np.flatnonzero(np.diff(ranges)) + 1)
        return ranges[places], [
            _range(part[0].item(), part[-1].item(), len(part)) for part in parts
        ]
    order = np.argsort(-counts, kind="stable") if column.dtype.kind in "UO" else values.argsort()
    groups = [_range(value, value, 1) for value in values[order[:limit]].tolist()]
    places = order.argsort()[places].clip(max=len(groups))
    if rest := len(values) - len(groups):
        groups.append(_group(f"({counted(rest, 'other value')})", None, rest))
    return places, groups


def _range(low: Any, high: Any, values: int) -> dict[str, Any]:
    if values == 1:
        return _group(spelled(low), low, 1)
    return _group(f"{spelled(low)} to {spelled(high)} ({values:,} values)", None, values)


def _figures(table: EpisodeTable, kept: Array, group_of: Array, count: int) -> list[dict[str, Any]]:
    """An open or partly evicted episode is counted, but its return would bias the mean."""

    def total(chosen: Array, weights: Array | None = None) -> Array:
        return np.bincount(group_of[chosen], None if weights is None else weights[chosen], count)

    complete, returns = kept & table["complete"], table.get("return", np.zeros(len(kept)))
    finite = complete & np.isfinite(returns)
    has_mean = (total(finite) > 0) & ("return" in table)
    means = total(finite, returns) / total(finite).clip(min=1)
    columns = {
        "episodes": total(kept),
        "rows": total(kept, table["length"]).astype(np.int64),
        "complete": total(complete),
        "non_finite": total(complete & ~finite),
        "mean_return": np.where(has_mean, means.astype(object), np.array(None)),
    }
    return [{name: own.item(group) for name, own in columns.items()} for group in range(count)]
