"""What the commands print. All text passes through `visible`, and none is read as markup."""

import functools
import json
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from diskreplay.common.urls import is_url, local_path, redact
from diskreplay.errors import NotLocalError
from diskreplay.inspection.formatting import plain, visible
from diskreplay.inspection.opening import Location

BAD_DATA, BAD_USAGE = 1, 2
URL_ERRORS = (ImportError, ValueError)
"""No client is installed for a URL, or it is malformed."""
TABLE_ROWS = 50
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
_UNLIMITED_WIDTH = 10_000


class LocalPath(click.Path):
    """Refuses a URL, of which `Path` would make a local folder named `s3:`."""

    def __init__(self, *, or_url: bool = False, **options: Any) -> None:
        """With `or_url`, a URL is given back as a string."""
        super().__init__(**options)
        self._or_url = or_url

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        if self._or_url and is_url(str(value).strip()):
            return value
        try:
            path = local_path(value)
        except NotLocalError:
            url = redact(str(value), str(value))
            advice = "`push` and `pull` copy a store to and from a URL"
            self.fail(f"{url} is a URL, not a local path; {advice}.", param, ctx)
        return super().convert(path, param, ctx)


EXISTING, NEW = LocalPath(exists=True), LocalPath()
STORE, FILE = LocalPath(exists=True, file_okay=False), LocalPath(dir_okay=False)
checkpoint_option = click.option(
    "--checkpoint", metavar="NAME", help="Read the store as it was at this checkpoint."
)
json_option = click.option(
    "--json", "as_json", is_flag=True, is_eager=True, help="Print JSON, for scripts."
)


def limit_option(usual: int = TABLE_ROWS, words: str = "Print at most so many") -> Decorator:
    """It goes with `json_option`, and gives `None` for no limit."""
    return click.option(
        "--limit",
        "-n",
        type=click.IntRange(1),
        callback=lambda context, _, given: given or (None if context.params["as_json"] else usual),
        help=f"{words}.  [default: {usual}, or all with --json]",
    )


def source_argument(command: Callable[..., Any]) -> Callable[..., Any]:
    """Give a command a store or a dataset as PATH, and --checkpoint. It gets them as `source`."""

    @functools.wraps(command)
    def run(path: Path, checkpoint: str | None, **options: Any) -> Any:
        return command(source=Location(path, checkpoint), **options)

    return click.argument("path", type=EXISTING)(checkpoint_option(run))


@contextmanager
def usage_errors(*kinds: type[Exception]) -> Iterator[None]:
    """Report these errors as bad usage."""
    try:
        yield
    except kinds as error:
        raise click.UsageError(f"{error}.") from None


def say(text: str = "") -> None:
    click.echo(visible(text))


def as_flag(name: str, value: Any) -> str:
    """A keyword argument as a command's option: `skip=['x']` is `--skip x`."""
    flag = "--role" if name == "roles" else f"--{name.replace('_', '-')}"
    if name == "compress" and isinstance(value, bool):
        value = "lossless" if value else "none"
    if value is True or value is ...:
        return flag
    if name == "roles":
        keys = {role: {...: "KEY", None: ""}.get(key, key) for role, key in value.items()}
        return " ".join(f"{flag} {r}={key and shlex.quote(key)}" for r, key in keys.items())
    values = value if isinstance(value, list) else [value]
    return " ".join(f"{flag} {shlex.quote(str(each))}" for each in values)


def complain(level: str, text: str) -> None:
    click.echo(f"diskreplay: {level}: {visible(text)}", err=True)


def print_json(document: object) -> None:
    click.echo(json.dumps(plain(document), indent=2))


def print_json_list(items: Iterable[object]) -> None:
    """A list that need not fit in memory, an item to a line."""
    click.echo("[", nl=False)
    for index, item in enumerate(items):
        click.echo(("," if index else "") + "\n  " + json.dumps(plain(item)), nl=False)
    click.echo("\n]")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with `>` aligns its column to the right; with `<` or neither, left."""
    columns = [
        Column(
            Text(visible(heading[1:] if heading.startswith(("<", ">")) else heading)),
            justify="right" if heading.startswith(">") else "left",
            overflow="fold",
        )
        for heading in headings
    ]
    table = Table(*columns, box=None, pad_edge=False, show_header=any(headings))
    for row in rows:
        table.add_row(*(Text(visible(cell)) for cell in row))
    # In a pipe, a row stays on one line.
    console = Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH)
    with console.capture() as captured:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))
