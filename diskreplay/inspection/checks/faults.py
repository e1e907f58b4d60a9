"""`check`: chooses the checks that suit each field, and runs them in one pass over the rows."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from diskreplay._native.statistics import rows_before
from diskreplay.common.types import Array
from diskreplay.fields.codec import Codec
from diskreplay.fields.numbers import is_float
from diskreplay.fields.schema import Schema
from diskreplay.inspection import graphs
from diskreplay.inspection.checks import endings
from diskreplay.inspection.checks.cameras import CameraCheck, Motion
from diskreplay.inspection.checks.constants import constants
from diskreplay.inspection.checks.dynamics import Dynamics
from diskreplay.inspection.checks.findings import Finding
from diskreplay.inspection.checks.signals import SignalCheck
from diskreplay.inspection.episode_table import Episodes
from diskreplay.inspection.images import image_fields
from diskreplay.inspection.opening import Inspected, snapshot_of
from diskreplay.inspection.values import Sample, is_clock, is_signal, numbers_in
from diskreplay.store.snapshot import Run, Snapshot

_STATE = re.compile("obs|state|pos|proprio|joint")


def check(source: Inspected, *, progress: bool = False) -> list[dict[str, Any]]:
    """Look for faults in the data, such as NaNs, frozen cameras and missing end flags.

    Args:
        source: A store's folder, an open buffer, or a dataset that `import_dataset` reads.
        progress: Whether to draw a bar, if stderr is a terminal.

    Returns:
        A dict for each fault: its `kind` ("non_finite", "outlier", "jump", "time_gap", "frozen",
        "blank", "graph_index", "unflagged_reset", "autoreset", "time_limit" or "constant"), the
        `field` or `None`, a `message`, the `count` of rows that have it, and the `ids` of the
        first 1,000. `episodes` has the id of every episode with such a row, and `first_ids` the
        first such row in each; both are empty for "constant". `dimensions` and `first_dimensions`
        have, for each of `ids` and `first_ids`, the flat index of a number at fault, or `None`.

    Raises:
        CorruptStoreError: A row does not match its checksum. `buffer.verify` lists all such rows.
    """
    with snapshot_of(source, progress) as snapshot:
        return find_faults(snapshot)


@np.errstate(all="ignore")
def find_faults(snapshot: Snapshot, episodes: Episodes | None = None) -> list[dict[str, Any]]:
    # The returns are not needed, and would take a pass of their own.
    episodes = episodes or snapshot.episode_table(returns=False)
    pairs = endings.Neighbours.of(snapshot, episodes)
    return [
        *(_bad_values(snapshot, episodes, pairs) if snapshot.rows else ()),
        *endings.unflagged_resets(snapshot, pairs),
        *endings.autoresets(snapshot, pairs),
        *endings.time_limits(snapshot, episodes),
        *constants(snapshot, episodes),
    ]


def _bad_values(
    snapshot: Snapshot, episodes: Episodes, pairs: endings.Neighbours
) -> list[dict[str, Any]]:
    schema, sample = snapshot.schema, Sample(snapshot)
    signals = [c for c in schema.codecs.values() if is_signal(c) and _is_measured(schema, c)]
    floats = [c.name for c in signals if is_float(c.field.dtype) and not is_clock(c)]
    states = _states(schema, floats)
    dynamics = Dynamics(sample, states, pairs)
    checks: list[SignalCheck | CameraCheck | _ArrayCheck] = [
        *(SignalCheck(sample, codec, dynamics) for codec in signals),
        *(_ArrayCheck(snapshot, c) for c in schema.codecs.values() if _needs_array_check(c)),
    ]
    if images := [n for n in image_fields(schema) if schema.codecs[n].field.dtype != np.bool_]:
        motion = Motion(sample, states or [n for n in floats if n in schema.roles["action"]])
        cameras = (CameraCheck(sample, name, motion, episodes) for name in images)
        checks += [camera for camera in cameras if camera.is_camera]
    for run in snapshot.scan("Checking values"):
        before = rows_before(run.ids, run.records)
        for each in checks:
            each.add(run, before)
    return [finding for each in checks for finding in each.findings()]


def _is_measured(schema: Schema, codec: Codec) -> bool:
    """Floats, clocks, actions and rewards. Other integers are counts or ids, with no outliers."""
    has_role = codec.name in (*schema.roles["action"], *schema.rewards)
    return has_role or is_clock(codec) or is_float(codec.field.dtype)


def _states(schema: Schema, names: list[str]) -> list[str]:
    """The fields among `names` that are under `obs` or, if none is, that are named like a state."""
    repeats = set(schema.successors.values())
    observed = [name for name in names if name in schema.roles["obs"]]
    return observed or [name for name in names if _STATE.search(name) and name not in repeats]


def _needs_array_check(codec: Codec) -> bool:
    has_floats = codec.kind not in ("str", "json", "graph") and is_float(codec.field.dtype)
    return codec.kind == "graph" or (has_floats and not is_signal(codec))


class _ArrayCheck:
    """Numbers that are not finite in a field that is no signal, and stray indices in graphs."""

    def __init__(self, snapshot: Snapshot, codec: Codec) -> None:
        self._snapshot, self._codec = snapshot, codec
        self._found: dict[tuple[str, str], Finding] = {}

    def add(self, run: Run, before: Array) -> None:
        for ids, values in self._snapshot.pieces(self._codec.name, run.ids):
            for kind, part, rows in _bad_rows(self._codec, values):
                key = kind, self._codec.name + part
                self._found.setdefault(key, Finding(self._snapshot, *key)).add(ids[rows])

    def findings(self) -> Iterator[dict[str, Any]]:
        for (kind, name), finding in self._found.items():
            what = "NaN or infinite values" if kind == "non_finite" else "indices out of range"
            yield from finding.plain(f"{name} has {what} in {finding.rows}.")


def _bad_rows(codec: Codec, values: Any) -> Iterator[tuple[str, str, Any]]:
    if parts := _non_finite(codec, values):
        each = [_non_finite(codec, values[row : row + 1]) for row in range(len(values))]
        for part in parts:
            yield "non_finite", part, [row for row, own in enumerate(each) if part in own]
    if codec.kind == "graph":
        for row, graph in enumerate(values):
            for name in graphs.stray_indices(graph):
                yield "graph_index", f".{name}", [row]


def _non_finite(codec: Codec, values: Any) -> list[str]:
    parts = numbers_in(codec, values, sizes=False).items()
    return [part for part, own in parts if own.dtype.kind == "f" and not np.isfinite(own).all()]
