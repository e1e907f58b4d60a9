"""Fields in LeRobot's forms: a feature with its statistics, numbered tasks, subtasks and scores."""

import json
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from diskreplay.common.types import Array
from diskreplay.datasets.columns import TEXT
from diskreplay.datasets.files.images import as_image_file
from diskreplay.datasets.readers.lerobot_meta import LANGUAGE
from diskreplay.datasets.tables.arrow import as_arrow
from diskreplay.datasets.writers.export import Export, unwritable
from diskreplay.datasets.writers.parquet import ParquetFile
from diskreplay.fields.field import LOSSY, planes_of
from diskreplay.stats.summaries import Columns

CAMERAS = ("video", "image", "depth")
_LEAST_SIDE = 8
_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_SAMPLE_VALUES = 1 << 18  # Quantiles of more values are those of a sample.
_SAMPLE_SIDE = 64
_MESSAGE = dict.fromkeys(("role", "content", "style"), pa.string())
_MESSAGE_END = {"camera": pa.string(), "tool_calls": pa.list_(pa.string())}
_MOST_NUMBERS = 1 << 20
_DATASET = "lerobot.scores.dataset"


def kind_of(export: Export, name: str, key: str) -> str | None:
    """One of `CAMERAS`, "language", or `None` for plain values. Exact frames stay exact."""
    field = export.fields.get(name)
    shape: Any = field and field.shape
    if key in LANGUAGE and (not field or field.dtype == "json"):
        return "language"
    if not field or len(shape or ()) not in (2, 3):
        return None
    channels, *sides = planes_of(np.broadcast_to(0, shape)).shape
    if field.dtype == np.uint8:
        if len(shape) == 2 or channels not in (1, 3) or min(sides) < _LEAST_SIDE:
            return None
        return "video" if field.compress in LOSSY and channels == 3 else "image"
    is_named = "depth" in key.lower() and min(sides) >= _LEAST_SIDE
    is_depth = is_named or key in export.origin().get("depth_units", {})
    return "depth" if is_depth and channels == 1 and np.dtype(field.dtype).kind in "iuf" else None


class Feature:
    """Described by its first `values`. `name` is its field's, or "" for what the export adds."""

    def __init__(self, export: Export, key: str, name: str, values: Array) -> None:
        self.key, self.kind, shape = key, kind_of(export, name, key), list(values.shape[1:])
        if values.dtype.kind == "c" or len(shape) > 5 or 0 in shape:
            raise unwritable(name, f"is {values.dtype} of shape {shape}, which LeRobot cannot hold")
        dtype = self.kind or ("string" if values.dtype == TEXT else values.dtype.name)
        names = export.dimension_names.get(name)
        self.entry: dict[str, Any] = {"dtype": dtype, "shape": shape or [1], "names": names}
        if self.kind in CAMERAS:
            self._describe_camera(export, name, values[:1])
        # LeRobot saves a vector of one value as a scalar, and gives every frame channels.
        if shape == [1] or (self.kind and len(shape) == 2):
            self.entry["row_shape"] = shape
        if key in ("subtask_index", *LANGUAGE) and key not in export.fields:
            self.entry["repeats_subtask"] = True  # So that an import leaves it out.
        if self.kind == "language":
            export.notes.pop(f"{name!r} is written as JSON text", None)
        # Its tools take any key with "image" in it for a camera's, and raise on other statistics.
        self.has_stats = values.dtype != TEXT and (self.kind in CAMERAS or "image" not in key)
        self._stats: dict[str, Columns] = {}

    def _describe_camera(self, export: Export, name: str, values: Array) -> None:
        frames = self.prepared(values)
        self.entry |= {"shape": list(frames.shape[1:]), "names": ["height", "width", "channels"]}
        if frames.shape[: values.ndim] != values.shape:
            export.note(f"the frames of {name!r} are written with their channels last")
        if self.kind != "depth":
            how = "encoded again, as H.264" if self.kind == "video" else "written as PNG"
            export.note(f"the frames of {name!r} are {how}")
            return
        usual = "m" if frames.dtype.kind == "f" else "mm"
        unit = export.origin().get("depth_units", {}).get(self.key.removeprefix("next.")) or usual
        self.entry |= {"dtype": "image", "info": {"is_depth_map": True, "depth_unit": unit}}
        export.note(f"{name!r} is written as depth in {unit}, in TIFF files of {frames.dtype}")

    def prepared(self, values: Array) -> Array:
        """Frames with their channels last, and depth in a dtype that TIFF has."""
        if self.kind not in CAMERAS:
            return values
        if self.kind == "depth" and values.dtype != np.uint16:
            values = values.astype(np.float32 if values.dtype.kind == "f" else np.int32)
        if values.ndim == 3:
            return values[..., None]
        return values if values.shape[3] in (1, 3) else np.moveaxis(values, 1, 3)

    def column(self, values: Array) -> Any:
        """Prepared values, as an Arrow array."""
        if self.kind in CAMERAS:
            image = pa.struct({"bytes": pa.binary(), "path": pa.string()})
            return pa.array([{"bytes": as_image_file(frame)} for frame in values], image)
        if self.kind == "language":
            return _language(self.key, values)
        return as_arrow(values[:, 0] if values.shape[1:] == (1,) else values)

    def measure(self, values: Array, **rows: int) -> None:
        """Add prepared values to the statistics with these names, each over so many `rows` in all.

        As in LeRobot, they are by the last axis, and a camera's are over a grid of its pixels.
        """
        if self.kind in CAMERAS:
            step = max(values.shape[1] // _SAMPLE_SIDE, 1)
            values = values[:, ::step, ::step] / (255 if values.dtype == np.uint8 else 1)
            values = np.nan_to_num(values, posinf=0, neginf=0)  # As sensors mark an unknown depth.
        table = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)
        for name, count in rows.items():
            chance = max(_SAMPLE_VALUES, 100 * table.shape[1]) / (count * values[0].size)
            self._stats.setdefault(name, Columns(chance)).add(table)

    def pop_stats(self, name: str, rows: int) -> dict[str, list[Any]]:
        """The statistics with this name, which then start afresh."""
        moments = (columns := self._stats.pop(name)).moments
        found = {"min": moments.low, "max": moments.high, "mean": moments.mean, "std": moments.std}
        found |= dict(zip(_QUANTILES, columns.quantiles([*_QUANTILES.values()]), strict=True))
        shape = (-1, 1, 1) if self.kind in CAMERAS else (-1,)
        found = {name: figure.reshape(shape).tolist() for name, figure in found.items()}
        return found | {"count": [rows]}


def _language(key: str, texts: Array) -> Any:
    """Each row is a list of messages. A tool call may be any JSON, and so is written as text."""
    time = {"timestamp": pa.float32()} if key == "language_persistent" else {}
    parts = _MESSAGE | time | _MESSAGE_END
    rows = [json.loads(text) for text in texts]
    try:
        for message in (message for row in rows for message in row or ()):
            if unknown := message.keys() - parts.keys():
                raise ValueError(f"a message has {min(unknown)!r}")
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [json.dumps(call) for call in calls]
        return pa.array(rows, pa.list_(pa.struct(parts)))
    except (AttributeError, TypeError, ValueError) as error:
        raise unwritable(key, f"does not hold lists of LeRobot's messages ({error})") from error


class Numbering:
    """The tasks or the subtasks, which keep the numbers that their source gave them, if known."""

    def __init__(self, word: str, source: Any) -> None:
        self._word = word
        pairs = source.items() if isinstance(source, dict) else ()  # A user's attrs may be any.
        known = {int(number): str(text) for number, text in pairs if number.isdecimal()}
        self.is_known = bool(known) and max(known) < _MOST_NUMBERS
        # LeRobot finds a text by its place in the table, so there can be no gaps.
        count = max(known) + 1 if self.is_known else 0
        self.texts = [known.get(number, f"(unused {number})") for number in range(count)]
        self._numbers = {"": -1} if word == "subtask" else {}
        self._has_gaps = False
        if word == "subtask" and self.texts[-1:] == [""]:
            self.texts.pop()
        self._numbers |= {text: number for number, text in reversed([*enumerate(self.texts)])}

    def numbers(self, texts: Iterable[str]) -> Array:
        for text in dict.fromkeys(texts):
            if self._numbers.setdefault(text, len(self.texts)) == len(self.texts):
                self.texts.append(text)
        numbers = np.array([self._numbers[text] for text in texts], np.int64)
        self._has_gaps |= -1 in numbers
        return numbers

    def write(self, root: Path) -> None:
        """LeRobot reads the table with pandas, and takes the texts from its index."""
        word, numbers = self._word, f"{self._word}_index"
        # It looks -1 up like any number, and would give those steps the last subtask.
        texts = self.texts + [""] * self._has_gaps
        columns = [
            {"name": numbers, "pandas_type": "int64", "numpy_type": "int64"},
            {"name": word, "pandas_type": "unicode", "numpy_type": "object"},
        ]
        table = pa.table(
            {numbers: np.arange(len(texts)), word: pa.array(texts, pa.string())},
            metadata={"pandas": json.dumps({"index_columns": [word], "columns": columns})},
        )
        pq.write_table(table, root / f"meta/{word}s.parquet", write_page_checksum=True)


def subtask_messages(texts: Array, fps: float) -> Array:
    """An episode's subtasks as each step's `language_persistent`, in JSON.

    A message holds until the next, so a step with no subtask has none of them.
    """
    starts = np.flatnonzero((texts != np.append("", texts[:-1])) & (texts != "")).tolist()
    messages = [
        {"role": "assistant", "content": texts[step], "style": "subtask", "timestamp": step / fps}
        for step in starts
    ]
    return np.where(texts == "", "[]", np.array(json.dumps(messages), TEXT))


def write_score(export: Export, path: Path, fields: dict[str, str], about: dict[str, str]) -> None:
    """Write the steps that have a value in any of these fields, in a row group for each episode."""
    totals = {"total_episodes": len(export.lengths), "total_frames": export.rows}
    about = about | {_DATASET: json.dumps(json.loads(about.get(_DATASET, "{}")) | totals)}
    firsts = export.lengths.cumsum() - export.lengths
    with closing(ParquetFile(path)) as file:
        for number, values in enumerate(zip(*map(export.values, fields.values()), strict=True)):
            steps = np.arange(export.lengths[number])
            columns = {
                "index": firsts[number] + steps,
                "episode_index": np.full_like(steps, number),
            }
            columns |= {"frame_index": steps, **dict(zip(fields, values, strict=True))}
            lacking = [v == "" if v.dtype == TEXT else np.isnan(v) for v in values]
            is_scored = ~np.all([own.reshape(len(own), -1).all(1) for own in lacking], axis=0)
            table = pa.table({n: as_arrow(v) for n, v in columns.items()}, metadata=about)
            file.add(table.filter(is_scored))
