"""Compiled kernels on disk: a folder for each version of the package, with a file for each kernel.

Numba's own cache would miss a change to a function or a constant in another file than the
kernel's, would write into site-packages, raises where it cannot write, and unpickles.

A file is a checksum, a line of JSON and the object code.
"""

import errno
import inspect
import json
import logging
import mmap
import multiprocessing
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core.registry import cpu_target
from xxhash import xxh3_128, xxh3_128_digest, xxh3_128_hexdigest

from diskreplay.storage.machinecode import Code

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_KEPT_VERSIONS, _CHECK_BYTES = 16, 16
# Of x86-64-v3, which Intel's CPUs have had since 2013 and AMD's since 2015.
_COMMON_FEATURES = {"+avx2", "+bmi", "+bmi2", "+f16c", "+fma", "+lzcnt", "+movbe", "+popcnt"}
failures: list[OSError] = []
"""Why kernels that this process compiled could not be saved."""


def _version() -> str:
    """A digest of all that machine code depends on, but for the CPU. It ignores file times."""
    tools = sys.implementation.cache_tag, sys.abiflags, numba.__version__, llvmlite.__version__
    digest = xxh3_128(repr((tools, np.__version__, mmap.PAGESIZE)).encode())
    for folder, subfolders, names in os.walk(_PACKAGE):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith(".py")):
            with suppress(OSError), open(f"{folder}/{name}", "rb", buffering=0) as file:
                digest.update(os.fsencode(file.name[len(_PACKAGE) :]) + b"\0" + file.read())
    return digest.hexdigest()


def _root() -> Path:
    if chosen := os.environ.get("DISKREPLAY_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    shared = numba.config.CACHE_DIR or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(shared), "diskreplay").absolute()


_VERSION = _version()
FOLDER = _root() / f"kernels-{_VERSION}"


def portable_cpu() -> tuple[str, str]:
    """The name and the features of a CPU whose code runs on this one, and on nearly any other."""
    features = cpu_target.target_context.codegen().magic_tuple()[2]
    return "generic", ",".join(sorted(_COMMON_FEATURES.intersection(features.split(","))))


def describe(function: Any, types: Any) -> str:
    """A kernel's name in the cache, with a digest of the code and constants that it now uses.

    The version alone is not enough: a module may be imported after its file has changed.
    """
    facts, functions = [], [function]
    for own in functions:
        code, scope = own.__code__, own.__globals__
        names = dict.fromkeys(code.co_names)
        values = [cell.cell_contents for cell in own.__closure__ or ()]
        values += [scope[name] for name in names if name in scope]
        for module in list(filter(inspect.ismodule, values)):
            if module.__name__.startswith("diskreplay"):
                values += [vars(module)[name] for name in names if name in vars(module)]
        facts += [code.co_code, code.co_names]
        for value in *code.co_consts, *(own.__defaults__ or ()), *values:
            if inspect.isfunction(called := getattr(value, "py_func", value)):
                functions += [called] * (called not in functions)
            elif isinstance(value, int | float | str | tuple | np.generic | np.dtype):
                facts.append(value)
            elif isinstance(value, np.ndarray):
                facts += [value.dtype, value.shape, value.tobytes()]
            else:  # As `record_at` sets.
                facts.append(getattr(value, "record_type", None))
    digest = xxh3_128_hexdigest(repr(facts).encode())
    return f"{function.__module__}.{function.__name__}{types}{digest}"


def load(kernel: str) -> Code | None:
    """A kernel that was saved for this CPU or a portable one, or `None`."""
    for name in _name(kernel), _name(kernel, portable_cpu()):
        with suppress(OSError), _opened_folder() as folder:
            with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=folder), "rb") as file:
                _require_trusted(file.fileno())
                check, data = file.read(_CHECK_BYTES), file.read()
            if check == xxh3_128_digest(name.encode() + data):  # A crash may have cut it short.
                with suppress(OSError):
                    os.utime(folder)  # In use, so `_prune` keeps it.
                dtypes, _, object_code = data.partition(b"\n")
                return Code(object_code, json.loads(dtypes))
    return None


def save(kernel: str, code: Code) -> None:
    """Keep a kernel for later processes, if that is possible. Many may do so at once."""
    # After an upgrade, this process may have imported parts of both versions.
    if _version() != _VERSION:
        return
    name, data = _name(kernel), json.dumps(code.dtypes).encode() + b"\n" + code.object_code
    draft, flags = f"{name}.{os.urandom(8).hex()}", os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        with _opened_folder(create=True) as folder:
            try:
                with open(os.open(draft, flags, 0o644, dir_fd=folder), "wb") as file:
                    file.write(xxh3_128_digest(name.encode() + data) + data)
                os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(draft, dir_fd=folder)
    except OSError as error:
        failures.append(error)


def problem() -> str | None:
    """What keeps kernels from being saved, if anything."""
    try:
        with _opened_folder(create=True):
            if not os.access(FOLDER, os.W_OK):
                raise OSError(errno.EACCES, "it is read-only")
    except OSError as error:
        return f"{FOLDER} cannot keep kernels ({error.strerror}); set DISKREPLAY_CACHE_DIR"
    return None


@cache
def announce() -> None:
    """Say that compiling starts: once, and not in each of a loader's workers."""
    if not multiprocessing.current_process().daemon:
        logging.getLogger("diskreplay").warning(
            "diskreplay: compiling kernels on first use, which takes a few seconds "
            "(`diskreplay compile` does it ahead of time). %s.",
            problem() or f"They are kept in {FOLDER.parent}",
        )


def _name(kernel: str, cpu: tuple[str, str] | None = None) -> str:
    system, *own = cpu_target.target_context.codegen().magic_tuple()
    settings = int(numba.config.OPT), numba.config.BOUNDSCHECK, numba.config.LOOP_VECTORIZE
    key = repr((_VERSION, kernel, system, *(cpu or own), settings))
    return f"{kernel.partition('(')[0]}-{xxh3_128_hexdigest(key.encode())}"


@contextmanager
def _opened_folder(*, create: bool = False) -> Iterator[int]:
    """As a descriptor, so that nobody can put another folder in its place after the check."""
    if not os.path.isfile(__file__):
        raise OSError(errno.ENOENT, "the package's source is not in files")
    if create and not FOLDER.exists():
        FOLDER.mkdir(0o755, parents=True, exist_ok=True)
        _prune()
    folder = os.open(FOLDER, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        _require_trusted(folder)
        yield folder
    finally:
        os.close(folder)


def _require_trusted(descriptor: int) -> None:
    """Loading a kernel runs its code, so its owner must be one who could change ours anyway."""
    status = os.fstat(descriptor)
    if status.st_uid not in (0, os.geteuid(), os.stat(__file__).st_uid) or status.st_mode & 0o022:
        raise OSError(errno.EPERM, "another user could write to it")


def _prune() -> None:
    """Delete the versions that were used longest ago."""
    with suppress(OSError):
        folders = sorted(FOLDER.parent.glob("kernels-" + "[0-9a-f]" * 32), key=os.path.getmtime)
        for folder in folders[:-_KEPT_VERSIONS]:
            shutil.rmtree(folder, ignore_errors=True)
