"""Warns, once each, of rows that suggest a fault in how they are being recorded."""

import warnings

import numpy as np

from diskreplay.fields import tree as trees
from diskreplay.fields.arrays import FixedArray
from diskreplay.fields.schema import Schema
from diskreplay.storage.layout import ENDED, RESUMED, Staging

_RESETS_BEFORE_WARNING = 8
_UNSUSPECTED = bytes(flags for flags in range(256) if flags & (RESUMED | ENDED) != RESUMED)


class ResetWarnings:
    def __init__(self) -> None:
        self._resets = 0
        self._warned_of_autoreset = self._silent = False

    def silence(self) -> None:
        """For callers that know a step from a reset."""
        self._resets, self._warned_of_autoreset = _RESETS_BEFORE_WARNING, True
        self._silent = True

    def look_for_zip(self, schema: Schema, rows: int) -> None:
        """For the first `extend`: tuples of like parts may be rows, which would be transposed."""
        fields = [child for _, child in trees.children(schema.tree)]
        sizes = {len(field) if isinstance(field, tuple) else 0 for field in fields}
        for key, field in trees.children(schema.tree):
            if self._silent or not isinstance(field, tuple) or len(field) < 2:
                continue
            forms = [[schema.codecs[n].form() for n in trees.leaves(part)] for part in field]
            names = {str(key), str(key).removeprefix("next_")}
            declared = any(p.split("/")[0] in names for p in schema.options.declared)
            alike = all(form == forms[0] for form in forms)
            if alike and not declared and (len(field) == rows or len(sizes) == 1):
                warnings.warn(
                    f"{key!r} is a tuple, so it is stored as the fields '{key}/0' to "
                    f"'{key}/{len(field) - 1}'. If it holds rows, as from zip(*steps), give it "
                    f"as a list, to a new store; if not, declare fields={{{key!r}: Field()}}",
                    stacklevel=4,
                )
                return

    def count_unflagged(self, resets: int) -> None:
        before = self._resets
        self._resets += resets
        if before < _RESETS_BEFORE_WARNING <= self._resets:
            warnings.warn(
                f"{self._resets} times, a row's obs was not the next_obs of the row before, which "
                "had no end flag; each was taken as a reset. If the rows come from several "
                "environments, give each a stream=; if they are in no order, or this is meant, "
                "make the store with detect_resets=False",
                stacklevel=5,
            )

    def look_for_autoreset(self, schema: Schema, staging: Staging) -> None:
        flags = staging.header["flags"]
        # As bytes first, since this comes at every step and NumPy is slow to start.
        if self._warned_of_autoreset or not flags.tobytes().translate(None, _UNSUSPECTED):
            return
        suspects = np.flatnonzero(flags & (RESUMED | ENDED) == RESUMED)
        for name in schema.roles["reward"]:
            if isinstance(codec := schema.codecs[name], FixedArray) and not codec.heap:
                unrewarded = codec.inline(staging)[suspects] == 0
                suspects = suspects[unrewarded.all(tuple(range(1, unrewarded.ndim)))]
        # A reset gives a new observation, which is not stored as a twin of the row's own.
        pairs = [
            (staging.written(one.name)[suspects], staging.written(two.name)[suspects])
            for name in schema.successors.keys() & schema.roles["obs"]
            for one, two in zip(
                schema.codecs[name].columns(),
                schema.codecs[schema.successors[name]].columns(),
                strict=True,
            )
        ]
        if any((one != two).any() for one, two in pairs):
            self._warned_of_autoreset = True
            warnings.warn(
                "a row looks like a vector env's autoreset, not a step: it starts at the final "
                "observation of an episode that had ended, and has no reward. Leave such rows "
                "out with where=~(terminated | truncated) of the step before",
                stacklevel=4,
            )
