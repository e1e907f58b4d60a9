# SplitMix64: a random number for each value of a counter.

from diskreplay._native.memory cimport int64, uint64


cdef inline double uniform(uint64 counter) noexcept nogil:
    """From 0 up to 1."""
    cdef uint64 bits = counter * 0x9E3779B97F4A7C15ULL
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ULL
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBULL
    return <int64>((bits ^ bits >> 31) >> 11) / 9007199254740992.0


cdef inline int64 below(uint64 counter, int64 limit) noexcept nogil:
    return min(<int64>(uniform(counter) * limit), limit - 1)


cdef inline bint is_held_out(int64 number, int64 share, int64 whole, uint64 key) noexcept nogil:
    """True for one number, at random, of each run of `whole / share` numbers."""
    cdef int64 run = number * share // whole
    cdef int64 start = (run * whole + share - 1) // share
    cdef int64 stop = ((run + 1) * whole + share - 1) // share
    return number == start + below(key + run, stop - start)
