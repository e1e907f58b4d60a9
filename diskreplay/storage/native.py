"""Raw memory access for Numba kernels. Addresses are plain int64s, and none need be aligned."""

import mmap
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import np_cfarray

from diskreplay.storage.compiler import Inner, Kernel
from diskreplay.storage.deferring import defer
from diskreplay.storage.layout import ID, Array
from diskreplay.storage.table import FIRST_ID, RECORD_SIZE, RECORDS

F = TypeVar("F", bound=Callable[..., Any])
_I32, _I64, _BYTES = ir.IntType(32), ir.IntType(64), ir.IntType(8).as_pointer()
_PAGE = mmap.PAGESIZE
_ADVICE_BYTES = 128 << 10  # Linux reads no more than its readahead size for one piece of advice.


def kernel(function: F) -> F:
    """Compile a function that Python calls: cached on disk, and run without the GIL.

    It should not return a tuple of arrays: Numba turns a Ctrl-C at that moment into `SystemError`.
    """
    return cast(F, Kernel(function, keeps_gil=False))


def brief_kernel(function: F) -> F:
    """A kernel that keeps the GIL. Getting it back from a busy thread would take milliseconds."""
    return cast(F, Kernel(function, keeps_gil=True))


def entry_point(function: Any, arity: int) -> Callable[..., Any]:
    """A kernel that takes `arity` ints, without Numba's search for their types at each call."""
    return cast(Callable[..., Any], function.compile((types.int64,) * arity))


def inner(function: F) -> F:
    """Compile a function that only kernels call. It may not allocate, and counts no references."""
    return cast(F, Inner(function, forceinline=True, _nrt=False))


def deferred(function: F) -> F:
    """An `inner` function that many runs never reach, and so is compiled at its first call.

    It takes numbers and arrays of them, and returns an `int` or `None`. The call may raise, as
    when Ctrl-C stops the compiler.
    """
    defer(function)
    return function


def _operation(result: Any, arity: int, emit: Callable[..., Any]) -> Any:
    """An operation on `arity` int64s, whose instructions `emit(builder, *arguments)` gives."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = emit(builder, *arguments)
        return context.get_dummy_value() if result is types.none else value

    typed = result(*[types.int64] * arity), generate
    by_arity = {
        1: lambda context, a: typed,
        2: lambda context, a, b: typed,
        3: lambda context, a, b, c: typed,
    }
    return intrinsic(by_arity[arity])


def _loader(bits: int, result: Any = types.int64) -> Any:
    def emit(builder: Any, address: Any) -> Any:
        value = builder.load(builder.inttoptr(address, ir.IntType(bits).as_pointer()), align=1)
        return builder.zext(value, _I64) if bits < 64 else value

    return _operation(result, 1, emit)


def _storer(bits: int, *, release: bool = False) -> Any:
    def emit(builder: Any, address: Any, value: Any) -> None:
        pointer = builder.inttoptr(address, ir.IntType(bits).as_pointer())
        value = builder.trunc(value, ir.IntType(bits)) if bits < 64 else value
        if release:
            builder.store_atomic(value, pointer, "release", bits // 8)
        else:
            builder.store(value, pointer, align=1)

    return _operation(types.none, 2, emit)


def _acquire(builder: Any, address: Any) -> Any:
    pointer = builder.inttoptr(address, _I32.as_pointer())
    return builder.zext(builder.load_atomic(pointer, "acquire", 4), _I64)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _copy(builder: Any, target: Any, source: Any, size: Any) -> None:
    target, source = builder.inttoptr(target, _BYTES), builder.inttoptr(source, _BYTES)
    cgutils.raw_memcpy(builder, target, source, size, 1)


def _zero(builder: Any, target: Any, size: Any) -> None:
    cgutils.memset(builder, builder.inttoptr(target, _BYTES), size, 0)


def _equal(builder: Any, left: Any, right: Any, size: Any) -> Any:
    left, right = builder.inttoptr(left, _BYTES), builder.inttoptr(right, _BYTES)
    return builder.icmp_signed("==", _call(builder, "memcmp", _I32, left, right, size), _I32(0))


def _prefetch(builder: Any, address: Any) -> None:
    pointer = builder.inttoptr(address, _BYTES)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(3), _I32(1))


def _will_need(builder: Any, address: Any, size: Any) -> None:
    pointer = builder.inttoptr(address, _BYTES)
    _call(builder, "madvise", _I32, pointer, size, _I32(mmap.MADV_WILLNEED))


load8: Callable[[int], int] = _loader(8)
load32: Callable[[int], int] = _loader(32)
load64: Callable[[int], int] = _loader(64)
load_unsigned: Callable[[int], Any] = _loader(64, types.uint64)
store8: Callable[[int, int], None] = _storer(8)
store32: Callable[[int, int], None] = _storer(32)
store64: Callable[[int, int], None] = _storer(64)
publish32: Callable[[int, int], None] = _storer(32, release=True)
_acquire32: Callable[[int], int] = _operation(types.int64, 1, _acquire)
copy: Callable[[int, int, int], None] = _operation(types.none, 3, _copy)
zero: Callable[[int, int], None] = _operation(types.none, 2, _zero)
equal: Callable[[int, int, int], bool] = _operation(types.boolean, 3, _equal)
prefetch: Callable[[int], None] = _operation(types.none, 1, _prefetch)
_advise: Callable[[int, int], None] = _operation(types.none, 2, _will_need)
count_bits: Callable[[int], int] = _operation(types.int64, 1, lambda b, word: b.ctpop(word))


@brief_kernel
def acquire32(address: int) -> int:
    """Load what `publish32` stored. Even on ARM, later loads then see all that was before it."""
    return _acquire32(address)


def record_at(dtype: Any) -> Callable[[int], Any]:
    """A function that takes an address as a record of `dtype`, with attributes to get and set."""
    kind = numba.from_dtype(dtype)
    pointer = ir.ArrayType(ir.IntType(8), dtype.itemsize).as_pointer()
    at = _operation(kind, 1, lambda builder, address: builder.inttoptr(address, pointer))
    at.record_type = dtype
    return cast(Callable[[int], Any], at)


def _address_of(typing: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.data_model_manager[array].get(builder, arguments[0], "data")
        return builder.ptrtoint(data, _I64)

    return types.int64(array), generate


def _array_of(dtype: Any) -> Any:
    def define(typing: Any, address: Any, shape: Any) -> Any:
        shape = types.unliteral(shape)
        kind = types.Array(dtype, len(shape) if isinstance(shape, types.BaseTuple) else 1, "C")

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pointer = builder.inttoptr(arguments[0], _BYTES)
            return np_cfarray(context, builder, signature, (pointer, arguments[1]))

        return kind(types.int64, shape), generate

    return intrinsic(define)


address_of: Callable[[Array], Any] = intrinsic(_address_of)
# The C-contiguous array at an address, which is far cheaper to pass than an array.
array_at: Callable[[int, Any], Array] = _array_of(types.int64)
floats_at: Callable[[int, int], Array] = _array_of(types.float64)


@inner
def will_need(address: int, size: int) -> None:
    """Have the system start reading these bytes of a map from disk."""
    stop = address + size
    for start in range(address - address % _PAGE, stop, _ADVICE_BYTES):
        _advise(start, min(stop - start, _ADVICE_BYTES))


@inner
def find_extent(table: Array, id: int) -> int:
    """The extent that holds `id`, by a binary search that has no branch to mispredict."""
    low, count = 0, table.shape[1]
    while count > 1:
        half = count >> 1
        low += half * (table[FIRST_ID, numba.uint64(low + half)] <= id)
        count -= half
    return low


@inner
def extent_near(table: Array, extent: int, id: int) -> int:
    """The extent that holds `id`, which is most likely `extent`."""
    is_last = extent + 1 == table.shape[1]
    if table[FIRST_ID, extent] <= id and (is_last or id < table[FIRST_ID, extent + 1]):
        return extent
    return find_extent(table, id)


@inner
def find_extents(table: Array, ids: Array, extents: Array) -> None:
    """One binary search for all the ids, step by step, so that no load waits for another."""
    firsts, count = table[FIRST_ID], table.shape[1]
    extents[:] = 0
    while count > 1:
        half = count >> 1
        for item in range(len(ids)):
            extents[item] += half * (firsts[numba.uint64(extents[item] + half)] <= ids[item])
        count -= half


@inner
def request(record: int, size: int, cold: bool, beside: int) -> None:
    """Ask for a record before its use: of the CPU's cache, or if `cold`, of the disk.

    `beside` is the record asked for last, whose page needs no second system call.
    """
    if not cold:
        prefetch(record + ID)
        prefetch(record + min(size - 1, ID + 64))
        if size > ID + 80:
            prefetch(record + min(size - 1, ID + 128))
    elif record >> 12 != beside >> 12 or (record + size) >> 12 != beside >> 12:
        will_need(record, size)


@inner
def record_in(table: Array, extent: int, id: int) -> int:
    column = numba.uint64(extent)
    offset = (id - table[FIRST_ID, column]) * table[RECORD_SIZE, column]
    address: int = table[RECORDS, column] + offset
    return address
