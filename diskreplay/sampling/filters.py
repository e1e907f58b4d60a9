"""The tests of `where` and `split`. Each judges episodes, or rows, and gives a mask."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, partial
from typing import Any

import numpy as np

from diskreplay._native.bitmap import all_within
from diskreplay._native.generator import Generator, held_out
from diskreplay._native.sumtree import are_valid
from diskreplay.common.types import MAX_IDS, SOURCE_SHIFT, Array
from diskreplay.errors import NoFieldError, SchemaError
from diskreplay.fields import tree as trees
from diskreplay.fields.arguments import as_integers, check_count
from diskreplay.fields.numbers import as_array
from diskreplay.sampling.episodes import EpisodeIndex
from diskreplay.sampling.readable import ReadableStore
from diskreplay.sampling.table import Table, TableFunction
from diskreplay.storage.extents import RowRange
from diskreplay.storage.layout import LOW_BITS

_FINEST_SHARE = 1 << 24

_REPEATS = 16
"""A random function gives even two rows the same unlike answers at most one time in four."""


class Rows(Mapping[Any, Any]):
    """The fields of some rows, nested as they were added. Each is read when it is asked for."""

    def __init__(
        self, store: ReadableStore, row_range: RowRange, ids: Array, asked: set[str], name: str = ""
    ) -> None:
        """The names of the fields that are read go into `asked`."""
        self.ids, self._store, self._row_range, self._name = ids, store, row_range, name
        self._asked, self._schema = asked, store.schema_of(row_range.table)
        tree = self._schema.tree
        self._keys = [key for key, _ in trees.children(trees.subtree(tree, name) if name else tree)]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, key: Any) -> Any:
        schema, name = self._schema, trees.join(self._name, key)
        if name in schema.codecs:
            self._asked.add(name)
            values = self._store.read(self._row_range, self.ids, [name])[name]
            return np.array(values) if schema.codecs[name].kind == "str" else values
        if not schema.roles.under(name):
            raise NoFieldError(f"there is no field {name!r}; the fields are {list(schema.codecs)}")
        return Rows(self._store, self._row_range, self.ids, self._asked, name)

    def twice(self, place: int) -> "Rows":
        """One of them, with no other. A function may squeeze a batch of one."""
        return Rows(self._store, self._row_range, self.ids[[place, place]], self._asked)


def _check_order(given: Any, argument: str, ids: Callable[[], Array]) -> None:
    """Pandas would match a column to the table by its index, and here only positions count.

    An index that has neither the episodes' positions nor their `ids` is that of another table.
    """
    index = given.index if hasattr(type(given), "sort_index") else None
    if index is None or index.dtype.kind not in "iu" or index.is_monotonic_increasing:
        return
    if any(np.array_equal(np.sort(index), own) for own in (np.arange(len(index)), ids())):
        raise SchemaError(
            f"{argument} got a pandas column whose index is out of order, as after sort_values; "
            "give its sort_index(), or its to_numpy() if it is in the order of the table"
        )


def _checked(given: Any, count: int, argument: str, kinds: str = "b") -> Array:
    """A function's answer, or a mask that was given."""
    got = type(given).__name__
    with suppress(SchemaError):
        array = as_array(given, argument)
        if array.dtype.kind in kinds and array.shape == (count,):
            return array
        got = f"{array.dtype} of shape {array.shape}"
    wanted = f"{argument}= needs a mask with a bool" if kinds == "b" else "weighted needs a number"
    raise SchemaError(f"{wanted} for each of {count} {argument}, got {got}")


def _passing(function: Callable[[Table], Any], table: Table, count: int) -> Array:
    _check_order(given := function(table), "episodes=", partial(table.read, "id"))
    return _checked(given, count, "episodes")


def _weights(function: Callable[[Table], Any], table: Table, count: int) -> Array:
    _check_order(given := function(table), "weighted", partial(table.read, "id"))
    weights = _checked(given, count, "episodes", "biuf").astype(np.float64, copy=False)
    if not are_valid(weights):
        bad = np.argmin((weights >= 0) & (weights < np.inf))
        raise SchemaError(
            f"weights must be finite and not negative, but the function of weighted gave "
            f"{weights[bad]} to the episode with id {table.read('id')[bad]}"
        )
    return weights


@dataclass(frozen=True, eq=False)
class RowFunction:
    function: Callable[[Rows], Any]

    def __call__(self, rows: Rows) -> Array:
        return _checked(self.function(rows), len(rows.ids), "rows")

    @property
    def code(self) -> object:
        """The same for all the lambdas that a loop over actors makes."""
        return getattr(self.function, "__code__", type(self.function))

    def check_alone(self, rows: Rows, passing: Array) -> None:
        """Raise if it judges a row otherwise alone, unless its answers vary by chance or time."""
        places = int(passing.argmax()), int(passing.argmin())
        differs = any(self(rows.twice(place))[0] != passing[place] for place in places)
        if differs and all((self(rows) == passing).all() for _ in range(_REPEATS)):
            raise SchemaError(
                "the function of rows= compares rows with each other, but gets only some at a "
                "time; work out its threshold first, as with view.stats, or give rows= the ids"
            )


def among(ids: Array, ordered: Array) -> Array:
    """As `np.isin`, for values that are already in rising order."""
    return np.asarray(ordered.searchsorted(ids, "right") > ordered.searchsorted(ids))


def _listed(ordered: Array, rows: Rows) -> Array:
    return among(rows.ids, ordered)


class EpisodeIds:
    """The episodes that have one of some ids, or had it until it was evicted.

    It keeps each id's stream, and the last id seen of its episode. That is enough to know the
    episode in another process, which may never have seen the row.
    """

    def __init__(self, ids: Array) -> None:
        self._ids, self._stop = ids, int(ids.max(initial=-1)) + 1
        self._keys = np.zeros(0, np.complex128)
        """`stream + id * 1j`, since complex numbers sort by their real part, then by the other."""
        self._lasts = np.zeros(0, np.int64)
        self._rewind_count: int | None = None
        self._end = 0

    def refresh(self, index: EpisodeIndex, row_range: RowRange) -> None:
        """Look up the ids that were given out since the last call. The index must be caught up."""
        table, first, end = row_range
        if row_range.rewind_count == self._rewind_count and self._end >= self._stop:
            return
        keys, lasts, start = self._keys, self._lasts, max(self._end, first)
        if row_range.rewind_count != self._rewind_count:  # Ids may name other rows now.
            start, evicted = first, keys.imag < first
            keys, lasts = keys[evicted], np.minimum(lasts[evicted], first - 1)
        if len(ids := self._ids[self._ids.searchsorted(start) : self._ids.searchsorted(end)]):
            streams = index.streams(index.locate(table, ids))
            keys, order = np.unique(np.append(keys, streams + 1j * ids), return_index=True)
            lasts = np.append(lasts, ids)[order]
        self._keys, self._lasts = keys, lasts
        self._rewind_count, self._end = row_range.rewind_count, end

    def __call__(self, records: Array) -> Array:
        if not len(self._keys):
            return np.zeros(len(records), np.bool_)
        at = self._keys.searchsorted(records["stream"] + 1j * records["last"], "right") - 1
        same: Array = (at >= 0) & (self._keys[at].real == records["stream"])
        same &= self._lasts[at] >= records["origin"]
        self._lasts[at[same]] = np.maximum(self._lasts[at[same]], records["last"][same])
        return same


@dataclass(frozen=True)
class Side:
    """One side of a split. It goes by an episode's number or a row's id, which never change."""

    fraction: Fraction
    key: int
    held_out: bool

    def __call__(self, judged: Rows | Array) -> Array:
        ratio = *self.fraction.as_integer_ratio(), self.key
        if isinstance(judged, Rows):
            return np.equal(held_out(judged.ids, *ratio), self.held_out)
        numbers = (judged["number"].astype(np.int64) - 1) & LOW_BITS
        # Only its first row tells an episode's number.
        mask: Array = (held_out(numbers, *ratio) == self.held_out) & judged["whole"]
        return mask


@dataclass(frozen=True)
class Filters:
    """All the tests that an item's own row must pass."""

    episodes: tuple[Callable[[Array], Array], ...] = ()
    """They judge each episode's record alone."""
    tables: tuple[TableFunction, ...] = ()
    rows: tuple[Callable[[Rows], Array], ...] = ()
    newest: int | None = None
    since: int = 0
    weights: tuple[TableFunction, ...] = ()
    """They leave out no item. Its chance is in proportion to their product."""

    @cached_property
    def sides(self) -> Array:
        """The splits by episode, for the compiled loops: four words for each, and then zeros."""
        sides = [test for test in self.episodes if isinstance(test, Side)]
        words = [(*side.fraction.as_integer_ratio(), side.key, side.held_out) for side in sides]
        return np.array([*words, (0, 0, 0, 0)], np.uint64).view(np.int64)

    def with_episodes(self, test: TableFunction | EpisodeIds) -> "Filters":
        if isinstance(test, EpisodeIds):
            return replace(self, episodes=(*self.episodes, test))
        return replace(self, tables=(*self.tables, test))

    def with_weights(self, function: Callable[[Any], Any]) -> "Filters":
        return replace(self, weights=(*self.weights, partial(_weights, function)))

    def with_newest(self, count: int) -> "Filters":
        return replace(self, newest=count if self.newest is None else min(count, self.newest))

    def with_side(self, fraction: float, seed: int, by: str, held_out: bool) -> "Filters":
        # A side that is split again must not be split the same way.
        depth = sum(isinstance(test, Side) for test in (*self.episodes, *self.rows))
        share = max(Fraction(fraction).limit_denominator(_FINEST_SHARE), Fraction(1, _FINEST_SHARE))
        side = Side(share, Generator(seed, depth + 1).state, held_out)
        if by == "row":
            return replace(self, rows=(*self.rows, side))
        return replace(self, episodes=(*self.episodes, side))

    def for_reading(self) -> "Filters":
        """Only those that settle what an item reads, as well as which items there are."""
        return Filters(tuple(test for test in self.episodes if isinstance(test, Side)))

    def unsplit(self) -> "Filters":
        episodes = tuple(test for test in self.episodes if not isinstance(test, Side))
        rows = tuple(test for test in self.rows if not isinstance(test, Side))
        return replace(self, episodes=episodes, rows=rows)


NO_FILTERS = Filters()


def episode_tests(stores: Sequence[ReadableStore], given: Any) -> list[TableFunction | EpisodeIds]:
    """For each store of a view, the test that `episodes=` means. The caller holds their locks."""
    if callable(given):
        return [partial(_passing, given)] * len(stores)
    array = ids_or_mask(given, "episodes", "ids, a bool mask over episode_table(), or a function")
    indexes = [(store.index, store.latest()) for store in stores]
    if array.dtype == np.bool_:
        heads = [index.refresh(row_range).episodes()[1]["head"] for index, row_range in indexes]
        in_mix = (own + (source << SOURCE_SHIFT) for source, own in enumerate(heads))
        _check_order(given, "episodes=", lambda: np.concatenate([*in_mix]))
        edges = np.cumsum([len(own) for own in heads])
        masks = np.split(_checked(array, edges[-1], "episodes"), edges[:-1])
        for store, own in zip(stores, heads, strict=True):
            store.check_shown(own)
        chosen = [own[mask] for own, mask in zip(heads, masks, strict=True)]
    else:
        chosen = by_store(array, len(stores))
    tests = [EpisodeIds(ids) for ids in chosen]
    for test, (index, row_range) in zip(tests, indexes, strict=True):  # Before any id is evicted.
        test.refresh(index.refresh(row_range), row_range)
        test(index.episodes()[1])
    return [*tests]


def row_tests(stores: int, given: Any) -> list[Callable[[Rows], Array]]:
    """For each store of a view, the test that `rows=` means."""
    if callable(given):
        return [RowFunction(given)] * stores
    ids = ids_or_mask(given, "rows", "ids, or a function that gives a mask")
    if ids.dtype == np.bool_:
        raise SchemaError("rows= takes ids or a function, not a mask; give the ids that it marks")
    return [partial(_listed, own) for own in by_store(ids, stores)]


def sharing_functions(filters: Sequence[Filters]) -> list[int]:
    """Which views of a mix have a function of rows that another has too."""
    codes = [{test.code for test in own.rows if isinstance(test, RowFunction)} for own in filters]
    counts = Counter(code for own in codes for code in own)
    return [source for source, own in enumerate(codes) if any(counts[code] > 1 for code in own)]


def first_id(stores: Sequence[ReadableStore], given: Any) -> int:
    """The id that `since=` means."""
    if len({store.folder for store in stores}) > 1:
        raise SchemaError(
            "since= is an id of one store, and this is a mix of several; give each view its own "
            "before mixing them"
        )
    if getattr(given, "ndim", None) == 0:  # Such as `batch.ids[-1]`.
        given = given.item()
    return check_count(given, "since", 0, MAX_IDS)


def ids_or_mask(given: Any, argument: str, wanted: str) -> Array:
    """Bools or int64s."""
    if isinstance(given, range):  # Only its length can be wrong, and this error says so.
        return as_integers(given, argument)
    with suppress(TypeError, SchemaError):
        array = as_array(list(given) if isinstance(given, Iterator | Set) else given, argument)
        return array if array.dtype == np.bool_ else as_integers(array, argument, flat=False)
    raise SchemaError(f"{argument}= takes {wanted}, got {given!r:.80}")


def check_sources(ids: Array, stores: int) -> Array:
    """The ids. Any of another mix would be skipped, and the rest taken for the wrong store's."""
    if not all_within(ids, -MAX_IDS, stores * MAX_IDS):
        raise SchemaError(f"{ids.max()} is an id of another mix; give it to the view that gave it")
    return ids


def by_store(ids: Array, stores: int) -> list[Array]:
    """Each store's own ids, in rising order."""
    ids = check_sources(np.unique(ids), stores)
    edges = ids.searchsorted(np.arange(stores + 1) << SOURCE_SHIFT)
    return [own % MAX_IDS for own in np.split(ids, edges)[1:-1]]
