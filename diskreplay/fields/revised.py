"""The schema of a store whose fields were added, renamed or removed, and those changes.

The files know each field by its first name for good. A revised schema has the present names, with
each column where the first row put it.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.common.types import Array
from diskreplay.errors import SchemaError
from diskreplay.fields import tree as trees
from diskreplay.fields.arrays import FixedArray
from diskreplay.fields.codec import Codec
from diskreplay.fields.field import Field
from diskreplay.fields.roles import FLAGS, ROLE_KEYS, Roles, plain_name
from diskreplay.fields.schema import (
    RESERVED,
    Schema,
    codec_for,
    find_successors,
    parse_codec,
    successor_names,
)
from diskreplay.fields.tree import Tree, is_under
from diskreplay.storage import checksummed_json
from diskreplay.storage.entries import SPAN_BYTES
from diskreplay.storage.log import Pointers
from diskreplay.storage.state import Revised, State

COPY = "copy the store with merge(buffer.map(...), path)"
_SPANNED = -1
Forms = Sequence[Mapping[str, Any]]


def schema_in(state: State, path: Path) -> Schema:
    """`path` is the file to blame if the state has none."""
    stored, changes = Schema.parse(state.schema, path), state.contents.field_changes
    with checksummed_json.parsing(path):
        return revised_schema(stored, *changes) if changes else stored


def revised_schema(stored: Schema, fields: Forms, changed: Mapping[str, Any] | None) -> Schema:
    """The first row's schema, after what `Revised.fields` and `Revised.schema` say."""
    assert isinstance(stored.tree, dict)
    if changed:
        names, tree = changed["names"], trees.from_plain(changed["tree"])
        options = replace(stored.options, roles=dict(changed["roles"]))
    else:  # Version 1.1 added fields only at the top.
        names, tree = {}, stored.tree | {form["name"]: form["name"] for form in fields}
        options = stored.options
    record = {}
    for place, (name, codec) in enumerate(stored.codecs.items()):
        name = names.get(name, name) or f"\0removed{place}"  # No field's name has a NUL.
        record[name] = parse_codec(name, codec.describe())
    known, fills = dict(record), {}
    for form in fields:
        name = names.get(form["name"], form["name"])
        known[name] = _codec(name, form)
        fills[name] = _fill(known[name], bytes.fromhex(form["fill"]), form.get("sizes", []))
    codecs = {name: known[name] for name in trees.leaves(tree)}
    corrected = (changed or {}).get("corrected", ())
    schema = Schema(options, tree, codecs, fills, record, corrected)
    if fills:
        tree = trees.without(tree, fills)
        codecs = {name: record[name] for name in trees.leaves(tree)}
        schema.base = Schema(options, tree, codecs, {}, record, corrected)
    schema.layout.file_dtype = stored.layout.file_dtype
    return schema


def _codec(name: str, form: Mapping[str, Any]) -> Codec:
    return codec_for(name, Field(form["dtype"], form["shape"], form["compress"]), heap=False)


def _fill(codec: Codec, data: bytes, sizes: list[int]) -> Array:
    if isinstance(codec, FixedArray):
        fill = np.empty(codec.shape, codec.dtype)
        fill.reshape(-1)[:] = np.frombuffer(data, codec.dtype)
        return fill
    size = descriptor_bytes(codec)
    head = np.array([size, len(data)], "<i8").tobytes() + np.array(sizes, "<u4").tobytes()
    return np.frombuffer(head.ljust(size, b"\0") + data, np.uint8)


def descriptor_bytes(codec: Codec) -> int:
    """For text, JSON or a ragged array, which has a uint32 for each axis that varies."""
    return SPAN_BYTES + 8 * -(-(codec.field.shape or ()).count(None) // 2)


def kernel_records(schema: Schema, written: Mapping[str, Pointers]) -> Array | None:
    """The gather's `Revised` record for each column of a written or added field."""
    records = []
    for name in (written.keys() | schema.added.keys()) & schema.codecs.keys():
        codec = schema.codecs[name]
        if isinstance(codec, FixedArray):
            size, parts = codec.size, [(codec.size, 0)] * bool(codec.size)
        else:
            size, parts = descriptor_bytes(codec), [(0, _SPANNED)]
            parts += [(4 * len(axes), SPAN_BYTES)] if (axes := schema.ragged.get(name)) else []
        pointers = (0, 0, 0)
        if (own := written.get(name)) and own.size == size:
            pointers = own.addresses.ctypes.data, own.first, len(own.addresses)
        fill = schema.added[name].ctypes.data if name in schema.added else 0
        for column, (size, part) in zip(codec.columns(), parts, strict=False):
            records.append((schema.place(column), size, *pointers, fill, part))
    return np.array([*records, (0,) * 7], np.int64) if records else None


def _renamed_twin(old: str, twin: str, new: str, roles: Roles) -> str:
    """Within `next_obs` if `new` is still in `obs`; otherwise with `next_` at the same depth."""
    obs, next_obs = roles.names.get("obs", ""), roles.names.get("next_obs", "")
    if is_under(new, obs) and is_under(twin, next_obs):
        return next_obs + roles.part("obs", new)
    differ = [a != b for a, b in zip(old.split("/"), twin.split("/"), strict=False)]
    parts = new.split("/")
    at = min(differ.index(True), len(parts) - 1)
    return "/".join([*parts[:at], f"next_{parts[at]}", *parts[at + 1 :]])


class Reviser:
    """Works out one change of the fields. Each method gives the members of `Revised` to set."""

    def __init__(self, state: State, path: Path, is_written: Callable[[str], bool]) -> None:
        self._is_written = is_written
        self._stored, self._schema = Schema.parse(state.schema, path), schema_in(state, path)
        revised = state.contents.revised or Revised()
        self._fields, self._names = list(revised.fields), dict(revised.names)
        firsts = [*self._stored.codecs, *(form["name"] for form in self._fields)]
        self._first_names = {self._names.get(name, name): name for name in firsts}
        self._roles = dict(self._schema.options.roles)
        self._corrected = set(self._schema.corrected)
        self.moves: dict[str, str | None] = {}
        """What became of the field or group, and of its twin."""

    def add(self, name: str, form: Mapping[str, Any]) -> dict[str, Any]:
        """A part of `obs` comes with its part of a stored `next_obs`, which may be added again."""
        schema, tree = self._schema, self._schema.tree
        is_twin = name in schema.added_twins.values()
        if is_twin and {"name": self._first_names[name], **form} in self._fields:
            return self._changes(tree)
        names = [name]
        if schema.has_next_obs and is_under(name, schema.roles.names["obs"]):
            twin = successor_names(name, schema.roles)[0]
            names += [twin] * (twin not in schema.codecs)
        for own in names:
            self._check_free(own, schema.codecs)
            taken = {*self._first_names.values(), *self._names}  # The log may hold values of those.
            first = next(f for n in count() if (f := f"{own}#{n}" if n else own) not in taken)
            self._fields.append({"name": first, **form})
            self._names[first] = own
            tree = trees.with_node(tree, own, own, tree)
        if trees.without(tree, names) != schema.tree:
            raise SchemaError(
                f"{name!r} would be part of a tuple; give the tuple's parts names with "
                "rename_field, or use a name outside it"
            )
        return self._changes(tree)

    def rename(self, old: str, new: str) -> dict[str, Any]:
        roles, moves = self._schema.roles, {old: new}
        moves |= {twin: _renamed_twin(old, twin, new, roles) for twin in self._twins(old)}
        self.moves = dict(moves)
        others = [name for name in self._schema.codecs if self.now(name) == name]
        for name in moves.values():
            self._check_free(name, others)
            others.append(name)
        for role, name in roles.names.items():
            after = [self.now(own) or "" for own in roles[role]]
            if after and not any(is_under(own, name) for own in after):
                parts = [new for old, new in moves.items() if is_under(old, name)]
                self._roles[role] = parts[0] if parts else str(self.now(name))
        return self._changes(trees.moved(self._schema.tree, moves))

    def remove(self, name: str) -> dict[str, Any]:
        self.moves = dict.fromkeys([name, *self._twins(name)])
        gone = [own for own in self._schema.codecs if not self.now(own)]
        if self._schema.base.codecs.keys() <= set(gone):
            raise SchemaError(
                f"without {name!r}, none of the first row's fields would be left; to keep only "
                "added fields, copy the store with merge(buffer.steps(keys=...), path)"
            )
        for role in list(self._roles):
            if (fields := self._schema.roles[role]) and set(fields) <= set(gone):
                del self._roles[role]
        self._fields = [
            f for f in self._fields if self._names.get(f["name"], f["name"]) not in gone
        ]
        return self._changes(trees.without(self._schema.tree, gone))

    def correct(self, names: Collection[str]) -> dict[str, Any]:
        """Note that these fields of the first row are about to be written, with their twins."""
        self._corrected.update(names)
        return self._changes(self._schema.tree)

    def now(self, name: str) -> str | None:
        """What a field or a group is called after the change, or `None` if it is removed."""
        for old, new in self.moves.items():
            if is_under(name, old):
                return new and new + name.removeprefix(old)
        return name

    def _twins(self, name: str) -> list[str]:
        """The `next_` twins that the store has, of a field or a group which it must have."""
        roles = self._schema.roles
        if not roles.under(name):
            raise SchemaError(
                f"there is no field {name!r}; the fields are {list(self._schema.codecs)}"
            )
        is_obs, later = is_under(name, roles.names.get("obs", "")), roles.names.get("next_obs", "")
        twins = dict.fromkeys(successor_names(name, roles))
        return [own for own in twins if roles.under(own) and (is_obs or not is_under(own, later))]

    def _check_free(self, name: str, others: Collection[str]) -> None:
        if "" in (parts := name.split("/")) or len(parts) > trees.MAX_DEPTH:
            raise SchemaError(
                f"a field's name has 1 to {trees.MAX_DEPTH} parts with slashes between them, as "
                f"in 'obs/image'; got {name!r}"
            )
        for other in (*others, *RESERVED):
            if is_under(other, name):
                raise SchemaError(
                    f"the name {name!r} is taken, by {other!r}; use another, write to that, or "
                    "remove it with remove_field"
                )
            if is_under(name, other):
                raise SchemaError(
                    f"{name!r} would be nested in {other!r}, which is a field and not a group. "
                    f"Use a name such as {name.replace('/', '_')!r}, or first make it a group "
                    f"with rename_field({other!r}, {other + '/value'!r})"
                )

    def _changes(self, tree: Tree) -> dict[str, Any]:
        """Raises unless the stored rows can have these fields."""
        before = self._schema
        self._names |= {self._first_names[name]: self.now(name) for name in before.codecs}
        names = {first: name for first, name in self._names.items() if name != first}
        after = Roles(roles := self._roles_in(tree), trees.leaves(tree))
        for role in FLAGS:
            if gained := set(after[role]) - set(map(self.now, before.roles[role])):
                raise SchemaError(
                    f"field {min(gained)!r} would be an end flag, which only a first row can "
                    f"bring; give it another name, or {COPY}"
                )
        if both := set(after["obs"]) & set(after["next_obs"]):
            raise SchemaError(f"{min(both)!r} would be both obs and next_obs; use another name")
        self._check_twins(trees.leaves(tree), after)
        changed = {"names": names, "roles": roles, "tree": trees.to_plain(tree)}
        if corrected := sorted(filter(None, map(self.now, self._corrected))):
            changed["corrected"] = corrected
        schema = revised_schema(self._stored, self._fields, changed)
        is_kept = before.has_next_obs and schema.has_next_obs
        if schema.roles["next_obs"] and not (schema.base.roles["next_obs"] or is_kept):
            raise SchemaError(
                f"the store would have no next_obs but {schema.roles['next_obs']}, from add_field. "
                "Do without that: transitions then take it from the next row's obs"
            )
        return {"fields": tuple(self._fields), "schema": changed}

    def _roles_in(self, tree: Tree) -> dict[str, str]:
        """A new field takes a role by its first name, or as `reward`, as callers will read it."""
        roles, new = dict(self._roles), set(trees.leaves(tree)) - self._schema.codecs.keys()
        for role, name in [*self._stored.roles.names.items(), ("reward", "reward")]:
            if role in roles.keys() - {"obs", "next_obs"} and name in new - {*roles.values()}:
                roles[role] = name
        # But a role that was given may be meant to stay.
        held = self._stored.roles.names.get("reward", "reward")
        was_given = plain_name(held) not in ROLE_KEYS["reward"]
        moves = held == self._roles.get("reward") != roles.get("reward")
        if was_given and moves and any(is_under(name, held) for name in trees.leaves(tree)):
            raise SchemaError(
                f"the store's reward is {held!r}, and a field 'reward' would be taken for it. "
                f"Use another name; or, for the new field to take over, first rename {held!r}"
            )
        return {role: name for role, name in roles.items() if name != role}

    def _check_twins(self, names: list[str], roles: Roles) -> None:
        """Two fields can become twins if both were added, or if they lie alike in the chunks."""
        before = self._schema
        was = {self.now(name): name for name in before.codecs}
        codecs = {
            n: before.codecs[was[n]] if n in was else _codec(n, self._fields[-1]) for n in names
        }
        for pair in find_successors(codecs, roles).items():
            first, later = (was.get(name, name) for name in pair)
            stored = [name for name in (first, later) if name in before.base.codecs]
            is_alike = codecs[pair[0]].describe() == codecs[pair[1]].describe()
            if before.successors.get(first) != later and (
                not is_alike or len(stored) == 1 or any(map(self._is_written, stored))
            ):
                raise SchemaError(
                    f"{pair[1]!r} would be the twin of {pair[0]!r}, but they are not stored "
                    f"alike; use another name, or {COPY}"
                )
