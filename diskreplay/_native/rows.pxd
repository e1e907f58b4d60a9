# A stored row, as docs/format.md specifies it, and the table that says where each id's is.

from diskreplay._native.memory cimport (
    Bytes, Ints, OwnInts, int64, ints, length, load32, load64, prefetch, uint8, uint16, uint32,
    uint64, will_need,
)

cdef enum:
    FIRST = 1
    ENDED = 2
    TERMINATED = 4
    END_OF_CALL = 8
    INTERRUPTS = 16
    LINKED = 32
    PARTIAL = 128
    MAX_STREAMS = 1 << 20
    SOURCE_SHIFT = 48  # In a mix, an id has the index of its view above this bit.

cdef extern from *:
    """
    #define MAX_IDS ((int64_t)1 << 48)
    #define LOW_BITS ((int64_t)0xFFFFFFFF)
    #define MAX_ROW_BYTES ((int64_t)1 << 31)
    """
    const int64 MAX_IDS, LOW_BITS, MAX_ROW_BYTES

cdef packed struct Header:
    uint64 check
    uint32 generation
    uint32 id
    uint32 stream
    uint32 back
    uint32 episodes
    uint8 flags
    uint8 reach
    uint16 unused

ctypedef Header* Row

# A value in its chunk's heap. A row's references follow its header.
cdef struct Reference:
    uint32 offset
    uint32 length

# A value in memory. The address of one that is absent is 0.
cdef struct Span:
    Bytes address
    int64 length

# The rows of `Table.array`, each with an entry for every extent.
cdef struct Table:
    int64 count
    Ints first_ids
    Bytes* records
    Ints record_sizes
    Bytes* heaps
    Ints heap_sizes


cdef inline Table table_of(array) except *:
    cdef Ints rows = ints(array)
    cdef int64 n = length(array, 1)
    return Table(n, rows, <Bytes*>rows + n, rows + 2 * n, <Bytes*>rows + 3 * n, rows + 4 * n)


cdef inline Reference* references(Row row) noexcept nogil:
    return <Reference*>(row + 1)


cdef inline bint lies_within(Reference reference, int64 heap_size) noexcept nogil:
    return <int64>reference.offset + reference.length <= heap_size


cdef inline Row row_in(Table* table, int64 extent, int64 id) noexcept nogil:
    return <Row>(table.records[extent] + (id - table.first_ids[extent]) * table.record_sizes[extent])


cdef inline int64 find_extent(Table* table, int64 id) noexcept nogil:
    """The extent that holds `id`, by a binary search that has no branch to mispredict."""
    cdef int64 half, low = 0, count = table.count
    while count > 1:
        half = count >> 1
        low += half & -<int64>(table.first_ids[low + half] <= id)
        count -= half
    return low


cdef inline int64 extent_near(Table* table, int64 extent, int64 id) noexcept nogil:
    """The extent that holds `id`, which is most likely `extent`."""
    if table.first_ids[extent] <= id and (extent + 1 == table.count or id < table.first_ids[extent + 1]):
        return extent
    return find_extent(table, id)


cdef inline void find_extents(Table* table, Ints ids, OwnInts extents, int64 items) noexcept nogil:
    """One binary search for all the ids, step by step, so that no load waits for another."""
    cdef int64 item, half, count = table.count
    cdef Ints first_ids = table.first_ids
    for item in range(items):
        extents[item] = 0
    while count > 1:
        half = count >> 1
        for item in range(items):
            extents[item] += half & -<int64>(first_ids[extents[item] + half] <= ids[item])
        count -= half


cdef inline void request(Row row, int64 size, bint cold, Row beside) noexcept nogil:
    """Ask for a record before its use: of the CPU's cache, or if `cold`, of the disk.

    `beside` is the record asked for last, whose page needs no second system call.
    """
    cdef Bytes start = <Bytes>row
    cdef uint64 page = <uint64>beside >> 12
    if not cold:
        prefetch(start + 12)  # Reading starts at the id.
        prefetch(start + min(size - 1, 12 + 64))
        if size > 12 + 80:
            prefetch(start + min(size - 1, 12 + 128))
    elif <uint64>start >> 12 != page or <uint64>(start + size) >> 12 != page:
        will_need(start, size)
