"""A `next_obs` of `None` at a terminal step, which is stored as the row's own `obs`.

Nothing bootstraps from a terminal step, and a store without `next_obs` reads the same there.
"""

from typing import Any

import numpy as np

from diskreplay.errors import SchemaError
from diskreplay.fields.numbers import listed
from diskreplay.fields.schema import Schema
from diskreplay.fields.text import Json
from diskreplay.storage.layout import TERMINATED, Staging


class AbsentObs:
    def __init__(self, schema: Schema) -> None:
        self._codecs = codecs = schema.codecs
        self._obs = {
            schema.successors[name]: name
            for name in schema.roles["obs"]
            if name in schema.successors and not isinstance(codecs[name], Json)  # None is JSON.
        }

    def lacks_next_obs(self, values: tuple[Any, ...]) -> bool:
        """Given the values of one row, in the order of the fields."""
        return any(v is None and n in self._obs for n, v in zip(self._codecs, values, strict=True))

    def fill(self, given: dict[str, Any]) -> dict[int, str]:
        """Put `obs` in place of each `None` among the values of `extend`, by flat name.

        Returns the rows that had one, each with its field.
        """
        filled: dict[int, str] = {}
        for later, name in self._obs.items():
            values = listed(given[later])
            if values is None or (isinstance(values, list) and any(v is None for v in values)):
                own = self._codecs[name].rows(given[name])
                values = [None] * len(own) if values is None else list(values)
                for row in range(min(len(values), len(own))):
                    if values[row] is None:
                        values[row], filled[row] = own[row], later
                given[later] = values
        return filled


def check_terminal(filled: dict[int, str], staging: Staging, kept: Any) -> None:
    """`kept` is the mask of the rows given that were staged, or `None` for all."""
    rows = np.arange(staging.count) if kept is None else np.flatnonzero(kept)
    going_on = rows[staging.header["flags"] & TERMINATED == 0]
    if len(wrong := np.intersect1d(going_on, list(filled))):
        raise SchemaError(
            f"field {filled[wrong[0]]!r} may be None only where the episode has terminated, for "
            "every agent, since other steps bootstrap from it. Give the final observation, or "
            "make the store without next_obs: transitions then leave out a truncated step"
        )
