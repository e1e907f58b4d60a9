"""The first run: how kernels are compiled, kept and found again."""

import gc
import importlib
import os
import re
import shutil
import signal
import subprocess
import sys

import numba
import numpy as np
import pytest

from diskreplay.cli import main, rehearsal
from diskreplay.storage import deferring, kernelcache
from diskreplay.storage.compiler import Kernel
from diskreplay.storage.native import deferred, kernel
from tests.helpers import ROOT

PROBE = """
import sys
import numpy as np
from diskreplay.amount import AMOUNT
from diskreplay.storage.native import deferred, kernel

@deferred
def add(values, amount) -> None:
    values[0] += amount

@kernel
def more(x):
    values = np.empty(1, type(x))
    values[0] = x
    add(values, AMOUNT)
    return values

unpickled = set()
sys.addaudithook(lambda event, names: event == "pickle.find_class" and unpickled.add(names[1]))
print(*more(1), *more(0.5), *unpickled)
"""


def double(x):
    return 2 * x


@deferred
def triple(x) -> int:
    return 3 * x


@deferred
def pick(table, last) -> int:
    return np.int64(table[1, -1 if last else 0])


def compiles():
    """Whether a process that has not yet used `double` has to compile it."""
    fresh = kernel(double)
    assert fresh(21) == 42
    return bool(fresh._body.overloads)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(kernelcache, "FOLDER", tmp_path / "cache" / kernelcache.FOLDER.name)
    monkeypatch.setattr(kernelcache, "failures", [])
    return kernelcache.FOLDER


def test_a_change_in_another_file_compiles_again_and_says_so_once(tmp_path):
    site, unwanted = tmp_path / "site", shutil.ignore_patterns("*.nb[ci]")
    package = shutil.copytree(ROOT / "diskreplay", site / "diskreplay", ignore=unwanted)
    (package / "probe.py").write_text(PROBE)
    settings = os.environ | {"DISKREPLAY_CACHE_DIR": str(tmp_path / "cache")}
    settings["NUMBA_DISABLE_JIT"] = "1"  # As set to debug one's own functions.
    for amount, printed, notices in (1, "2 1.5", 1), (2, "3 2.5", 1), (1, "2 1.5", 0):
        (package / "amount.py").write_text(f"AMOUNT = {amount}")
        before, command = set(site.rglob("*")), [sys.executable, "-Bm", "diskreplay.probe"]
        done = subprocess.run(command, cwd=site, env=settings, capture_output=True, text=True)
        # The class of the result is a constant that Numba puts into the machine code.
        assert done.stdout.strip() == f"{printed} ndarray", done.stderr
        assert done.stderr.count("`diskreplay compile`") == notices
        assert set(site.rglob("*")) == before


def test_a_kernel_follows_the_constants_that_it_was_imported_with(folder):
    """They differ from the files' if the package was upgraded after the process began."""
    source = "amount = kernel(lambda: AMOUNT); more = kernel(lambda x: x + amount())"
    for amount in 1, 2:
        scope = {"__name__": __name__, "kernel": kernel, "AMOUNT": amount}
        exec(source, scope)
        assert scope["more"](1) == 1 + amount

    def adder(amount):
        return kernel(lambda x: x + amount)

    assert [adder(amount)(1) for amount in (1, 2)] == [2, 3]


def test_a_deferred_function_is_compiled_when_reached_and_ctrl_c_waits_for_it(folder, monkeypatch):
    tripled, save = kernel(lambda x: triple(x) if x > 1 else x), kernelcache.save
    assert tripled(1) == 1 and len(list(folder.iterdir())) == 1

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        save(*arguments)

    monkeypatch.setattr(kernelcache, "save", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            tripled(2)
    finally:
        signal.signal(signal.SIGINT, before)
    assert len(list(folder.iterdir())) == 2
    assert tripled(2) == 6 and gc.isenabled()


def test_a_deferred_function_is_compiled_for_the_types_that_its_caller_has(folder):
    table = np.arange(12, dtype=np.uint8).reshape(3, 4)
    frozen = np.frombuffer(table.astype(np.int32).tobytes(), np.int32).reshape(3, 4)
    corner = kernel(lambda table, last: pick(table, last))
    for each in table.T, table[::-1, ::2], frozen:
        assert [corner(each, last) for last in (False, True)] == [each[1, 0], each[1, -1]]


def test_a_kernel_is_loaded_only_if_it_is_whole_and_nobody_else_could_write_it(folder):
    assert compiles() and not compiles()
    (file,) = folder.iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert compiles() and not compiles()
    file.chmod(0o664)
    assert compiles() and not compiles()
    folder.chmod(0o757)
    assert compiles() and "another user" in kernelcache.problem()
    if os.geteuid() == 0:
        folder.chmod(0o755)
        os.chown(folder, 54321, 54321)
        assert compiles()


def test_with_nowhere_to_keep_them_kernels_work_and_the_command_fails(folder, capsys):
    folder.parent.touch()
    assert compiles() and compiles()
    with pytest.raises(SystemExit, match="1"):
        main(["compile"])
    assert "set DISKREPLAY_CACHE_DIR" in capsys.readouterr().err


def test_only_the_versions_used_last_are_kept(folder):
    old = [folder.parent / f"kernels-{number:032x}" for number in range(20)]
    for time, each in enumerate([folder.parent / "kernels-of-my-own", *old]):
        each.mkdir(parents=True)
        os.utime(each, (time, time))
    assert compiles()
    assert set(folder.parent.iterdir()) == {folder.parent / "kernels-of-my-own", *old[5:], folder}


def test_indexing_and_the_users_own_functions_work_as_in_plain_numba(folder):
    def corners(table, row):
        table[row, 0] = min(table[-1, -1], 7.5)
        return np.full(2, max(table[np.uint64(0), row], table[row, 0])).sum()

    for order in np.ascontiguousarray, np.asfortranarray, lambda table: table[::-1, ::2]:
        tables = [order(np.arange(12).reshape(3, 4)) for _ in range(2)]
        assert kernel(corners)(tables[0], -2) == corners(tables[1], -2)
        assert np.array_equal(*tables)
    assert gc.isenabled()
    assert numba.njit(error_model="numpy")(lambda n: np.full(n, n).sum())(3) == 9


def test_the_rehearsal_uses_every_kernel(tmp_path, monkeypatch):
    for file in ROOT.glob("diskreplay/**/*.py"):
        if re.search("@(brief_)?kernel", file.read_text()):
            importlib.import_module(".".join(file.relative_to(ROOT).with_suffix("").parts))
    kernels = {
        (module, name): value
        for key, module in list(sys.modules.items())
        if key.startswith("diskreplay.")
        for name, value in vars(module).items()
        if isinstance(value, Kernel)
    }
    used = {"_widen", "acquire32"}  # One is only for imports, and the other is looked up once.

    def noting(own):
        def call(*arguments):
            used.update([own.__name__, *own.py_func.__code__.co_names])
            return own(*arguments)

        call._numba_type_, call.py_func = own._numba_type_, own.py_func
        call.compile = lambda types: used.add(own.__name__) or own.compile(types)
        return call

    for (module, name), own in kernels.items():
        monkeypatch.setattr(module, name, noting(own))
    rehearsal.rehearse(tmp_path)
    assert {own.__name__ for own in kernels.values()} <= used
    for name, own in deferring.functions.items():
        assert own.entries or not name.startswith("diskreplay."), name
