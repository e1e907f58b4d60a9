"""`Rewriter`: turns what a view's `keys` and `map` give back into rows for another store."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from diskreplay.batch import Batch, map_tensors, new_batch
from diskreplay.batch.unpadding import unpad
from diskreplay.common.types import Array
from diskreplay.errors import SchemaError
from diskreplay.fields import tree as trees
from diskreplay.fields.arrays import FixedArray
from diskreplay.fields.codec import Form
from diskreplay.fields.field import LOSSY, Field, is_image, is_large
from diskreplay.fields.inference import infer, is_graph, with_usual_roles
from diskreplay.fields.lossy import Lossy
from diskreplay.fields.numbers import as_array, cast, is_tensor
from diskreplay.fields.roles import ROLES
from diskreplay.fields.schema import Options
from diskreplay.sampling.episodes import user_labels
from diskreplay.sampling.items import ItemSchema
from diskreplay.sampling.labels import LabelColumn
from diskreplay.sampling.query import Part
from diskreplay.sampling.transforms import apply
from diskreplay.store.snapshot import Snapshot

_REPEATS = 12


class Rewriter:
    """A value keeps the kind and compression of the field that it is, or whose name it has.

    A new image or large array is compressed without loss, if any field that is read is compressed.

    Args:
        sample: The ids of a few rows, whose result fixes the `schema`.
    """

    def __init__(self, snapshot: Snapshot, part: Part, sample: Array) -> None:
        self._snapshot, self._stored, self._part = snapshot, snapshot.schema, part
        if part.spec.packed and part.transforms:
            raise SchemaError(
                "a map of packed batches cannot be stored in one call; leave out packed(), or "
                "extend with each batch of the view's loader"
            )
        item = ItemSchema(snapshot.schema, part.spec, user_labels(snapshot.table.log))
        self.names, self._tree = list(item.outputs), item.tree
        """The stored fields that are read."""
        self._labels = {name: LabelColumn(name, [item]) for name in item.labels}
        self.origins: dict[str, str] = {}
        """For each field that is a stored one, or has its name: that name."""
        self._compresses = any(self._stored.codecs[name].field.compress for name in self.names)
        batch = self._read(sample)
        nested, fields = self._run(batch)
        if batch.lengths and part.transforms:
            self._refuse_padding(sample, fields)
        options = snapshot.schema.options
        roles = {
            role: prefix
            for role, prefix in options.roles.items()
            if any(trees.is_under(name, prefix) for name in fields)
        }
        options = Options(fields, roles, options.detect_resets)
        # A stored field that has no role keeps none, but a new name may bring one.
        known = {name.split("/")[0] for name in self._stored.codecs} - set(ROLES)
        named = {key: value for key, value in nested.items() if key not in known}
        self.schema = infer(with_usual_roles(options, named, 0), nested, 0)

    def _read(self, ids: Array, wider: bool = False) -> Batch:
        """If `wider`, each ragged field has an eighth more padding, and no two have as much."""
        batch = next(self._snapshot.batches(ids, self.names, Form.BATCH))[1]
        for more, name in enumerate(batch.lengths if wider else (), 1):
            sizes = zip(
                self._stored.codecs[name].field.shape or (), batch[name].shape[1:], strict=True
            )
            axes = [(0, more + size // 8 if fixed is None else 0) for fixed, size in sizes]
            batch[name] = np.pad(batch[name], [(0, 0), *axes])
        return batch

    def _refuse_padding(self, sample: Array, fields: dict[str, Field]) -> None:
        """Raise for a shape or a value that follows the padding, which depends on the batch."""

        def first_row(wider: bool) -> dict[str, Any]:
            nested, found = self._run(self._read(sample, wider))
            if odd := [name for name in fields if found.get(name) != fields[name]]:
                raise _padded(odd[0])
            numbers = [name for name in fields if isinstance(fields[name].dtype, np.dtype)]
            return {name: trees.flatten(nested)[name][0].astype(complex) for name in numbers}

        rows = first_row(False), first_row(True)
        odd = [name for name in rows[0] if not _close(rows[0][name], rows[1][name])]
        for wider in (False, True) * _REPEATS:  # A random function's values differ anyway.
            again = first_row(wider) if odd else {}
            odd = [name for name in odd if _close(again[name], rows[wider][name])]
        if odd:
            raise _padded(odd[0])

    def rows(self, batch: Batch) -> dict[str, Any]:
        """The rows of `schema` by flat name, given a batch of the stored ones."""
        nested, fields = self._run(batch)
        if odd := sorted(fields.keys() ^ self.schema.codecs.keys()):
            raise SchemaError(f"map must always give the same fields, but {odd} come and go")
        rows = trees.flatten(nested)
        for name, codec in self.schema.codecs.items():
            if isinstance(codec, FixedArray):
                # A copy, since the function may use its array again before this one is stored.
                rows[name] = cast(as_array(rows[name], name), codec.dtype, name).copy()
                if (shape := rows[name].shape[1:]) != codec.shape:
                    raise SchemaError(
                        f"map gave {name!r} the shape {codec.shape}, and then {shape}"
                    )
        return rows

    def unchanged_frames(self, ids: Array, rows: dict[str, Any]) -> dict[str, Any]:
        """The stored frames for those of `rows`' images that are a lossy field's, untouched."""
        found, snapshot = {}, self._snapshot
        for name, codec in self.schema.codecs.items():
            origin = self.origins.get(name, "")
            stored = self._stored.codecs.get(origin)
            if isinstance(codec, Lossy) and isinstance(stored, Lossy) and codec.keeps(stored):
                frames = snapshot.store.read(snapshot.row_range, ids, [origin], Form.STORED)[origin]
                # A function may have changed them in place.
                if not self._part.transforms or all(map(np.array_equal, frames, rows[name])):
                    found[name] = frames
        return found

    def _run(self, flat: Batch) -> tuple[Any, dict[str, Field]]:
        count, snapshot, flat = len(flat.ids), self._snapshot, flat.copy()
        for name, column in self._labels.items():
            places = snapshot.index.locate(snapshot.table, flat.ids)
            values = column.of([snapshot.row_range], flat.ids, places)
            flat[name] = values.tolist() if values.dtype.hasobject else values
        if self._part.store.output == "torch" and self._part.transforms:
            flat = map_tensors(flat, lambda tensor: tensor)
        batch, lengths = new_batch(trees.fill(self._tree, flat)), flat.lengths
        labels = {name: flat.pop(name) for name in self._labels}
        vars(batch).update(vars(flat), lengths=dict(lengths))
        result = apply(self._part.transforms, batch)
        if not isinstance(result, Mapping):
            raise SchemaError(
                f"to be stored, map must give a mapping, not a {type(result).__name__}"
            )
        if labels:  # One that is left as it was stays a label, which every copy keeps.
            result = result.copy() if isinstance(result, Batch) else dict(result)
            for name in labels.keys() & result.keys():
                if result[name] is not labels[name]:
                    raise SchemaError(
                        f"map changes the label {name!r}, which a copy keeps as it is; to store "
                        "the new values as a field, give them another name"
                    )
                del result[name]
        origins = {id(value): name for name, value in [*flat.items(), *lengths.items()]}
        given = getattr(result, "lengths", None) or batch.lengths
        fields: dict[str, Field] = {}

        def as_rows(name: str, value: Any) -> Any:
            if value is None:
                return None
            own = None if given.get(name) is lengths.get(name) else given.get(name)
            origin, stored = origins.get(id(own)) or origins.get(id(value), name), Field()
            if origin in flat:
                self.origins[name], stored = origin, self._stored.codecs[origin].field
            if is_tensor(value) or (
                isinstance(value, np.ndarray) and value.dtype.kind not in "OUT"
            ):
                value = as_array(value, name)
                shape = _shape(name, value, stored, tuple(getattr(flat.get(origin), "shape", ())))
                fields[name] = field = _stored_like(Field(value.dtype, shape), stored)
                if origin not in flat and self._compresses and (is_large(field) or is_image(field)):
                    fields[name] = replace(field, compress=True)
                if None in shape:
                    value = unpad(value, lengths[origin] if own is None else own, shape)
            else:
                kind = stored.dtype if isinstance(stored.dtype, str) else None
                is_alike = is_graph(value) == (kind == "graph")
                fields[name] = _stored_like(Field(kind if is_alike else None), stored)
            if _count(value) != count:
                raise SchemaError(
                    f"to be stored, map must give {name!r} a value for each of {count} rows; "
                    "to leave rows out, use where()"
                )
            return value

        return trees.map_leaves(as_rows, result), fields


def _stored_like(field: Field, stored: Field) -> Field:
    """What is no longer an image is compressed losslessly."""
    is_unfit = stored.compress in LOSSY and not is_image(field)
    return field.stored_like(Field(compress=True) if is_unfit else stored)


def _close(one: Array, other: Array) -> bool:
    """Roughly, since a model may round differently over more padding, though it masks it."""
    tolerance = np.abs(one[np.isfinite(one)]).max(initial=0) / 20
    return one.shape == other.shape and np.allclose(one, other, atol=tolerance, equal_nan=True)


def _padded(name: str) -> SchemaError:
    return SchemaError(
        f"map makes {name!r} of a ragged field, so its padding would be stored. Leave the ragged "
        "axes as they are, and use no value past a row's length; under a new name, also set "
        f"batch.lengths[{name!r}] to the field's"
    )


def _shape(
    name: str, value: Array, stored: Field, padded: tuple[int, ...]
) -> tuple[int | None, ...]:
    """A value's shape, which is ragged where the stored one was, unless it has other axes."""
    ragged = [axis for axis, size in enumerate(stored.shape or (), 1) if size is None]
    if value.ndim != len(padded):
        ragged = []
    elif any(value.shape[axis] != padded[axis] for axis in ragged):
        raise _padded(name)
    return tuple(None if axis in ragged else size for axis, size in enumerate(value.shape))[1:]


def _count(value: Any) -> int | None:
    if is_graph(value):
        return getattr(value, "num_graphs", None)
    return len(value) if isinstance(value, list) or np.ndim(value) else None
