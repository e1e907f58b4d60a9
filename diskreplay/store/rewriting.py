"""`Rewriter`: turns what a view's `keys` and `map` give back into rows for another store."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from diskreplay.batch import Batch, map_tensors, new_batch
from diskreplay.batch.unpadding import unpad
from diskreplay.common.types import SOURCE_SHIFT, Array
from diskreplay.errors import SchemaError
from diskreplay.fields import tree as trees
from diskreplay.fields.arrays import FixedArray
from diskreplay.fields.codec import Form
from diskreplay.fields.field import LOSSY, Field, is_image, is_large
from diskreplay.fields.inference import infer, is_graph, is_numbers, with_usual_roles
from diskreplay.fields.lossy import Lossy
from diskreplay.fields.numbers import as_array, cast
from diskreplay.fields.roles import ROLES
from diskreplay.fields.schema import Options
from diskreplay.sampling.episodes import user_labels
from diskreplay.sampling.items import ItemSchema
from diskreplay.sampling.labels import LabelColumn
from diskreplay.sampling.query import Query
from diskreplay.store.snapshot import Snapshot

_NEW = Field()


class Rewriter:
    """A value keeps the kind and compression of the field that it is, or whose name it has.

    A new image or large array is compressed without loss, if any field that is read is compressed.
    The functions never see padding: each batch that they get has rows of one size.

    Args:
        source: Which of the query's stores it is.
        sample: The id of one row, in an array, whose result fixes the `schema`.
    """

    def __init__(self, snapshot: Snapshot, query: Query, source: int, sample: Array) -> None:
        self._snapshot, self._stored, part = snapshot, snapshot.schema, query.parts[source]
        self._query, self._source = query, source
        self._transform = query.transform if part.transforms else None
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
        nested, fields = self._run(next(snapshot.batches(sample, self.names, Form.BATCH))[1])
        options = snapshot.schema.options
        roles = {
            role: prefix
            for role, prefix in options.roles.items()
            if any(trees.is_under(name, prefix) for name in fields)
        }
        if "reward" in fields.keys() - self._stored.codecs.keys():  # As with `add_field`.
            roles.pop("reward", None)
        options = Options(fields, roles, options.detect_resets)
        # A stored field that has no role keeps none, but a new name may bring one.
        known = {name.split("/")[0] for name in self._stored.codecs} - set(ROLES)
        named = {key: value for key, value in nested.items() if key not in known}
        self.schema = infer(with_usual_roles(options, named, 0), nested, 0)

    def rows(self, batch: Batch) -> dict[str, Any]:
        """The rows of `schema` by flat name, given a batch of the stored ones."""
        if not (batch.lengths and self._transform):
            return self._rows(batch)
        sizes = np.column_stack(list(batch.lengths.values()))
        kinds = np.unique(sizes, axis=0, return_inverse=True)[1].reshape(-1)
        order = kinds.argsort(kind="stable")
        groups = np.split(order, np.bincount(kinds).cumsum()[:-1])
        parts, places = [self._rows(self._trimmed(batch[own])) for own in groups], order.argsort()
        rows: dict[str, Any] = {}
        for name, codec in self.schema.codecs.items():
            if isinstance(codec, FixedArray):
                rows[name] = np.concatenate([part[name] for part in parts])[places]
            else:
                values = [value for part in parts for value in codec.rows(part[name])]
                rows[name] = [values[place] for place in places]
        return rows

    def _trimmed(self, batch: Batch) -> Batch:
        """Rows of one size, without the padding that others gave them."""
        for name, lengths in batch.lengths.items():
            sizes, shape = iter(lengths[0].flat), self._stored.codecs[name].field.shape or ()
            within = (slice(next(sizes) if size is None else None) for size in shape)
            batch[name] = np.ascontiguousarray(batch[name][(slice(None), *within)])
        return batch

    def _rows(self, batch: Batch) -> dict[str, Any]:
        nested, fields = self._run(batch)
        if odd := sorted(fields.keys() ^ self.schema.codecs.keys()):
            raise SchemaError(f"map must always give the same fields, but {odd} come and go")
        rows = trees.flatten(nested)
        for name, codec in self.schema.codecs.items():
            shape = fields[name].shape
            if isinstance(codec, FixedArray):
                rows[name] = cast(as_array(rows[name], name), codec.dtype, name)
                shape = rows[name].shape[1:]
            if shape not in (None, codec.field.shape):
                raise SchemaError(
                    f"map gave {name!r} the shape {codec.field.shape}, and then {shape}; if its "
                    f"size varies, set batch.lengths[{name!r}] to each row's"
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
                if not self._transform or all(map(np.array_equal, frames, rows[name])):
                    found[name] = frames
        return found

    def _run(self, flat: Batch) -> tuple[Any, dict[str, Field]]:
        count, snapshot, flat = len(flat.ids), self._snapshot, flat.copy()
        for name, column in self._labels.items():
            places = snapshot.index.locate(snapshot.table, flat.ids)
            values = column.of([snapshot.row_range], flat.ids, places)
            flat[name] = values.tolist() if values.dtype.hasobject else values
        if self._query.mixed:
            flat.ids = flat.ids + (self._source << SOURCE_SHIFT)
            flat.source = np.full(count, self._source)
        if self._query.store.output == "torch" and self._transform:
            flat = map_tensors(flat, lambda tensor: tensor)
        batch, lengths = new_batch(trees.fill(self._tree, flat)), flat.lengths
        labels = {name: flat.pop(name) for name in self._labels}
        vars(batch).update(vars(flat), lengths=dict(lengths))
        exact = {name: own.tolist() for name, own in lengths.items() if self._transform}
        ids = flat.ids.tolist()
        result = self._transform(batch) if self._transform else batch
        if not isinstance(result, Mapping):
            raise SchemaError(
                f"to be stored, map must give a mapping, not a {type(result).__name__}"
            )
        if isinstance(result, Batch) and _is_reordered(vars(result).get("ids"), ids):
            raise SchemaError(
                "to be stored, map must keep the rows in order; to leave rows out, use where()"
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
            own = given.get(name)
            if own is not None and own is lengths.get(name) and own.tolist() == exact.get(name):
                own = None  # The function set none, and its value has no padding.
            origin, stored = origins.get(id(own)) or origins.get(id(value), name), _NEW
            if origin in flat:
                self.origins[name], stored = origin, self._stored.codecs[origin].field
            if is_numbers(value):
                value = as_array(value, name).copy()  # The function may use its array again.
                own = None if own is None else as_array(own, name)
                shape = _shape(value, stored, 0 if own is None else own.size // count)
                compress = self._compresses and origin not in flat
                fields[name] = _field(value.dtype, shape, stored, compress)
                if None in shape:
                    value = list(value) if own is None else unpad(value, own, shape)
            else:
                kind = stored.dtype if isinstance(stored.dtype, str) else None
                is_alike = is_graph(value) == (kind == "graph")
                fields[name] = _field(kind if is_alike else None, None, stored, False)
            if _count(value) != count:
                raise SchemaError(
                    f"to be stored, map must give {name!r} a value for each of {count} rows; "
                    "to leave rows out, use where()"
                )
            return value

        return trees.map_leaves(as_rows, result), fields


def _is_reordered(given: Any, ids: list[int]) -> bool:
    """A batch with other ids is no such case: it was read from elsewhere, for these rows."""
    own = ids if given is None else as_array(given, "ids").tolist()
    return own != ids and set(own) <= set(ids)


@lru_cache(1024)  # Making it takes longer than a simple map of a few rows.
def _field(dtype: Any, shape: Any, stored: Field, compress: bool) -> Field:
    """Compressed like `stored`, but losslessly if it is no longer an image.

    With `compress`, an image or a large array is compressed anyway.
    """
    field = Field(dtype, shape)
    is_unfit = stored.compress in LOSSY and not is_image(field)
    if is_unfit or (compress and (is_large(field) or is_image(field))):
        return replace(field, compress=True)
    return field.stored_like(stored)


def _shape(value: Array, stored: Field, measured: int) -> tuple[int | None, ...]:
    """A value's shape, ragged like the stored one unless it has fewer axes.

    Otherwise the ragged axes are the first, as many as are `measured` by its lengths.
    """
    ragged = [axis for axis, size in enumerate(stored.shape or ()) if size is None]
    if value.ndim <= len(stored.shape or ()) or measured not in (0, len(ragged)):
        ragged = list(range(measured))
    return tuple(None if axis in ragged else size for axis, size in enumerate(value.shape[1:]))


def _count(value: Any) -> int | None:
    if is_graph(value):
        return getattr(value, "num_graphs", None)
    return len(value) if isinstance(value, list) or np.ndim(value) else None
