"""Attributes that PyG only lists, as JSON that keeps tuples, dict keys and NumPy types."""

import base64
import json
from typing import Any

import numpy as np

from diskreplay.fields.codec import DamagedValueError
from diskreplay.fields.field import DTYPES, dtype_named
from diskreplay.fields.text import MAX_JSON_DEPTH


def _tagged(value: Any, depth: int) -> Any:
    """Each JSON object has one key, which names the type."""
    if depth > MAX_JSON_DEPTH:
        raise ValueError(f"it is nested more than {MAX_JSON_DEPTH} deep")
    if isinstance(value, np.ndarray | np.generic) and not isinstance(value, str | bytes):
        return _tagged_numpy(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, dict):
        return {"dict": [_tagged(list(item), depth + 1) for item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_tagged(item, depth + 1) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    raise TypeError(f"a {type(value).__name__} cannot be stored here")


def _tagged_numpy(value: Any) -> Any:
    if value.dtype.kind == "U":
        return {"strings": [value.shape, value.reshape(-1).tolist()]}
    if value.dtype.name not in DTYPES or np.ma.is_masked(value):
        raise TypeError(f"a {type(value).__name__} of dtype {value.dtype} cannot be stored")
    content = base64.b64encode(value.astype(dtype_named(value.dtype.name)).tobytes()).decode()
    shape = value.shape if isinstance(value, np.ndarray) else None
    return {"numpy": [value.dtype.name, shape, content]}


def _untagged(tagged: dict[str, Any]) -> Any:
    ((tag, content),) = tagged.items()
    if tag == "numpy":
        dtype, shape, text = content
        array = np.frombuffer(bytearray(base64.b64decode(text)), dtype_named(dtype))
        return array[0] if shape is None else array.reshape(shape)
    if tag == "strings":
        return np.array(content[1], str).reshape(content[0])
    return (
        base64.b64decode(content)
        if tag == "bytes"
        else {"dict": dict, "tuple": tuple}[tag](content)
    )


_encode = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode
_decode = json.JSONDecoder(object_hook=_untagged).decode


def encode(value: Any) -> bytes:
    return _encode(_tagged(value, 0)).encode(errors="surrogatepass")


def decode(stored: bytes) -> Any:
    try:
        return _decode(stored.decode(errors="surrogatepass"))
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise DamagedValueError(f"a graph's attribute is not valid: {error}") from None
