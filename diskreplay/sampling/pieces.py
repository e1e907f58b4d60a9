"""`Piece`: some of the items of a mix's batch, from their reading until they are joined."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from diskreplay.batch import Batch, interleave, new_batch
from diskreplay.common.types import SOURCE_SHIFT, Array
from diskreplay.errors import SchemaError
from diskreplay.fields.inference import is_graph
from diskreplay.fields.numbers import is_tensor
from diskreplay.fields.tree import flatten, is_under, parts_of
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
    source: int = 0
    """One of its views."""
    steps: Sequence[int] = ()
    """The length to which its episodes are padded, give or take the step that a map may add."""
    widths: Sequence[int] = ()
    """The sizes to which its ragged fields are padded."""
    first: int = 0
    """The source that its ids count from."""
    node: int = 0
    """Where it waits in the tree of functions."""

    @classmethod
    def of(cls, batch: Batch, places: Array, source: int, item: ItemSchema) -> "Piece":
        """For a batch that was read from stores like that of `item`."""
        every, widths = item.spec.every, []
        steps = [batch.mask.shape[1] + n for n in (-1, 0, 1)] if every and every.to_last else []
        fields = flatten(batch) if batch.lengths else {}
        for name in batch.lengths:
            if shape := item.outputs[name].codec.field.shape:
                sizes = zip(shape[::-1], fields[name].shape[::-1], strict=False)
                widths += [size for declared, size in sizes if declared is None]
        return cls(batch, vars(batch), places, source, steps, widths)

    def take(self, positions: Array) -> "Piece":
        batch = self.value[positions]
        return self._replace(value=batch, attributes=vars(batch), places=self.places[positions])

    def counted_from(self, first: int) -> "Piece":
        """With the ids and sources that it has in the mix that starts at this source."""
        if not (shift := self.first - first):
            return self
        own, high = dict(self.attributes), shift << SOURCE_SHIFT
        for name, step in (("source", shift), ("ids", high), ("row_ids", high)):
            if own.get(name) is not None:  # The -1 of padding stays.
                own[name] = own[name] + (own[name] >= 0) * step
        value = _batch(self.value, own) if isinstance(self.value, Batch) else self.value
        return self._replace(value=value, attributes=own, first=first)

    def mapped(self, function: Callable[[Any], Any]) -> "Piece":
        fields = flatten(self.value) if any(map(self.attributes.get, _BY_FIELD)) else {}
        value = function(self.value.copy() if isinstance(self.value, Batch) else self.value)
        if not isinstance(value, Batch):
            return self._replace(value=value, attributes=_renamed(self.attributes, fields, value))
        attributes = self.attributes | vars(value)
        return Piece(_batch(value, attributes), attributes, *self[2:])


def _batch(fields: Any, attributes: Mapping[str, Any]) -> Batch:
    batch = new_batch(fields)
    vars(batch).update(attributes)
    return batch


def _renamed(attributes: dict[str, Any], before: dict[str, Any], value: Any) -> dict[str, Any]:
    """A field that a map has only renamed keeps its mask and its lengths."""
    names = {id(field): name for name, field in before.items()}
    renamed = {name: dict(attributes[name]) for name in _BY_FIELD if attributes.get(name)}
    for new, field in flatten(value).items() if names else ():
        if (old := names.get(id(field), new)) != new:
            for name, entries in renamed.items():
                if covering := [key for key in attributes[name] if is_under(old, key)]:
                    entries[new] = attributes[name][max(covering, key=len)]
    return attributes | renamed


def bundle(pieces: Sequence[Piece], ids: Any) -> Batch:
    """Pieces as one `Batch` of plain containers, which can be pickled and sent to a device."""
    batch = new_batch({})
    for index, (value, attributes, places, *rest) in enumerate(pieces):
        is_batch = isinstance(value, Batch)
        plain = dict(value) if is_batch else value
        # As a list, the places are not sent to the device.
        batch[str(index)] = plain, is_batch, attributes, places.tolist(), *rest
    vars(batch).update(ids=ids, _pieces=True)
    return batch


def is_bundle(batch: Batch) -> bool:
    return "_pieces" in vars(batch)


def unbundle(batch: Batch) -> list[Piece]:
    """The pieces that `bundle` was given. Any other batch is one piece."""
    if not is_bundle(batch):
        return [Piece(batch, vars(batch), np.arange(len(batch.ids)))]
    return [
        Piece(_batch(value, own) if is_batch else value, own, np.array(places, np.int64), *rest)
        for value, is_batch, own, places, *rest in batch.values()
    ]


def joined(pieces: Sequence[Piece], first: int) -> Piece:
    """One piece with all their items. A dict comes back as a `Batch`, with their attributes.

    Raises:
        SchemaError: They do not agree.
    """
    one = pieces[0].counted_from(first)
    if len(pieces) > 1:
        pieces = sorted((piece.counted_from(first) for piece in pieces), key=lambda p: p.source)
        attributes = _shared_attributes(pieces)
        _check_fields(pieces)
        # Wrapped so that any value can be joined, but a mapping's fields keep their flat names.
        parts = [_batch({"": p.value}, own) for p, own in zip(pieces, attributes, strict=True)]
        places = np.sort(np.concatenate([piece.places for piece in pieces]))
        batch = interleave(parts, [places.searchsorted(piece.places) for piece in pieces])
        steps = [size for piece in pieces for size in piece.steps]
        widths = [size for piece in pieces for size in piece.widths]
        _check_graphs(pieces, batch[""])
        one = Piece(batch[""], vars(batch), places, pieces[0].source, steps, widths, first)
    if type(one.value) is dict and "_ids" not in one.value:  # `as_dict` is asked for to avoid that.
        return one._replace(value=_batch(one.value, one.attributes))
    return one


def _refusal(one: Piece, other: Piece, reason: str) -> SchemaError:
    return SchemaError(f"views {one.source} and {other.source} cannot be mixed: after map {reason}")


def _split(name: str, value: Any) -> Mapping[Any, Any] | None:
    """As usual, but a list of arrays is several fields."""
    if isinstance(value, list) and any(getattr(part, "shape", ()) for part in value):
        return dict(enumerate(value))
    return parts_of(name, value)


def _check_fields(pieces: Sequence[Piece]) -> None:
    fields = [flatten(piece.value, split=_split) for piece in pieces]
    for piece, own in zip(pieces, fields, strict=True):
        packed, count = piece.attributes.get("offsets") or (), len(piece.places)
        for name, value in own.items():
            has_items = isinstance(value, list) or (_is_array(value) and value.ndim)
            if has_items and len(value) != count and name not in packed:
                raise SchemaError(
                    f"the map of view {piece.source} must give {name!r} a value for each of its "
                    f"{count} items, not {len(value)}; to leave items out, use where"
                )
    one, first = pieces[0], fields[0]
    for other, own in zip(pieces[1:], fields[1:], strict=True):
        if odd := [n for n in first | own if not _agree(n, one, first, other, own)]:
            forms = _form(first, odd[0], one), _form(own, odd[0], other)
            raise _refusal(
                one,
                other,
                f"they disagree on {odd}, since {odd[0]!r} is {forms[0]:.400} in view {one.source}"
                f", and {forms[1]:.400} in view {other.source}",
            )


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def _agree(name: str, one: Piece, first: dict[str, Any], other: Piece, own: dict[str, Any]) -> bool:
    """Whether two pieces' values can be joined. They may differ in how far they were padded."""
    a: Any = first.get(name)
    b: Any = own.get(name)
    if not (_is_array(a) and _is_array(b) and a.ndim):
        return (a is None) == (b is None) and _form(first, name, one) == _form(own, name, other)
    if _kind(a) != _kind(b) or _is_packed(name, one) != _is_packed(name, other):
        return False
    return a.shape[1:] == b.shape[1:] or all(
        size == its
        or (size in one.widths and its in other.widths)
        or (axis == 1 and size in one.steps and its in other.steps)
        for axis, (size, its) in enumerate(zip(a.shape[1:], b.shape[1:], strict=True), 1)
    )


def _kind(array: Any) -> object:
    return None if isinstance(array, np.ndarray) else array.device, array.ndim, array.dtype


def _is_packed(name: str, piece: Piece) -> bool:
    return name in (piece.attributes.get("offsets") or ())


def _form(fields: Mapping[str, Any], name: str, piece: Piece) -> str:
    """All that must agree of a value, in words."""
    if name not in fields:
        return "missing"
    if is_graph(value := fields[name]):
        kind = "a series of graphs" if name in piece.attributes["lengths"] else "a graph"
        return f"{kind} of {sorted(form for form, _ in _graph_tensors(value))}"
    if isinstance(value, list):
        return "a list"
    if not (_is_array(value) and value.ndim):
        return f"the one value {value.item() if _is_array(value) else value!r} for the whole batch"
    shape = ", ".join(["packed" if _is_packed(name, piece) else "B", *map(str, value.shape[1:])])
    return f"{value.dtype} [{shape}]" + (f" on {value.device}" if is_tensor(value) else "")


def _graph_tensors(graph: Any) -> Iterator[tuple[str, int]]:
    """The form and the size of each tensor in a batch of graphs."""
    kinds = [*getattr(graph, "node_types", ()), *getattr(graph, "edge_types", ())]
    for kind, store in [("", graph.stores[0]), *((f"{k} ", graph[k]) for k in kinds)]:
        for key, value in store.items():
            if is_tensor(value) and not key.endswith(("batch", "ptr")):
                shape = list(value.shape)
                del shape[graph.__cat_dim__(key, value, store) or 0]
                yield f"{kind}{key}: {value.dtype} {shape}", value.numel()


def _check_graphs(pieces: Sequence[Piece], value: Any) -> None:
    """PyG takes a batch apart by the sizes that it was made with, whatever a map has done since."""
    for name, graph in flatten(value).items():
        if is_graph(graph):
            parts = [flatten(piece.value)[name] for piece in pieces]
            sizes = [sum(size for _, size in _graph_tensors(own)) for own in (graph, *parts)]
            if sizes[0] != sum(sizes[1:]):
                raise SchemaError(
                    f"a map has added to or cut the graphs of {name!r} within their batch, so they "
                    "cannot be joined; change each of to_data_list(), or map the whole mix"
                )


def _shared_attributes(pieces: Sequence[Piece]) -> list[dict[str, Any]]:
    """Of each piece's attributes, those that all have in one form."""

    def shared(entries: list[dict[str, Any]], level: int) -> list[dict[str, Any]]:
        kept: list[dict[str, Any]] = [{} for _ in pieces]
        for name in dict.fromkeys(name for own in entries for name in own):
            values: list[Any] = [own.get(name) for own in entries]
            if all(isinstance(value, dict) for value in values):
                values = shared(values, level + 1)
            elif odd := _odd_one(name, pieces, entries):
                if not level and name in _NEEDED:
                    _check_unused(name, pieces, odd)
                continue
            for own, value in zip(kept, values, strict=True):
                own[name] = value
        return kept

    return shared([piece.attributes for piece in pieces], 0)


def _odd_one(name: str, pieces: Sequence[Piece], entries: list[dict[str, Any]]) -> Piece | None:
    pairs = zip(pieces[1:], entries[1:], strict=True)
    return next((p for p, own in pairs if not _agree(name, pieces[0], entries[0], p, own)), None)


def _check_unused(name: str, pieces: Sequence[Piece], odd: Piece) -> None:
    """An attribute may be left out only if no view yields it."""
    if any(isinstance(p.value, Batch) and p.attributes.get(name) is not None for p in pieces):
        forms = [_form(piece.attributes, name, piece) for piece in (pieces[0], odd)]
        raise _refusal(
            pieces[0],
            odd,
            f"batch.{name} is {forms[0]} in one and {forms[1]} in the other; set it in each map, "
            "or have each return a plain dict",
        )
