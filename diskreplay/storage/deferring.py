"""Calls from a kernel to a function that is compiled, or loaded, only when one is reached."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import binding
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from diskreplay.storage import machinecode
from diskreplay.storage.compiler import Inner, Kernel
from diskreplay.storage.machinecode import Code

_RESULTS = {int: types.int64, None: types.none}
_ASK = "diskreplay_deferred_address"


class Deferred(Kernel):
    """Its code is for other kernels to call, and not for Python."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function, keeps_gil=False)
        self._body = Inner(function, forceinline=True, _nrt=False)
        self.result = _RESULTS[function.__annotations__["return"]]

    def _add(self, sig: tuple[Any, ...], code: Code) -> None:
        self.entries[sig] = machinecode.address(code)

    def _finish(self, library: Any, body: Any) -> Code:
        assert body.signature.return_type == self.result
        return Code(library.object_code(body.fndesc.llvm_func_name), [])


functions: dict[str, Deferred] = {}


def defer(function: Callable[..., Any]) -> None:
    """Teach Numba to call this function."""
    name = f"{function.__module__}.{function.__qualname__}"
    functions[name] = own = Deferred(function)

    class Typing(AbstractTemplate):  # type: ignore[misc]
        key = function

        def generic(self, args: Any, kws: Any) -> Any:
            return None if kws else own.result(*map(types.unliteral, args))

    infer_global(function, types.Function(Typing))
    lower_builtin(function, types.VarArg(types.Any))(partial(_call, name))


def _to_json(kind: Any) -> Any:
    if isinstance(kind, types.Array):
        return [str(kind.dtype), kind.ndim, kind.layout, not kind.mutable, kind.aligned]
    return str(kind)


def _from_json(kind: Any) -> Any:
    if isinstance(kind, list):
        dtype, ndim, layout, readonly, aligned = kind
        return types.Array(_from_json(dtype), ndim, layout, readonly, aligned=aligned)
    return numba.from_dtype(np.dtype(kind))


def _address(question: str) -> int:
    name, *kinds = json.loads(question)
    return int(functions[name].compile(tuple(map(_from_json, kinds))))


binding.add_symbol(_ASK, id(_address))


def _call(name: str, context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """The first call asks Python for the address. If that raises, so does the kernel."""
    module, convention = builder.module, context.call_conv
    kind = convention.get_function_type(signature.return_type, signature.args).as_pointer()
    known = cgutils.add_global_variable(module, kind, "deferred")
    known.linkage, known.initializer = "internal", kind(None)
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(known))):
        python = context.get_python_api(builder)
        gil = python.gil_ensure()

        def checked(value: Any) -> Any:
            with cgutils.if_unlikely(builder, cgutils.is_null(builder, value)):
                python.gil_release(gil)
                convention.return_exc(builder)
            return value

        text = json.dumps([name, *map(_to_json, signature.args)])
        question = checked(python.string_from_string(context.insert_const_string(module, text)))
        answer = python.call_function_objargs(python.get_c_object(_ASK), [question])
        python.decref(question)
        builder.store(builder.bitcast(python.long_as_voidptr(checked(answer)), kind), known)
        python.decref(answer)
        python.gil_release(gil)
    types_and_values = signature.return_type, signature.args, values
    status, result = convention.call_function(builder, builder.load(known), *types_and_values)
    with cgutils.if_unlikely(builder, status.is_error):
        convention.return_status_propagate(builder, status)
    return result
