"""Checks rows against their checksums, which cover a record and every heap value of it."""

from cython import address, bint, cast, cfunc, exceptval, nogil, pointer
from cython.cimports.diskreplay._native.memory import (
    Bytes,
    acquire,
    as_ints,
    bools,
    int64,
    ints,
    length,
    new_bools,
    new_table,
)
from cython.cimports.diskreplay._native.rows import (
    LOW_BITS,
    Table,
    extent_near,
    lies_within,
    references,
    row_in,
    table_of,
)
from cython.cimports.diskreplay._native.structs import Value
from cython.cimports.diskreplay._native.xxh64 import of_record, with_value, xxh64
from cython.cimports.numpy import import_array

from diskreplay.common.types import Array

import_array()


def acquire32(word: int64) -> int:
    """Load a row's generation. After that, the row and all before it read whole."""
    return int(acquire(cast(Bytes, word)))


@cfunc
@nogil
@exceptval(check=False)
def _is_intact(
    table: pointer[Table], extent: int64, id: int64, columns: int64, known: pointer[Value]
) -> bint:
    """`known` keeps 1,024 recent digests, since most values are a `next_obs` and an `obs`."""
    row, heap = row_in(table, extent, id), table.heaps[extent]
    check = of_record(row, table.record_sizes[extent])
    for column in range(columns):
        reference = references(row)[column]
        if not lies_within(reference, table.heap_sizes[extent]):
            return False
        value = known + (cast(int64, reference.offset) * 0x1E3779B1 >> 24 & 1023)
        if value.address != heap + reference.offset or value.length != reference.length:
            value.address, value.length = heap + reference.offset, reference.length
            value.digest = xxh64(value.address, value.length)
        check = with_value(check, column, value.digest)
    return row.id == id & LOW_BITS and row.check == check


def check_ids(extents: Array, columns: int64, ids: Array) -> Array:
    """For each of these ids of a table, whether its row has that id and matches its checksum."""
    table, ids, memory = table_of(extents), as_ints(ids), new_table(1024, 4)
    count, wanted, good = length(ids, 0), ints(ids), new_bools(len(ids))
    verdicts, known, extent = bools(good), cast(pointer[Value], ints(memory)), 0
    memory.fill(0)
    with nogil:
        for item in range(count):
            extent = extent_near(address(table), extent, wanted[item])
            verdicts[item] = _is_intact(address(table), extent, wanted[item], columns, known)
    return good
