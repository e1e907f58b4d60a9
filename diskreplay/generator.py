"""The sampling generator: SplitMix64, whose whole state is one counter."""

from typing import Any

import numpy as np

from diskreplay.storage.layout import Array
from diskreplay.storage.native import brief_kernel, inner

U = np.uint64
_STATES = 1 << 62


@inner
def uniform(counter: int) -> Any:
    """The random number for this value of the counter, from 0 up to 1."""
    bits = U(counter) * U(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> U(30))) * U(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> U(27))) * U(0x94D049BB133111EB)
    return np.int64((bits ^ (bits >> U(31))) >> U(11)) * 2.0**-53


@inner
def below(counter: int, limit: int) -> int:
    return min(int(uniform(counter) * limit), limit - 1)


@brief_kernel
def draw_integers(counter: int, low: int, high: int, out: Array) -> None:
    for index in range(len(out)):
        out[index] = low + below(counter + index, high - low)


@brief_kernel
def draw_sources(counter: int, weights: Array, out: Array) -> None:
    """Indices in random order, each as often as its weight asks, to within one.

    It uses `len(out) + 1` numbers.
    """
    step, offset = weights.sum() / len(out), uniform(counter + len(out))
    source, reached, last = 0, weights[0], np.flatnonzero(weights)[-1]
    for index in range(len(out)):
        while source < last and (index + offset) * step >= reached:
            source += 1
            reached += weights[source]
        other = below(counter + index, index + 1)
        out[index] = out[other]
        out[other] = source


class Generator:
    """A stream of random numbers that is cheap to start, and to save."""

    def __init__(self, *seed: int) -> None:
        """From any non-negative integers, or from the system's entropy if there are none."""
        sequence = np.random.SeedSequence(seed or None)
        self.state = int(sequence.generate_state(1, np.uint64)[0]) % _STATES

    def take(self, count: int) -> int:
        """Set aside `count` numbers, and give the counter of the first."""
        counter = self.state
        self.state = (counter + count) % _STATES
        return counter

    def integers(self, low: int, high: int, count: int) -> Array:
        out = np.empty(count, np.int64)
        draw_integers(self.take(count), low, high, out)
        return out

    def sources(self, weights: Array, count: int) -> Array:
        out = np.zeros(count, np.int64)
        draw_sources(self.take(count + 1), weights, out)
        return out

    def numpy(self) -> np.random.Generator:
        """A NumPy generator seeded from this one, for draws that are not on the hot path."""
        return np.random.default_rng(self.take(1))
