# The episode index in memory.
#
# Each stream has a list of its episodes, oldest first. An episode whose ids lie at one stride needs
# nothing more; any other has a list of its ids, as their low 32 bits.

from diskreplay._native.memory cimport Bytes, Ints, int32, int64, ints, length, load64, uint8, uint32
from diskreplay._native.rows cimport LOW_BITS, Row
from diskreplay._native.splitmix cimport is_held_out

cdef enum:  # An episode's `ending`.
    BY_TERMINATION, BY_TRUNCATION, BY_RESET, BY_CUT, STILL_OPEN

cdef enum:  # The bits of what an episode `lacks`.
    ITS_START = 1  # As a flag of its first row says.
    ITS_END = 2  # As a flag of its last row says.
    AN_ENDING = 4  # It is known to be interrupted, which `ending` does not show.

cdef struct Episode:
    int64 head  # The id of its oldest row that is still in the store.
    int64 last
    int64 length
    int64 stride
    uint32* ids
    int32 room  # The free places in that list.
    uint32 number  # The store's count of episodes at its first row.
    int64 origin  # Its oldest id that is known, evicted or not.
    double total  # The rewards of its first `summed` rows.
    int64 summed
    int32 stream
    uint8 ending
    uint8 whole  # False once its first row is evicted.
    uint8 lacks
    uint8 dropped

cdef struct Stream:
    Episode* start
    Episode* stop
    Episode* limit  # The end of its list's room.
    int64 head  # The id of its oldest row.
    int64 stamp  # The index's stamp when it last changed, or 0 if it has no row.
    int64 noted  # For `apply_notes`: the end of its open episode.

cdef struct Index:
    Stream* streams
    int64 width  # How many streams there is room for.
    int32* numbers  # Those of the streams that have a row.
    int64 used  # How many they are.
    Bytes free  # All lists live in one pool, of which this is the unused end.
    Bytes limit
    int64 first
    int64 end
    int64 stamp  # Rises with each change.
    int64 count  # Of episodes.
    int64 headless  # Of the episodes that were added without their first row.
    int64 needed  # The bytes, or the stream, for which there was no room.

cdef struct Counts:  # As `COUNTS` in storage/evicted.py.
    uint32 stream
    uint32 tag
    int64 start
    int64 steps
    int64 rows

# The rows of what `locate` gives, each with an entry for every id.
cdef struct Places:
    Episode** episodes  # NULL for an id that is not in the store.
    Ints steps
    Ints remaining
    Stream** streams


cdef inline Places places_of(array) except *:
    cdef Ints rows = ints(array)
    cdef int64 n = length(array, 1)
    return Places(<Episode**>rows, rows + n, rows + 2 * n, <Stream**>rows + 3 * n)


cdef inline Episode** episodes_of(addresses) except NULL:
    return <Episode**>ints(addresses)


cdef inline uint32 tag_of(Row row) noexcept nogil:
    """What tells an episode's first row from another that has had its id. Never 0."""
    return <uint32>row.check | 1


cdef inline bint may_enter(Episode* episode, Ints sides) noexcept nogil:
    """Whether a sequence reads on into it, given `Filters.sides`."""
    cdef int64 number = (<int64>episode.number - 1) & LOW_BITS
    while sides[0]:
        if not episode.whole or is_held_out(number, sides[0], sides[1], sides[2]) != sides[3]:
            return False
        sides += 4
    return not episode.dropped


cdef inline int64 id_at(Episode* episode, int64 step) noexcept nogil:
    if episode.ids:
        return episode.head + ((episode.ids[step] - episode.head) & LOW_BITS)
    return episode.head + step * episode.stride


cdef inline int64 search(
    void* values, int64 size, int64 count, int64 guess, int64 base, int64 mask, int64 id
) noexcept nogil:
    """The last of `count` rising values that is not above `id`, searching outwards from `guess`.

    A value is the `mask` bits of its distance from `base`. The first must not be above `id`.
    """
    cdef Bytes start = <Bytes>values
    cdef int64 middle, low = guess, high = guess + 1, reach = 1
    while low and (<int64>load64(start + size * low) - base) & mask > id - base:
        low, high, reach = max(low - reach, 0), low, 2 * reach
    while high < count and (<int64>load64(start + size * high) - base) & mask <= id - base:
        low, high, reach = high, min(high + reach, count), 2 * reach
    while high - low > 1:
        middle = (low + high) >> 1
        if (<int64>load64(start + size * middle) - base) & mask <= id - base:
            low = middle
        else:
            high = middle
    return low


cdef inline int64 likely_step(Episode* episode, int64 id) noexcept nogil:
    """Where the id would be, if the episode's ids were evenly spread."""
    cdef double share = <double>(id - episode.head) / max(episode.last - episode.head, 1)
    return <int64>(min(max(share, 0.0), 1.0) * (episode.length - 1) + 0.5)


cdef inline int64 step_at(Episode* episode, int64 id) noexcept nogil:
    """The episode's last step whose id is not above `id`."""
    cdef int64 guess = likely_step(episode, id)
    if episode.ids:
        return search(episode.ids, 4, episode.length, guess, episode.head, LOW_BITS, id)
    return guess - (id_at(episode, guess) > id)
