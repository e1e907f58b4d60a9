"""The progress bar of a long copy or scan."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial


@contextmanager
def progress_bar(
    verb: str, total: int, wanted: bool, in_bytes: bool = False
) -> Iterator[Callable[[int], None]]:
    """Give a function that counts more as done. If `wanted`, a bar is drawn on a terminal."""
    from rich.console import Console  # Slow to import, and most runs draw no bar.
    from rich.progress import DownloadColumn, MofNCompleteColumn, Progress

    shown = wanted and sys.stderr is not None and sys.stderr.isatty()
    with Progress(
        *Progress.get_default_columns(),
        DownloadColumn() if in_bytes else MofNCompleteColumn(),
        console=Console(stderr=True, quiet=not shown),  # Rich 13 ends even a hidden bar's line.
        transient=True,
        redirect_stdout=False,
        disable=not shown,
    ) as bar:
        yield partial(bar.advance, bar.add_task(verb, total=total))
