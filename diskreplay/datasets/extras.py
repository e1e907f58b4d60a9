"""Importing a library that only some formats need."""

from collections.abc import Iterator
from contextlib import contextmanager

from diskreplay.errors import DatasetError


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Have an import that fails inside the block name the extra that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise DatasetError(f"{error}; run: pip install 'diskreplay[{extra}]'") from error
