"""Strings and JSON values, stored as UTF-8."""

import json
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from diskreplay._native.values import join_spans
from diskreplay.common.types import Array
from diskreplay.errors import SchemaError
from diskreplay.fields.codec import Codec, DamagedValueError, Form, Gathered, Reading
from diskreplay.fields.heap import expand_text, stored_bytes
from diskreplay.fields.numbers import is_tensor
from diskreplay.storage.layout import Column, Staging

MAX_JSON_DEPTH = 100


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) or is_tensor(value):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"{type(value).__name__} is not a JSON value")


_encode = json.JSONEncoder(default=_plain, separators=(",", ":"), ensure_ascii=False).encode


def _too_deep(value: Any, depth: int = 0) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth >= MAX_JSON_DEPTH or any(_too_deep(item, depth + 1) for item in items)


def to_json(value: Any, subject: str) -> str:
    """JSON text, with arrays and tensors as lists. `subject` names the value in an error."""
    try:
        text = _encode(value)
        # What barely fits the stack now might not fit when it is read.
        if text.count("[") + text.count("{") > MAX_JSON_DEPTH and _too_deep(json.loads(text)):
            raise RecursionError
    except (TypeError, ValueError) as error:
        raise SchemaError(f"{subject} takes JSON values: {error}") from None
    except RecursionError:
        raise SchemaError(f"{subject} is nested more than {MAX_JSON_DEPTH} deep") from None
    return text


def _decode_texts(spans: Array, reading: Reading) -> list[str]:
    spans = spans.reshape(-1, 2)
    reading.guard(int(spans[:, 1].sum()))
    joined, starts = join_spans(spans)
    stored = joined.tobytes()
    try:
        return [
            expand_text(stored[start:stop], reading).decode(errors="surrogatepass")
            for start, stop in pairwise(starts.tolist())
        ]
    except UnicodeDecodeError as error:
        raise DamagedValueError(str(error)) from None


class Text(Codec):
    """Strings. A batch is a list, in which padding is the empty string."""

    kind = "str"

    def columns(self) -> list[Column]:
        return [Column(self.name)]

    def encode(self, staging: Staging, rows: list[Any]) -> None:
        texts = [self._to_text(value) for value in rows]
        encoded = (np.frombuffer(text.encode(errors="surrogatepass"), np.uint8) for text in texts)
        staging.put_each(self.name, stored_bytes(encoded, self.field.compress))

    def decode(self, gathered: Gathered, reading: Reading) -> Any:
        values = [self._from_text(text) for text in _decode_texts(gathered.columns[0], reading)]
        if gathered.real.ndim > 1:
            items, steps = gathered.real.shape
            values = [values[item * steps : (item + 1) * steps] for item in range(items)]
        return values[0] if reading.form is Form.ITEM else values

    def _to_text(self, value: Any) -> str:
        if not isinstance(value, str):
            raise SchemaError(
                f"field {self.name!r} holds strings, got {type(value).__name__}; fill in any "
                "nulls, or declare a field of other values as Field('json')"
            )
        return value

    def _from_text(self, text: str) -> Any:
        return text


class Json(Text):
    """Any JSON value. A batch is a list, in which padding is `None`."""

    kind = "json"

    def rows(self, values: Any) -> Any:
        """`None` for a dict that holds no values, and so does not show how many rows there are."""
        if not isinstance(values, Mapping):
            return super().rows(values)
        # A vector env's info: one dict, whose values run along the rows.
        columns = {key: self.rows(value) for key, value in values.items()}
        columns = {key: column for key, column in columns.items() if column is not None}
        if len({len(column) for column in columns.values()}) > 1:
            raise SchemaError(f"the values in field {self.name!r} have different numbers of rows")
        rows = zip(*columns.values(), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows] if columns else None

    def encode(self, staging: Staging, rows: list[Any] | None) -> None:
        super().encode(staging, [{}] * staging.count if rows is None else rows)

    def _to_text(self, value: Any) -> str:
        return to_json(value, f"field {self.name!r}")

    def _from_text(self, text: str) -> Any:
        try:
            return json.loads(text) if text else None
        except (ValueError, RecursionError) as error:
            raise DamagedValueError(str(error)) from None
