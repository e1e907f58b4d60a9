"""Makes one batch of the shards' parts."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.errors import SchemaError
from diskreplay.fields.schema import Schema
from diskreplay.fields.tree import join
from diskreplay.storage.layout import Array
from diskreplay.views.batch import Batch
from diskreplay.views.plan import Plan
from diskreplay.views.recipe import Recipe
from diskreplay.views.spec import Spec

_PADDING = {"str": "", "json": None}


class Merger:
    """Merges parts of one view, having checked that the shards agree on what its items are."""

    def __init__(self, path: Path, spec: Spec, schemas: list[dict[str, Any]]) -> None:
        self.schemas = schemas
        parsed = [Schema.parse(schema, path) for schema in schemas]
        recipes = [Recipe(schema, spec) if schema.fixed else None for schema in parsed]
        try:
            Plan(recipes)
        except SchemaError as error:
            raise SchemaError(f"the shards of {path} disagree; {error}") from None
        self._outputs = next(recipe.outputs for recipe in recipes if recipe)
        self._of_episodes = spec.kind == "episodes"

    def merge(self, parts: Sequence[Batch], places: Sequence[Array]) -> Batch:
        """A batch with the items of each part at its places."""

        def merged(values: Sequence[Any], name: str = "") -> Any:
            first = values[0]
            if first is None:
                return None
            if isinstance(first, np.ndarray):
                return _arrays(values, places)
            if isinstance(first, dict | tuple):
                keys = first if isinstance(first, dict) else range(len(first))
                nested = {key: merged([v[key] for v in values], join(name, key)) for key in keys}
                return nested if isinstance(first, dict) else tuple(nested.values())
            if (kind := self._outputs[name].codec.kind) == "graph":
                return _graphs(values, [part.lengths.get(name) for part in parts], places)
            items = _lists(values, places)
            return _padded(items, _PADDING[kind]) if self._of_episodes else items

        batch = Batch(merged(parts))
        for attribute in ("ids", "discount", "mask", "lengths"):
            setattr(batch, attribute, merged([getattr(part, attribute) for part in parts]))
        return batch


def _arrays(parts: Sequence[Array], places: Sequence[Array]) -> Array:
    """Ragged axes and episodes are padded with zeros to the widest part."""
    shapes = {part.shape[1:] for part in parts}
    shape = (sum(map(len, parts)), *map(max, zip(*shapes, strict=True)))
    merged = (np.empty if len(shapes) == 1 else np.zeros)(shape, parts[0].dtype)
    for part, place in zip(parts, places, strict=True):
        merged[(slice(None), *map(slice, part.shape[1:]))][place] = part
    return merged


def _lists(parts: Sequence[list[Any]], places: Sequence[Array]) -> list[Any]:
    items = [item for part in parts for item in part]
    return [items[index] for index in np.concatenate(places).argsort()]


def _padded(episodes: list[list[Any]], padding: Any) -> list[list[Any]]:
    longest = max(map(len, episodes))
    return [steps + [padding] * (longest - len(steps)) for steps in episodes]


def _graphs(parts: Sequence[Any], lengths: Sequence[Array | None], places: Sequence[Array]) -> Any:
    """`lengths` are the graphs in each item of a part, where items have a time axis."""
    from torch_geometric.data import Batch as GraphBatch

    items = []
    for part, counts in zip(parts, lengths, strict=True):
        graphs = part.to_data_list()
        edges = range(len(graphs) + 1) if counts is None else [0, *counts.cumsum()]
        items.append([graphs[start:stop] for start, stop in pairwise(edges)])
    return GraphBatch.from_data_list([graph for item in _lists(items, places) for graph in item])
