# Raw memory, and NumPy arrays as pointers.

cimport numpy as cnp
from libc.stdint cimport int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy

ctypedef int16_t int16
ctypedef int32_t int32
ctypedef int64_t int64
ctypedef uint8_t uint8
ctypedef uint16_t uint16
ctypedef uint32_t uint32
ctypedef uint64_t uint64
ctypedef uint8_t* Bytes
ctypedef int64_t* Ints
ctypedef double* Floats

cdef extern from * nogil:
    """
    #include <sys/mman.h>
    #include <unistd.h>
    #if defined(__x86_64__) && defined(__GLIBC__)
    #define CLONED __attribute__((flatten, target_clones("avx2", "default")))
    #else
    #define CLONED
    #endif
    typedef char Block __attribute__((vector_size(32), aligned(1)));
    #define copy_block(target, source) (*(Block *)(target) = *(Block *)(source))
    #define publish(word, value) __atomic_store_n((uint32_t *)(word), value, __ATOMIC_RELEASE)
    #define acquire(word) __atomic_load_n((uint32_t *)(word), __ATOMIC_ACQUIRE)
    """
    # The result of a function that is also compiled for newer CPUs, with all that it calls.
    # The loader picks one.
    ctypedef void Cloned "CLONED void"
    # No other argument points into these, so the compiler may vectorise a loop that stores to them.
    ctypedef int64_t* OwnInts "int64_t* restrict"
    void copy_block(Bytes target, Bytes source)  # 32 bytes. `memcpy` would take them in halves.
    # Even on ARM, the loads after `acquire` see all that was stored before `publish`.
    void publish(void* word, uint32 value)
    uint32 acquire(void* word)
    void prefetch "__builtin_prefetch" (const void* address)
    int count_bits "__builtin_popcountll" (uint64 word)
    int lowest_bit "__builtin_ctzll" (uint64 word)
    int madvise(void* address, size_t size, int advice)
    int getpagesize()
    int MADV_WILLNEED


# Stored values may lie at any address, so they are copied and never dereferenced.
cdef inline uint64 load64(const void* address) noexcept nogil:
    cdef uint64 value
    memcpy(&value, address, 8)
    return value


cdef inline uint32 load32(const void* address) noexcept nogil:
    cdef uint32 value
    memcpy(&value, address, 4)
    return value


cdef inline double load_float(const void* address, int64 size) noexcept nogil:
    cdef float single
    cdef double value
    if size == 4:
        memcpy(&single, address, 4)
        return single
    memcpy(&value, address, 8)
    return value


cdef inline void store_float(void* address, int64 size, double value) noexcept nogil:
    cdef float single = <float>value
    if size == 4:
        memcpy(address, &single, 4)
    else:
        memcpy(address, &value, 8)


cdef inline void copy_ends(Bytes target, Bytes source, int64 size, int64 piece) noexcept nogil:
    memcpy(target, source, piece)
    memcpy(target + size - piece, source + size - piece, piece)


cdef inline void copy_small(Bytes target, Bytes source, int64 size) noexcept nogil:
    """`memcpy`, but with no call for most small sizes: pieces of a known size cover them."""
    cdef int64 at = 0
    if 32 < size <= 256:
        while at < size - 32:
            copy_block(target + at, source + at)
            at += 32
        copy_block(target + size - 32, source + size - 32)
    elif size == 1:
        target[0] = source[0]
    elif 4 <= size <= 8:
        copy_ends(target, source, size, 4)
    elif 16 <= size <= 32:
        copy_ends(target, source, size, 16)
    else:
        memcpy(target, source, size)


cdef inline bint equal(const void* one, const void* two, int64 size) noexcept nogil:
    return memcmp(one, two, size) == 0


cdef inline void will_need(Bytes address, int64 size) noexcept nogil:
    """Have the system start reading these bytes of a map from disk."""
    cdef int64 most = 128 << 10  # Linux reads no more than its readahead for one piece of advice.
    cdef Bytes start = address - <uint64>address % getpagesize()
    while start < address + size:
        madvise(start, min(address + size - start, most), MADV_WILLNEED)
        start += most


cdef inline Bytes bytes_of(cnp.ndarray array) except NULL:
    if array is None or not cnp.PyArray_IS_C_CONTIGUOUS(array):
        raise TypeError("a compiled loop needs a C-contiguous array")
    return <Bytes>cnp.PyArray_DATA(array)


cdef inline void* typed(cnp.ndarray array, int kind) except NULL:
    cdef Bytes data = bytes_of(array)
    if cnp.PyArray_TYPE(array) != kind and not cnp.PyArray_EquivTypenums(cnp.PyArray_TYPE(array), kind):
        raise TypeError(f"a compiled loop got an array of {(<object>array).dtype}")
    return data


cdef inline Ints ints(array) except NULL:
    return <Ints>typed(array, cnp.NPY_INT64)


cdef inline Floats floats(array) except NULL:
    return <Floats>typed(array, cnp.NPY_FLOAT64)


cdef inline Bytes bools(array) except NULL:
    return <Bytes>typed(array, cnp.NPY_BOOL)


cdef inline as_ints(values):
    """The array itself if `ints` takes it, or else a copy."""
    return cnp.PyArray_FROM_OTF(values, cnp.NPY_INT64, cnp.NPY_ARRAY_IN_ARRAY)


cdef inline as_floats(values):
    return cnp.PyArray_FROM_OTF(values, cnp.NPY_FLOAT64, cnp.NPY_ARRAY_IN_ARRAY)


cdef inline int64 length(cnp.ndarray array, int axis) except -1:
    if not 0 <= axis < cnp.PyArray_NDIM(array):
        raise TypeError(f"a compiled loop got an array with no axis {axis}")
    return cnp.PyArray_DIM(array, axis)


# These take half the time of `np.empty`.
cdef inline new_ints(cnp.npy_intp count):
    return cnp.PyArray_EMPTY(1, &count, cnp.NPY_INT64, 0)


cdef inline new_table(int64 rows, int64 columns):
    cdef cnp.npy_intp[2] shape = [rows, columns]
    return cnp.PyArray_EMPTY(2, shape, cnp.NPY_INT64, 0)


cdef inline new_floats(cnp.npy_intp count):
    return cnp.PyArray_EMPTY(1, &count, cnp.NPY_FLOAT64, 0)


cdef inline new_bools(cnp.npy_intp count):
    return cnp.PyArray_EMPTY(1, &count, cnp.NPY_BOOL, 0)
