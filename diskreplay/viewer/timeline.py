"""One episode as the page asks for it: its tracks and faults, its signals, and its steps."""

import math
from typing import Any

import numpy as np

from diskreplay.common.types import Array
from diskreplay.fields.arrays import FixedArray
from diskreplay.inspection.drawing.pictures import Camera, encoded
from diskreplay.inspection.drawing.scales import data_url, drawable, evenly
from diskreplay.inspection.formatting import dimension_names, plain
from diskreplay.inspection.images import is_image
from diskreplay.inspection.rows import brief
from diskreplay.inspection.values import shown_fields
from diskreplay.stats.summaries import real_numbers
from diskreplay.store.attrs import frame_rate
from diskreplay.store.snapshot import Snapshot
from diskreplay.viewer.listing import Listing

_DIMENSIONS, _MOST_LINES, _MOST_STEPS, _MOST_FAULTS = 512, 64, 32, 300
_NAMED, _READ_STEPS, _BUCKETS, _PIECE_BYTES = 4096, 200_000, 1000, 4 << 20
_SIDE, _LOSSLESS_PIXELS, _CHARACTERS = 960, 200 * 200, 2000


def tracks(snapshot: Snapshot) -> dict[str, list[str]]:
    """The fields, by how they are shown."""
    found: dict[str, list[str]] = {"pictures": [], "texts": [], "signals": []}
    for name in shown_fields(snapshot.schema, ("action", "obs", "reward")):
        codec = snapshot.schema.codecs[name]
        if is_image(codec) or codec.kind == "graph":
            found["pictures"].append(name)
        elif not isinstance(codec, FixedArray) or codec.dtype.kind == "c":
            found["texts"].append(name)
        elif codec.size:
            found["signals"].append(name)
    return found


def episode(listing: Listing, id: int) -> dict[str, Any]:
    """The episode that has the row `id`, and that row's `step` in it."""
    catalog, snapshot = listing.catalog, listing.catalog.snapshot
    position, step = catalog.position(id)
    shown = tracks(snapshot)
    codecs = snapshot.schema.codecs
    return listing.row(position) | {
        "step": step,
        "fps": frame_rate(snapshot.attrs),
        "revision": catalog.snapshot.revision,
        "faults": _faults(listing, position),
        "tracks": {
            "pictures": [
                {"name": n, "graph": codecs[n].kind == "graph"} for n in shown["pictures"]
            ],
            "texts": shown["texts"],
            "signals": [_dimensions(snapshot, name) for name in shown["signals"]],
        },
    }


def _dimensions(snapshot: Snapshot, name: str) -> dict[str, Any]:
    shape = [axis or 0 for axis in snapshot.schema.codecs[name].field.shape or ()]
    size = math.prod(shape)
    # Naming every number of a point cloud would take longer than showing it.
    names = dimension_names(snapshot.attrs, name, shape if size <= _NAMED else [_DIMENSIONS])
    return {"name": name, "size": size, "names": names[:_DIMENSIONS]}


def _faults(listing: Listing, position: int) -> list[dict[str, Any]]:
    """Each run of faulty steps. One with `more` may go on past the ids that `check` lists."""
    runs = []
    for finding, (positions, steps) in zip(listing.findings, listing.located, strict=True):
        ids, steps = finding["ids"][positions == position], steps[positions == position]
        starts = np.flatnonzero(np.diff(steps, prepend=-2) > 1)[: _MOST_FAULTS + 1].tolist()
        for start, stop in zip(starts[:_MOST_FAULTS], [*starts[1:], len(steps)], strict=False):
            more = bool(ids[stop - 1] >= finding["listed_to"])
            run = {"first": int(steps[start]), "last": int(steps[stop - 1]), "more": more}
            runs.append(run | {key: finding[key] for key in ("show", "field", "message")})
    return sorted(runs, key=lambda run: run["first"])


def plotted_steps(length: int) -> Array:
    return evenly(length, _READ_STEPS)


def signal(
    snapshot: Snapshot, name: str, dimensions: list[int], steps: Array, ids: Array
) -> dict[str, Any]:
    """Of a long episode, the lowest and the highest value in each stretch, so that spikes show.

    The rows are not verified: a checksum covers a row's frames too, so that would read them all.
    """
    codec = snapshot.schema.codecs[name]
    if not isinstance(codec, FixedArray) or len(dimensions) > _MOST_LINES:
        raise ValueError(f"a chart shows up to {_MOST_LINES} dimensions of a field of numbers")
    pieces, count = [], 1 + _PIECE_BYTES // (codec.size + 1)
    for start in range(0, len(ids), count):
        own = snapshot.store.read(snapshot.row_range, ids[start : start + count], [name])[name]
        pieces.append(drawable(real_numbers(own).reshape(len(own), -1)[:, dimensions]))
    values = np.concatenate(pieces)
    if len(steps) > 2 * _BUCKETS:
        starts = np.arange(_BUCKETS) * len(steps) // _BUCKETS
        ends = [extreme.reduceat(values, starts) for extreme in (np.fmin, np.fmax)]
        values = np.stack(ends, axis=1).reshape(2 * _BUCKETS, len(dimensions))
        steps = steps[np.arange(2 * _BUCKETS) * len(steps) // (2 * _BUCKETS)]
    series = np.where(np.isnan(values), None, values).T  # type: ignore[call-overload]
    return {"steps": steps.tolist(), "series": series.tolist()}


class Painter:
    """Reads and draws steps. A depth map keeps one scale throughout an episode."""

    def __init__(self) -> None:
        self._cameras: dict[str, tuple[int, Camera]] = {}

    def rows(self, snapshot: Snapshot, ids: Array, sample: Array) -> list[dict[str, Any]]:
        """Each row's values, in the order of `tracks`. `sample` has some ids of their episode."""
        if len(ids) > _MOST_STEPS:
            raise ValueError(f"at most {_MOST_STEPS} steps can be read at once")
        shown = tracks(snapshot)
        rows: list[dict[str, Any]] = [{"id": id} | {k: [] for k in shown} for id in ids.tolist()]
        for kind, names in shown.items():
            for name in names:
                values = (value for _, own in snapshot.pieces(name, ids) for value in own)
                for row, value in zip(rows, values, strict=True):
                    if kind == "pictures":
                        row[kind].append(self._picture(snapshot, name, value, sample))
                    elif kind == "signals":
                        row[kind].append(plain(value.reshape(-1)[:_DIMENSIONS]))
                    else:
                        text = value if isinstance(value, str) else brief(value, 40)
                        row[kind].append(text[:_CHARACTERS])
        return rows

    def _picture(self, snapshot: Snapshot, name: str, value: Any, sample: Array) -> str:
        if snapshot.schema.codecs[name].kind == "graph":
            # NetworkX is slow to import.
            from diskreplay.inspection.drawing.graphs import draw_graph

            return draw_graph(value).url
        episode, camera = self._cameras.get(name) or (-1, None)
        if camera is None or (camera.limits and episode != sample[0]):
            camera = Camera.of(snapshot, name, sample[:1])  # One photo shows that none is scaled.
            if camera.limits:  # Not by its own episode, or a dark one would look bright.
                camera = Camera.of(snapshot, name, sample if camera.is_depth else None)
            self._cameras[name] = sample[0], camera
        picture = camera.picture(value, _SIDE)
        kind = "png" if picture.width * picture.height <= _LOSSLESS_PIXELS else "jpeg"
        return data_url(kind, encoded(picture, kind))
