"""The calls that make a buffer's views. A sharded buffer has them too."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

from diskreplay.reading.offsets import (
    Keys,
    Offsets,
    Pad,
    Stack,
    episodes,
    sequences,
    steps,
    transitions,
    windows,
)

V = TypeVar("V")


class ViewKinds(Generic[V]):
    @abstractmethod
    def _view(self, make: Callable[..., Offsets], *arguments: Any) -> V: ...

    def steps(self, stack: Stack = 1, pad: Pad = "repeat", *, keys: Keys = None) -> V:
        """A view in which an item is one row.

        Args:
            stack: Frame stacking. Above 1, `obs` and `next_obs` become `[stack, ...]`, oldest frame
                first. A mapping such as `{"obs/image": 4}` stacks the fields that it names.
            pad: What replaces frames that are evicted or before the episode's start: its earliest
                frame (`"repeat"`), or `"zeros"`.
            keys: The fields to read, each with all that is nested in it. `None` reads all.
        """
        return self._view(steps, stack, pad, keys)

    def transitions(
        self,
        n_step: int = 1,
        gamma: float = 0.99,
        stack: Stack = 1,
        pad: Pad = "repeat",
        *,
        keys: Keys = None,
    ) -> V:
        """A view in which an item is a transition, for a TD target.

        The target is `batch["reward"] + batch.discount * value(batch["next_obs"])`. If `next_obs`
        is not stored, it is the following row's `obs`, and a row is an item only if it has a
        following row or terminated. `stack`, `pad` and `keys` are as for `steps`.

        Args:
            n_step: How many rows an item covers, or fewer at an episode's end. `reward` is their
                discounted sum; the end flags and `next_*` fields are those of the last.
            gamma: The discount factor. `batch.discount` is `gamma ** rows`, or 0 on termination.

        Raises:
            SchemaError: The store has no reward, or no end flag.
        """
        return self._view(transitions, n_step, gamma, stack, pad, keys)

    def sequences(
        self,
        length: int,
        burn_in: int = 0,
        partial: bool = False,
        *,
        cross_episodes: bool = False,
        keys: Keys = None,
    ) -> V:
        """A view in which an item is consecutive rows of an episode, `[burn_in + length, ...]`.

        Rows that do not exist are zeros, and false in `batch.mask`, which is `[B, T]`.

        Args:
            length: The rows to train on. The first of them gives the item its id.
            burn_in: The rows before those, to warm up a recurrent state.
            partial: Whether to include sequences that run past the episode's end.
            cross_episodes: Whether a sequence runs on into its stream's next episode, as in
                Dreamer. `batch.is_first` then marks the rows that start an episode.
            keys: As for `steps`.
        """
        return self._view(sequences, length, burn_in, partial, cross_episodes, keys)

    def windows(
        self, offsets: Mapping[str, Iterable[int]], pad: Pad = "repeat", *, keys: Keys = None
    ) -> V:
        """A view in which an item is a row with some fields read at nearby steps: action chunks.

        Args:
            offsets: For each field, the steps to read, counted from the item's row, as in
                `{"obs": [-1, 0], "action": range(16)}`. The field becomes `[len(steps), ...]`, and
                `batch.masks[name]` marks the steps that lie within the episode.
            pad: What replaces the others: the episode's nearest row (`"repeat"`), or `"zeros"`.
            keys: As for `steps`.

        Raises:
            SchemaError: There is no such field, or its offsets are not a list of integers.
        """
        return self._view(windows, offsets, pad, keys)

    def episodes(self, complete: bool = False, *, keys: Keys = None, bootstrap: bool = False) -> V:
        """A view in which an item is an episode, `[T, ...]`, with the id of its first row.

        A batch is padded with zeros to its longest episode. `batch.mask` marks the real steps.

        Args:
            complete: Whether to leave out episodes that are open, interrupted or partly evicted.
            keys: As for `steps`.
            bootstrap: Whether `obs` has `T + 1` steps, ending with the last `next_obs`.
        """
        return self._view(episodes, complete, bootstrap, keys)
