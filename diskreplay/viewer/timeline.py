"""One episode as the page asks for it: its tracks and faults, its signals, and its steps."""

import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from diskreplay.common.types import Array
from diskreplay.fields.arrays import FixedArray
from diskreplay.inspection.drawing.lines import as_lines, moving_dimensions
from diskreplay.inspection.drawing.pictures import Camera, encoded
from diskreplay.inspection.drawing.scales import data_url, evenly
from diskreplay.inspection.formatting import MAX_DIMENSIONS, brief, counted, dimension_names, plain
from diskreplay.inspection.images import is_image, newest_frames
from diskreplay.inspection.values import shown_fields
from diskreplay.store.attrs import frame_rate
from diskreplay.store.snapshot import Snapshot
from diskreplay.viewer.listing import Listing

READ_STEPS = 200_000
"""The most steps that a chart or a lane of bands reads."""
_MOST_LINES, _MOST_STEPS, _MOST_FAULTS = 64, 32, 300
_BUCKETS, _SAMPLED_STEPS, _PIECE_BYTES, _TEXT_ROWS = 1000, 200, 4 << 20, 2048
_SIDE, _LOSSLESS_PIXELS, _CHARACTERS = 960, 200 * 200, 100_000


def tracks(snapshot: Snapshot, faulty: Iterable[str]) -> dict[str, list[str]]:
    """The fields, by how they are shown. A `next_X` or an end flag is there only if `faulty`."""
    found: dict[str, list[str]] = {"pictures": [], "texts": [], "signals": []}
    usual = shown_fields(snapshot.schema, ("action", "obs", "reward"))
    for name in dict.fromkeys([*usual, *faulty]):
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
    faults, codecs = _faults(listing, position), snapshot.schema.codecs
    faulty = sorted({fault["field"] for fault in faults if fault["field"]})
    shown, row = tracks(snapshot, faulty), plain(listing.table.row(position))
    return {
        **row,
        "step": step,
        "fps": frame_rate(snapshot.attrs),
        "revision": catalog.snapshot.revision,
        "checked": row["faults"] is not None,
        "faults": faults,
        "faulty": faulty,
        "tracks": {
            "pictures": [
                {"name": n, "graph": codecs[n].kind == "graph"} for n in shown["pictures"]
            ],
            "texts": shown["texts"],
            "signals": [_dimensions(snapshot, name) for name in shown["signals"]],
        },
    }


def _dimensions(snapshot: Snapshot, name: str) -> dict[str, Any]:
    shape = snapshot.schema.require_numbers(name).shape
    names = dimension_names(snapshot.attrs, name, shape)
    return {"name": name, "size": math.prod(shape), "names": names}


def _faults(listing: Listing, position: int) -> list[dict[str, Any]]:
    """Each run of faulty steps. One with `more` may go on past the ids that `check` lists."""
    runs = []
    for finding, (positions, steps) in zip(listing.findings, listing.located, strict=True):
        ids, steps = finding["ids"][positions == position], steps[positions == position]
        starts = np.flatnonzero(np.diff(steps, prepend=-2) > 1)[: _MOST_FAULTS + 1].tolist()
        field = _field_of(listing.catalog.snapshot, finding["field"])
        for start, stop in zip(starts[:_MOST_FAULTS], [*starts[1:], len(steps)], strict=False):
            more = bool(ids[stop - 1] >= finding["listed_to"])
            run = {"first": int(steps[start]), "last": int(steps[stop - 1]), "more": more}
            where = {"field": field, "dimension": finding["dimensions"][ids[start]]}
            runs.append(run | where | {key: finding[key] for key in ("show", "message")})
    return sorted(runs, key=lambda run: run["first"])


def _field_of(snapshot: Snapshot, part: str | None) -> str | None:
    """The field that a finding names, perhaps with a graph's attribute, unless it has gone."""
    fields = (name for name in snapshot.schema.codecs if f"{part}.".startswith(f"{name}."))
    return max(fields, key=len, default=None) if part else None


def unverified(snapshot: Snapshot, name: str, ids: Array) -> Iterator[Any]:
    """A field's values, in pieces. A checksum covers a row's frames too, so would read them all."""
    codec = snapshot.schema.codecs[name]
    count = 1 + _PIECE_BYTES // (codec.size + 1) if isinstance(codec, FixedArray) else _TEXT_ROWS
    for start in range(0, len(ids), count):
        yield snapshot.store.read(snapshot.row_range, ids[start : start + count], [name])[name]


def signal(
    snapshot: Snapshot, name: str, dimensions: list[int] | None, steps: Array, ids: Array
) -> dict[str, Any]:
    """These dimensions, or by default those that move most.

    Of a long episode, the lowest and the highest value in each stretch, so that spikes show.
    """
    if (
        not isinstance(snapshot.schema.codecs[name], FixedArray)
        or len(dimensions or ()) > _MOST_LINES
    ):
        raise ValueError(f"a chart shows up to {_MOST_LINES} dimensions of a field of numbers")
    if dimensions is None:
        sample = ids[evenly(len(ids), _SAMPLED_STEPS)]
        dimensions = moving_dimensions(as_lines(unverified(snapshot, name, sample)))
    values, remark = as_lines(unverified(snapshot, name, ids), dimensions), ""
    if len(steps) > 2 * _BUCKETS:
        remark = "the range of each stretch"
        remark += f", from a sample of {len(steps):,} steps" * bool(steps[-1] >= len(steps))
        starts = np.arange(_BUCKETS) * len(steps) // _BUCKETS
        ends = [extreme.reduceat(values, starts) for extreme in (np.fmin, np.fmax)]
        values = np.stack(ends, axis=1).reshape(2 * _BUCKETS, len(dimensions))
        steps = steps[np.arange(2 * _BUCKETS) * len(steps) // (2 * _BUCKETS)]
    series = np.where(np.isnan(values), None, values).T  # type: ignore[call-overload]
    return {
        "steps": steps.tolist(),
        "series": series.tolist(),
        "dimensions": dimensions,
        "remark": remark,
    }


def cameras(snapshot: Snapshot, names: list[str], sample: Array) -> dict[str, Camera]:
    """For those fields that are no graphs. `sample` has some ids of the episode."""
    found = {}
    for name in names:
        if is_image(snapshot.schema.codecs[name]):
            camera = Camera.of(snapshot, name, sample[:1])  # One frame tells if it is a photo.
            # Only a depth map is scaled by its own episode, or a dark one would look bright.
            ids = sample if camera.is_depth else None
            found[name] = Camera.of(snapshot, name, ids) if camera.limits else camera
    return found


def rows(
    snapshot: Snapshot, ids: Array, shown: dict[str, list[str]], cameras: dict[str, Camera]
) -> list[dict[str, Any]]:
    """Each row's values, in the order of its `tracks`."""
    if len(ids) > _MOST_STEPS:
        raise ValueError(f"at most {_MOST_STEPS} steps can be read at once")
    found: list[dict[str, Any]] = [{"id": id} | {k: [] for k in shown} for id in ids.tolist()]
    for kind, names in shown.items():
        for name in names:
            values = (value for _, own in snapshot.pieces(name, ids) for value in own)
            for row, value in zip(found, values, strict=True):
                if kind == "pictures":
                    row[kind].append(
                        _picture(cameras[name], value) if name in cameras else _graph(value)
                    )
                elif kind == "signals":
                    row[kind].append(plain(value.reshape(-1)[:MAX_DIMENSIONS]))
                else:
                    row[kind].append(_text(value))
    return found


def _picture(camera: Camera, value: Array) -> dict[str, Any]:
    picture = camera.picture(value, _SIDE)
    kind = "png" if picture.width * picture.height <= _LOSSLESS_PIXELS else "jpeg"
    height, width, channels = newest_frames(value[None]).shape[1:]
    remarks = {
        f"reduced from {width} by {height}": max(height, width) > _SIDE,
        "newest frame": camera.is_stack or value.size > height * width * channels,
        "3 of 4 channels": channels == 4 and not camera.is_stack,
        f"last of {channels} channels": channels not in (1, 3, 4),
    }
    remark = ", ".join(text for text, holds in remarks.items() if holds)
    return {"url": data_url(kind, encoded(picture, kind)), "remark": remark}


def _graph(value: Any) -> dict[str, Any]:
    from diskreplay.inspection.drawing.graphs import draw_graph  # NetworkX is slow to import.

    drawing = draw_graph(value)
    counts = (
        (drawing.drawn_nodes, drawing.nodes, "node"),
        (drawing.drawn_edges, drawing.edges, "edge"),
    )
    remark = ", ".join(
        f"{part:,} of " * (part < all) + counted(all, noun) for part, all, noun in counts
    )
    return {"url": drawing.url, "remark": remark, "key": list(drawing.key.items())}


def _text(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        return brief(value, 40)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) > _CHARACTERS:
        return f"(the first {_CHARACTERS:,} of {len(text):,} characters) {text[:_CHARACTERS]}"
    return text
