"""What several test files share."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


def shared(relative):
    """A public data file, kept outside the project. The test skips without it."""
    path = ROOT.parent / "shared" / "data" / relative
    if not path.exists():
        pytest.skip(f"needs the public data file {relative}")
    return path


def run_python(*arguments, timeout=300, cwd=ROOT):
    """Run Python in a process of its own, require success, and return what it printed."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def python_blocks(page):
    """The Python examples in a page of the manual."""
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), flags=re.S)
