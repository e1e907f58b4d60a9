"""Sets of ids: a range, or a bitmap with a bit for each id in words of 64."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from cython import address, bint, cast, cclass, cfunc, declare, exceptval, final, nogil, pointer
from cython.cimports.diskreplay._native.episodes import (
    BY_TERMINATION,
    STILL_OPEN,
    Episode,
    Index,
    episodes_of,
    id_at,
    may_enter,
)
from cython.cimports.diskreplay._native.memory import (
    Cloned,
    Ints,
    as_ints,
    bools,
    count_bits,
    int64,
    ints,
    length,
    lowest_bit,
    new_bools,
    new_ints,
    uint64,
)
from cython.cimports.diskreplay._native.rows import MAX_IDS, SOURCE_SHIFT
from cython.cimports.diskreplay._native.splitmix import below
from cython.cimports.diskreplay._native.structs import Bitmap, Rule
from cython.cimports.libc.string import memchr
from cython.cimports.numpy import import_array

from diskreplay.common.types import Array
from diskreplay.errors import SchemaError

import_array()

_PIECE_ROWS, _PIECE_WORDS = 1 << 16, 1 << 13
BY_EPISODE, BY_ROW, SKIPPED, ITEMS, RANKS = range(5)
"""The rows of a selection's `words`: the ids that pass by their episodes, and those that pass by
their own values; those that a stride skips; the items; and a running count of the items."""


@cfunc
@exceptval(check=False)
def _count(ids: pointer[Bitmap]) -> int64:
    if not ids.items:
        return ids.end - ids.first
    return ids.ranks[(ids.end >> 6) + 1] - ids.ranks[ids.first >> 6]


@cclass
class Ids:
    """The ids from `first` up to `end` or, if a subclass gives it a bitmap, some of them.

    As it stands, it is the selection of a view whose items are all of a store's rows.
    """

    # These four are a `Bitmap`. The addresses are those that the words would have from id 0 on.
    members = declare(int64, visibility="public")
    ranks = declare(int64, visibility="public")
    first = declare(int64, visibility="public")
    end = declare(int64, visibility="public")
    is_narrowed = declare(bint, visibility="public")  # By `where` or `split`.

    @property
    def address(self) -> Any:
        """What the functions of this module take."""
        return cast(int64, address(self.members))

    @property
    def count(self) -> int64:
        return _count(cast(pointer[Bitmap], address(self.members)))

    def refresh(self, store: Any, row_range: Any) -> Any:
        """Catch up with the store."""
        self.first, self.end = row_range.first, row_range.end

    def frozen(self) -> Any:
        """A copy that stays as this one is now."""
        copy = Ids()
        copy.first, copy.end = self.first, self.end
        return copy


@cfunc
@nogil
@exceptval(check=False)
def _bit(place: int64) -> uint64:
    return cast(uint64, 1) << (place & 63)


@cfunc
@nogil
@exceptval(check=False)
def _is_set(words: Ints, place: int64) -> bint:
    return words[place >> 6] & _bit(place) != 0


@final
@cclass
class IdSet:
    """Some of the ids from `first` up to `end`, at one bit each."""

    _first: int64
    _words: Array

    def __init__(self, first: int, end: int) -> None:
        self._first, self._words = first, np.zeros((end - first) // 64 + 1, np.int64)

    def add(self, ids: Array) -> None:
        places, bits = as_ints(ids - self._first), ints(self._words)
        given, size = ints(places), 64 * length(self._words, 0)
        for index in range(length(places, 0)):
            if 0 <= given[index] < size:
                bits[given[index] >> 6] |= _bit(given[index])

    def has(self, ids: Array) -> Array:
        places, found = as_ints(ids.ravel() - self._first), new_bools(ids.size)
        given, out, size = ints(places), bools(found), 64 * length(self._words, 0)
        for index in range(length(places, 0)):
            out[index] = 0 <= given[index] < size and _is_set(ints(self._words), given[index])
        return found.reshape(ids.shape)

    def pieces(self, most: int) -> Iterator[Array]:
        """The ids in order, up to `most` at a time."""
        for start in range(0, len(self._words), _PIECE_WORDS):
            if (own := self._words[start : start + _PIECE_WORDS].view(np.uint8)).any():
                ids = np.flatnonzero(np.unpackbits(own, bitorder="little").view(np.bool_))
                yield from np.split(self._first + 64 * start + ids, range(most, len(ids), most))


def set_run(words: Array, start: int64, mask: Array) -> None:
    """Set the bits from `start` on that the mask has."""
    mask = mask.copy()
    bits, given = ints(words), bools(mask)
    for index in range(length(mask, 0)):
        bits[(start + index) >> 6] |= _bit(start + index) * (given[index] != 0)


def next_set(words: Array, start: int64, stop: int64) -> int64:
    """The first bit from `start` on that is set, or `stop` if there is none before that."""
    bits = ints(words)
    while start < stop and not _is_set(bits, start):
        start += 1
    return start


@cfunc
@nogil
@exceptval(check=False)
def _allowed(index: pointer[Index], episode: pointer[Episode], rule: Rule, sides: Ints) -> int64:
    """How many of the episode's rows can be items. They are always its first ones."""
    if episode.dropped:
        return 0
    if rule.heads:
        is_complete: bint = (
            episode.whole != 0 and episode.ending != STILL_OPEN and episode.lacks == 0
        )
        return is_complete or not rule.complete
    if rule.or_terminated and episode.ending == BY_TERMINATION:
        return episode.length
    lacking, later, stop = rule.followers, episode + 1, index.streams[episode.stream].stop
    while rule.cross_episodes and lacking > 0 and later < stop and may_enter(later, sides):
        lacking -= later.length
        later += 1
    return max(episode.length - max(lacking, 0), 0)


def mark(
    words: Array,
    base: int64,
    owner: int64,
    addresses: Array,
    passing: Array,
    given: Any,
    splits: Array,
    first: int64,
    end: int64,
) -> tuple[int, int]:
    """Bring the episodes' bits up to date by the `given` rule, at the cost of those that change.

    `owner` is the address of their index. Returns `front` and `back`: no bit from the one up to
    the other has changed.
    """
    rule = Rule(
        given.followers, given.or_terminated, given.cross_episodes, given.heads, given.complete
    )
    bits, episodes, passes = ints(words), episodes_of(addresses), bools(passing)
    front, back, count = first, end, length(addresses, 0)
    own, sides = cast(pointer[Index], owner), ints(splits)
    with nogil:
        for index in range(count):
            episode = episodes[index]
            items = _allowed(own, episode, rule, sides) if passes[index] else 0
            for way in range(-1, 2, 2):  # Set bits backwards from there, and clear them forwards.
                step: int64 = items - (way < 0)
                while 0 <= step < episode.length:
                    id = id_at(episode, step)
                    if _is_set(bits, id - base) == (way < 0):
                        break
                    bits[(id - base) >> 6] ^= _bit(id)
                    if id - first < end - id:
                        front = max(front, id + 1)
                    else:
                        back = min(back, id)
                    step += way
    return front, back


@cfunc
@nogil
@exceptval(check=False)
def _lower(count: int64) -> uint64:
    """A word with so many of its lowest bits set."""
    return 0 if count <= 0 else _bit(count) - 1 if count < 64 else ~cast(uint64, 0)


def recount(
    words: Array,
    one: int64,
    two: int64,
    first: int64,
    front: int64,
    back: int64,
    known: int64,
    end: int64,
) -> Array:
    """Work out the items, from rows `one` and `two`, and count them; not from `front` to `back`.

    Only differences between counts matter, so those in between stay. All are bits from `base`.
    Returns those before `known` that have come or gone.
    """
    rows, width, low, high = ints(words), length(words, 1), first >> 6, (end >> 6) + 1
    skipped, items, ranks = rows + 2 * width, rows + 3 * width, rows + 4 * width
    middle, resume = (max(front, first) >> 6) + 1, back >> 6
    if middle >= resume:
        middle, resume = low, low
    before, total, count = middle - low, middle - low + high - resume, 0
    scratch = new_ints(total)
    changes = ints(scratch)
    for turn in range(total):  # Down from the middle, then up from where it resumes.
        word = middle - 1 - turn if turn < before else resume + turn - before
        stored = ~_lower(first - 64 * word)
        passing: uint64 = rows[one * width + word] & rows[two * width + word] & stored
        passing &= ~skipped[word]
        changes[turn] = (passing ^ items[word]) & stored & _lower(known - 64 * word)
        items[word] = passing
        count += count_bits(changes[turn]) if changes[turn] else 0
        if turn < before:
            ranks[word] = ranks[word + 1] - count_bits(passing)
        else:
            ranks[word + 1] = ranks[word] + count_bits(passing)
    flipped = new_ints(count)
    out = ints(flipped)
    for turn in range(total):
        word = middle - 1 - turn if turn < before else resume + turn - before
        while changes[turn]:
            out[0] = 64 * word + lowest_bit(changes[turn])
            changes[turn] &= changes[turn] - 1
            out += 1
    return flipped


@cfunc
@nogil
@exceptval(check=False)
def _select(
    bitmaps: pointer[pointer[Bitmap]], positions: Ints, count: int64, ids: Ints, scratch: Ints
) -> Cloned:
    lows, widths = cast(pointer[Ints], scratch), scratch + count
    ranks, widest = scratch + 2 * count, 1
    for item in range(count):
        bitmap = bitmaps[positions[item] >> SOURCE_SHIFT]
        ids[item], lows[item] = positions[item] + bitmap.first, positions
        widths[item], ranks[item] = 0, 0
        if bitmap.items:
            lows[item] = bitmap.ranks + (bitmap.first >> 6)
            widths[item] = (bitmap.end >> 6) - (bitmap.first >> 6) + 1
            ranks[item] = lows[item][0] + (positions[item] & (MAX_IDS - 1))
            widest = max(widest, widths[item])
    # One binary search for all of them, step by step, so that no load waits for another.
    while widest > 1:
        for item in range(count):
            half = widths[item] >> 1
            lows[item] += half & -cast(int64, lows[item][half] <= ranks[item])
            widths[item] -= half
        widest -= widest >> 1
    for item in range(count):
        if widths[item]:
            bitmap, rank = bitmaps[positions[item] >> SOURCE_SHIFT], ranks[item] - lows[item][0]
            place = 64 * (lows[item] - bitmap.ranks)
            word: uint64 = bitmap.items[place >> 6]
            for power in range(5, -1, -1):  # To the bit of that rank, with no branch to mispredict.
                lower = count_bits(word & (_bit(1 << power) - 1))
                passed = -cast(int64, lower <= rank)
                rank, word = rank - (lower & passed), word >> ((1 << power) & passed)
                place += (1 << power) & passed
            ids[item] = (positions[item] & -MAX_IDS) + place


def draw_dense(selection: int64, counter: uint64, count: int64) -> Array:
    """Uniform draws by trying ids until one is an item: quicker than `select` if most are."""
    bitmap, ids = cast(pointer[Bitmap], selection)[0], new_ints(count)
    scratch = new_ints(count)
    out, left = ints(ids), ints(scratch)
    for index in range(count):
        left[index] = index
    while count:  # In rounds over those that missed, with no branch to mispredict.
        missed: int64 = 0
        for turn in range(count):
            index = left[missed] = left[turn]
            out[index] = bitmap.first + below(counter + index, bitmap.end - bitmap.first)
            missed += not _is_set(bitmap.items, out[index])
        count = missed
        counter += cast(uint64, 0x1B873593CC9E2D51)  # Far from the numbers of any other draw.
    return ids


@final
@cclass
class Selections:
    """The selections of a view's stores, end to end. Ids have their store above `SOURCE_SHIFT`."""

    parts = declare(list, visibility="readonly")
    by_source = declare(bint, visibility="readonly")  # Whether a draw chooses a store first.
    _addresses: Array

    def __init__(self, parts: Sequence[Ids], by_source: bool = False) -> None:
        self.parts, self.by_source = list(parts), by_source or len(parts) > 1
        self._addresses = np.array([part.address for part in parts], np.int64)

    def refresh(self, stores: Sequence[Any], row_ranges: Sequence[Any]) -> None:
        for source in range(len(self.parts)):
            try:
                self.parts[source].refresh(stores[source], row_ranges[source])
            except SchemaError as error:
                if len(self.parts) > 1:
                    error.args = (f"in view {source} of the mix, {error}",)
                raise

    def __len__(self) -> int:
        bitmaps, total = cast(pointer[pointer[Bitmap]], ints(self._addresses)), 0
        for source in range(len(self.parts)):
            total += _count(bitmaps[source])
        return total

    def counts(self) -> Array:
        """How many items each store has."""
        bitmaps = cast(pointer[pointer[Bitmap]], ints(self._addresses))
        found = new_ints(len(self.parts))
        for source in range(len(self.parts)):
            ints(found)[source] = _count(bitmaps[source])
        return found

    def select(self, positions: Array) -> Array:
        """The ids at these positions among all the items, which must be in range."""
        if len(self.parts) > 1:
            starts = np.cumsum([0, *self.counts()])
            sources = starts.searchsorted(positions, "right") - 1
            positions = positions - starts[sources] + (sources << SOURCE_SHIFT)
        return self.select_by_source(positions)

    def select_by_source(self, positions: Array) -> Array:
        """The ids at these positions within a store, which is given above `SOURCE_SHIFT`."""
        positions, count = as_ints(positions), len(positions)
        ids, scratch = new_ints(count), new_ints(3 * count)
        bitmaps = cast(pointer[pointer[Bitmap]], ints(self._addresses))
        _select(bitmaps, ints(positions), count, ints(ids), ints(scratch))
        return ids

    def contains(self, ids: Array) -> Array:
        ids, found, sources = as_ints(ids), new_bools(len(ids)), len(self.parts)
        bitmaps = cast(pointer[pointer[Bitmap]], ints(self._addresses))
        given, out = ints(ids), bools(found)
        for item in range(length(ids, 0)):
            source, id, out[item] = given[item] >> SOURCE_SHIFT, given[item] & (MAX_IDS - 1), False
            if 0 <= source < sources and bitmaps[source].first <= id < bitmaps[source].end:
                out[item] = not bitmaps[source].items or _is_set(bitmaps[source].items, id)
        return found

    def keep(self, ids: Array) -> Array:
        """Those of the ids that are items."""
        there = self.contains(ids)
        kept: Array = ids[there] if memchr(bools(there), 0, len(there)) else ids
        return kept

    def ids(self) -> Iterator[Array]:
        """Every id, by position, in pieces."""
        for start in range(0, len(self), _PIECE_ROWS):
            yield self.select(np.arange(start, min(start + _PIECE_ROWS, len(self))))


def all_within(ids: Array, first: int64, end: int64) -> bint:
    within: bint
    ids, within = as_ints(ids), True
    given = ints(ids)
    for index in range(length(ids, 0)):
        within &= first <= given[index] < end
    return within
