# The structs that only one module uses. Python fills most of them in as rows of int64 arrays.

from diskreplay._native.memory cimport Bytes, Floats, Ints, int64, uint8, uint64
from diskreplay._native.rows cimport Row, Span, Table

# append.py

cdef struct Inline:  # The header, or a column whose values lie in the record.
    int64 offset
    int64 size

cdef struct Sharing:  # A heap column, and the columns that may hold the same value.
    int64 before  # In the row before.
    int64 twin  # In its own row, or -1.
    int64 watched  # Whether another value than the one before starts an episode.

cdef struct Watched:  # The same for a column in the record, by offsets.
    int64 own
    int64 before
    int64 size

cdef struct Value:  # A draft's heap value, and what the writer finds out about it.
    Bytes address
    int64 length
    int64 offset
    uint64 digest

cdef struct Tail:  # A stream's last row.
    int64 end  # Its id plus one.
    int64 is_open
    uint64[1] digests  # One for each of its heap values.

cdef enum:
    IS_PAUSED = 2  # An `is_open`.
    NEW = -1  # In place of an offset: the value is not stored yet,
    TWIN = -2  # or it is another value of its own row.

cdef enum:  # Whether a row's `obs` is the `next_obs` before it.
    UNKNOWN, SAME, OTHER

# gather.py

cdef struct Revised:  # A field that was written or added.
    int64 place  # 0 ends a list of them.
    int64 size
    Ints pointers  # To newer values, from that of id `first` on. A negative one holds the value.
    int64 first
    int64 count
    Bytes fill  # For the rows with no pointer; if NULL, their value is in the row.
    # Where values vary in size, those lead to descriptors. This is then SPANNED for the column of
    # spans, and for that of sizes where they lie in a descriptor. Otherwise it is 0.
    int64 part

cdef struct Source:  # A store of the view.
    int64 first
    int64 end
    double gamma
    Revised* revised

# Where in a source's records a value is. A negative place is that of a reference into the heap.
cdef struct Place:
    int64 own
    int64 final  # That of the value one step past the last row.

cdef struct Op:  # Fills one array of the batch.
    int64 kind
    int64 size
    int64 anchor
    int64 slots  # Where its slots, counted from its anchor, start in the list of all.
    int64 steps  # How many they are.
    int64 repeat
    int64 start  # Of its array in the batch.
    int64 stride  # The bytes of an item there.
    Place[1] places  # One for each source.

cdef enum:  # An op's `kind`.
    OP_VALUE, OP_SPAN, OP_RETURN, OP_REAL, OP_ONE_VALUE, OP_DISCOUNT, OP_DECAY, OP_ROW_ID

cdef enum:  # An op's `anchor`.
    AT_OWN, AT_LAST, AT_FOLLOWER

cdef enum:
    NOWHERE = 0  # A `Place`.
    FOLLOWER = 1  # A `final` place: the same field of the following row.
    LARGE_BYTES = 1024
    SPANNED = -1

cdef struct Plan:  # All the ops of a batch.
    Ints ops
    int64 count
    int64 words  # Those of one op.
    Ints slots
    int64 steps  # Of all the ops.
    bint has_revisions
    # For a run: op by op, where each item's steps lie.
    Bytes* values
    Ints lengths

cdef struct Call:  # The arguments of `gather`, and how far it has got.
    Ints ids
    int64 count
    Ints found  # NULL if the rows are found by their links.
    int64 own
    Bytes batch
    bint reads
    bint lists
    int64 run_items
    Ints scratch
    int64 done  # The items before the present run.
    int64 gone  # An item of that run, or -1.
    int64 damaged

cdef struct Run:  # Some items of a batch, whose rows are read together.
    Table table
    Source* sources
    int64 source_count
    int64 count
    int64 depth  # The slots of an item.
    bint cold
    # Slot by slot, for each item:
    Ints ids
    Ints extents
    Row* rows
    # For each item:
    Ints[3] anchors  # Its slot at each anchor.
    Ints lows  # Its first slot that lies within the episode.
    Ints source_of

# bitmap.py

cdef struct Bitmap:  # A selection. The words are addressed as if they began at id 0.
    Ints items  # NULL if every id is an item.
    Ints ranks  # A running count of the items.
    int64 first
    int64 end

cdef struct Rule:  # As the Python class of that name.
    int64 followers
    bint or_terminated
    bint cross_episodes
    bint heads
    bint complete

# heap.py

cdef struct Packed:  # A compressed value, and where its raw bytes go.
    Span stored
    Span raw

# graphs.py

cdef struct Column:  # A heap column of a graph.
    int64 sizes  # Where its varying sizes are among a graph's numbers.
    int64 size_count
    int64 unit  # Its bytes when they are all 1.
    int64 lanes  # The product of the axes before the one along which graphs are joined.
    int64 increments  # Where those to add to its int64s are among the numbers.
    int64 increment_count  # None, one, or one for each lane.

# statistics.py

cdef struct Signal:  # Rows of floats, and what is usual for each of their dimensions.
    Bytes values
    int64 stride
    int64 size  # Of one float.
    int64 width
    Floats centres
    Floats reaches
    Floats least_steps
    Floats most_steps

ctypedef fused Pixel:
    uint8
    float

# indexing.py

cdef enum:  # What came of adding a row.
    ADDED, NEEDS_POOL, NEEDS_STREAM, IS_DAMAGED, IS_TOO_WIDE
