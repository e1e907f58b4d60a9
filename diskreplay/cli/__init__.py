"""The `diskreplay` command. What is slow to import is imported by the commands that need it."""

import gc
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import click

from diskreplay.cli import copying, inspect, mirroring, repairing, revising, rows, viewing  # noqa: F401
from diskreplay.cli.group import diskreplay
from diskreplay.cli.terminal import BAD_DATA, BAD_USAGE, as_flag, complain
from diskreplay.common.advice import spelling
from diskreplay.errors import DiskReplayError, NoCheckpointError

_INTERRUPTED = 130
_INSPECTING = ("info", "stats", "check", "episodes", "show", "view", "report")


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command, and exit with its status. An error is one line on stderr."""
    if arguments is None:
        arguments = sys.argv[1:]
        gc.freeze()  # Collecting the imported modules at exit would slow every short command.
    advice = _Advice(arguments[0] if arguments else "")
    with warnings.catch_warnings(), spelling(advice.spell):
        warnings.showwarning = lambda text, *_, **__: complain("warning", advice.complete(text))
        sys.exit(_run(arguments, advice))


class _Advice:
    """Spells the options in messages as flags, and says so where only `import` has those flags."""

    def __init__(self, command: str) -> None:
        self._command, self._flags = command, set[str]()

    def spell(self, name: str, value: object) -> str:
        self._flags.add(flag := as_flag(name, value))
        return flag

    def complete(self, message: object) -> str:
        text, command = str(message), self._command
        if command in _INSPECTING and any(f in text for f in self._flags):
            text += f" (Give options to `diskreplay import`, then run `{command}` on the store.)"
        return text


def _run(arguments: Sequence[str], advice: _Advice) -> int:
    try:
        return int(diskreplay.main(arguments, "diskreplay", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return BAD_USAGE
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "diskreplay"
        complain("error", f"{' '.join(error.format_message().split())} See '{command} --help'.")
        return BAD_USAGE
    except ModuleNotFoundError as error:
        complain("error", str(error))
        return BAD_USAGE
    except click.Abort:
        return _INTERRUPTED
    except click.ClickException as error:
        complain("error", error.format_message())
        return error.exit_code
    except (DiskReplayError, OSError) as error:
        if isinstance(error, OSError) and error.filename:
            complain("error", f"{error.strerror}: {error.filename}")
        else:
            complain("error", advice.complete(error))
        misuse = FileExistsError | FileNotFoundError | NotADirectoryError | NoCheckpointError
        return BAD_USAGE if isinstance(error, misuse) else BAD_DATA
