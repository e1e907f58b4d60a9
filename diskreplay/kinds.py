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
        """A view in which an item is a row.

        Args:
            stack: Above 1, `obs` and `next_obs` gain an axis of that many frames, oldest
                first. A mapping gives the depth for other fields by name.
            pad: What stands for frames from before the episode, or no longer in the ring: the
                earliest frame (`"repeat"`), or `"zeros"`.
            keys: The fields to read. `None`: all.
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
        """A view in which an item is a row and up to `n_step - 1` more of its episode.

        `reward` is their discounted sum; the end flags and `next_*` are the last row's.
        `batch.discount` is `gamma ** rows_used`, or 0 on termination. Without a stored
        `next_obs`, a row is an item only if it terminated or another follows it. `stack`, `pad`
        and `keys` are as for `steps`.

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
        """A view in which an item is `burn_in + length` consecutive rows of one episode.

        Its id is that of the first row after the burn-in. `partial=True` admits windows that run
        past the episode's end. Rows that do not exist are zeros, and false in `batch.mask`.

        With `cross_episodes`, an item follows its stream through the ends of episodes, and
        `batch.is_first` marks the rows that start one.
        """
        return self._view(sequences, length, burn_in, partial, cross_episodes, keys)

    def windows(
        self, offsets: Mapping[str, Iterable[int]], pad: Pad = "repeat", *, keys: Keys = None
    ) -> V:
        """A view in which an item is a row, with some fields read at steps around it.

        Args:
            offsets: The steps for the fields under each name, as in `{"obs": [-1, 0]}`. They gain
                an axis, and `batch.masks[name]` marks the steps that lie within the episode.
            pad: What stands for the others: the episode's nearest row (`"repeat"`), or `"zeros"`.
            keys: The fields to read. `None`: all.

        Raises:
            SchemaError: A name is no field's, or its offsets are not a list of integers.
        """
        return self._view(windows, offsets, pad, keys)

    def episodes(self, complete: bool = False, *, keys: Keys = None, bootstrap: bool = False) -> V:
        """A view in which an item is an episode, `[T, ...]`, with the id of its first row.

        Batches are padded with zeros, which are false in `batch.mask`.

        Args:
            complete: Whether to leave out episodes that are open or partly evicted.
            keys: The fields to read. `None`: all.
            bootstrap: Whether `obs` has `T + 1` steps, ending with the last `next_obs`.
        """
        return self._view(episodes, complete, bootstrap, keys)
