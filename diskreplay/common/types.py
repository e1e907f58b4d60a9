"""The type of arrays, and the limits of the numbers that name rows and streams."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]

MAX_STREAMS = 1 << 20
SOURCE_SHIFT = 48
"""In a mix, an id has the index of its view above this bit."""
MAX_IDS = 1 << SOURCE_SHIFT
