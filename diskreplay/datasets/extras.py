"""Importing a library that only some formats need."""

from collections.abc import Iterator
from contextlib import contextmanager

from diskreplay.common import extras
from diskreplay.errors import DatasetError


@contextmanager
def needing(extra: str) -> Iterator[None]:
    try:
        with extras.needing(extra, "this dataset"):
            yield
    except ModuleNotFoundError as error:
        raise DatasetError(str(error)) from error
