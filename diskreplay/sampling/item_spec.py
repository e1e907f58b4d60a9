"""What an item reads around its own row, checked for sense before any schema is known."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Literal, NamedTuple

from diskreplay.errors import SchemaError
from diskreplay.fields.arguments import MAX_STEPS, as_integers, check_count

Keys = str | Iterable[str] | None
Stack = int | Mapping[str, int]
Pad = Literal["repeat", "zeros"]
AT_ITEM, AT_LAST, AT_FOLLOWER = range(3)
"""What steps count from: the item's own row, the last row that it uses, or the row after that."""


class Steps(NamedTuple):
    """The steps at which a field is read."""

    offsets: Sequence[int] = (0,)
    anchor: int = AT_ITEM
    axis: bool = False
    """Whether they make an axis. If not, there is one."""
    repeat: bool = False
    """Whether a step outside the episode is its nearest row, and not zeros."""
    to_last: bool = False
    """Whether the axis grows by as many steps as the longest item of the batch has ahead."""


class Rule(NamedTuple):
    """Which rows can be items: those that enough rows follow, or those that head an episode."""

    followers: int = 0
    or_terminated: bool = False
    cross_episodes: bool = False
    heads: bool = False
    complete: bool = False
    stride: int = 1
    """Of those, only the rows at every so many steps of their episode, or of their stream."""


@dataclass(frozen=True)
class ItemSpec:
    """Every kind of view is a value of this."""

    name: str = "steps"
    """The call that made it, for messages."""
    keys: tuple[str, ...] | None = None
    every: Steps | None = None
    """The steps of all fields, which `batch.mask` covers."""
    windows: tuple[tuple[str, Steps], ...] = ()
    """The steps of the fields under each name, which `batch.masks` covers."""
    cross_episodes: bool = False
    stack: int | tuple[tuple[str, int], ...] = 1
    repeat: bool = True
    """Whether stacks are padded with their earliest frame."""
    n_step: int = 1
    gamma: float | None = None
    """Given if rewards are summed over `n_step` rows."""
    bootstrap: bool = False
    rule: Rule | None = None
    packed: bool = False
    """Whether ragged fields are joined, and not padded."""
    sizes: bool = False
    """Whether an item has the size of its one key, in place of the values."""
    call: str = field(default="", compare=False)
    """The arguments that settle its `shape`, for messages."""

    def shape(self) -> object:
        """What the views of a mix must agree on, besides their fields."""
        return self.name, self.every, dict(self.windows), self.cross_episodes, self.packed

    def describe(self) -> str:
        """`shape`, as the call that gives it."""
        return f"{self.name}({self.call})" + ".packed()" * self.packed


def _keys(keys: Keys) -> tuple[str, ...] | None:
    if keys is None:
        return None
    names = (keys,) if isinstance(keys, str) else tuple(keys)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"keys must be field names, got {keys!r}")
    return names


def _stack(stack: Stack) -> int | tuple[tuple[str, int], ...]:
    if isinstance(stack, Mapping):
        return tuple((name, check_count(k, f"stack[{name!r}]")) for name, k in stack.items())
    return check_count(stack, "stack")


def _repeats(pad: Pad) -> bool:
    if pad not in ("repeat", "zeros"):
        raise SchemaError(f"pad must be 'repeat' or 'zeros', got {pad!r}")
    return pad == "repeat"


def steps(stack: Stack, pad: Pad, keys: Keys) -> ItemSpec:
    return ItemSpec("steps", _keys(keys), stack=_stack(stack), repeat=_repeats(pad))


def transitions(n_step: int, gamma: float, stack: Stack, pad: Pad, keys: Keys) -> ItemSpec:
    if not 0 <= gamma <= 1:
        raise ValueError(f"gamma must be from 0 to 1, got {gamma!r}")
    n_step = check_count(n_step, "n_step")
    return replace(steps(stack, pad, keys), name="transitions", n_step=n_step, gamma=float(gamma))


def sequences(
    length: int, burn_in: int, partial: bool, cross: bool, keys: Keys, stride: int
) -> ItemSpec:
    length, burn_in = check_count(length, "length"), check_count(burn_in, "burn_in", 0)
    every, cross = Steps(range(-burn_in, length), axis=True), bool(cross)
    followers, stride = 0 if partial else length - 1, check_count(stride, "stride")
    rule = Rule(followers, cross_episodes=cross, stride=stride) if followers or stride > 1 else None
    text = f"{length}, {burn_in=}, cross_episodes={cross}"
    return ItemSpec("sequences", _keys(keys), every, cross_episodes=cross, rule=rule, call=text)


def windows(offsets: Mapping[str, Iterable[int]], pad: Pad, keys: Keys) -> ItemSpec:
    if not (isinstance(offsets, Mapping) and all(isinstance(name, str) for name in offsets)):
        raise SchemaError(
            f"offsets maps names to lists of steps, as in {{'obs': [-1, 0]}}; got {offsets!r:.80}"
        )
    steps = {n: Steps(_offsets(n, o), axis=True, repeat=_repeats(pad)) for n, o in offsets.items()}
    text = f"{offsets!r:.200}, {pad=}"
    return ItemSpec("windows", _keys(keys), windows=tuple(steps.items()), call=text)


def _offsets(name: str, given: Any) -> tuple[int, ...]:
    try:
        listed = given if hasattr(given, "ndim") else list(islice(given, MAX_STEPS + 1))
        steps = as_integers(listed, name, flat=False)
        if (
            steps.ndim == 1
            and 0 < len(steps) <= MAX_STEPS
            and -MAX_STEPS <= steps.min() <= steps.max() <= MAX_STEPS
        ):
            return tuple(steps.tolist())
    except (TypeError, SchemaError):
        pass
    raise SchemaError(
        f"the offsets of {name!r} must be a list of 1 to {MAX_STEPS} integers, none further than "
        f"that from 0; got {given!r:.80}"
    )


def episodes(complete: bool, bootstrap: bool, keys: Keys) -> ItemSpec:
    every, rule = Steps(axis=True, to_last=True), Rule(heads=True, complete=bool(complete))
    return ItemSpec("episodes", _keys(keys), every, bootstrap=bool(bootstrap), rule=rule)
