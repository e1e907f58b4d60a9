"""Works out a schema from the first row: its fields, their codecs and their roles."""

import math
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from diskreplay.errors import SchemaError
from diskreplay.fields import tree as trees
from diskreplay.fields.arrays import INLINE_BYTES, FixedArray
from diskreplay.fields.codec import Codec
from diskreplay.fields.declarations import declaration
from diskreplay.fields.field import LOSSY, Field, is_bfloat16
from diskreplay.fields.lossy import Frames, Lossy, given_jpeg, jpeg_shape
from diskreplay.fields.numbers import as_array, is_tensor, listed
from diskreplay.fields.roles import FLAGS, ROLE_KEYS, STATE_ROLE_KEYS, Endings, Roles, plain_name
from diskreplay.fields.schema import Options, Schema, codec_for, find_sharing
from diskreplay.fields.tree import Tree, is_under
from diskreplay.storage.layout import TERMINATED

_KEY = re.compile(r"[^\0\ud800-\udfff]+")  # What HDF5 can have in a name.


def is_graph(value: object) -> bool:
    pyg = sys.modules.get("torch_geometric.data")  # Whoever has a graph has imported it.
    return pyg is not None and isinstance(value, pyg.Data | pyg.HeteroData)


def is_numbers(value: Any) -> bool:
    """Whether it is a tensor, or an array that holds neither objects nor text."""
    return is_tensor(value) or (isinstance(value, np.ndarray) and value.dtype.kind not in "OSUT")


def _is_python_number(value: Any) -> bool:
    if type(value) is list:
        return all(map(_is_python_number, value))
    return type(value) in (bool, int, float)


class _Inference:
    """Walks a first row, or the row at `position` of what `extend` was given."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.codecs: dict[str, Codec] = {}
        self.values: dict[str, Any] = {}
        self._absent: list[str] = []

    def walk(self, value: Any, name: str, position: int | None, depth: int = 0) -> Tree:
        declared = declaration(self.options, name) if name else Field()
        if depth > trees.MAX_DEPTH:
            raise SchemaError(f"field {name!r} is nested more than {trees.MAX_DEPTH} deep")
        is_json = isinstance(declared.dtype, str) and declared.dtype == "json"
        value = value if position is None else listed(value)
        void = value is None if position is None else trees.is_void(value)
        if void and not (is_json and name in self.options.declared):
            self._absent += [name] * (position is None)
            return None
        mapping = None if is_graph(value) else trees.as_mapping(value)
        if mapping is not None and not is_json:
            parts = [(self._key(key, name), part) for key, part in mapping.items()]
            nodes = {k: self.walk(v, trees.join(name, k), position, depth + 1) for k, v in parts}
            return {key: node for key, node in nodes.items() if node is not None}
        as_one = is_json or (declared.shape and name in self.options.declared)
        if isinstance(value, tuple) and not as_one:
            return tuple(
                self.walk(part, trees.join(name, index), position, depth + 1)
                for index, part in enumerate(value)
            )
        if position is not None and not is_json:
            return self.walk(self._pick(value, name, position, declared), name, None, depth)
        if name in self.codecs:
            raise SchemaError(f"two fields have the name {name!r}")
        self.codecs[name], self.values[name] = self._codec(name, value, declared), value
        return name

    def with_next_obs(self, tree: Tree) -> Tree:
        """A `next_obs` that is `None` at a terminal step is not left out: it is like `obs`."""
        roles = Roles(self.options.roles, [*self.codecs, *self._absent])
        later = roles.names.get("next_obs")
        if later not in self._absent:
            return tree
        roles = Roles(self.options.roles, list(self.codecs))
        flags = Endings(roles, self.codecs).row_flags(lambda n: as_array(self.values[n], n), 1)
        if not roles["obs"] or not flags[0] & TERMINATED:
            return tree
        for name in roles["obs"]:
            self.walk(self.values[name], later + roles.part("obs", name), None)
        return trees.with_twin(tree, roles.names["obs"], later)

    def match_next_obs(self) -> None:
        """Give `obs` and `next_obs` one form. As unrelated fields they would show no reset."""
        roles = Roles(self.options.roles, list(self.codecs))
        for name in roles["obs"]:
            later = roles.names.get("next_obs", "") + roles.part("obs", name)
            if later not in self.codecs or self.codecs[name].form() == self.codecs[later].form():
                continue
            one, two = self.codecs[name].field, self.codecs[later].field
            declared = {own: declaration(self.options, own) for own in (name, later)}
            is_free = all(field.dtype is None for field in declared.values())
            if (
                is_free
                and one.shape == two.shape
                and (dtype := _shared_dtype(one.dtype, two.dtype))
            ):
                for own, field in declared.items():
                    self.codecs[own] = self._codec(
                        own, self.values[own], replace(field, dtype=dtype)
                    )
            elif not all(any(is_under(own, p) for p in self.options.declared) for own in declared):
                raise SchemaError(
                    f"{name!r} is {one.brief()} but {later!r} is {two.brief()}: they differ "
                    "in form, so no reset could be told from them. Give them alike; or, to store "
                    "them as unrelated fields, declare both: "
                    f"fields={{{name!r}: Field(), {later!r}: Field()}}"
                )

    def _key(self, key: Any, name: str) -> trees.Key:
        if isinstance(key, int | np.integer) and not isinstance(key, bool):
            return int(key)
        if not (isinstance(key, str) and _KEY.fullmatch(key)):
            raise SchemaError(
                f"the keys of {name or 'a row'!r} must be strings or integers, got {key!r}"
            )
        return str.__str__(key)

    def _pick(self, values: Any, name: str, position: int, declared: Field) -> Any:
        """One row's value. From a list of numbers, it gets the dtype that all of them need."""
        dataset = getattr(sys.modules.get("torch_geometric.data"), "Dataset", ())
        if isinstance(values, (Frames, dataset)):
            return values[position]
        if is_graph(values):
            from diskreplay.fields.graphs import taking

            return taking.listed(values, name)[position]
        if isinstance(values, list) and not _is_python_number(values[position : position + 1]):
            return values[position]
        if isinstance(values, list):  # Whether a row may be None is checked when it is encoded.
            values = [values[position] if value is None else value for value in values]
        if isinstance(values, list) and declared.shape and None in declared.shape:
            return next((v for v in values[position:] if np.size(v)), values[position])
        if isinstance(values, np.ndarray) and values.ndim and values.dtype.kind in "OSUT":
            return values[position]
        array = as_array(values, name) if is_tensor(values) or np.iterable(values) else None
        if array is None or not array.ndim or len(array) <= position:
            raise SchemaError(
                f"extend takes one value per row for field {name!r}, got {values!r:.60}; "
                "to store one row, use add(). A tuple holds the parts of a field, so give rows "
                "from zip(*steps) as a list"
            )
        return array[position].tolist() if _is_python_number(values) else array[position]

    def _codec(self, name: str, value: Any, declared: Field) -> Codec:
        kind = declared.dtype if isinstance(declared.dtype, str) else None
        inferred = declared.dtype is None
        if declared.compress in LOSSY:
            return _lossy(name, value, declared)
        if kind == "graph" or (inferred and is_graph(value)):
            from diskreplay.fields.graphs.codec import Graph

            return Graph.infer(name, value, bool(declared.compress))
        if kind or (inferred and isinstance(value, str)):
            return codec_for(name, Field(kind or "str", None, declared.compress), heap=True)
        array = as_array(value, name)
        roles = Roles(self.options.roles, [name])
        dtype = np.float32 if roles["reward"] and _is_python_number(value) else array.dtype
        shape = array.shape if declared.shape is None else declared.shape
        # The writer and the gather read these from the record.
        inline = any(roles[role] for role in ("reward", *FLAGS))
        compress = declared.compress and (None in shape or not inline)
        form = Field(dtype if inferred else declared.dtype, shape, compress)
        size = form.dtype.itemsize * math.prod(axis or 0 for axis in shape)
        return codec_for(name, form, heap=size > INLINE_BYTES and not inline)


def _shared_dtype(one: Any, two: Any) -> str | None:
    """For an `obs` and a `next_obs` of numbers. One float may be the other, rounded."""
    if isinstance(one, str) or isinstance(two, str):
        return None
    if all(dtype.kind == "f" or is_bfloat16(dtype) for dtype in (one, two)):
        return str(min(one, two, key=lambda dtype: dtype.itemsize))
    return str(np.promote_types(*(np.float32 if is_bfloat16(own) else own for own in (one, two))))


def _lossy(name: str, value: Any, declared: Field) -> Lossy:
    """Raises `SchemaError` unless the value is an image."""
    if (data := given_jpeg(value)) is not None:
        shape = jpeg_shape(name, data)
        found = Field(np.uint8, shape[:2] if shape[2] == 1 else shape)
    elif isinstance(declared.dtype, str) or isinstance(value, str) or is_graph(value):
        found = Field("graph" if is_graph(value) else "str")
    else:
        array = as_array(value, name)
        found = Field(array.dtype, array.shape)
    dtype = found.dtype if declared.dtype is None else declared.dtype
    return Lossy(name, replace(declared, dtype=dtype, shape=declared.shape or found.shape))


def _stored_alike(first: Codec, later: Codec, inline: bool) -> Iterator[Codec]:
    """Only values that are stored alike can be compared, and so stored once."""
    like = first.field if first.field.compress else later.field
    if later.field.compress and later.field != later.field.stored_like(like):
        raise SchemaError(
            f"{first.name!r} and {later.name!r} share their values, so they are compressed alike; "
            f"declare only {first.name!r}"
        )
    for codec in (first, later):
        codec.field = codec.field.stored_like(Field() if inline else like)
        yield (
            codec if codec.kind == "graph" else codec_for(codec.name, codec.field, heap=not inline)
        )


def infer(options: Options, row: Any, position: int | None = None) -> Schema:
    """The schema that a first row fixes. With `position`, `row` holds many, as for `extend`."""
    inference = _Inference(options)
    tree = inference.with_next_obs(inference.walk(row, "", position))
    inference.match_next_obs()
    codecs = {name: inference.codecs[name] for name in trees.leaves(tree)}
    if not isinstance(tree, dict) or not codecs:
        raise SchemaError("a row needs at least one field, by name")
    roles = Roles(options.roles, list(codecs))
    named = [name for role, name in options.roles.items() if role != "next_obs"]
    for name in [*options.declared, *named]:
        if not roles.under(name):
            raise SchemaError(f"field {name!r} was declared, but the first row has {list(codecs)}")
    inline = {name for role in ("reward", *FLAGS) for name in roles[role]}
    for pair in find_sharing(codecs, roles).items():
        alike = _stored_alike(codecs[pair[0]], codecs[pair[1]], not inline.isdisjoint(pair))
        codecs.update(zip(pair, alike, strict=True))
    return Schema(options, tree, codecs)


def with_usual_roles(options: Options, row: Any, position: int | None = None) -> Options:
    """The options, with each role that a first row has under another of its usual names.

    The arguments are those of `infer`.
    """
    if position is not None and isinstance(row, list):
        row, position = row[position], None
    if (fields := trees.as_mapping(row)) is None:
        return options
    taken = {name.split("/")[0] for name in options.roles.values()}
    keys = {k: plain_name(k) for k, _ in fields.items() if isinstance(k, str) and k not in taken}

    def named(usual: tuple[str, ...]) -> list[str]:
        return [key for key, plain in keys.items() if plain in usual]

    # Beside a camera, a `state` is only part of the observation. With its twin it is all of it.
    has_obs = "obs" in options.roles or named(ROLE_KEYS["obs"])
    has_states = named(STATE_ROLE_KEYS["obs"]) and named(STATE_ROLE_KEYS["next_obs"])
    roles = dict(options.roles)
    for role, usual in (STATE_ROLE_KEYS if has_states and not has_obs else ROLE_KEYS).items():
        if role in roles or any(key.split("/")[0] == role for key in keys):
            continue
        if role == "done" and all(flag in roles or flag in keys for flag in FLAGS[:2]):
            continue  # Those two say it all, and a `dones` beside them may mean success.
        found = [key for key in named(usual) if _fits(role, options, fields[key], key, position)]
        if len(found) == 1:
            roles[role] = found[0]
        elif found and role in FLAGS:  # With no role, episodes would run into each other.
            raise SchemaError(
                f"each of {found} could be the end flag {role!r}; make the store with "
                f"roles={{{role!r}: {found[0]!r}}}, or rename the others"
            )
    if type(later := fields.get("next")) is not dict or any(f in options.roles for f in FLAGS):
        return replace(options, roles=roles)
    # In TorchRL's layout the row's own flags are never set. In another, these are the next row's.
    if twice := [flag for flag in FLAGS if flag in keys and flag in later]:
        own, under = ({flag: prefix + flag for flag in twice} for prefix in ("", "next/"))
        raise SchemaError(
            f"the row has {twice} both at its root and under 'next'; make the store with "
            f"roles={under} if it is TorchRL's, or else with roles={own}"
        )
    if not any(flag in roles or flag in keys for flag in FLAGS):
        for role in ("reward", *FLAGS):
            is_free = role not in roles and role not in keys
            if is_free and _fits(role, options, later.get(role), f"next/{role}", position):
                roles[role] = f"next/{role}"
        obs, has_ends = roles.get("obs", "obs"), any(flag in roles for flag in FLAGS)
        if has_ends and obs in keys and obs in later and not named(ROLE_KEYS["next_obs"]):
            roles.setdefault("next_obs", f"next/{obs}")
    return replace(options, roles=roles)


def _fits(role: str, options: Options, value: Any, key: str, position: int | None) -> bool:
    """A `timeout` of 30.0 is no end flag, and a `reward` that is text is no reward."""
    if role == "next_obs":  # It may be None, and what is declared for `obs` covers it.
        return True
    inference = _Inference(options)
    inference.walk(value, key, position)
    if role in ("obs", "action") or not inference.codecs:
        return bool(inference.codecs)
    if not all(type(codec) is FixedArray and codec.size for codec in inference.codecs.values()):
        return False
    found = (as_array(own, name) for name, own in inference.values.items())
    # A NaN is a flag that is missing, which the store then refuses.
    return role == "reward" or all(np.all((v == 0) | (v == 1) | (v != v)) for v in found)
