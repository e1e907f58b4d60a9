"""Importing a library that comes with an extra."""

from collections.abc import Iterator
from contextlib import contextmanager


def advice(extra: str) -> str:
    # By path: the project is not on PyPI, where its name could be anyone's.
    return f"install diskreplay[{extra}], with pip install '.[{extra}]' in a clone of diskreplay"


@contextmanager
def needing(extra: str, what: str = "this") -> Iterator[None]:
    """Have an import that fails inside the block name the extra that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"{what} needs the module {error.name}; {advice(extra)}"
        raise ModuleNotFoundError(message, name=error.name) from None
