"""What one item of a view is, checked for sense before any schema is known."""

import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

MAX_STEPS = 1 << 20
Keys = str | Iterable[str] | None
Stack = int | Mapping[str, int]
Pad = Literal["repeat", "zeros"]


def count(value: Any, name: str, least: int = 1, most: int = MAX_STEPS) -> int:
    """`value` as an int. A whole float, such as `1e6`, will do."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a whole number, got {value!r}")
    if not (least <= float(value) <= most and float(value).is_integer()):
        raise ValueError(f"{name} must be a whole number from {least} to {most}, got {value!r}")
    return int(value)  # type: ignore[call-overload,no-any-return]


def seed(value: Any) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < 0:
        raise ValueError(f"seed must be an integer that is not negative, got {value!r}")
    return int(value)


@dataclass(frozen=True)
class Spec:
    kind: Literal["steps", "transitions", "sequences", "episodes"] = "steps"
    keys: tuple[str, ...] | None = None
    stack: int | tuple[tuple[str, int], ...] = 1
    repeat: bool = True
    length: int = 1
    """The rows of an item from its own on: a transition's `n_step`, or a sequence's length."""
    gamma: float = 1.0
    burn_in: int = 0
    partial: bool = False
    complete: bool = False
    bootstrap: bool = False


def _keys(keys: Keys) -> tuple[str, ...] | None:
    if keys is None:
        return None
    names = (keys,) if isinstance(keys, str) else tuple(keys)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"keys must be field names, got {keys!r}")
    return names


def _stack(stack: Stack) -> int | tuple[tuple[str, int], ...]:
    if isinstance(stack, Mapping):
        return tuple((name, count(depth, f"stack[{name!r}]")) for name, depth in stack.items())
    return count(stack, "stack")


def _repeats(pad: Pad) -> bool:
    if pad not in ("repeat", "zeros"):
        raise ValueError(f"pad must be 'repeat' or 'zeros', got {pad!r}")
    return pad == "repeat"


def steps(stack: Stack, pad: Pad, keys: Keys) -> Spec:
    return Spec("steps", _keys(keys), _stack(stack), _repeats(pad))


def transitions(n_step: int, gamma: float, stack: Stack, pad: Pad, keys: Keys) -> Spec:
    if not 0 <= gamma <= 1:
        raise ValueError(f"gamma must be from 0 to 1, got {gamma!r}")
    length = count(n_step, "n_step")
    return Spec("transitions", _keys(keys), _stack(stack), _repeats(pad), length, float(gamma))


def sequences(length: int, burn_in: int, partial: bool, keys: Keys) -> Spec:
    length, burn_in = count(length, "length"), count(burn_in, "burn_in", 0)
    return Spec("sequences", _keys(keys), length=length, burn_in=burn_in, partial=bool(partial))


def episodes(complete: bool, bootstrap: bool, keys: Keys) -> Spec:
    return Spec("episodes", _keys(keys), complete=bool(complete), bootstrap=bool(bootstrap))
