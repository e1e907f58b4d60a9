"""Labels and filters as people type them, in a command or in the viewer."""

import math
import re
from collections.abc import Collection, Mapping

from diskreplay.common.types import Array

Value = bool | float | str
UNSET = "is unset"
_SIGNS = {">=": "≥", "<=": "≤", "!=": "≠", "==": "="}
_TEST = r"\s*(?P<test>[<>!=]=|[=≠<>≥≤]|(?<=\s)has(?=\s)|(?<=\s)is unset$)\s*(?P<value>.*)"
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]*)?")
_QUOTED = re.compile(r"""(["'])((?:(?!\1).)*)\1""", re.DOTALL)
_JOINS = re.compile(r"\s+(?:and|or)\s+(?:not\s+)?|\s*[,;&|]+\s*", re.IGNORECASE)
_BOOLS = {"true": True, "false": False}
_EXACT_INTEGERS = 2**53


def typed_number(text: str) -> float:
    """Takes "1,000" as it is printed. "1,5" could be either of two numbers, so it raises."""
    digits = text.strip().replace("\N{MINUS SIGN}", "-")
    try:
        value = float(digits.replace(",", "") if _THOUSANDS.fullmatch(digits) else digits)
    except ValueError:
        value = math.nan
    if math.isnan(value):
        raise ValueError(f"{text!r} is not a number, such as 0.5 or 1,000")
    return value


def typed_value(text: str, column: Array | None = None) -> Value:
    """A value of the kind that this column holds, or `ValueError`.

    With no column, as for a new label, only `true`, `false` and a plain number are not text: so
    `007`, `0x10` and `no` are. Quotes make text of those too.
    """
    if column is None or column.dtype.kind in "UO":
        if (quoted := _QUOTED.fullmatch(text)) and _plain(quoted[2]) is not None:
            return quoted[2]
        return text if column is not None or (value := _plain(text)) is None else value
    if column.dtype.kind != "b":
        return typed_number(text)
    if (value := (_BOOLS | {"yes": True, "no": False}).get(text.strip().lower())) is None:
        raise ValueError(f"{text!r} is not true or false")
    return value


def _unquoted(text: str) -> str:
    return quoted[2] if (quoted := _QUOTED.fullmatch(text)) else text


def typed_text(text: str, column: Array, names: Collection[str]) -> str:
    """What a filter means by a text that no episode has: that text, without any quotes.

    Raises `ValueError` for the rest of a longer filter, which every episode would differ from.
    """
    if quoted := _QUOTED.fullmatch(text):
        return quoted[2]
    parts = _JOINS.split(text)
    has_tests = any(typed_filter(part, names)[0] in names for part in parts[1:])
    is_list = all((column == _unquoted(part)).any() for part in parts)
    if has_tests or is_list or text.startswith(tuple("=!>")):
        raise ValueError(
            f"no episode has {text!r}. A filter is one test (=, !=, <, <=, >, >= or has) of one "
            "value, so give several filters; or put it in quotes if it is one text"
        )
    return text


def _plain(text: str) -> bool | float | None:
    if not _PLAIN_NUMBER.fullmatch(text):
        return _BOOLS.get(text.lower())
    # A label holds a float64, which would round a long serial number.
    limit = _EXACT_INTEGERS if text.lstrip("-").isdigit() else math.inf
    return float(text) if abs(float(text)) < limit else None


def typed_label(text: str, labels: Mapping[str, Array]) -> tuple[str, Value]:
    """The name and value in `NAME=VALUE`; `NAME` alone is true. Raises `ValueError`."""
    name, equals, value = (part.strip() for part in text.partition("="))
    column = labels.get(name)
    if equals and not value:
        raise ValueError(f"{text!r} has no value; to take the label off, remove it")
    if not equals and column is not None and column.dtype.kind != "b":
        raise ValueError(f"label {name!r} needs a value, as in {name}=VALUE")
    try:
        return name, typed_value(value, column) if equals else True
    except ValueError as error:
        raise ValueError(f"{error}, which label {name!r} holds") from None


def typed_filter(text: str, names: Collection[str]) -> tuple[str, str, Value]:
    """The column, test and value in `return >= 0.7`, for `passing`. `NAME` alone is `NAME=true`.

    `names` are tried first, the longest first, since a name may have a sign or "has" in it.
    """
    if (text := text.strip()) not in names:
        for name in (*map(re.escape, sorted(names, key=len, reverse=True)), ".*?"):
            if found := re.fullmatch(f"(?P<name>{name}){_TEST}", text, re.DOTALL):
                return found["name"], _SIGNS.get(found["test"], found["test"]), found["value"]
    return text, "=", True
