"""Names an option in a message as its reader would type it: in Python, or on the command line."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Spelling = Callable[[str, Any], str]


def _as_argument(name: str, value: Any) -> str:
    return f"{name}=" if value is ... else f"{name}={value!r}".replace(": Ellipsis", ": ...")


# Not a context variable, since messages are also made on the threads that a command starts.
_spellings: list[Spelling] = [_as_argument]


def option(name: str, value: Any = ...) -> str:
    """A keyword argument, as in `skip=['depth']`; under a command, as in `--skip depth`.

    `...` stands for a value that the reader must choose. Call it when the message is made, not
    when its module is imported.
    """
    return _spellings[-1](name, value)


@contextmanager
def spelling(spell: Spelling) -> Iterator[None]:
    """Have `option` answer with `spell(name, value)`, in the whole process."""
    _spellings.append(spell)
    try:
        yield
    finally:
        _spellings.pop()
