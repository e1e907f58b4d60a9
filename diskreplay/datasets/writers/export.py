"""`Export`: a store as the writers see it, as flat arrays named by role, with both end flags."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.common.advice import option
from diskreplay.common.types import Array
from diskreplay.datasets.columns import TEXT, Slab, nest, top
from diskreplay.datasets.segments import END_FLAGS
from diskreplay.errors import DatasetError
from diskreplay.fields.arrays import RaggedArray
from diskreplay.fields.field import Field, is_bfloat16
from diskreplay.fields.graphs.codec import Graph
from diskreplay.fields.roles import FLAGS, ROLES
from diskreplay.fields.tree import flatten, is_under, parts_of
from diskreplay.store import TERMINATED
from diskreplay.store.attrs import frame_rate
from diskreplay.store.source import Piece, Source

_DESCRIBED = ("minari", "lerobot", "robomimic", "libero")

Slabs = Iterator[tuple[int, Slab]]
"""Consecutive rows, each slab with the number of rows before it."""


class Export:
    """The rows to export. The last row of every episode is terminated or truncated.

    For Parquet, a slab has an object for each ragged array, or packed graph.
    """

    def __init__(
        self, source: Source, target: Path, format: str, skip: Any, derives: bool, fps: float | None
    ) -> None:
        self.target = target
        """Where the writer's draft will be moved to."""
        self.fps = frame_rate(source.attrs) if fps is None else fps
        self.notes: dict[str, None] = {}
        self.advance: Callable[[int], None] = lambda rows: None
        """Called with the number of rows after each slab is written."""
        self._source, self._schema = source, source.schema
        self._stored = self._schema.fields()
        if not source.rows:
            raise DatasetError("the store is empty, or the view leaves no row")
        if self._schema.endings.count > 1:
            raise DatasetError("its end flags are per agent, and these formats hold one per step")
        self._flags = list(self._schema.endings.codecs)
        self._skip, self.format = [skip] if isinstance(skip, str) else skip, format
        self._names = self._choose_names()
        self.codecs = {new: self._schema.codecs[name] for name, new in self._names.items()}
        """Those of the fields that are exported, by their names here, but for the end flags."""
        self._derives = derives and not self.has("next_obs")
        self._lengths = source.episodes.lengths
        if self._derives:
            if not self.has("obs"):
                raise DatasetError(f"{option('derive_next_obs')} needs 'obs', and no field is that")
            self.codecs |= {f"next_{n}": c for n, c in self.codecs.items() if top(n) == "obs"}
            # An episode that did not terminate gives up its last step, for a final observation.
            self._lengths = self._lengths - (gives := source.episodes.endings != "terminated")
            self.note(
                f"next_obs was derived: {(~gives).sum()} terminated episodes repeat their last "
                f"observation, and {gives.sum()} steps with no next one were left out"
            )
        self.fields = {name: codec.field for name, codec in self.codecs.items()}
        self.lengths = self._lengths[self._lengths > 0]
        """Those of the episodes that are exported, in order."""
        self.rows = int(self.lengths.sum())
        if not self.rows:
            raise DatasetError("no step of the store has a next observation")

    def note(self, text: str) -> None:
        """Tell the user, once, of something changed or assumed."""
        self.notes[text] = None

    def apart(self, key: str, taken: Collection[str]) -> str:
        """A key, with `raw_` before it if the format gives that name another meaning."""
        if top(key) not in taken:
            return key
        self.note(f"{top(key)!r} is written as 'raw_{top(key)}', since that name is taken")
        return f"raw_{key}"

    def has(self, role: str) -> bool:
        """Whether a field that is exported has this role."""
        return role in map(top, self.codecs)

    def require(self, *roles: str) -> None:
        """Raise unless there is a field for each role. Rewards that are absent become zeros."""
        for role in roles:
            if role == "reward" and not self.has(role):
                self.note(f"{self.format} needs rewards and the store has none, so they are all 0")
                self.fields["reward"] = Field("float32", ())
            elif not self.has(role):
                raise DatasetError(
                    f"{self.format} needs {role!r}, and no field of {list(self._names)} has that "
                    "role; export as 'npz' or 'parquet', which take any fields"
                )

    @property
    def dimension_names(self) -> dict[str, Any]:
        """The names of dimensions in `attrs`, for the fields that they still fit."""
        known = self._source.attrs.get("names")
        names = {}
        for name, new in self._names.items():
            given = known.get(name) if isinstance(known, dict) else None
            shape = self._stored[name].shape or (1,)
            if isinstance(given, list) and len(given) == (len(shape) if shape[1:] else shape[0]):
                names[new] = given
        return names

    def labels(self) -> dict[str, Any]:
        """Each label's values for the exported episodes, masked where an episode lacks the label.

        If any episode is incomplete or has no end flag, `complete` and `ending` are among them.
        """
        episodes, kept = self._source.episodes, self._lengths > 0
        labels = self._source.labels(episodes.addresses[kept])
        labels = {name: values for name, values in labels.items() if not self._skips(name)}
        for name, values in labels.items():
            _check_text(name, [name, *values.data.tolist()] if values.dtype.kind == "U" else [name])
        if not (episodes.complete & np.isin(episodes.endings, END_FLAGS))[kept].all():
            labels |= {"complete": episodes.complete[kept], "ending": episodes.endings[kept]}
        return {name: np.ma.array(own, mask=False) for name, own in labels.items()}

    def unset(self) -> dict[str, list[int]]:
        """The episodes that lack each bool label, for a format that can only write `False`."""
        masks = {name: own.mask for name, own in self.labels().items() if own.dtype == bool}
        return {name: np.flatnonzero(mask).tolist() for name, mask in masks.items() if mask.any()}

    def description(
        self, fields: dict[str, str] | None = None, labels: dict[str, str] | None = None
    ) -> dict[str, Any]:
        """What a file needs to import back equal, given each field's and label's name by key."""
        return {"fields": fields, "labels": labels, "fps": self.fps, "names": self.dimension_names}

    def origin(self) -> dict[str, Any]:
        """The store's `attrs`, with the metadata of the dataset that it was imported from."""
        attrs = dict(self._source.attrs)
        source = attrs.get("source")
        if isinstance(source, dict) and source.get("format") in _DESCRIBED:
            withdrawn = {key: None for key in attrs if key.endswith("_space") and not attrs[key]}
            return attrs | dict(source.get("metadata", {})) | withdrawn
        return attrs

    def slabs(self, positions: slice | list[int] = slice(None)) -> Slabs:
        """The rows of the source's episodes at these positions, episode after episode."""
        slabs = map(self._arrays, self._source.by_episode(positions, [*self._names, *self._flags]))
        start = 0
        for slab in _with_next_obs(slabs) if self._derives else slabs:
            count = len(slab["terminated"])
            yield start, slab
            self.advance(count)
            start += count

    def episodes(self, all_labels: bool) -> Iterator[tuple[int, dict[str, Any], Slabs]]:
        """Each episode's length, labels and rows. Without `all_labels`, only those it was given."""
        labels = {name: v.data if all_labels else v for name, v in self.labels().items()}
        for number, position in enumerate(np.flatnonzero(self._lengths).tolist()):
            own = {n: v[number].item() for n, v in labels.items() if v[number] is not np.ma.masked}
            yield int(self.lengths[number]), own, self.slabs([position])

    def values(self, name: str) -> Iterator[Array]:
        """One field's values for each episode in turn, reading no other field."""
        stored = next(old for old, new in self._names.items() if new == name)
        for position in np.flatnonzero(self._lengths).tolist():
            pieces = self._source.by_episode([position], [stored])
            values = np.concatenate([self._array(stored, piece.rows[stored]) for piece in pieces])
            yield values[: self._lengths[position]]

    def _skips(self, name: str) -> bool:
        firsts = [first for first, twin in self._schema.successors.items() if twin == name]
        return any(is_under(own, key) for own in (name, *firsts) for key in self._skip)

    def _choose_names(self) -> dict[str, str]:
        """Each exported field's name here, by its name in the store."""
        known = [*self._stored, *self._source.labels(np.empty(0, np.int64))]
        for key in self._skip:
            if not any(is_under(name, key) for name in known):
                raise DatasetError(f"{option('skip')} names {key!r}, but the fields are {known}")
        names = {}
        for path, name in flatten(self._schema.tree, split=_parts_in_a_file).items():
            if name and name not in self._flags and not self._skips(name):
                self._check(name, self._stored[name])
                names[name] = self._usual_name(name, path)
        return names

    def _usual_name(self, name: str, path: str) -> str:
        for role, prefix in self._schema.roles.names.items():
            if role not in FLAGS and is_under(name, prefix):
                return "/".join([role, *path.split("/")[prefix.count("/") + 1 :]])
        return self.apart(path, ROLES)

    def _check(self, name: str, field: Field) -> None:
        kind = str(field.dtype)
        if (kind == "graph" or None in (field.shape or ())) and self.format != "parquet":
            values = "graphs" if kind == "graph" else "ragged arrays"
            raise unwritable(name, f"holds {values}, which only the format 'parquet' can hold")
        if not {"", ".", ".."}.isdisjoint(name.split("/")):
            raise unwritable(name, "has a name that these formats cannot hold")
        if kind in ("json", "bfloat16") and None not in (field.shape or ()):
            self.note(f"{name!r} is written as {'JSON text' if kind == 'json' else 'float32'}")

    def _arrays(self, piece: Piece) -> Slab:
        values, count = piece.rows, len(piece.lasts)
        arrays = {new: self._array(name, values[name]) for name, new in self._names.items()}
        if "reward" in self.fields and "reward" not in arrays:
            arrays["reward"] = np.zeros(count, np.float32)
        if "reward" in arrays and arrays["reward"].size == count:
            arrays["reward"] = arrays["reward"].reshape(count)
        ended, terminated = map(np.ravel, self._schema.endings.per_agent(values.__getitem__, count))
        if piece.ends is not None:  # A flag may have been removed, or left out by `keys`.
            ended, terminated = piece.ends != 0, piece.ends & TERMINATED != 0
        truncated = piece.lasts & ~terminated
        for name in self._schema.roles["truncated"]:
            truncated |= values[name].reshape(count) != 0
        if (piece.lasts & ~ended).any():
            self.note("episodes that are open, or ended with no flag, are marked truncated")
        return arrays | {"terminated": terminated, "truncated": truncated}

    def _array(self, name: str, values: Any) -> Array:
        dtype, codec = self._stored[name].dtype, self._schema.codecs[name]
        if isinstance(codec, Graph):
            return np.fromiter(map(codec.packer.pack, codec.rows(values)), object)
        if isinstance(codec, RaggedArray):
            return np.fromiter((np.array(row, dtype) for row in values), object)
        if not isinstance(dtype, str):
            return np.asarray(values, np.float32 if is_bfloat16(dtype) else dtype)
        texts = list(map(json.dumps, values)) if dtype == "json" else values
        _check_text(name, texts)
        return np.array(texts, dtype=TEXT)


def unwritable(name: str, problem: str) -> DatasetError:
    """The error for a field or label that the format cannot hold."""
    return DatasetError(f"{name!r} {problem}; to export the rest, pass {option('skip', [name])}")


def _check_text(name: str, texts: Iterable[str]) -> None:
    joined = "".join(texts)
    if "\0" in joined or joined.encode(errors="replace").decode() != joined:
        raise unwritable(name, "holds a NUL or a lone surrogate, which these formats cannot")


def _parts_in_a_file(name: str, value: Any) -> Any:
    """A tuple's items are `_index_0`, `_index_1`, ... as in Minari, so they come back a tuple."""
    if isinstance(value, tuple):
        return {f"_index_{index}": item for index, item in enumerate(value)}
    return parts_of(name, value)


def with_top(tops: Mapping[str, str], name: str) -> str:
    """A nested name with its first part replaced, if `tops` has another for it."""
    return tops.get(top(name), top(name)) + name.removeprefix(top(name))


def by_key(names: Iterable[str], key_of: Callable[[str], str]) -> dict[str, str]:
    """Each name by its key in the file. Raises if two keys collide."""
    found: dict[str, str] = {}
    for name in names:
        if found.setdefault(key := key_of(name), name) != name:
            raise DatasetError(
                f"two fields would be written as {key!r}; leave one out with {option('skip')}"
            )
    nest(found)  # Raises if a key would be both an array and a group.
    return found


def _with_next_obs(slabs: Iterator[Slab]) -> Iterator[Slab]:
    """Give each row the `obs` after it. A slab's last row waits for the next slab if it must."""
    waiting: Slab = {}
    for slab in slabs:
        rows = {name: np.concatenate([waiting.get(name, v[:0]), v]) for name, v in slab.items()}
        terminated = rows["terminated"]
        unfinished = rows["truncated"] & ~terminated
        is_open = not (terminated[-1] or unfinished[-1])
        waiting = {name: values[-1:] for name, values in rows.items()} if is_open else {}
        kept = np.flatnonzero(~unfinished[: len(terminated) - is_open])
        following = np.where(terminated[kept], kept, kept + 1)
        derived = {name: values[kept] for name, values in rows.items()}
        derived["truncated"] |= unfinished[following]
        derived |= {f"next_{name}": v[following] for name, v in rows.items() if top(name) == "obs"}
        if len(kept):
            yield derived
