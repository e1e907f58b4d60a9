"""New stores from the episodes of others, and statistics of a field."""

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from diskreplay.atomic import check_output, staged
from diskreplay.buffer import ReplayBuffer
from diskreplay.datasets.episodes import Episodes, Slab, Store, in_order, is_large, opened
from diskreplay.datasets.nesting import field_names
from diskreplay.errors import DatasetError, NotEnoughDataError, SchemaError
from diskreplay.fields.inference import inherited
from diskreplay.fields.schema import Options
from diskreplay.progress import progress_bar
from diskreplay.storage.layout import Array
from diskreplay.views.view import as_integers

Choice = list[tuple[Episodes, Array]]
"""Stores, each with the positions of the episodes to take from it."""


def merge(
    sources: Store | Iterable[Store],
    path: str | os.PathLike[str],
    *,
    episodes: Sequence[int] | Array | None = None,
    min_return: float | None = None,
    max_return: float | None = None,
    min_length: int | None = None,
    max_length: int | None = None,
    complete: bool = False,
    compress: bool = False,
    progress: bool = True,
    output: Literal["torch", "numpy"] = "torch",
) -> ReplayBuffer:
    """Copy chosen episodes into a new store, and return it open for writing.

    The new store is unbounded, and has the `roles` and `attrs` of the first source. Episodes keep
    their order, each in one piece on stream 0; those that were open are closed.

    Args:
        sources: One store or several with the same fields, as handles or paths.
        path: Where the new store goes. It appears whole or not at all.
        episodes: The positions in `episodes()` to choose from, counted on through the sources.
        min_return: The lowest sum of rewards to keep, and likewise the next three.
        complete: Leave out episodes that are open or partly evicted.
        compress: Compress the fields whose rows take 1 KiB or more, such as images.
        progress: Draw a bar, if stderr is a terminal.
        output: As for `ReplayBuffer`.

    Raises:
        SchemaError: The sources have different fields.
        NotEnoughDataError: No episode is chosen.
        FileExistsError: `path` exists.
    """
    check_output(output)
    sources = [sources] if isinstance(sources, ReplayBuffer | str | os.PathLike) else sources
    with ExitStack() as stack:
        stores = [Episodes(stack.enter_context(opened(source))) for source in sources]
        stores = [store for store in stores if len(store)]
        _check_alike(stores)
        choice = []
        for store, chosen in zip(stores, _listed(stores, episodes), strict=True):
            chosen &= _within(store.lengths, min_length, max_length)
            if complete:
                chosen &= store.complete
            if min_return is not None or max_return is not None:
                chosen &= _within(_returns(store), min_return, max_return)
            choice.append((store, np.flatnonzero(chosen)))
        if not any(len(positions) for _, positions in choice):
            raise NotEnoughDataError(f"none of the {sum(map(len, stores))} episodes is chosen")
        with staged(Path(path).expanduser()) as draft:
            _build(choice, draft, compress, progress)
    return ReplayBuffer(path, output=output)


def split(
    source: Store,
    train: str | os.PathLike[str],
    validation: str | os.PathLike[str],
    *,
    fraction: float = 0.1,
    seed: int = 0,
    progress: bool = True,
    output: Literal["torch", "numpy"] = "torch",
) -> tuple[ReplayBuffer, ReplayBuffer]:
    """Copy each episode into one of two new stores, as `merge` does, and return them.

    `fraction` of the episodes, drawn by `seed`, go to `validation`. Each store gets at least one.

    Raises:
        NotEnoughDataError: The source has fewer than two episodes.
        FileExistsError: One of the two paths exists.
    """
    check_output(output)
    if not 0 < fraction < 1:
        raise DatasetError(f"fraction must be above 0 and below 1, not {fraction!r}")
    paths = [Path(path).expanduser().resolve() for path in (train, validation)]
    if paths[0].is_relative_to(paths[1]) or paths[1].is_relative_to(paths[0]):
        raise DatasetError(
            f"train and validation need separate paths, not {train} and {validation}"
        )
    with opened(source) as buffer, staged(paths[0]) as first, staged(paths[1]) as second:
        store = Episodes(buffer)
        if len(store) < 2:
            raise NotEnoughDataError(f"a split needs two episodes, and the store has {len(store)}")
        count = min(max(round(fraction * len(store)), 1), len(store) - 1)
        order = np.random.default_rng(seed).permutation(len(store))
        _build([(store, np.sort(order[count:]))], first, False, progress)
        _build([(store, np.sort(order[:count]))], second, False, progress)
    return ReplayBuffer(train, output=output), ReplayBuffer(validation, output=output)


def mean_std(source: Store, key: str) -> tuple[Array, Array]:
    """The mean and population standard deviation of a field over all rows, in one pass.

    Both are float64 arrays shaped like one row's value. A NaN in the data gives a NaN.

    Raises:
        SchemaError: There is no such field, or it does not hold real numbers of one shape.
        NotEnoughDataError: The store is empty.
    """
    with opened(source) as buffer:
        if not len(buffer):
            raise NotEnoughDataError("the store is empty")
        field = buffer.schema.get(key)
        if field is None:
            raise SchemaError(f"there is no field {key!r}; the fields are {list(buffer.schema)}")
        if isinstance(field.dtype, str) or field.dtype.kind == "c" or None in (field.shape or ()):
            raise SchemaError(f"field {key!r} is {field.brief()}, not real numbers of one shape")
        count, mean, squares = 0, np.zeros(()), np.zeros(())
        for rows in in_order(buffer, key):
            # Slabs are combined by their own means, so a large offset costs no precision.
            values = field_names(rows)[key].astype(np.float64)
            added, own = len(values), values.mean(axis=0)
            values -= own
            squares = squares + np.square(values, out=values).sum(axis=0)
            squares += (own - mean) ** 2 * (count * added / (count + added))
            count += added
            mean = mean + (own - mean) * (added / count)
    return np.asarray(mean), np.asarray(np.sqrt(squares / count))


def _check_alike(stores: list[Episodes]) -> None:
    def forms(store: Episodes) -> dict[str, str]:
        roles = {f"the role {role}": repr(name) for role, name in store.schema.roles.names.items()}
        return {f"field {name!r}": f.brief() for name, f in store.schema.fields().items()} | roles

    for store in stores[1:]:
        first, other = forms(stores[0]), forms(store)
        for what in first | other:
            if first.get(what) != other.get(what):
                raise SchemaError(
                    f"{what} is {first.get(what, 'missing')} in {stores[0].buffer.path}, "
                    f"but {other.get(what, 'missing')} in {store.buffer.path}"
                )


def _listed(stores: list[Episodes], episodes: Sequence[int] | Array | None) -> list[Array]:
    """For each store, which of its episodes are among `episodes`."""
    edges = np.cumsum([0, *map(len, stores)])
    chosen = np.full(edges[-1], episodes is None)
    if episodes is not None:
        positions = as_integers(episodes, "episodes")
        outside = positions[(positions < -len(chosen)) | (positions >= len(chosen))]
        if len(outside):
            raise IndexError(f"position {outside[0]} is out of range for {len(chosen)} episodes")
        chosen[positions] = True
    return np.split(chosen, edges[1:])[:-1]


def _within(values: Array, low: float | None, high: float | None) -> Array:
    return (values >= (-np.inf if low is None else low)) & (
        values <= (np.inf if high is None else high)
    )


def _returns(store: Episodes) -> Array:
    """The sum of each episode's rewards, over all agents if there are several."""
    names = store.schema.roles["reward"]
    if not names:
        raise SchemaError(f"{store.buffer.path} has no reward, so episodes have no return")
    returns, done = np.zeros(len(store)), 0
    for rows, last in store.slabs(range(len(store)), names):
        episode = np.cumsum(last) - last
        for values in field_names(rows).values():
            sums = np.bincount(
                episode, np.asarray(values, np.float64).reshape(len(last), -1).sum(1)
            )
            returns[done : done + len(sums)] += sums
        done += int(last.sum())
    return returns


def _build(choice: Choice, path: Path, compress: bool, progress: bool) -> None:
    first = choice[0][0]
    options = inherited(Options(), first.schema)
    fields = dict(options.declared)
    for name, field in first.schema.fields().items():
        if compress and is_large(field):
            fields[name] = replace(fields[name], compress=True)
    detect_resets = all(store.schema.options.detect_resets for store, _ in choice)
    total = sum(int(store.lengths[positions].sum()) for store, positions in choice)
    with (
        ReplayBuffer(
            path, mode="x", fields=fields, roles=options.roles, detect_resets=detect_resets
        ) as buffer,
        progress_bar("Copying", total, progress) as advance,
    ):
        buffer.attrs.update(first.buffer.attrs)
        for store, positions in choice:
            for slab in store.slabs(positions):
                _append(buffer, store, slab)
                advance(len(slab.last))


def _append(buffer: ReplayBuffer, store: Episodes, slab: Slab) -> None:
    """Store a slab, and cut after each episode whose flags do not end it."""
    ended, _ = store.flags(slab)
    start = 0
    for stop in (np.flatnonzero(slab.last & ~ended) + 1).tolist():
        buffer.extend(_sliced(slab.rows, start, stop))
        buffer.end_episode()
        start = stop
    if start < len(ended):
        buffer.extend(_sliced(slab.rows, start, len(ended)))


def _sliced(rows: Any, start: int, stop: int) -> Any:
    if isinstance(rows, dict):
        return {key: _sliced(part, start, stop) for key, part in rows.items()}
    if isinstance(rows, tuple):
        return tuple(_sliced(part, start, stop) for part in rows)
    return None if rows is None else rows[start:stop]
