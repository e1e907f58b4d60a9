"""Checks the values that a field is given in stored rows, and encodes them for the revision log."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from diskreplay._native.values import join_spans
from diskreplay.common.types import Array
from diskreplay.errors import SchemaError
from diskreplay.fields import tree as trees
from diskreplay.fields.arrays import FixedArray
from diskreplay.fields.codec import Codec
from diskreplay.fields.field import Field
from diskreplay.fields.mistakes import refuse_padding
from diskreplay.fields.numbers import as_array, cast, is_tensor, listed
from diskreplay.fields.revised import COPY, descriptor_bytes
from diskreplay.fields.schema import Schema, codec_for
from diskreplay.fields.tree import Tree
from diskreplay.storage.entries import Change, Kind, describe
from diskreplay.storage.layout import Layout, Staging


def change(
    codec: Codec, ids: Array, given: Any, kept: Array | None = None, *, one: bool = True
) -> Change:
    """For values shaped like `ids`, or with `one` a value for all. `kept` is a flat mask."""
    keys = ids.reshape(-1) if kept is None else ids.reshape(-1)[kept]
    if isinstance(codec, FixedArray):
        values = _fitted(codec, given, ids.shape, one)
        return Change(Kind.FIELD, codec.name, keys, values if kept is None else values[kept])
    if not ids.ndim or (one and _is_one(codec, given, ids.shape)):
        rows = [given]
    else:
        rows = _flat(codec, given, ids.shape)
        rows = rows if kept is None else [rows[at] for at in np.flatnonzero(kept)]
        if codec.kind == "ragged" and _is_array(given):
            refuse_padding(codec, as_array(rows, codec.name))
    spans, _owner = _encoded(codec, rows)
    spans = np.broadcast_to(spans, (len(keys), spans.shape[1]))
    return Change(Kind.VARYING, codec.name, keys, *describe(spans))


def _fitted(codec: FixedArray, given: Any, rows: tuple[int, ...], one: bool = True) -> Array:
    """A value for each row, flat along axis 0."""
    values, shape = as_array(given, codec.name), rows + codec.shape
    if values.shape != shape and not (one and values.shape == codec.shape):
        raise SchemaError(
            f"field {codec.name!r} holds shape {codec.shape}, so these rows take {shape}, "
            f"got {values.shape}; reshape the values"
        )
    values = cast(values, codec.dtype, codec.name, round_integers=codec.round_integers)
    values = values if values.shape == shape else np.broadcast_to(values, shape)
    return np.ascontiguousarray(values).reshape(math.prod(rows), *codec.shape)


def _is_array(value: Any) -> bool:
    return is_tensor(value) or (isinstance(value, np.ndarray) and value.dtype != object)


def _is_one(codec: Codec, given: Any, rows: tuple[int, ...]) -> bool:
    """Whether this is one value for all the rows. A JSON list never is."""
    if codec.kind == "ragged":
        try:
            shape = as_array(given, codec.name).shape
        except SchemaError:
            return False
        are_empty = 0 in rows or shape == (*rows, 0)  # An empty list hides its other axes.
        if len(shape) > len(codec.field.shape or ()) or are_empty:
            return False
        if _is_array(given) and 0 not in shape and math.prod(rows) > 1:
            raise SchemaError(
                f"field {codec.name!r} is ragged, and one array for several ids may be packed. "
                "Give a list with an array for each id: split it at batch.offsets, or repeat it"
            )
        return True
    if isinstance(given, Mapping) and codec.kind == "json":
        leaves = trees.flatten(given).values()
        if leaves and all(_is_array(own) and own.shape[: len(rows)] == rows for own in leaves):
            raise SchemaError(
                f"this dict for field {codec.name!r} may be one value for all the ids, or hold an "
                "array of values for them; give a list with a dict for each id"
            )
    return not (isinstance(listed(given), list | tuple) or getattr(given, "ndim", None))


def _flat(codec: Codec, given: Any, rows: tuple[int, ...]) -> list[Any]:
    """The values in lists that nest as `rows` says."""
    values = [given]
    for size in rows:
        parts = [codec.rows(value) for value in values]
        if odd := [len(part) for part in parts if part is not None and len(part) != size]:
            raise SchemaError(
                f"field {codec.name!r} takes a value for each row, in lists of shape {rows}; got "
                f"a list of {odd[0]} where that has {size}"
            )
        values = [value for part in parts for value in ([{}] * size if part is None else part)]
    return values


def _encoded(codec: Codec, rows: list[Any]) -> tuple[Array, Staging]:
    """What `describe` takes, and what keeps the bytes alive."""
    _, *sized = columns = codec.columns()
    staging = Staging(Layout(columns), len(rows))
    spans = np.zeros((len(rows), descriptor_bytes(codec) // 8), np.int64)
    if rows:
        codec.encode(staging, rows)
    spans[:, :2] = staging.spans(codec.name)
    for column in sized:
        spans[:, 2:].view("<u4")[:, : column.shape[0]] = staging.inline[column.name]
    return spans, staging


def form_of(name: str, field: Field, fill: Any) -> dict[str, Any]:
    """How the state describes an added field."""
    is_text = isinstance(field.dtype, str)
    shape = None if is_text else field.shape or ()
    varies = is_text or None in (shape or ())
    if str(field.dtype) in ("None", "graph") or field.compress not in (False, varies):
        raise SchemaError(
            "a field added later needs a dtype, as in Field('float32', (4,)) or Field('str'). It "
            f"holds no graphs, and is compressed only if its size varies; {name!r} is {field}. "
            f"For any other, {COPY}"
        )
    codec = codec_for(name, Field(field.dtype, shape, field.compress), heap=False)
    if isinstance(codec, FixedArray):
        value = as_array(0 if fill is None else fill, name)
        value = _fitted(codec, value, ()) if value.ndim else cast(value, codec.dtype, name)
        return codec.field.plain() | {"fill": value.tobytes().hex()}
    if fill is None and codec.kind != "json":
        fill = "" if is_text else np.zeros([size or 0 for size in shape or ()], field.dtype)
    try:
        spans, _owner = _encoded(codec, [fill])
    except SchemaError as error:
        raise SchemaError(
            f"fill is one row's value of {name!r}, a {codec.field.brief()}; got {fill!r:.60}. "
            "Leave it out for an empty one"
        ) from error
    data, sizes = join_spans(spans[:, :2].copy())[0], spans[0, 2:].view("<u4")
    count = (shape or ()).count(None)
    return codec.field.plain() | {"fill": data.tobytes().hex(), "sizes": sizes[:count].tolist()}


class _Some(NamedTuple):
    """An added field's values in a list of rows, and which rows have one."""

    given: Array
    values: list[Any]


def split_added(schema: Schema, rows: Any) -> tuple[Any, dict[str, Any]]:
    """What `add` or `extend` was given, without the added fields; and their values."""
    given: dict[str, Any] = {}
    if not schema.added or (type(rows) is dict and rows.keys().isdisjoint(schema.added_tree)):
        return rows, given
    rest = _split(schema, schema.added_tree, rows, given)
    for name, twin in schema.added_twins.items():
        if name in given and twin not in given and not _is_left_out(twin, rows):
            raise SchemaError(
                f"field {name!r} is given without its twin {twin!r}, which would keep its fill; "
                "give both, or neither"
            )
    return {} if rest is None else rest, given


def _is_left_out(name: str, rows: Any) -> bool:
    """Whether the field or its group is `None`, as `next_obs` may be at a termination."""
    each = map(trees.flatten, rows if isinstance(rows, list) else [rows])
    return any(trees.is_under(name, key) and trees.is_void(row[key]) for row in each for key in row)


def _split(schema: Schema, tree: Tree, value: Any, found: dict[str, Any]) -> Any:
    """What is left of `value`, if anything, once the leaves of `tree` are moved to `found`."""
    parts: Any = value
    if type(value) is not dict:
        if isinstance(value := listed(value), list):
            each: list[dict[str, Any]] = [{} for _ in value]
            rest = [_split(schema, tree, row, own) for row, own in zip(value, each, strict=True)]
            for name in trees.leaves(tree):
                if values := [own[name] for own in each if name in own]:
                    found[name] = _Some(np.array([name in own for own in each]), values)
            return rest
        if (parts := trees.as_mapping(value) or trees.parts_of("", value)) is None:
            return value
    left = dict(parts)
    for key, child in trees.children(tree):
        if key not in left:
            continue
        if not isinstance(child, str):
            left[key] = _split(schema, child, left[key], found)
        elif (own := left.pop(key)) is not None or schema.codecs[child].kind == "json":
            found[child] = own
    for part in left.values():
        if part is not None:
            return tuple(left.values()) if type(value) is tuple else left
    return None


def new_rows(
    schema: Schema, given: Mapping[str, Any], start: int, rows: tuple[int, ...], where: Any = None
) -> list[Change]:
    """The changes that give added fields their values in the rows from id `start` on."""
    changes = []
    for name, values in given.items():
        ids, kept = np.arange(start, start + rows[0]) if rows else np.array(start), where
        if where is not None:
            ids = start + where.cumsum() - 1
        if isinstance(values, _Some):
            if values.given.shape != rows:
                raise SchemaError(f"the group of field {name!r} has another number of rows")
            ids, kept = ids[values.given], None if where is None else where[values.given]
            values = values.values
        if (values is not None or not rows) and (kept is None or kept.any()):
            changes.append(change(schema.codecs[name], ids, values, kept, one=False))
    return changes
