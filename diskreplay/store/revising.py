"""The work of the calls that change stored rows and episodes, which `ReplayBuffer` documents.

Each checks its arguments, and hands the writer a list of changes for the revision log.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from diskreplay._native import lookup
from diskreplay._native.bitmap import all_within
from diskreplay.batch.fetching import fetched
from diskreplay.common.types import MAX_IDS, Array
from diskreplay.errors import SchemaError
from diskreplay.fields import tree as trees
from diskreplay.fields import written
from diskreplay.fields.arguments import as_integers
from diskreplay.fields.codec import Codec, Form
from diskreplay.fields.field import Field
from diskreplay.fields.mistakes import refuse_padded_like
from diskreplay.fields.numbers import as_array, cast
from diskreplay.fields.revised import COPY, Reviser
from diskreplay.fields.schema import Schema
from diskreplay.sampling.episodes import COLUMNS, episode_keys, user_labels
from diskreplay.storage import edits
from diskreplay.storage.entries import LABEL_KINDS, Change, Kind
from diskreplay.storage.extents import RowRange
from diskreplay.storage.log import DROPPED
from diskreplay.storage.writer import Writer
from diskreplay.store.snapshot import Snapshot
from diskreplay.store.store import Store

_MAX_NAME = 255
_PIECE_ROWS = 256
_WORDS: dict[int, str] = {Kind.BOOL: "bools", Kind.NUMBER: "numbers", Kind.TEXT: "strings"}


def write(store: Store, ids: Any, fields: Mapping[Any, Any]) -> None:
    ids, fields = fetched(ids, fields)
    writer, ids = store.writing(), as_integers(ids, "ids", flat=False)
    with writer.lock:
        table, first, end = row_range = store.latest()
        schema, keys, kept = store.schema_of(table), ids.reshape(-1), None
        if not fields:
            raise SchemaError("write needs a field, as in write(ids, reward=values)")
        if not all_within(keys, first, end):
            _refuse_mixed(keys)
            kept = (keys >= first) & (keys < end)
        is_flat = fields.keys() <= schema.codecs.keys()
        fields = fields if is_flat else _leaves(schema, fields)
        changes = [
            written.change(_writable(schema, name, fields), ids, given, kept)
            for name, given in fields.items()
        ]
        for name, change in zip(fields, changes, strict=True) if schema.ragged else ():
            widths = getattr(fields[name], "shape", ())[ids.ndim :]
            if name in schema.ragged and widths and len(change.keys) > 1:
                lengths = _lengths(store, row_range, change.keys, [*schema.ragged])
                refuse_padded_like(name, schema.codecs[name].field.shape, widths, lengths)
        if schema.added_twins:
            changes += _for_twins(store, schema, ids, fields)
        if changes := [change for change in changes if len(change.keys)]:
            if twins := (fields.keys() & schema.base.successors) - schema.corrected:
                _change_fields(store, lambda reviser: reviser.correct(twins))
            if not table.log:
                writer.edit(edits.revise)
            writer.revise(changes)


def _lengths(store: Store, row_range: RowRange, ids: Array, names: list[str]) -> dict[str, Array]:
    """Those of some ragged fields. They are read in pieces, since each is padded to its longest."""
    pieces = np.array_split(ids, 1 + len(ids) // _PIECE_ROWS)
    found = [store.read(row_range, own, names, Form.BATCH).lengths for own in pieces]
    return {name: np.concatenate([own[name] for own in found]) for name in names}


def _for_twins(store: Store, schema: Schema, ids: Array, fields: Mapping[Any, Any]) -> list[Change]:
    """An added part of a row's `obs` is also part of the `next_obs` of the row before it."""
    twins = {name: twin for name, twin in schema.added_twins.items() if name in fields}
    if not (twins and schema.options.detect_resets):
        if absent := [twin for twin in twins.values() if twin not in fields]:
            raise SchemaError(
                "with detect_resets=False, a row's obs may not be the next_obs of the row before, "
                f"so {absent[0]!r} would keep its old values; write that too, in this call"
            )
        return []
    with store.lock:
        episodes, steps, _, _ = _locate(store, store.latest(), ids.reshape(-1))
        before = lookup.ids_at(episodes, steps - 1).reshape(ids.shape)
    changes = []
    for name, twin in twins.items():
        lacks = (before >= 0) & ~np.isin(before, ids if twin in fields else [])
        changes.append(written.change(schema.codecs[twin], before, fields[name], lacks.reshape(-1)))
    return changes


def _locate(store: Store, row_range: RowRange, ids: Array, with_dropped: bool = True) -> Array:
    """Dropped episodes may come back, so they are revised too. The caller holds `store.lock`."""
    index = store.index.refresh(row_range)
    return lookup.locate(row_range.table.array, index.addresses, ids, False, with_dropped)


def _refuse_mixed(ids: Array) -> None:
    if len(ids) and ids.max() >= MAX_IDS:
        raise SchemaError(
            f"{ids.max()} is an id of a mix; give each store its own, "
            "as in batch.ids[batch.source == 1] % 2**48"
        )


def _leaves(schema: Schema, fields: Mapping[Any, Any]) -> dict[str, Any]:
    """Nested values by flat name. A tuple given for a field is its value, not a group."""

    def split(name: str, value: Any) -> Mapping[Any, Any] | None:
        if name in schema.codecs:
            return None
        return trees.as_mapping(value) or trees.parts_of(name, value)

    return trees.flatten(fields, split=split)


def _writable(schema: Schema, name: str, given: Collection[str]) -> Codec:
    codec = schema.codecs.get(name)
    if codec is None:
        raise SchemaError(
            f"there is no field {name!r} to write; the fields are {list(schema.codecs)}. "
            "add_field makes a new one"
        )
    twin = schema.stored_twins.get(name)
    if codec.kind == "graph":
        reason = "it holds graphs"
    elif name in schema.endings.codecs:
        reason = "it ends episodes"
    elif twin and codec.kind == "array":
        reason = "it shares its values with its twin a step apart"
    elif codec.field.compress and codec.kind == "array":
        reason = "it is compressed"
    elif twin and twin not in given:
        raise SchemaError(
            f"field {name!r} cannot be written without its twin {twin!r}, which would keep the "
            f"old values; give both, as in write(ids, {{{name!r}: ..., {twin!r}: ...}})"
        )
    else:
        return codec
    raise SchemaError(
        f"field {name!r} cannot be written: {reason}. Put the values in a new field with "
        f"add_field, or {COPY}"
    )


def add_field(store: Store, name: str, field: Field, fill: Any) -> None:
    _check_name(name, "field")
    if not isinstance(field, Field):
        raise SchemaError(f"add_field takes Field(dtype, shape) for {name!r}, got {field!r:.60}")
    _change_fields(store, lambda reviser: reviser.add(name, written.form_of(name, field, fill)))


def rename_field(store: Store, old: str, new: str) -> None:
    _check_name(new, "field")
    _change_fields(store, lambda reviser: reviser.rename(str(old), new))


def remove_field(store: Store, name: str) -> None:
    _change_fields(store, lambda reviser: reviser.remove(str(name)))


def _change_fields(store: Store, change: Callable[[Reviser], dict[str, Any]]) -> None:
    """One commit changes the fields, and their entries in `attrs["names"]`."""
    writer = store.writing()
    with writer.lock:
        row_range = store.latest()
        if not store.schema().fixed:
            raise SchemaError("the store has no fields yet; add its first row, which brings them")
        table, attrs = row_range.table, row_range.attrs
        reviser = Reviser(table.state, store.folder, lambda n: Snapshot(store).is_revised(n))
        changes = change(reviser)
        if isinstance(names := attrs.get("names"), dict):
            # Those that moved come last, to replace any left from an earlier field of that name.
            keys = sorted(names, key=lambda key: reviser.now(key) != key)
            attrs = attrs | {
                "names": {new: names[key] for key in keys if (new := reviser.now(key))}
            }
        writer.edit(lambda state: edits.with_attrs(edits.revise(state, **changes), attrs))


def label(store: Store, ids: Any, labels: Mapping[str, Any]) -> None:
    writer, ids = store.writing(), as_integers(ids, "ids", flat=False)
    if not labels:
        raise SchemaError("label needs a name and a value, as in label(ids, success=True)")
    values = {name: _label_values(name, given, ids.shape) for name, given in labels.items()}
    with writer.lock:
        allow_labels(writer, values)
        kept, keys = _keys(store, ids.reshape(-1))
        spread = {n: np.broadcast_to(v, ids.shape).reshape(-1)[kept] for n, v in values.items()}
        if changes := label_changes(keys, {n: v for n, v in spread.items() if values[n].size}):
            writer.revise(changes)


def remove_label(store: Store, name: str, ids: Any) -> None:
    _check_name(name, "label")
    with store.write_lock, store.lock:
        row_range, keys = store.latest(), np.zeros(0, np.int64)
        labels = user_labels(row_range.table.log)
        if name not in labels:
            raise SchemaError(f"there is no label {name!r}; the store has {list(labels)}")
        if ids is not None:
            chosen = _keys(store, as_integers(ids, "ids", flat=False).reshape(-1))[1]
            stored = lookup.copy_records(store.index.changed_since())  # Dropped too.
            labelled = np.intersect1d(labels[name].columns()[0], episode_keys(row_range, stored))
            if not len(keys := np.intersect1d(labelled, chosen)):
                return
            keys = keys if len(keys) < len(labelled) else keys[:0]
        nothing = np.zeros((len(keys), 0), np.uint8)
        store.writing().revise([Change(Kind.UNLABEL, name, keys, nothing)])


def drop_episodes(store: Store, ids: Any) -> None:
    writer, ids = store.writing(), as_integers(ids, "ids", flat=False).reshape(-1)
    with writer.lock:
        if _keys(store, ids, with_dropped=False)[0].any():
            allow_labels(writer, {}, drops=True)
            keys = np.unique(_keys(store, ids)[1])  # Only now do episodes have lasting keys.
            _set_dropped(store, keys, True)


def undrop_episodes(store: Store, ids: Any) -> None:
    ids = as_integers(ids, "ids", flat=False).reshape(-1)
    _refuse_mixed(ids)
    with store.write_lock:
        with store.lock:
            found = _locate(store, row_range := store.latest(), ids)[lookup.EPISODE_AT]
            records = lookup.copy_records(np.unique(found[found != 0]))
        if len(keys := episode_keys(row_range, records[records["dropped"]])):
            _set_dropped(store, np.sort(keys), False)


def _set_dropped(store: Store, keys: Array, dropped: bool) -> None:
    with store.editing() as writer:
        store.priorities.settle(writer.has_logged_priorities())
        writer.revise([Change(Kind.DROPPED, DROPPED, keys, np.full(len(keys), dropped))])


def label_changes(keys: Array, labels: Mapping[str, Array]) -> list[Change]:
    return [Change(LABEL_KINDS[v.dtype.kind], name, keys, v) for name, v in labels.items()]


def allow_labels(writer: Writer, labels: Mapping[str, Array], drops: bool = False) -> None:
    """Check that each label keeps its type, and have the store track its episodes' keys.

    An episode's key is the id of its first row, even once that row is evicted.
    """
    table = writer.reader.latest().table
    for name, values in labels.items():
        known = table.log.newest().labels.get(name) if table.log else None
        if known and values.size and known.kind != (kind := LABEL_KINDS[values.dtype.kind]):
            raise SchemaError(
                f"label {name!r} holds {_WORDS[known.kind]}, got {_WORDS[kind]}; convert the "
                "values, or use another name"
            )
    revised = table.state.contents.revised
    if revised is None or revised.starts is None or (drops and not revised.drops):
        writer.edit(lambda state: edits.track_episodes(state, drops))


def _keys(store: Store, ids: Array, with_dropped: bool = True) -> tuple[Array, Array]:
    """Which ids are in the store, and the keys of their episodes."""
    _refuse_mixed(ids)
    with store.lock:
        found = _locate(store, row_range := store.latest(), ids, with_dropped)[lookup.EPISODE_AT]
        return found != 0, episode_keys(row_range, lookup.copy_records(found[found != 0]))


def _check_name(name: Any, what: str) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= _MAX_NAME and name.isprintable()):
        raise SchemaError(
            f"a {what}'s name is 1 to {_MAX_NAME} printable characters, got {name!r:.60}"
        )


def _label_values(name: str, given: Any, shape: tuple[int, ...]) -> Array:
    """As bools, float64s or strings: one, or one for each id."""
    _check_name(name, "label")
    if name in COLUMNS:
        raise SchemaError(f"label {name!r} would hide a column of episode_table; use another name")
    numeric = hasattr(given, "dtype") and getattr(given.dtype, "kind", "f") not in "OUT"
    cells = None if numeric else np.array(given, object)
    if cells is not None and all(isinstance(cell, str) for cell in cells.flat):
        if any(cell.endswith("\0") for cell in cells.flat):
            raise SchemaError(f"a string of label {name!r} ends with a NUL; leave that out")
        values = cells.astype(str)
    else:
        try:
            values = as_array(given, name)
            values = values if values.dtype == np.bool_ else cast(values, np.dtype("f8"), name)
        except SchemaError:
            raise SchemaError(
                f"label {name!r} takes bools, numbers that a float64 holds, or strings, all of "
                f"one kind; got {given!r:.60}"
            ) from None
    if values.shape not in ((), shape):
        raise SchemaError(
            f"label {name!r} takes one value, or one for each id, {shape}; got {values.shape}"
        )
    return values
