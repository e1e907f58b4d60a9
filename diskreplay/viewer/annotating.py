"""Ranges of steps that share a value in a text field: reading them as bands, and writing them."""

from itertools import chain, groupby, islice
from typing import Any, NamedTuple

import numpy as np

from diskreplay.common.types import Array
from diskreplay.fields.field import Field
from diskreplay.fields.tree import is_under
from diskreplay.store.snapshot import Snapshot
from diskreplay.viewer.catalog import Catalog
from diskreplay.viewer.editing import Edit, writing
from diskreplay.viewer.timeline import READ_STEPS, unverified

_MOST_BANDS = 300


class Band(NamedTuple):
    """As the page sends it. An empty `value` clears the steps."""

    last_id: int
    length: int
    field: str
    value: str
    steps: tuple[int, int]
    """The first and the last."""
    was: tuple[int, int] | None = None
    """The steps of the band that it replaces."""


def lanes(snapshot: Snapshot, ids: Array, length: int) -> list[dict[str, Any]]:
    """The bands of each text field that was added later, or that changes now and then.

    `ids` are the episode's first. A lane has bands only for the steps before its `end`.
    """
    found, schema = [], snapshot.schema
    for name, codec in schema.codecs.items():
        if codec.kind != "str" or name in schema.successors.values():
            continue
        runs = groupby(chain.from_iterable(unverified(snapshot, name, ids)))
        bands, end = [], 0
        for value, run in islice(runs, _MOST_BANDS):
            first, end = end, end + sum(1 for _ in run)
            bands.append({"value": value, "steps": [first, end - 1]})
        if name in schema.added or 1 < len(bands) < end:
            bands = [band for band in bands if band["value"]]
            found.append({"field": name, "bands": bands, "end": end if end < length else None})
    return found


def annotate(catalog: Catalog, band: Band) -> Edit:
    """A field that is new is made, and goes again with the undo unless others have used it."""
    name, value, (first, last) = band.field, str(band.value), band.steps
    schema, position = catalog.snapshot.schema, catalog.position(band.last_id)[0]
    codec, roles = schema.codecs.get(name), schema.roles.names
    is_observed = any(is_under(name, roles[role]) for role in roles.keys() & {"obs", "next_obs"})
    which = f"steps {first} to {last} of episode {catalog.table['id'][position]}"
    if codec and codec.kind != "str":
        raise ValueError(f"Field {name!r} does not hold text. Name a text field, or a new one.")
    if name in schema.stored_twins or (schema.has_next_obs and is_observed):
        raise ValueError(f"Field {name!r} must agree with its twin. Name another, or a new one.")
    if catalog.table["dropped"][position]:
        raise ValueError("Nothing was done: the episode is dropped. Restore it to annotate it.")
    steps = np.union1d(chosen := _steps(band, band.steps), _steps(band, band.was or band.steps))
    ids = catalog.ids_of(band.last_id, band.length, steps)
    before, after = _texts(catalog, name, ids), np.full(len(ids), "", object)
    after[np.isin(steps, chosen)] = value
    ids, before, after = (own[before != after] for own in (ids, before, after))
    if not len(ids):
        return Edit(f"No change to {which}")

    def undo(catalog: Catalog, ids: Array) -> Array:
        positions, _ = catalog.locate(ids)
        same = (positions >= 0) & (name in catalog.snapshot.schema.codecs)
        is_kept = ~catalog.table["dropped"][positions[same]]
        same[same] = is_kept & (_texts(catalog, name, ids[same]) == after[same])
        if same.any():
            with writing(catalog) as buffer:
                if is_new and not _is_used(catalog.snapshot, name, ids[same]):
                    buffer.remove_field(name)
                else:
                    buffer.write(ids[same], {name: before[same].tolist()})
        return same

    value.encode()  # So that text which cannot be stored leaves no new field behind.
    with writing(catalog) as buffer:
        if is_new := codec is None:
            buffer.add_field(name, Field("str"), fill="")
        buffer.write(ids, {name: after.tolist()})
    text = f"Annotated {which} {name} = {value}" if value else f"Cleared {name} in {which}"
    return Edit(text, "step", ids, undo)


def _steps(band: Band, ends: tuple[int, int]) -> Array:
    first, last = ends
    if not 0 <= first <= last < band.length or last - first >= READ_STEPS:
        raise ValueError(
            f"A range runs forward, within steps 0 to {band.length - 1:,}, "
            f"and has at most {READ_STEPS:,} steps."
        )
    return np.arange(first, last + 1)


def _texts(catalog: Catalog, name: str, ids: Array) -> Array:
    if name not in catalog.snapshot.schema.codecs:
        return np.full(len(ids), "", object)
    return np.array([*chain.from_iterable(unverified(catalog.snapshot, name, ids))], object)


def _is_used(snapshot: Snapshot, name: str, own: Array) -> bool:
    """Whether any row but these has a value, be it in a dropped episode."""
    if name in snapshot.schema.successors:  # Its `next_` twin would be removed with it.
        return True
    for start in range(snapshot.first, snapshot.end, READ_STEPS):
        ids = np.arange(start, min(start + READ_STEPS, snapshot.end))
        if any(map(any, unverified(snapshot, name, ids[~np.isin(ids, own)]))):
            return True
    return False
