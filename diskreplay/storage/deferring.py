"""Calls from a kernel to a function that is compiled, or loaded, only when one is reached."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from diskreplay.storage.compiler import Inner, Kernel

_RESULTS = {int: types.int64, None: types.none}


class Deferred(Kernel):
    """Its wrapper is for other kernels to call, and not for Python."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function, keeps_gil=False)
        self._body = Inner(function, forceinline=True, _nrt=False)
        self.result = _RESULTS[function.__annotations__["return"]]

    def address(self, args: tuple[Any, ...]) -> int:
        self.compile(args)
        compiled = self.overloads[args]
        assert compiled.signature.return_type == self.result
        wrapper = compiled.fndesc.llvm_cpython_wrapper_name
        return int(compiled.library.get_pointer_to_function(wrapper))

    def _wrap(self, context: Any, library: Any, body: Any) -> None:
        module = library.create_ir_module("wrapper")
        context.declare_env_global(module, context.get_env_name(context.fndesc))  # Numba sets it.
        own = context.declare_function(module, body.fndesc)
        wrapper = ir.Function(module, own.function_type, body.fndesc.llvm_cpython_wrapper_name)
        builder = ir.IRBuilder(wrapper.append_basic_block())
        builder.ret(builder.call(own, wrapper.args))
        library.add_ir_module(module)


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


def _address(name: str, args: tuple[Any, ...]) -> int:
    return functions[name].address(args)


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

        question = python.serialize_object(partial(_address, name, signature.args))
        ask = checked(python.unserialize(question))
        answer = python.call_function_objargs(ask, ())
        python.decref(ask)
        builder.store(builder.bitcast(python.long_as_voidptr(checked(answer)), kind), known)
        python.decref(answer)
        python.gil_release(gil)
    types_and_values = signature.return_type, signature.args, values
    status, result = convention.call_function(builder, builder.load(known), *types_and_values)
    with cgutils.if_unlikely(builder, status.is_error):
        convention.return_status_propagate(builder, status)
    return result
