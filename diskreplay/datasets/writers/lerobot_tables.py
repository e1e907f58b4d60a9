"""The tables beside a LeRobot dataset's steps: its tasks, its subtasks and its scores."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from diskreplay.common.types import Array
from diskreplay.datasets.columns import TEXT, Slab
from diskreplay.datasets.writers.parquet import ParquetFile, as_arrow

_MOST_NUMBERS = 1 << 20
_COUNTERS = ("index", "episode_index", "frame_index")
_DATASET = "lerobot.scores.dataset"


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
        pq.write_table(table, root / f"meta/{word}s.parquet")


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


class Score:
    """One file of `scores/`, with a row for each step that has a value in any of its fields."""

    def __init__(self, path: Path, fields: dict[str, str], about: dict[str, str], **totals: int):
        self.file, self._fields = ParquetFile(path), fields
        self._about = about | {_DATASET: json.dumps(json.loads(about.get(_DATASET, "{}")) | totals)}

    def add(self, slab: Slab, counters: Slab, ends_episode: bool) -> None:
        """LeRobot takes each row group for an episode."""
        values = {column: slab[name] for column, name in self._fields.items()}
        lacking = [v == "" if v.dtype == TEXT else np.isnan(v) for v in values.values()]
        is_scored = ~np.all([own.reshape(len(own), -1).all(1) for own in lacking], axis=0)
        values = {name: counters[name] for name in _COUNTERS} | values
        table = pa.table({n: as_arrow(n, v) for n, v in values.items()}, metadata=self._about)
        self.file.add(table.filter(is_scored), 0 if ends_episode else np.inf)
