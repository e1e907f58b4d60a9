"""The nesting of a row: dicts and tuples whose leaves are the flat names of fields."""

import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from diskreplay.errors import SchemaError
from diskreplay.fields.numbers import listed

Key = str | int
Tree = str | dict[Key, "Tree"] | tuple["Tree", ...] | None
"""`None` is a place in a tuple that was `None` in the first row."""
Split = Callable[[str, Any], Mapping[Any, Any] | None]
"""Given a flat name and a value: the value's parts by key, or `None` if it is a leaf."""
MAX_DEPTH = 32
_ABSENT_AGENTS = (
    ". If these are agents, every row needs them all: for one that has ended, repeat its last "
    "next_obs and its end flags, with a reward of 0; diskreplay.pettingzoo.Record takes agents "
    "that come and go"
)
_NEW_FIELD = ". Leave it out, or give the store that field with add_field"
_NO_FIELD = ". Give each of the store's fields, or change those with rename_field or remove_field"
_NEW_KEY = (
    ". Give the store that field with add_field. For a dict whose keys vary, make the store with "
    "fields={{{!r}: Field('json')}}; for agents that come and go, use diskreplay.pettingzoo.Record"
)


def join(prefix: str, key: Key) -> str:
    return f"{prefix}/{key}" if prefix else str(key)


def is_under(name: str, prefix: str) -> bool:
    return name == prefix or name.startswith(prefix + "/")


def children(tree: Tree) -> Iterator[tuple[Key, Tree]]:
    if isinstance(tree, dict):
        yield from tree.items()
    elif isinstance(tree, tuple):
        yield from enumerate(tree)


def leaves(tree: Tree) -> list[str]:
    if isinstance(tree, str):
        return [tree]
    return [name for _, child in children(tree) for name in leaves(child)]


def to_plain(tree: Tree) -> Any:
    if isinstance(tree, dict):
        return {"dict": [[key, to_plain(child)] for key, child in tree.items()]}
    return {"tuple": [to_plain(child) for child in tree]} if isinstance(tree, tuple) else tree


def from_plain(data: Any, depth: int = 0) -> Tree:
    if data is None or isinstance(data, str):
        return data
    if depth > MAX_DEPTH:
        raise ValueError("the fields are nested too deeply")
    if "tuple" in data:
        return tuple(from_plain(child, depth + 1) for child in data["tuple"])
    return {
        key if isinstance(key, str) else operator.index(key): from_plain(child, depth + 1)
        for key, child in data["dict"]
    }


def prune(tree: Tree, names: Collection[str]) -> Tree:
    """The part of a tree that holds `names`. A tuple that loses places becomes a dict of them."""
    if tree is None or isinstance(tree, str):
        return tree
    wanted = (item for item in children(tree) if any(name in names for name in leaves(item[1])))
    kept = {key: prune(child, names) for key, child in wanted}
    return tuple(kept.values()) if isinstance(tree, tuple) and len(kept) == len(tree) else kept


def fill(tree: Tree, values: Mapping[str, Any]) -> Any:
    """The tree with each leaf's value in its place."""
    if isinstance(tree, dict):
        return {key: fill(child, values) for key, child in tree.items()}
    if isinstance(tree, tuple):
        return tuple(fill(child, values) for child in tree)
    return tree and values[tree]


def parts_of(name: str, value: Any) -> Mapping[Any, Any] | None:
    """The usual `Split`: a mapping's items, or a tuple's by position. All else is a leaf."""
    if isinstance(value, tuple):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else None


def map_leaves(
    function: Callable[..., Any], *values: Any, name: str = "", split: Split = parts_of
) -> Any:
    """Values that nest alike, with `function(flat name, *their leaves)` in place of each leaf.

    Tuples and lists that `split` takes apart come back as such, and other containers as dicts.
    """
    first = values[0]
    if (parts := split(name, first)) is None:
        return function(name, *values)
    others = [value if (own := split(name, value)) is None else own for value in values[1:]]
    mapped = {
        key: map_leaves(
            function, parts[key], *[own[key] for own in others], name=join(name, key), split=split
        )
        for key in parts
    }
    if isinstance(first, tuple):
        return tuple(mapped.values())
    return list(mapped.values()) if isinstance(first, list) else mapped


def flatten(value: Any, name: str = "", split: Split = parts_of) -> dict[str, Any]:
    """Each leaf of a nested value, by flat name."""
    found: dict[str, Any] = {}
    map_leaves(found.__setitem__, value, name=name, split=split)
    return found


def as_mapping(value: Any) -> Mapping[Any, Any] | None:
    """A mapping or a named tuple as a mapping; otherwise None."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    return None


def _parts(tree: Tree, value: Any, name: str) -> Mapping[Any, Any]:
    """`value` by the keys of `tree`'s children, having checked that it has those and no others."""
    if value is None and name:  # Its fields say whether they may be absent.
        return {key: None for key, _ in children(tree)}
    if isinstance(tree, tuple):
        parts = dict(enumerate(value)) if isinstance(value, tuple | list) else None
    else:
        parts = as_mapping(value)  # type: ignore[assignment]
    if parts is None:
        subject = f"field {name!r}" if name else "a row"
        raise SchemaError(f"{subject} is a {type(tree).__name__}, got {type(value).__name__}")
    wanted = {key for key, child in children(tree) if child is not None}
    missing = sorted(join(name, key) for key in wanted if key not in parts)
    extra = [join(name, k) for k, part in parts.items() if k not in wanted and not is_void(part)]
    if flat := [key for key, _ in parts.items() if "/" in str(key) and join(name, key) in extra]:
        head, rest = str(flat[0]).split("/", 1)
        raise SchemaError(
            f"the store's rows have no key {flat[0]!r}. Give a nested field nested, as in "
            f"{{{head!r}: {{{rest!r}: ...}}}}; for a new one, first call add_field"
        )
    if missing or extra:
        faults = [f"field {name!r} is missing" for name in missing]
        faults += [f"field {name!r} is not in this store" for name in extra]
        for_missing, for_extra = (
            (_ABSENT_AGENTS, _NEW_KEY.format(name)) if name else (_NO_FIELD, _NEW_FIELD)
        )
        advice = for_missing if missing else for_extra
        raise SchemaError(f"{'; '.join(faults)}: the first row fixed the fields{advice}")
    return parts


def is_void(value: Any) -> bool:
    """Whether a value, or the values of many rows, stand for a field that is left out."""
    return value is None or (type(value) is list and bool(value) and all(v is None for v in value))


def flattener(tree: Tree, many: bool, name: str = "") -> Callable[[Any], tuple[Any, ...]]:
    """A function that checks how a row is nested, and gives its values in the order of `leaves`.

    With `many` it takes the rows of `extend`, as a tree of lists or a list of trees.
    """
    if isinstance(tree, str):
        return lambda value: (value,)
    nodes = {key: child for key, child in children(tree) if child is not None}
    parts = [(key, flattener(child, many, join(name, key))) for key, child in nodes.items()]
    count = len(nodes) if isinstance(tree, dict) else -1

    def nested(value: Any) -> tuple[Any, ...]:
        return tuple([leaf for key, part in parts for leaf in part(value[key])])

    is_flat = len(nodes) > 1 and all(isinstance(child, str) for child in nodes.values())
    pick: Callable[[Any], tuple[Any, ...]] = operator.itemgetter(*nodes) if is_flat else nested

    def flat(value: Any) -> tuple[Any, ...]:
        if type(value) is not dict or len(value) != count:
            value = (_columns if many else _parts)(tree, value, name)
        try:
            return pick(value)
        except KeyError:
            _parts(tree, value, name)
            raise

    return flat


def _columns(tree: Tree, value: Any, name: str) -> Mapping[Any, Any]:
    if not isinstance(value := listed(value), list):
        return _parts(tree, value, name)
    rows = [_parts(tree, row, name) for row in value]
    return {key: [row[key] for row in rows] for key, child in children(tree) if child is not None}


def with_twin(tree: Tree, old: str, new: str, source: Tree = None) -> Tree:
    """The tree with a copy, as `new`, of all that it or `source` has under `old`."""
    source = source or tree
    for rest, part in _under(source, "", old):
        names = {leaf: new + leaf.removeprefix(old) for leaf in leaves(part)}
        tree = with_node(tree, new + rest, fill(part, names), source)
    return tree


def _under(tree: Tree, prefix: str, name: str) -> Iterator[tuple[str, Tree]]:
    """The highest nodes under `name`, each with what its path adds to that."""
    for key, child in children(tree):
        path = join(prefix, key)
        if is_under(path, name):
            yield path.removeprefix(name), child
        else:
            yield from _under(child, path, name)


def without(tree: Tree, names: Collection[str]) -> Tree:
    """The tree less these leaves, and the groups that this empties. A tuple keeps its places."""
    if not any(name in names for name in leaves(tree)):
        return tree
    kept: dict[Key, Tree] = {
        key: own for key, child in children(tree) if (own := without(child, names))
    }
    return _as_tuple(kept) if kept and isinstance(tree, tuple) else kept or None


def with_node(tree: Tree, name: str, node: Tree, like: Tree) -> Tree:
    """The tree with `node` at a flat name that is free, nested as far as it can be as in `like`.

    A new key keeps its slashes if others beside it have some. It makes a tuple a dict.
    """
    nodes: dict[Key, Tree] = {key: own for key, own in children(tree) if own is not None}
    models = dict(children(like))
    head, _, rest = name.partition("/")
    if not (keys := [key for key in (*nodes, *models) if name.startswith(f"{key}/")]):
        if not rest or any("/" in str(key) for key in models):
            return nodes | {name: node}
        keys = [head]
    key = keys[0]
    nodes[key] = with_node(nodes.get(key), name.removeprefix(f"{key}/"), node, models.get(key))
    if isinstance(like, tuple) and all(isinstance(key, int) for key in nodes):
        return _as_tuple(nodes)
    return nodes


def _as_tuple(nodes: Mapping[Any, Tree]) -> Tree:
    return tuple(nodes.get(place) for place in range(1 + max(nodes)))


def moved(tree: Tree, names: Mapping[str, str]) -> Tree:
    """The tree with all that is under each old name under its new one, in the same order."""
    ranks = {name: rank for rank, name in enumerate(leaves(tree))}
    gone = {leaf: old for old in names for leaf in ranks if is_under(leaf, old)}
    result = without(tree, gone)
    for old, new in names.items():
        result = with_twin(result, old, new, tree)
    new_ranks = {names[old] + leaf.removeprefix(old): ranks[leaf] for leaf, old in gone.items()}
    return _ordered(result, ranks | new_ranks)


def _ordered(tree: Tree, ranks: Mapping[str, int]) -> Tree:
    nodes = {key: _ordered(child, ranks) for key, child in children(tree)}
    if not isinstance(tree, dict):
        return tuple(nodes.values()) if nodes else tree
    firsts = {key: min(map(ranks.__getitem__, leaves(nodes[key])), default=0) for key in nodes}
    return {key: nodes[key] for key in sorted(nodes, key=firsts.__getitem__)}


def subtree(tree: Tree, name: str) -> Tree:
    """What lies under `name`. Keys that spell its path with slashes are kept as a dict."""
    parts = dict(_under(tree, "", name))
    return parts[""] if "" in parts else {name + rest: part for rest, part in parts.items()}
