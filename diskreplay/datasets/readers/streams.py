"""Flat arrays whose rows are those of several envs or agents in turn."""

import numpy as np

from diskreplay.common.advice import option
from diskreplay.datasets.columns import TEXT, Column, Columns, top
from diskreplay.datasets.readers.boundaries import stream_keys
from diskreplay.datasets.segments import flagged_rows
from diskreplay.errors import DatasetError

_SAMPLE_ROWS = 4096


def stream_of(columns: Columns, length: int, count: int, stream: int) -> Columns:
    """One stream's rows. A column may have one round more, of final states."""
    if length % count:
        raise DatasetError(f"{length} rows are not those of {count} streams in turn")
    return {
        name: column.picked(column.length // count, lambda rounds: rounds * count + stream)
        if column.length in (length, length + count)
        else column.misfit(f"there are {length} steps")
        for name, column in columns.items()
    }


def refuse_turns(columns: Columns, length: int, has_marks: bool) -> None:
    """Raise if the rows show that they take turns: by `next_obs`, or else by a key or the flags."""
    columns = {name: c for name, c in columns.items() if c.length == length}
    pairs = [
        (column, columns[f"next_{name}"])
        for name, column in columns.items()
        if top(name) == "obs" and f"next_{name}" in columns
    ]
    count = (
        _lag(pairs) if pairs else _cycle(columns, length) or _flag_runs(columns, length, has_marks)
    )
    if count > 1:
        raise DatasetError(
            f"the rows look like those of {count} envs or agents in turn; if they are, pass "
            f"{option('streams', count)}, and if each follows the last, {option('streams', 1)}"
        )


def _sample(column: Column) -> list[bytes | str]:
    """The first rows, as values that compare."""
    rows = next(column.rows(0, _SAMPLE_ROWS).slabs())[1]
    if column.varies and column.dtype == TEXT:
        return [b"".join(array.tobytes() for array in graph.arrays) for graph in rows]
    return rows.tolist() if column.dtype == TEXT else [row.tobytes() for row in rows]


def _lag(pairs: list[tuple[Column, Column]]) -> int:
    """How many rows after most `next_obs` they come as an `obs`; 1 if that is not clear."""
    obs, later = (list(zip(*map(_sample, side), strict=False)) for side in zip(*pairs, strict=True))

    def share(lag: int) -> float:
        return float(np.mean([a == b for a, b in zip(obs[lag:], later, strict=False)]))

    if len(obs) < 4 or share(1) > 0.25:
        return 1
    lags = {
        lag
        for row in range(2)
        for lag in range(2, len(obs) // 2 + 1)
        if obs[row + lag] == later[row]
    }
    return next((lag for lag in sorted(lags)[:100] if share(lag) > 0.5), 1)


def _cycle(columns: Columns, length: int) -> int:
    """The period of a key such as `agent_id`, if it goes round."""
    for ids in map(_sample, stream_keys(columns, length)):
        if 1 < (count := len(set(ids))) <= len(ids) // 2 and ids[count:] == ids[:-count]:
            return count
    return 0


def _flag_runs(columns: Columns, length: int, has_marks: bool) -> int:
    """Agents whose episodes end together have their flags on in whole rounds, and only there."""
    rows = flagged_rows(columns, length)
    starts = np.flatnonzero(np.diff(rows, prepend=-2) > 1)
    sizes = np.diff(starts, append=len(rows))
    if not len(rows) or not rows[0] or (sizes != sizes[0]).any() or (rows[starts] % sizes[0]).any():
        return 1
    # A flag that is on at each episode's last two steps is common, and may fall so by chance.
    return int(sizes[0]) if sizes[0] > 2 or (len(starts) > 1 and not has_marks) else 1
