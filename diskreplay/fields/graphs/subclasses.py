"""PyG graphs and batches that remember what the stored class's `__cat_dim__` and `__inc__` said."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch_geometric.data import Batch, Data, HeteroData

from diskreplay.common.types import Array
from diskreplay.fields.graphs import pyg
from diskreplay.fields.graphs.layout import CUSTOM, GraphLayout, Leaf, Path, StoreKey, fill, label
from diskreplay.fields.numbers import as_tensor


class Rule(NamedTuple):
    """How one value is batched."""

    path: Path
    cat_dim: int | None
    inc: Array | None
    """`None` in a batch that PyG made, and in the graphs taken from one."""
    length: int | None
    """Its size along `cat_dim` when it was read, if an increment may be a count of its rows."""


Rules = dict[tuple[StoreKey, str], list[Rule]]
"""By the store and the key for which PyG asks."""


def rules_for(layout: GraphLayout, numbers: Array, *, joined: bool = False) -> list[Rules]:
    """The rules of each graph, or with `joined` only those of their batch."""
    totals = (numbers.sum(axis=0, keepdims=True) if joined else numbers).tolist()
    each: list[Rules] = [{} for _ in totals]
    for leaf in layout.leaves:
        if leaf.inc_dtype is not None:
            incs, counted = leaf.increments(numbers), _may_be_counted(leaf)
            incs = incs.sum(axis=0, dtype=leaf.inc_dtype, keepdims=True) if joined else incs
            for graph, rules in enumerate(each):
                length = totals[graph][leaf.own.start] if counted else None
                rule = Rule(leaf.path, leaf.cat_dim, incs[graph, ...], length)
                rules.setdefault((leaf.store, leaf.key), []).append(rule)
    for store in layout.counted:
        for rules, own in zip(each, totals, strict=True):
            rules[store.key, "num_nodes"] = [Rule(("num_nodes",), None, None, own[store.nodes])]
    return each


def _may_be_counted(leaf: Leaf) -> bool:
    is_edge = isinstance(leaf.store, tuple) or "edge" in leaf.key
    return leaf.kind == "tensor" and bool(leaf.varying) and not is_edge


def _find(store: Any, path: Path) -> Any:
    try:
        return functools.reduce(operator.getitem, path, store)
    except (LookupError, TypeError):
        return None


class _WithRules:
    """Batches by its stored rules, and by PyG's own for attributes that were added later."""

    stores: list[Any]

    def __rules__(self) -> Rules:
        return vars(self).get("_rules", {})  # type: ignore[no-any-return]

    def _rule(self, key: str, value: Any, store: Any) -> Rule | None:
        rules = self.__rules__().get((None if store is None else pyg.key_of(store), str(key)))
        if rules and len(rules) > 1:  # The tensors of a list are all asked for by one key.
            store = self.stores[0] if store is None else store
            return next((rule for rule in rules if _find(store, rule.path) is value), rules[0])
        return rules[0] if rules else None

    def __cat_dim__(self, key: str, value: Any, store: Any = None, *args: Any, **more: Any) -> Any:
        rule = self._rule(key, value, store)
        if rule is None:
            return super().__cat_dim__(key, value, store, *args, **more)  # type: ignore[misc]
        return rule.cat_dim

    def __inc__(self, key: str, value: Any, store: Any = None, *args: Any, **more: Any) -> Any:
        rule = self._rule(key, value, store)
        if rule is None:
            return super().__inc__(key, value, store, *args, **more)  # type: ignore[misc]
        if rule.inc is None:
            raise ValueError(
                f"the increment of {key!r} is unknown: a batch that PyG made does not keep it. "
                "Take the graph from the view, or from a batch that the view made"
            )
        if counts := set(rule.inc.reshape(-1).tolist()) - {0}:
            self._check_unchanged(key, counts)
        plain = not rule.inc.ndim and rule.inc.dtype == np.int64
        return int(rule.inc) if plain else torch.tensor(rule.inc)

    def _check_unchanged(self, key: str, counts: set[int]) -> None:
        """An increment is a number, not a formula, so it cannot follow a change in the nodes."""
        stores = {pyg.key_of(store): store for store in self.stores}
        for (store, _), rules in self.__rules__().items():
            for path, cat_dim, _, length in rules:
                value = _find(stores.get(store), path) if length in counts else None
                now = value if cat_dim is None or value is None else value.shape[cat_dim]
                if now is not None and now != length:
                    raise ValueError(
                        f"{label(store, path)!r} has changed its size since the graph was read, "
                        f"so the stored increment of {key!r} no longer holds; copy the "
                        "attributes into your own class before such a transform"
                    )

    def stores_as(self, data: Any) -> Any:
        """PyG calls this on a new batch with its first graph, and on a new graph with its batch."""
        if isinstance(data, _WithRules):
            vars(self)["_rules"] = {
                key: [Rule(rule.path, rule.cat_dim, None, None) for rule in rules]
                for key, rules in data.__rules__().items()
            }
        return super().stores_as(data)  # type: ignore[misc]


class _Custom(_WithRules):
    """A graph whose class had rules of its own, so that PyG's will not do in their place."""

    def __rules__(self) -> Rules:
        if "_rules" not in vars(self):
            raise ValueError(
                "this graph has lost its class's __inc__ and __cat_dim__: to_dict and "
                "InMemoryDataset.save keep only attributes. Copy them into your own class first, "
                "as in MyData.from_dict(graph.to_dict())"
            )
        return super().__rules__()


class StoredData(_Custom, Data):  # type: ignore[misc]
    """A `Data` that batches as the subclass that was stored did."""


class StoredHeteroData(_Custom, HeteroData):  # type: ignore[misc]
    """A `HeteroData` that batches as the subclass that was stored did."""


def graph_class(hetero: bool, custom: bool) -> Any:
    if custom:
        return StoredHeteroData if hetero else StoredData
    return HeteroData if hetero else Data


def _assignment(starts: Any, value: Any) -> tuple[Any, Any]:
    """`<key>_batch` and `<key>_ptr`, on the device of the value."""
    if isinstance(starts, dict):
        pairs = {key: _assignment(part, value[key]) for key, part in starts.items()}
        return {k: pair[0] for k, pair in pairs.items()}, {k: pair[1] for k, pair in pairs.items()}
    if isinstance(starts, list):
        batch, ptr = _assignment(dict(enumerate(starts)), value)
        return list(batch.values()), list(ptr.values())
    ptr = starts.to(getattr(value, "device", None), copy=True)
    return torch.repeat_interleave(ptr.diff(), output_size=int(starts[-1])), ptr


class _StoredBatch(_WithRules, pyg.LazyBookkeeping):
    """Has the layout and numbers of its graphs in `_source`, unless PyG made it from batches."""

    num_graphs: int

    def follow_batch(self, keys: str | Iterable[str]) -> Self:
        """Add `<key>_batch` and `<key>_ptr` for these attributes, as PyG's loader option does.

        Raises:
            KeyError: No store has one of the attributes.
        """
        for key in [keys] if isinstance(keys, str) else keys:
            found = False
            for store in self.stores:
                known = pyg.slices_of(self, store)
                if key in store and key in known:
                    store[f"{key}_batch"], store[f"{key}_ptr"] = _assignment(known[key], store[key])
                    found = True
            if not found:
                raise KeyError(f"the graphs have no attribute {key!r} to follow")
        return self

    def get_example(self, idx: int) -> Any:
        """One graph, which batches as the original did."""
        idx = range(self.num_graphs)[idx]
        source = vars(self).get("_source")
        custom = bool(source[1][idx, CUSTOM] if source else self.__rules__())
        kind = graph_class(isinstance(self, HeteroData), custom)
        graph = pyg.graph_at(self, idx, kind)
        if source and custom:
            vars(graph)["_rules"] = rules_for(source[0], source[1][idx, None])[0]
        return graph

    def __inc__(self, key: str, value: Any, *args: Any, **more: Any) -> Any:
        # PyG's own rule overlooks graphs with no nodes at the end.
        return self.num_graphs if key == "batch" else super().__inc__(key, value, *args, **more)

    def __reduce__(self) -> tuple[Any, ...]:
        return pyg.blank, (type(self),), vars(self).copy()

    def __rules__(self) -> Rules:
        own = vars(self)
        if "_rules" not in own and "_source" in own:
            layout, numbers = own["_source"]
            custom = numbers[:, CUSTOM].any()
            own["_rules"] = rules_for(layout, numbers, joined=True)[0] if custom else {}
        return super().__rules__()

    def _bookkeeping(self) -> tuple[dict[Any, Any], dict[Any, Any]]:
        layout, numbers = vars(self)["_source"]

        def of_each(value: Callable[[Leaf], Any]) -> dict[Any, Any]:
            made = {store.key: fill(store.attributes, value) for store in layout.stores}
            for own in made.values():
                own.pop("ptr", None)
            return dict(made.pop(None) | made)

        return (
            of_each(lambda leaf: as_tensor(np.append(0, leaf.lengths(numbers).cumsum()))),
            of_each(
                lambda leaf: None if leaf.inc_dtype is None else as_tensor(leaf.shifts(numbers))
            ),
        )


class _Meta(type(Batch), type(Data)):  # type: ignore[misc]
    pass


class DataBatch(_StoredBatch, Batch, Data, metaclass=_Meta):  # type: ignore[misc]
    """A PyG `Batch` of `Data`."""


class HeteroDataBatch(_StoredBatch, Batch, HeteroData, metaclass=_Meta):  # type: ignore[misc]
    """A PyG `Batch` of `HeteroData`."""
