"""`Piece`: some of the items of a mix's batch, from their reading until they are joined."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from diskreplay.batch import Batch, interleave, new_batch, split_lists
from diskreplay.common.types import SOURCE_SHIFT, Array
from diskreplay.errors import SchemaError
from diskreplay.fields.arrays import RaggedArray
from diskreplay.fields.numbers import is_tensor
from diskreplay.fields.tree import flatten, is_under
from diskreplay.sampling.forms import ArrayForm, Forms, Opaque, form_of
from diskreplay.sampling.items import ItemSchema

_BY_FIELD = ("masks", "lengths", "offsets")
"""The attributes that have an entry for each of some fields."""
_NEEDED = ("mask", "is_first")
"""The attributes whose absence would pass for a fact: that no step is padding, or a start."""


class Piece(NamedTuple):
    value: Any
    """A `Batch`, or whatever `map` has made of one."""
    attributes: dict[str, Any]
    """Those that it had when it was last a `Batch`."""
    places: Array
    """Where its items go in the whole batch, in rising order."""
    view: int = 0
    """The source of one of its items, for messages."""
    group: int = 0
    """The group of like stores that it was read from."""
    padded: bool = False
    """Whether it was read with a mask or with ragged fields."""
    base: int = 0
    """The view that its `source` and its ids count from."""

    @classmethod
    def of(cls, batch: Batch, places: Array, view: int = 0, group: int = 0) -> "Piece":
        own = vars(batch)
        return cls(batch, own, places, view, group, bool(own.get("lengths")) or "mask" in own)

    def take(self, positions: Array) -> "Piece":
        batch = self.value[positions]
        return self._replace(value=batch, attributes=vars(batch), places=self.places[positions])

    def counted_from(self, base: int) -> "Piece":
        """With the ids and sources that it has in the mix that starts at this view."""
        if not (shift := self.base - base):
            return self
        own, high = dict(self.attributes), shift << SOURCE_SHIFT
        for name, step in (("source", shift), ("ids", high), ("row_ids", high)):
            if own.get(name) is not None:  # The -1 of padding stays.
                own[name] = own[name] + (own[name] >= 0) * step
        value = _batch(self.value, own) if isinstance(self.value, Batch) else self.value
        return self._replace(value=value, attributes=own, base=base)

    def mapped(self, function: Callable[[Any], Any]) -> "Piece":
        before = _fields(self.value) if any(map(self.attributes.get, _BY_FIELD)) else {}
        value = function(self.value.copy() if isinstance(self.value, Batch) else self.value)
        attributes = self.attributes | vars(value) if isinstance(value, Batch) else self.attributes
        if before:
            attributes = _renamed(attributes, before, _fields(value))
        value = _batch(value, attributes) if isinstance(value, Batch) else value
        return Piece(value, attributes, *self[2:])

    def forms(self, *, to_join: bool = False) -> Forms:
        """With `to_join`, it raises unless each value can be joined with other pieces'."""
        packed, lengths = (self.attributes.get(name) or () for name in ("offsets", "lengths"))
        forms = {}
        for name, value in _fields(self.value).items():
            forms[name] = form = form_of(value, name in packed, name in lengths)
            has_items = isinstance(value, list) or (isinstance(form, ArrayForm) and not form.packed)
            if to_join and has_items and len(value) != len(self.places):
                raise SchemaError(
                    f"the map of view {self.view} must give {name!r} a value for each of its "
                    f"{len(self.places)} items, not {len(value)}; to leave items out, use where"
                )
            if to_join and isinstance(form, Opaque):
                raise SchemaError(
                    f"the map of view {self.view} gives {form}, which cannot be joined with other "
                    "views' items; return a dict, and convert that in a map of the whole mix"
                )
        return Forms(self.view, forms, self.padded)


def _batch(fields: Any, attributes: Mapping[str, Any]) -> Batch:
    batch = new_batch(fields)
    vars(batch).update(attributes)
    return batch


def _fields(value: Any) -> dict[str, Any]:
    # A mapping with a shape, such as a TensorDict, iterates over its items and not its keys.
    return flatten(value, split=lambda n, v: None if hasattr(v, "shape") else split_lists(n, v))


def _renamed(
    attributes: dict[str, Any], before: dict[str, Any], after: dict[str, Any]
) -> dict[str, Any]:
    """A field that a map has only renamed keeps its mask and its lengths."""
    old_names = {id(field): name for name, field in before.items()}
    renamed = {name: dict(attributes[name]) for name in _BY_FIELD if attributes.get(name)}
    for new, field in after.items():
        if (old := old_names.get(id(field), new)) != new:
            for name, entries in renamed.items():
                if covering := [key for key in attributes[name] if is_under(old, key)]:
                    entries[new] = attributes[name][max(covering, key=len)]
    return attributes | renamed


def pad_alike(batches: Sequence[Batch], items: Sequence[ItemSchema]) -> None:
    """Pad the ragged fields of several groups' batches to the same sizes.

    It comes before their maps, since only those know what they would make of padding. A field that
    not all have is padded like every other such field, as a map may give them one name.
    """
    fields = [
        (batch, name, output.codec)
        for batch, item in zip(batches, items, strict=True)
        for name, output in item.outputs.items()
        if isinstance(output.codec, RaggedArray) and not item.spec.packed
    ]
    having, groups = Counter(name for _, name, _ in fields), {id(batch) for batch, _, _ in fields}
    widest: dict[object, int] = {}

    def axes(name: str, codec: RaggedArray) -> dict[int, object]:
        """Each ragged axis, counted from the end, and what tells those that are padded alike."""
        shared = name if having[name] == len(groups) else None
        return {axis - len(codec.shape): (shared, n) for n, axis in enumerate(codec.axes)}

    for batch, name, codec in fields:
        for axis, key in axes(name, codec).items():
            widest[key] = max(widest.get(key, 0), batch[name].shape[axis])
    for batch, name, codec in fields:
        shape = list(batch[name].shape)
        for axis, key in axes(name, codec).items():
            shape[axis] = widest[key]
        if (value := batch[name]).shape != tuple(shape):
            batch[name] = (
                value.new_zeros(shape) if is_tensor(value) else np.zeros(shape, value.dtype)
            )
            batch[name][tuple(map(slice, value.shape))] = value


def bundle(pieces: Sequence[tuple[Any, Piece]], ids: Any) -> Batch:
    """Pieces, each with a tag, as a `Batch` of plain containers that can be sent to a device."""
    batch = new_batch({})
    for index, (tag, (value, attributes, places, *rest)) in enumerate(pieces):
        is_batch = isinstance(value, Batch)
        plain = dict(value) if is_batch else value
        # As a list, the places are not sent to the device.
        batch[str(index)] = tag, plain, is_batch, attributes, places.tolist(), *rest
    vars(batch).update(ids=ids, _pieces=True)
    return batch


def is_bundle(batch: Batch) -> bool:
    return "_pieces" in vars(batch)


def unbundle(batch: Batch) -> list[tuple[Any, Piece]]:
    """What `bundle` was given. Any other batch is one piece."""
    if not is_bundle(batch):
        return [(None, Piece.of(batch, np.arange(len(batch.ids))))]
    return [
        (tag, Piece(_batch(value, own) if is_batch else value, own, np.array(places, int), *rest))
        for tag, value, is_batch, own, places, *rest in batch.values()
    ]


def joined(pieces: Sequence[Piece], base: int = 0) -> Piece:
    """One piece with all their items. A dict comes back as a `Batch`, with their attributes.

    Raises:
        SchemaError: They do not agree.
    """
    one = pieces[0].counted_from(base)
    if len(pieces) > 1:
        pieces = sorted((piece.counted_from(base) for piece in pieces), key=lambda p: p.view)
        attributes = _shared_attributes(pieces)
        first, *others = (piece.forms(to_join=True) for piece in pieces)
        for other in others:
            first.check(other, same_batch=True)
        # Wrapped so that any value can be joined, but a mapping's fields keep their flat names.
        parts = [_batch({"": p.value}, own) for p, own in zip(pieces, attributes, strict=True)]
        places = np.sort(np.concatenate([piece.places for piece in pieces]))
        batch = interleave(parts, [places.searchsorted(piece.places) for piece in pieces])
        value = batch[""]
        if hasattr(one.value, "_make"):  # A named tuple.
            value = one.value._make(value)
        one = Piece(value, vars(batch), places, one.view, 0, any(p.padded for p in pieces), base)
    if type(one.value) is dict and "_ids" not in one.value:  # `as_dict` is asked for to avoid that.
        return one._replace(value=_batch(one.value, one.attributes))
    return one


def _shared_attributes(pieces: Sequence[Piece]) -> list[dict[str, Any]]:
    """Of each piece's attributes, those that all have in one form."""
    shared = _in_common([piece.attributes for piece in pieces])
    for name in _NEEDED:
        yielded = (p.attributes.get(name) for p in pieces if isinstance(p.value, Batch))
        if name not in shared[0] and any(value is not None for value in yielded):
            forms = [_form_in(piece.attributes, name) for piece in pieces]
            odd = next(at for at, form in enumerate(forms) if form != forms[0])
            raise SchemaError(
                f"views {pieces[0].view} and {pieces[odd].view} cannot be mixed: after map "
                f"batch.{name} is {forms[0]} in one and {forms[odd]} in the other; set it in each "
                "map, or have each return a plain dict"
            )
    return shared


def _form_in(entries: Mapping[str, Any], name: str) -> object:
    return "missing" if entries.get(name) is None else form_of(entries[name])


def _in_common(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    kept: list[dict[str, Any]] = [{} for _ in entries]
    for name in entries[0]:
        values: list[Any] = [own.get(name) for own in entries]
        if all(isinstance(value, dict) for value in values):
            values = _in_common(values)
        elif len(forms := {_form_in(own, name) for own in entries}) > 1 or "missing" in forms:
            continue
        for own, value in zip(kept, values, strict=True):
            own[name] = value
    return kept
