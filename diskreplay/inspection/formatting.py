"""Formats numbers, names and values for a terminal, a page or JSON."""

import json
import math
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np

from diskreplay.fields.field import widened
from diskreplay.stats.summaries import Moments

QUANTILES = (0.01, 0.25, 0.5, 0.75, 0.99)
MAX_DIMENSIONS = 1024
"""The most numbers of a field that are measured, named or drawn one by one."""
SHOWN_VALUES = 20
"""How many of a label's values are listed by default."""
_SHOWN_IDS, _CHARACTERS_PER_NUMBER = 30, 10


def visible(text: object, limit: int | None = None) -> str:
    """Text with its control characters spelled out, so that none can act on a terminal."""
    text = str(text)
    if limit is not None and len(text) > limit:
        text = text[: limit - 1] + "…"
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def plain(value: Any) -> Any:
    """As strict JSON. A number that JSON lacks becomes a string, such as `"nan"` or `"(1+2j)"`."""
    if isinstance(value, np.ndarray | np.generic):
        value = widened(np.asarray(value))
        kind = value.dtype.kind
        fits = kind in "biuU" or (kind == "f" and np.isfinite(value).all())
        return value.tolist() if fits else plain(value.tolist())
    if isinstance(value, dict):
        return {str(key): plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    fits = math.isfinite(value) if isinstance(value, float) else isinstance(value, int | str | None)
    return value if fits else str(value)


def number(value: float | None) -> str:
    """Whole numbers in full, and others to four digits."""
    if value is None:
        return "-"
    if 1000 <= abs(value) < 1e12 or (abs(value) < 1000 and value % 1 == 0):
        return f"{value:,.0f}"
    return f"{value:.4g}"


def spelled(value: bool | float | str) -> str:
    """A label's value, so that no two look alike: 0.7 for a float32's, and others in full."""
    if isinstance(value, bool | str):
        return value if isinstance(value, str) else str(value).lower()
    is_narrow = value % 1 > 0 and abs(value) < 1e4 and float(np.float32(value)) == value
    return str(np.float32(value) if is_narrow else value).removesuffix(".0")


def counted(count: int, noun: str) -> str:
    """As in `1 row` and `1,000 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def form(field: Mapping[str, Any]) -> str:
    """A field of `info`, as in `uint8[84, 84]`. A ragged axis is a star."""
    axes = ", ".join("*" if axis is None else str(axis) for axis in field["shape"] or ())
    return (field["dtype"] or "any") + (f"[{axes}]" if axes else "")


def brief(value: Any, room: int) -> str:
    """An array, a text or JSON, in the space of about `room` numbers."""
    if not isinstance(value, np.ndarray | np.generic):
        return visible(json.dumps(value, ensure_ascii=False), room * _CHARACTERS_PER_NUMBER)
    if value.size <= room:
        return _in_brackets(plain(value))
    figures = Moments.of_finite(np.asarray(value)).plain()
    flaws = f", {figures['non_finite']:,} non-finite" if figures["non_finite"] else ""
    holds = form({"dtype": str(value.dtype), "shape": value.shape})
    return f"{holds} {number(figures['min'])} to {number(figures['max'])}{flaws}"


def _in_brackets(value: Any) -> str:
    if isinstance(value, list):
        return f"[{' '.join(map(_in_brackets, value))}]"
    if not isinstance(value, float):
        return str(value).lower()
    # A large number keeps its fraction, since a clock changes only there.
    return f"{round(value, 3):.15g}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def dimension_names(attrs: Mapping[str, Any], name: str, shape: Any) -> list[str]:
    """Those in `attrs["names"]`, for this field or the `X` of a `next_X`, or else the indices."""
    names = attrs.get("names")
    for key in (name, name.replace("next_", "", 1)) if isinstance(names, Mapping) else ():
        if isinstance(given := attrs["names"].get(key), list) and len(given) == math.prod(shape):
            return [str(part) for part in given[:MAX_DIMENSIONS]]
    return [", ".join(map(str, index)) for index in islice(np.ndindex(*shape), MAX_DIMENSIONS)]


def indexed(name: str, dimension: str) -> str:
    """As in `action[3]` and `state[elbow]`. A single number has no index."""
    return f"{name}[{dimension}]" if dimension else name


def compression(field: Mapping[str, Any]) -> str:
    """How a field of `info` is compressed: in one word, or none."""
    return "compressed" if field["compress"] is True else field["compress"] or ""


def some_ids(finding: Mapping[str, Any]) -> str:
    """The first ids of a finding of `check`."""
    ids = finding["ids"][:_SHOWN_IDS]
    rest = finding["count"] - len(ids)
    return ", ".join(map(str, ids)) + (f" and {rest:,} more" if rest else "")
