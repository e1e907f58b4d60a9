"""A store's schema: the options it was made with and, after the first row, its fields."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from diskreplay.common.types import Array
from diskreplay.errors import SchemaError
from diskreplay.fields import tree as trees
from diskreplay.fields.arrays import FixedArray, RaggedArray
from diskreplay.fields.codec import Codec
from diskreplay.fields.field import LOSSY, Field
from diskreplay.fields.lossy import Lossy
from diskreplay.fields.roles import ROLES, Endings, Roles
from diskreplay.fields.text import Json, Text
from diskreplay.fields.tree import Tree
from diskreplay.storage import checksummed_json
from diskreplay.storage.layout import HEADER_NAME, Column, Layout

MAX_COLUMNS = 1000
_HDF5_TYPE_BYTES = 64_000  # The record's type must fit one HDF5 object header.
_PAST_RECORDS = 1 << 40
RESERVED = (HEADER_NAME, "_discount", "_mask", "_lengths")


@dataclass(frozen=True)
class Options:
    """What the user said about the fields, as opposed to what the first row shows."""

    declared: Mapping[str, Field] = field(default_factory=dict)
    roles: Mapping[str, str] = field(default_factory=dict)
    detect_resets: bool = True

    def __post_init__(self) -> None:
        for name, declared in self.declared.items():
            if not isinstance(name, str) or not isinstance(declared, Field):
                raise SchemaError(f"fields maps names to Field(...), got {name!r}: {declared!r}")
        for role, name in self.roles.items():
            if role not in ROLES or not isinstance(name, str):
                raise SchemaError(
                    f"roles maps any of {ROLES} to field names, got {role!r}: {name!r}"
                )
        if len(set(self.roles.values())) < len(self.roles):
            raise SchemaError(f"a field can have one role only, got {dict(self.roles)}")


def successor_names(name: str, roles: Roles) -> list[str]:
    """The names that this field's value one step later could have."""
    parts = name.split("/")
    names = [
        "/".join([*parts[:i], f"next_{part}", *parts[i + 1 :]]) for i, part in enumerate(parts)
    ]
    if "next_obs" in roles.names and trees.is_under(name, roles.names.get("obs", "")):
        names.insert(0, roles.names["next_obs"] + roles.part("obs", name))
    return names


def names_under_next(name: str) -> list[str]:
    """The names that TorchRL's layout could give this field's value one step later."""
    parts = name.split("/")
    return ["/".join([*parts[:i], "next", *parts[i:]]) for i in range(len(parts))]


def _unshared(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """The first of these pairs that leave no field in two."""
    kept, taken = {}, set[str]()
    for name, later in pairs:
        if taken.isdisjoint((name, later)):
            kept[name] = later
            taken |= {name, later}
    return kept


def find_successors(codecs: Mapping[str, Codec], roles: Roles) -> dict[str, str]:
    """`next_X` for each `X` that has one of the same form."""
    pairs = ((a, b) for a in (*roles["obs"], *codecs) for b in successor_names(a, roles))
    return _unshared(
        (a, b) for a, b in pairs if b in codecs and codecs[a].form() == codecs[b].form()
    )


def find_sharing(codecs: Mapping[str, Codec], roles: Roles) -> dict[str, str]:
    """The successors, and `next/X` for each other `X` that is stored alike.

    Such a pair only shares bytes, so reading and writing take them as two unrelated fields.
    """
    pairs = ((a, b) for a in codecs for b in names_under_next(a) if b in codecs)
    alike = ((a, b) for a, b in pairs if codecs[a].describe() == codecs[b].describe())
    return _unshared([*find_successors(codecs, roles).items(), *alike])


def codec_for(name: str, field: Field, *, heap: bool, predictor: bool = True) -> Codec:
    """For any field but one of graphs. The options are those of `FixedArray`."""
    if field.compress in LOSSY:
        return Lossy(name, field)
    if isinstance(field.dtype, str):
        return (Json if field.dtype == "json" else Text)(name, field)
    if None in (field.shape or ()):
        return RaggedArray(name, field)
    return FixedArray(name, field, heap, predictor)


def parse_codec(name: str, data: dict[str, Any]) -> Codec:
    if data["kind"] == "graph":
        from diskreplay.fields.graphs.codec import Graph

        return Graph.parse(name, data)
    form = Field(data["dtype"], data["shape"], data["compress"], data.get("quality"))
    if form.dtype is not None:
        heap = data["kind"] == "array" and data["heap"]
        codec = codec_for(name, form, heap=heap, predictor="predictor" in data)
        if codec.kind == data["kind"]:
            return codec
    raise ValueError(f"field {name!r} is of an unknown kind")


def _type_bytes(column: Column) -> int:
    """At most how many bytes HDF5 takes to describe a column."""
    number = {"b": 48, "c": 80}.get("" if column.dtype is None else column.dtype.kind, 20)
    return len(column.name.encode()) + 18 + 4 * len(column.shape) + number


class Schema:
    """The codecs of a store's fields, and the record that they make. It never changes."""

    def __init__(
        self,
        options: Options,
        tree: Tree = None,
        codecs: Mapping[str, Codec] = {},
        added: Mapping[str, Array] = {},
        record: Mapping[str, Codec] | None = None,
        corrected: Collection[str] = (),
    ) -> None:
        """`record` has the first row's fields in their order, with stand-ins for removed ones."""
        self.options = options
        self.fixed = tree is not None
        """Whether a first row has fixed the fields."""
        self.tree: Tree = tree or {}
        self.codecs = dict(codecs)
        self.added = dict(added)
        """The fill of each field that `add_field` made, as the log would hold it."""
        nested: Any = trees.prune(self.tree, self.added)
        self.added_tree: dict[Any, Tree] = nested | {name: name for name in added}
        """Where a row may give them: nested, or by flat name."""
        self.is_revised = record is not None
        self.base = self
        """The schema without the added fields, which are not in the record."""
        self.roles = Roles(options.roles, list(codecs))
        self.successors = find_successors(codecs, self.roles)
        pairs = find_sharing(codecs, self.roles).items()
        self.sharing = {a: b for a, b in pairs if a not in added and b not in added}
        """For each field that has one: the field in the row before whose bytes it may share."""
        stored = [pair for pair in self.successors.items() if pair[0] not in added]
        self.stored_twins = {a: b for pair in stored for a, b in (pair, pair[::-1])}
        """The other of each pair that came with the first row."""
        self.corrected = set(corrected)
        """Those `X` of these pairs that `write` has changed."""
        self.endings = Endings(self.roles, codecs)
        self.has_next_obs = any(name in self.successors for name in self.roles["obs"])
        self.added_twins = {
            name: self.successors[name]
            for name in self.roles["obs"]
            if name in added and name in self.successors
        }
        """For each part of `obs` that was added: its part of `next_obs`."""
        self.ragged = {name: c.axes for name, c in codecs.items() if isinstance(c, RaggedArray)}
        """The axes that vary, for each ragged field."""
        self._added_columns = [column.name for name in added for column in codecs[name].columns()]
        self.layout = Layout(self._columns(codecs if record is None else record))
        self.rewards: list[str] = []
        """The fields that add up to a row's reward."""
        for name in self.roles["reward"]:
            if isinstance(reward := codecs[name], FixedArray):
                reward.round_integers = True
                self.rewards += [name] * (reward.dtype.kind != "c")

    def _columns(self, record: Mapping[str, Codec]) -> list[Column]:
        columns: list[Column] = []
        watched = self.stored_twins.keys() & self.roles["obs"] if self.options.detect_resets else ()
        # New rows are compared with the chunks, where a corrected value would look like a reset.
        watched = set(watched) - self.corrected or watched
        for name, codec in record.items():
            own = codec.columns()
            if name in self.sharing:
                pairs = zip(own, self.codecs[self.sharing[name]].columns(), strict=True)
                own = [
                    replace(a, successor=b.name, watched=a.exact and name in watched)
                    for a, b in pairs
                ]
            columns += own
        names = [column.name for column in columns]
        if len(names) > MAX_COLUMNS or sum(map(_type_bytes, columns)) > _HDF5_TYPE_BYTES:
            raise SchemaError(
                f"a row may have {MAX_COLUMNS} arrays at most, and fewer if their names are long; "
                f"this has {len(names)}. Stack like values into one array"
            )
        seen = set(RESERVED)
        for name in (*names, *self._added_columns):
            if name in seen:
                raise SchemaError(f"the name {name!r} is taken; rename that field")
            seen.add(name)
        return columns

    def plain(self) -> dict[str, Any]:
        options = self.options
        data: dict[str, Any] = {
            "declared": {name: field.plain() for name, field in options.declared.items()},
            "roles": dict(options.roles),
            "detect_resets": options.detect_resets,
        }
        features = {codec.scheme for codec in self.codecs.values() if codec.scheme}
        features |= {str(f.compress) for f in options.declared.values() if f.compress in LOSSY}
        data |= {"features": sorted(features)} if features else {}
        if not self.fixed:
            return data
        return data | {
            "tree": trees.to_plain(self.tree),
            "fields": {name: codec.describe() for name, codec in self.codecs.items()},
            "record": [self.layout.size, len(self.layout.heap)],
        }

    @classmethod
    def parse(cls, data: dict[str, Any], path: Path) -> "Schema":
        """The schema that `plain` gave. `path` is the file to blame if it is not one."""
        with checksummed_json.parsing(path):
            declared = {name: Field(**form) for name, form in data["declared"].items()}
            options = Options(declared, dict(data["roles"]), bool(data["detect_resets"]))
            if "record" not in data:
                return cls(options)
            tree = trees.from_plain(data["tree"])
            codecs = {name: parse_codec(name, form) for name, form in data["fields"].items()}
            schema = cls(options, tree, codecs)
            agrees = isinstance(tree, dict) and trees.leaves(tree) == list(codecs)
            if not agrees or schema.plain()["record"] != data["record"]:
                raise ValueError("its fields do not make its record")
            return schema

    def place(self, column: Column) -> int:
        """A column's offset in the record, negated if it is a reference into the heap.

        An added field gets a number past any record, which only identifies it.
        """
        if column.name in self._added_columns:
            return _PAST_RECORDS + self._added_columns.index(column.name)
        offset = self.layout.offsets[column.name]
        return -offset if column.dtype is None else offset

    def require_numbers(self, name: str) -> FixedArray:
        """The codec of a field that must hold real numbers of one shape."""
        codec = self.codecs.get(name)
        if codec is None:
            raise SchemaError(f"there is no field {name!r}; the fields are {list(self.codecs)}")
        if not isinstance(codec, FixedArray) or codec.dtype.kind == "c":
            raise SchemaError(
                f"field {name!r} is {codec.field.brief()}, not real numbers of one shape"
            )
        return codec

    def fields(self) -> dict[str, Field]:
        if not self.fixed:
            return dict(self.options.declared)
        return {name: codec.field for name, codec in self.codecs.items()}
