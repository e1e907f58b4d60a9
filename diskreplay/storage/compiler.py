"""How Numba compiles the kernels, arranged so that the first run is short.

Left alone, Numba optimises every function that a kernel calls and makes machine code of it, then
does both again in each caller. Here that happens once, to the whole kernel.
"""

import gc
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from types import SimpleNamespace
from typing import Any

import numba
from llvmlite import binding
from numba import types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.cpu import CPUContext
from numba.core.environment import Environment
from numba.core.registry import CPUDispatcher
from numba.core.targetconfig import ConfigStack

from diskreplay.storage import kernelcache, machinecode
from diskreplay.storage.machinecode import Code
from diskreplay.storage.pipeline import Pipeline

_OPTIONS = {
    "nopython": True,
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}

# A child that was forked while another thread loaded a kernel would wait for ever to load its own.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


class _Library(JITCodeLibrary):  # type: ignore[misc]
    """The code of one function. Unless Numba wraps it for Python, it stays LLVM IR: a *part*."""

    is_part = False

    def finalize(self) -> None:
        if any(each.name.startswith("_ZN7cpython") for each in self._final_module.functions):
            super().finalize()
        else:
            self.is_part = self._finalized = True

    def _get_module_for_linking(self) -> Any:
        """Numba shares its own functions, such as `np.empty`, with those of our users."""
        if self.is_part:
            return self._link(self._final_module.clone(), "linkonce_odr")
        return super()._get_module_for_linking()

    def _link(self, module: Any, linkage: str) -> Any:
        pending, found = list(self._linking_libraries), {}
        while pending:
            if (library := pending.pop()) not in found:
                found[library] = getattr(library, "is_part", False)
                if found[library]:
                    module.link_in(library._final_module, preserve=True)  # noqa: SLF001
                    pending += library._linking_libraries  # noqa: SLF001
        # Last, since of these LLVM takes only what is already called.
        for library in (library for library, is_part in found.items() if not is_part):
            module.link_in(library._get_module_for_linking(), preserve=True)  # noqa: SLF001
        for function in module.functions:
            if not function.is_declaration:
                function.linkage = linkage
        return module

    def object_code(self, entry: str) -> bytes:
        """The machine code of the function `entry`, and of all that it calls."""
        module = self._link(self._final_module, "internal")
        function = module.get_function(entry)
        function.name, function.linkage = machinecode.ENTRY, "external"
        self._optimize_final_module()
        module.verify()
        for each in module.functions:  # LLVM would call address 0 for one that it cannot find.
            if each.is_declaration and not each.name.startswith("llvm."):
                assert binding.address_of_symbol(each.name), each.name
        return bytes(self._codegen._tm.emit_object(module))  # noqa: SLF001

    @property
    def codegen(self) -> Any:
        # Without machine code, there is no place for the address of a function's environment.
        return SimpleNamespace(set_env=lambda *_: None) if self.is_part else super().codegen


_resolve = types.Function.get_call_type
_resolved: dict[Any, Any] = {}


def _resolve_once(function: Any, context: Any, args: Any, kws: Any) -> Any:
    """The signature of an operator or a built-in call, which Numba seeks afresh at every use."""
    if kws or not (flags := ConfigStack.top_or_none()):
        return _resolve(function, context, args, kws)
    key = function, tuple(args), flags.nrt, flags.forceinline
    if key not in _resolved:
        signature = _resolve(function, context, args, kws)
        _resolved[key] = signature, function.get_impl_key(signature)
    signature, function._impl_keys[signature.args] = _resolved[key]  # noqa: SLF001
    return signature


@contextmanager
def _compiling(codegen: Any) -> Iterator[None]:
    """For the holder of Numba's lock, so that nobody else's functions are affected."""
    changes = [
        (codegen, "create_library", partial(_Library, codegen)),
        (types.Function, "get_call_type", _resolve_once),
        (CPUContext, "create_cfunc_wrapper", lambda *_: None),
        (numba.config, "DISABLE_JIT", False),  # Kernels cannot run as Python.
    ]
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in changes]
    try:
        for change in changes:
            setattr(*change)
        yield
    finally:
        for change in before:
            setattr(*change)


@contextmanager
def _without_collection() -> Iterator[None]:
    """Compiling makes many objects, and each full collection goes through torch's."""
    collects = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if collects:
            gc.enable()


@contextmanager
def _holding_ctrl_c() -> Iterator[None]:
    """Raised inside Numba, it may be swallowed, or leave the compiler half set up."""
    handler, held = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    try:
        signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])


class Inner(CPUDispatcher):  # type: ignore[misc]
    """A function that only compiled code calls."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        super().__init__(function, targetoptions=_OPTIONS | options, pipeline_class=Pipeline)


class Kernel(CPUDispatcher):  # type: ignore[misc]
    """A function that Python calls. Other kernels call its body, an `Inner`."""

    def __init__(self, function: Callable[..., Any], *, keeps_gil: bool) -> None:
        super().__init__(function, targetoptions=_OPTIONS)
        self._body, self._keeps_gil = Inner(function), keeps_gil
        self.entries: dict[tuple[Any, ...], Any] = {}

    @property
    def _numba_type_(self) -> Any:
        return types.Dispatcher(self._body)

    def compile(self, sig: tuple[Any, ...]) -> Any:
        """What to call for these types. Numba asks when it meets them first."""
        with global_compiler_lock:
            if sig not in self.entries:
                name = kernelcache.describe(self.py_func, sig)
                if (code := kernelcache.load(name)) is None:
                    kernelcache.announce()
                    with _holding_ctrl_c(), _without_collection():
                        code = self._build(sig)
                        kernelcache.save(name, code)
                self._add(sig, code)
            return self.entries[sig]

    def _add(self, sig: tuple[Any, ...], code: Code) -> None:
        self.entries[sig] = entry = machinecode.python_function(self.py_func, code)
        self._insert([kind._code for kind in sig], entry, False)  # noqa: SLF001

    def _build(self, sig: tuple[Any, ...]) -> Code:
        self.targetctx.refresh()  # First, since Numba's own runtime must become machine code.
        with _compiling(codegen := self.targetctx.codegen()):
            self._body.compile(sig)
            body = self._body.overloads[sig]
            library = codegen.create_library(self.__name__)
            library.add_linking_library(body.library)
            return self._finish(library, body)

    def _finish(self, library: _Library, body: Any) -> Code:
        """Add the function that Python calls."""
        function, environment = copy(body.fndesc), Environment({})
        function.env_name = machinecode.ENVIRONMENT
        context = body.target_context.subtarget(environment=environment, fndesc=function)
        with context.push_code_library(library):
            context.create_cpython_wrapper(
                library, function, environment, body.call_helper, not self._keeps_gil
            )
        dtypes = [dtype.str for dtype in environment.consts]
        return Code(library.object_code(function.llvm_cpython_wrapper_name), dtypes)
