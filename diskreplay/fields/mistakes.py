"""Notices common mistakes in recording: calls that fit the fields, but would store wrong data."""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from inspect import currentframe
from itertools import takewhile
from traceback import walk_stack
from typing import Any, NamedTuple

import numpy as np

from diskreplay.common.types import Array
from diskreplay.errors import SchemaError
from diskreplay.fields import tree as trees
from diskreplay.fields.arrays import FixedArray
from diskreplay.fields.codec import Codec
from diskreplay.fields.numbers import as_array, is_tensor
from diskreplay.fields.roles import FLAGS
from diskreplay.fields.schema import Schema
from diskreplay.storage.layout import ENDED, TERMINATED, Staging

_RESETS_BEFORE_WARNING = 8
_ENDINGS = bytes([ENDED, ENDED | TERMINATED])
_ENDS_LOOKED_AT = 8
_AUTORESET = (
    "a row looks like a vector env's autoreset, not a step: it starts at the final observation of "
    "an episode that had ended, and has no reward. Leave such rows out with "
    "where=~(terminated | truncated) of the step before"
)


def refuse_rollout(schema: Schema, rows: Any, axes: int) -> None:
    """Refuse a TorchRL rollout that would be stored with the wrong rows or episodes.

    `axes` is 0 for `add` and 1 for `extend`.
    """
    if isinstance(rows, list) and rows:
        rows, axes = rows[0], 0
    tensordict = sys.modules.get("tensordict")  # Whoever has one has imported it.
    later = rows.get("next") if tensordict and isinstance(rows, Mapping) else None
    if not isinstance(later, getattr(tensordict, "TensorDictBase", ())):
        return
    if not any(f"next/{flag}" in schema.codecs for flag in FLAGS):
        return
    flags = schema.endings.codecs
    if not flags or not all(name.startswith("next/") for name in flags):
        fault = "its episodes end by the flags under 'next'"
    elif later.ndim > axes:  # type: ignore[union-attr]
        fault = f"its steps lie along the axes {list(later.shape)}"  # type: ignore[union-attr]
    else:
        return
    raise SchemaError(
        f"this TensorDict is a TorchRL rollout, and {fault}; store it with "
        "diskreplay.torchrl.DiskReplayBuffer, which keeps its episodes and streams"
    )


def refuse_zipped(schema: Schema, rows: Any, count: int) -> None:
    """For a first `extend`: tuples of like parts may be rows, which would be stored transposed."""
    tuples = dict(_tuples(schema.tree, rows, ""))
    in_tuples = sum(len(trees.leaves(parts)) for parts in tuples.values())
    all_zipped = in_tuples == len(schema.codecs) and len(set(map(len, tuples.values()))) == 1
    for name, parts in tuples.items():
        shapes = {tuple(schema.codecs[n].field.shape for n in trees.leaves(p)) for p in parts}
        if len(shapes) == 1 and (len(parts) == count or all_zipped) and not _declared(schema, name):
            raise SchemaError(
                f"{name!r} is a tuple, which may hold rows or the parts of one field. Give rows "
                f"from zip(*steps) as a list; for parts, make the store with "
                f"fields={{{name!r}: Field()}}"
            )


def _tuples(tree: trees.Tree, value: Any, name: str) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """The outermost tuples of the tree that were given as such, and not inside a list of rows."""
    if isinstance(tree, tuple) and isinstance(value, tuple) and tree:
        yield name, tree
    elif isinstance(tree, dict) and isinstance(fields := trees.as_mapping(value), Mapping):
        for key, child in tree.items():
            yield from _tuples(child, fields[key], trees.join(name, key))


def _declared(schema: Schema, name: str) -> bool:
    """Whether anything is declared of a field, a part or a group of it, or its twin."""
    fields = set(schema.roles.under(name))
    fields |= {first for first, later in schema.sharing.items() if later in fields}
    return any(trees.is_under(n, prefix) for n in fields for prefix in schema.options.declared)


def refuse_padded(schema: Schema, columns: Mapping[str, Any]) -> None:
    for name in schema.ragged:
        if is_tensor(given := columns[name]) or (type(given) is np.ndarray and given.dtype != "O"):
            refuse_padding(schema.codecs[name], as_array(given, name))


def refuse_padding(codec: Codec, values: Array) -> None:
    """One array for the rows of a ragged field may be a padded batch, without `lengths`."""
    axes = [axis for axis, size in enumerate(codec.field.shape or (), 1) if size is None]
    fits = values.size and len(values) > 1 and values.ndim > axes[-1]
    lasts = (values.take(-1, axis) for axis in axes if fits)
    if any(not last.reshape(len(values), -1).any(axis=1).all() for last in lasts):
        raise SchemaError(
            f"field {codec.name!r} is ragged, and some of these rows end in zeros, which may be "
            "padding. Give a list with each row's own array; or give extend the batch itself, as "
            "in extend(batch | {...}), which knows their lengths"
        )


def refuse_padded_like(name: str, shape: Any, widths: Any, lengths: Mapping[str, Any]) -> None:
    """What a function makes of a padded batch is as wide as that, though its padding is not 0.

    `shape` is the field's, `widths` that of each row as given, and `lengths` are the rows' own.
    """
    ragged = [width for size, width in zip(shape, widths, strict=False) if size is None]
    for other, own in lengths.items() if ragged else ():
        sizes = np.atleast_1d(as_array(own, other))
        if np.isin(np.where(sizes.min(0) < sizes.max(0), sizes.max(0), -1), ragged).any():
            raise SchemaError(
                f"field {name!r} is ragged, and this array is as wide as these rows' longest "
                f"{other!r}, so it may be padded; give a list with each row's own array"
            )


class UnflaggedResets:
    """Warns once, when several episodes have been ended by their observations alone."""

    def __init__(self) -> None:
        self._left = _RESETS_BEFORE_WARNING

    def ignore(self) -> None:
        self._left = 0

    def count(self) -> bool:
        """Call before a row that shows a reset is stored. Returns whether to go on counting."""
        self._left -= 1
        if not self._left:
            _warn(
                f"{_RESETS_BEFORE_WARNING} times, a row's obs was not the next_obs of the row "
                "before, which had no end flag; each was taken as a reset. If the rows come from "
                "several environments, give each a stream=; if they are in no order, or this is "
                "meant, make the store with detect_resets=False"
            )
        return self._left > 0


def _warn(message: str) -> None:
    """Warn at the line of the user's code that called the package."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(currentframe()))
    own = takewhile(lambda module: module.startswith("diskreplay."), modules)
    warnings.warn(message, stacklevel=1 + len(list(own)))


class _End(NamedTuple):
    """A row that ended its episode."""

    stream: int
    flags: int
    next_obs: list[Any]
    row: int
    """Its place in the call, or -1 if it is of the call before."""


class Autoresets:
    """Refuses the row that a vector env spends on a reset, which is no transition.

    Such an env has one after every end. So checking stops for terminations, or for truncations,
    once a real step has followed one. An end at the very first `obs` shows nothing, since an env
    with a fixed start would also begin its next episode there.
    """

    def __init__(self) -> None:
        self._cleared = b"\0"
        """The header flags that need no more checking, as bytes."""
        self._ends: list[_End] = []
        self._start: list[Any] | None = None

    def check(
        self,
        schema: Schema,
        columns: Callable[[], Mapping[str, Any]],
        staging: Staging,
        where: Array | None,
    ) -> None:
        """Call before the staged rows are stored. `columns` gives their values by flat name.

        It only warns if the caller has chosen them with `where`: they may be steps, as when a lost
        life ends an episode.
        """
        flags = staging.header["flags"]
        # As bytes first, since this comes at every step and NumPy is slow to start.
        if not (
            self._ends or self._start is None or flags.tobytes().translate(None, self._cleared)
        ):
            return
        call, streams = _Call(schema, columns(), staging, where), staging.header["stream"]
        if self._start is None:
            self._start = call.values(call.obs, 0)
        ends = self._ends + [
            _End(int(streams[row]), ending, final, row)
            for ending in _ENDINGS.translate(None, self._cleared)
            for row in np.flatnonzero(flags == ending)[:_ENDS_LOOKED_AT].tolist()
            if not _same(final := call.values(call.next_obs, row), self._start) or not final
        ]
        suspected, cleared, waiting = list[_End](), set[int](), []
        for end in ends:
            later = np.flatnonzero(streams[end.row + 1 :] == end.stream) + end.row + 1
            if len(later) and call.is_autoreset(later[0], end):
                suspected.append(end)
            elif len(later) or end.row < 0:
                cleared.add(end.flags)
            else:
                waiting.append(end._replace(row=-1))
        suspected = [end for end in suspected if end.flags not in cleared]
        if where is None and suspected:
            raise SchemaError(f"{_AUTORESET}. If they are steps, pass where= a mask of all rows")
        self._cleared += bytes(cleared | {end.flags for end in suspected})
        self._ends = [end for end in waiting if end.flags not in self._cleared]
        if suspected:
            _warn(_AUTORESET)


class _Call:
    """The observations that a call was given, and its rewards, by their staged row."""

    def __init__(
        self, schema: Schema, columns: Mapping[str, Any], staging: Staging, where: Array | None
    ) -> None:
        self._schema, self._columns, self._staging = schema, columns, staging
        self._places = np.arange(staging.count) if where is None else np.flatnonzero(where)
        watched = schema.roles["obs"] if schema.options.detect_resets else []
        self.obs = [
            name
            for name in watched
            if name in schema.successors and schema.codecs[name].kind not in ("graph", "json")
        ]
        self.next_obs = [schema.successors[name] for name in self.obs]

    def values(self, names: list[str], row: int) -> list[Any]:
        """Copies, since an env may use its arrays again."""
        values = []
        for name in names:
            value = column = self._columns[name]
            if column is not None:
                rows = (
                    column if isinstance(column, list) else self._schema.codecs[name].rows(column)
                )
                value = rows[self._places[row]]
            is_plain = value is None or isinstance(value, bytes | str)
            values.append(value if is_plain else as_array(value, name).copy())
        return values

    def rewarded(self, row: int) -> bool:
        rewards = [self._schema.codecs[name] for name in self._schema.rewards]
        inline = [codec for codec in rewards if isinstance(codec, FixedArray) and not codec.heap]
        return any(np.any(codec.inline(self._staging)[row]) for codec in inline)

    def is_autoreset(self, row: int, end: _End) -> bool:
        return (
            not (self._staging.header["flags"][row] & ENDED or self.rewarded(row))
            and _same(self.values(self.obs, row), end.next_obs)
            # A reset gives a new observation.
            and not _same(self.values(self.next_obs, row), end.next_obs)
        )


def _same(one: list[Any], other: list[Any]) -> bool:
    return all(map(np.array_equal, one, other))
