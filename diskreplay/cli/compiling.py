"""The command that compiles the kernels ahead of time."""

import os
import subprocess
import sys
from pathlib import Path

import click

from diskreplay.cli.terminal import say


@click.command()
def compile() -> None:
    """Compile the kernels now, so that no later run waits for them.

    The code runs on any CPU of this architecture (on x86-64, any with AVX2). It is kept in the
    folder that DISKREPLAY_CACHE_DIR names, or else in ~/.cache/diskreplay.

    \b
    Example:
      export DISKREPLAY_CACHE_DIR=/opt/diskreplay
      diskreplay compile    # in a container image, after the last pip install
    """
    from diskreplay.storage import kernelcache

    if problem := kernelcache.problem():
        raise click.ClickException(problem)
    say("Compiling the kernels, which takes up to a minute")
    name, features = kernelcache.portable_cpu()
    settings = {
        "NUMBA_CPU_NAME": name,
        "NUMBA_CPU_FEATURES": features,
        "DISKREPLAY_CACHE_DIR": str(kernelcache.FOLDER.parent),
    }
    # In a new process, since Numba chooses its CPU once; and beside this copy of the package.
    command = [sys.executable, "-m", "diskreplay.cli.rehearsal"]
    if subprocess.call(command, env=os.environ | settings, cwd=Path(__file__).parents[2]):
        raise click.ClickException("not every kernel was compiled and kept")
    say(f"They are in {kernelcache.FOLDER}")


COMMANDS = [compile]
