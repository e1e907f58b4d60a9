"""Every use of PyG's private attributes. It has no public way to build or take apart a batch."""

from typing import Any

from torch_geometric.data import Data, HeteroData
from torch_geometric.data.separate import separate

from diskreplay.fields.graphs.layout import StoreKey


def key_of(store: Any) -> StoreKey:
    key: StoreKey = store._key
    return key


def attributes_of(store: Any) -> dict[str, Any]:
    """The dict itself, which is much quicker than the store's own methods."""
    attributes: dict[str, Any] = store._mapping
    return attributes


def blank(kind: Any) -> Any:
    """An empty graph of a class, whatever arguments its constructor requires."""
    graph = object.__new__(kind)
    (HeteroData if issubclass(kind, HeteroData) else Data).__init__(graph)
    return graph


def set_graph_count(batch: Any, count: int) -> None:
    vars(batch.stores[0])["_num_graphs"] = count


def set_node_counts(store: Any, counts: list[int]) -> None:
    """For a batch's store, if its graphs have `num_nodes` as an attribute."""
    store._num_nodes = counts


def can_separate(batch: Any) -> bool:
    """Whether PyG made this batch from a list of graphs."""
    return "_slice_dict" in vars(batch.stores[0])


def slices_of(batch: Any, store: Any) -> dict[str, Any]:
    """For each attribute in a batch's store: where each graph's value starts."""
    slices: dict[str, Any] = batch._slice_dict
    return slices if store._key is None else batch._slice_dict[store._key]


def graph_at(batch: Any, position: int, kind: Any) -> Any:
    # PyG keeps no entry for a type that has only `num_nodes`, and then fails to find one.
    slices = {store._key: {} for store in batch.stores[1:]} | batch._slice_dict
    return separate(lambda: blank(kind), batch, position, slices, batch._inc_dict)


class LazyBookkeeping:
    """Makes what PyG needs to take a batch apart on first use, since few batches are."""

    stores: list[Any]

    def _bookkeeping(self) -> tuple[dict[Any, Any], dict[Any, Any]]:
        """The slices and the increments of every attribute."""
        raise NotImplementedError

    def _cached(self, name: str) -> Any:
        if name not in (kept := vars(self.stores[0])) and "_source" in vars(self):
            kept["_slice_dict"], kept["_inc_dict"] = self._bookkeeping()
        return getattr(self.stores[0], name)

    _slice_dict = property(lambda self: self._cached("_slice_dict"))
    _inc_dict = property(lambda self: self._cached("_inc_dict"))
