"""Turns what users give into NumPy arrays, and refuses any cast that would change a value."""

import sys
from typing import Any

import numpy as np

from diskreplay.common.types import Array
from diskreplay.errors import SchemaError
from diskreplay.fields.field import DTYPES, MAX_RANK, declaring, dtype_named, is_bfloat16

_NATIVE = frozenset(dtype_named(name) for name in DTYPES if name != "bfloat16")
_FEW = 64
_MAX_RANGE = 1 << 28
FLOAT32_MAX = float(np.finfo(np.float32).max)


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # Whoever has a tensor has imported it.
    return torch is not None and isinstance(value, getattr(torch, "Tensor", ()))


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "fc" or is_bfloat16(dtype)


def as_tensor(array: Array) -> Any:
    """A torch tensor on the same memory."""
    import torch

    if is_bfloat16(array.dtype):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def is_frame(value: Any) -> bool:
    """Whether it is a data frame. Asks its type, since some dicts answer to any attribute."""
    return hasattr(type(value), "columns")


def listed(values: Any) -> Any:
    """A data frame's column or an array of objects, such as strings or lists, as a list."""
    is_column = isinstance(values, np.ndarray) or hasattr(type(values), "to_numpy")
    if not is_column or getattr(getattr(values, "dtype", None), "kind", "O") not in "OU":
        return values
    array = np.asarray(values)
    return list(array) if array.dtype == object and array.ndim else values


def _plain(value: Any, depth: int = 0) -> Any:
    """`value` with each tensor in it made an array."""
    if is_tensor(value):
        torch = sys.modules["torch"]
        if value.dtype is torch.bfloat16:
            return value.detach().view(torch.int16).numpy(force=True).view(dtype_named("bfloat16"))
        return value.numpy(force=True)
    if isinstance(value, np.ndarray):
        if type(value) is not np.ndarray and np.ma.is_masked(value):
            raise ValueError("it has masked elements")
        if value.dtype != object or not value.ndim:
            return value
        value = list(value)
    elif hasattr(type(value), "to_numpy"):
        value = _of_table(value)
    if isinstance(value, list | tuple) and value and type(value[0]) not in (float, int, bool):
        if depth > MAX_RANK:
            raise ValueError(f"it has more than {MAX_RANK} axes")
        return [_plain(item, depth + 1) for item in value]
    return value


def _of_table(value: Any) -> Any:
    """A data frame or its column. Integers beside a null come out of one as float64."""
    array = np.asarray(value)
    if array.dtype == object:
        return list(array)
    if array.dtype == np.float64 and (large := _are_large(array)).any():
        method = next((name for name in ("to_pylist", "to_list") if hasattr(value, name)), None)
        given = np.array(getattr(value, method)() if method else value.astype(object), object)
        _check_exact(given[large], array[large])
    return array


def _are_large(array: Array) -> Array:
    sizes = np.abs(array)
    return (sizes >= 2.0**53) & (sizes <= 2.0**64)


def _check_exact(given: Array, rounded: Array) -> None:
    for item, near in zip(given, rounded, strict=True):
        if int(item) != int(near):
            raise OverflowError(f"no dtype holds both {item} and the values beside it")


def _unrounded(values: list[Any] | tuple[Any, ...], array: Array) -> Array:
    """NumPy makes float64 of integers beside a float, or on both sides of 2**63."""
    if not (large := _are_large(array)).any():
        return array
    given = np.array(values, object)
    if all(isinstance(item, int | np.integer) and item >= 0 for item in given.flat):
        return given.astype(np.uint64)
    _check_exact(given[large], array[large])
    return array


def as_array(value: Any, name: str) -> Array:
    """The numbers in an array, a tensor, a number, or lists of them. It may share their memory."""
    if type(value) is np.ndarray and value.dtype in _NATIVE:
        return value
    if type(value) is range and value[_MAX_RANGE:]:
        raise SchemaError(
            f"{name} is {value}, and a range may have {_MAX_RANGE} numbers at most, since each is "
            "listed in memory; give only those that you mean, such as the ids in the store"
        )
    try:
        if type(plain := _plain(value)) is np.ndarray and plain.dtype in _NATIVE:
            return plain
        array = np.asarray(plain)
        if plain is not array and isinstance(plain, list | tuple) and array.dtype == np.float64:
            array = _unrounded(plain, array)
    except OverflowError as error:
        raise SchemaError(
            f"field {name!r} would be rounded: {error}; fill in any nulls, and give integers "
            "apart from floats"
        ) from None
    except (ValueError, TypeError, RuntimeError, NotImplementedError) as error:
        raise SchemaError(
            f"field {name!r} takes an array, and this {type(value).__name__} is not one "
            f"({error}); for sizes that vary, a new store can declare it with "
            f"{declaring(name, 'shape=(None, ...)')}, or as Field('json')"
        ) from None
    if array.dtype not in _NATIVE:
        if array.dtype.name not in DTYPES:
            got = "None" if value is None else f"{type(value).__name__} of dtype {array.dtype}"
            raise SchemaError(
                f"field {name!r} takes numbers, got {got}; fill in any nulls, or declare a field "
                "of other values as Field('json')"
            )
        array = array.astype(dtype_named(array.dtype.name), copy=False)  # Another byte order.
    return array


def cast(array: Array, dtype: np.dtype[Any], name: str, *, round_integers: bool = False) -> Array:
    """`array` as `dtype`. Floats may be rounded to narrower floats; nothing else may change."""
    if array.dtype == dtype:
        return array
    few_floats = array.size <= _FEW and array.dtype.kind == "f" and dtype == np.float32
    if few_floats and sum(map(abs, array.ravel().tolist())) < FLOAT32_MAX:
        return array.astype(dtype)  # The usual case, for which NumPy's checks are slow.
    source = array.astype(np.float32) if is_bfloat16(array.dtype) else array
    usable = source.real if dtype.kind != "c" else source
    with np.errstate(all="ignore"):
        result = usable.astype(dtype)
        if is_float(dtype) and (is_float(source.dtype) or round_integers):
            changed = np.isfinite(result) != np.isfinite(source)
        else:
            # Each comparison misses something: the first large integers, the second a sign.
            exact = result.astype(np.float32) if is_bfloat16(dtype) else result
            changed = (exact != usable) | (exact.real.astype(usable.dtype) != usable)
        if source.dtype.kind == "c" and dtype.kind != "c":
            changed = changed | (source.imag != 0)
    if np.any(changed):
        wider = np.promote_types(source.dtype, np.float32 if is_bfloat16(dtype) else dtype)
        wider = source.dtype if {dtype.kind, source.dtype.kind} == {"i", "u"} else wider
        raise SchemaError(
            f"field {name!r} holds {dtype}, which cannot hold {source[changed].flat[0]} "
            f"({array.dtype}); a new store can declare it with {declaring(name, repr(str(wider)))}"
        )
    return result
