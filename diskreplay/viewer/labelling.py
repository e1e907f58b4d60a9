"""The edits of whole episodes: labels and drops."""

from typing import Any

import numpy as np

from diskreplay.common.types import Array
from diskreplay.inspection.episode_table import LABEL
from diskreplay.inspection.formatting import counted, spelled
from diskreplay.inspection.typed import typed_label
from diskreplay.viewer.catalog import Catalog
from diskreplay.viewer.editing import Edit, writing


def _named(catalog: Catalog, positions: Array) -> str:
    first = catalog.table["id"][positions[0]]
    return f"episode {first}" if len(positions) == 1 else counted(len(positions), "episode")


def drop(catalog: Catalog, positions: Array, dropped: bool) -> Edit:
    changed = positions[catalog.table["dropped"][positions] != dropped]
    if not len(changed):
        return Edit(f"No change to {_named(catalog, positions)}")

    def put(catalog: Catalog, ids: Array, dropped: bool) -> None:
        with writing(catalog) as buffer:
            (buffer.drop_episodes if dropped else buffer.undrop_episodes)(ids)

    def undo(catalog: Catalog, ids: Array) -> Array:
        positions, _ = catalog.locate(ids)
        same = positions >= 0
        same[same] = catalog.table["dropped"][positions[same]] == dropped
        put(catalog, ids[same], not dropped)
        return same

    put(catalog, ids := catalog.table["last_id"][changed], dropped)
    text = f"{'Dropped' if dropped else 'Restored'} {_named(catalog, changed)}"
    return Edit(text, "episode", ids, undo)


def label(catalog: Catalog, positions: Array, text: str) -> Edit:
    """`text` is as it was typed. `name=` takes the label off."""
    name, equals, rest = (part.strip() for part in text.partition("="))
    value = None if equals and not rest else typed_label(text, catalog.stored.labels())[1]
    which = _named(catalog, positions)
    if catalog.table["dropped"][positions].any():
        raise ValueError(f"Nothing was done: {which} is dropped. Restore it to label it.")
    if not len(positions := positions[~_hold(catalog, positions, name, value)]):
        return Edit(f"No change to {which}")
    had = _given(catalog, name)[positions]
    before = catalog.table[LABEL + name][positions] if had.any() else had

    def undo(catalog: Catalog, ids: Array) -> Array:
        positions, _ = catalog.locate(ids)
        is_retyped = catalog.table.get(LABEL + name, before).dtype.kind != before.dtype.kind
        same = (positions >= 0) & ~(had & is_retyped)
        own = positions[same]
        same[same] = _hold(catalog, own, name, value) & ~catalog.table["dropped"][own]
        with writing(catalog) as buffer:
            if (same & had).any():
                buffer.label(ids[same & had], **{name: before[same & had]})
            if (same & ~had).any():
                buffer.remove_label(name, ids[same & ~had])
        return same

    ids = catalog.table["last_id"][positions]
    with writing(catalog) as buffer:
        if value is None:
            buffer.remove_label(name, ids)
            return Edit(f"Took {name} off {which}", "episode", ids, undo)
        buffer.label(ids, **{name: value})
    return Edit(f"Labelled {which} {name} = {spelled(value)}", "episode", ids, undo)


def _given(catalog: Catalog, name: str) -> Array:
    """Which episodes have this label, if only as NaN or an empty text."""
    return catalog.snapshot.has_labels().get(name, np.zeros(len(catalog.keys), np.bool_))


def _hold(catalog: Catalog, positions: Array, name: str, value: Any) -> Array:
    """Which of these episodes have this value or, for `None`, lack the label."""
    given = _given(catalog, name)[positions]
    if value is None or not given.any():
        return ~given if value is None else given
    return np.asarray(given & (catalog.table[LABEL + name][positions] == value))
