"""What several test files share."""

import atexit
import multiprocessing
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import threading
import types
from pathlib import Path

import pytest

from tools.bench import measure

ROOT = Path(__file__).resolve().parent.parent
PATIENCE = 300
"""Seconds after which a wait is taken for a hang."""

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["tests.preloaded"])


def shared(relative):
    """A public data file, kept outside the project. The test skips without it."""
    path = ROOT.parent / "shared" / "data" / relative
    if not path.exists():
        pytest.skip(f"needs the public data file {relative}")
    return path


def run_python(*arguments, timeout=PATIENCE, cwd=ROOT):
    """Run Python in a process of its own, require success, and return what it printed."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_warm(option, program, *arguments, cwd=ROOT, status=0):
    """As `run_python` with `-c` or `-m`, but forked from a server that has imported torch."""
    with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as err:
        setting = cwd, dict(os.environ), out.name, err.name
        child = _SERVER.Process(target=_run, args=(option, program, arguments, *setting))
        child.start()
        child.join(PATIENCE)
        child.kill()
        printed = out.read()
        assert child.exitcode == status, printed + err.read()
    return printed


def _run(option, program, arguments, cwd, environment, *outputs):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, name in enumerate(outputs, 1):
        os.dup2(os.open(name, os.O_WRONLY), descriptor)
    sys.argv = [option, *map(str, arguments)]
    try:
        if option == "-m":
            runpy.run_module(program, run_name="__main__", alter_sys=True)
        else:
            sys.modules["__main__"] = main = types.ModuleType("__main__")
            exec(program, vars(main))
    finally:
        atexit._run_exitfuncs()  # Which multiprocessing leaves out.


def settle():
    """Wait for the files that writers make ahead, so that a look at the disk has one answer."""
    for thread in threading.enumerate():
        if thread.name == "diskreplay-file":
            thread.orders.put((done := threading.Event()).set)
            while thread.is_alive() and not done.wait(0.001):
                pass


def folder_bytes(folder):
    settle()
    return measure.folder_bytes(folder)


def copy_live(store, target):
    """Copy a store whose writer is open, as a kill would leave it."""
    settle()
    return shutil.copytree(store, target)


def chunk_of(buffer, id):
    """The chunk that holds a row, and the row's slot in it, for tests that damage its bytes."""
    table = buffer.store.latest().table
    ((number, slot, _, _),) = table.clip(id, id + 1)
    return table.chunks[number], slot


def python_blocks(page):
    """The Python examples in a page of the manual."""
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), flags=re.S)
