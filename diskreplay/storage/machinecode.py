"""A compiled kernel as plain data, and how that becomes something to call."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding
from numba import _dynfunc
from numba.core.runtime import _nrt_python

ENTRY, ENVIRONMENT = "diskreplay_entry", "diskreplay_environment"
"""The symbols of the function, and of its pointer to the Python objects that it needs."""


_engines: list[Any] = []


class Code(NamedTuple):
    object_code: bytes
    dtypes: list[str]
    """Of the arrays that it returns. These are all that its environment holds."""


# Numba names its allocator only once it has compiled its runtime, which every kernel already has.
for _name, _pointer in _nrt_python.c_helpers.items():
    binding.add_symbol(_name if _name.startswith("_") else f"NRT_{_name}", _pointer)


def _linked(code: Code) -> Any:
    """An engine for this code alone, so that its symbols meet no other's. It is never freed."""
    machine = binding.Target.from_default_triple().create_target_machine()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(code.object_code))
    engine.finalize_object()
    _engines.append(engine)
    return engine


def address(code: Code) -> int:
    """For other machine code to call."""
    return int(_linked(code).get_function_address(ENTRY))


def python_function(source: Callable[..., Any], code: Code) -> Any:
    """For Python to call, under the name of the function that it was compiled from."""
    engine, environment = _linked(code), _dynfunc.Environment({})
    environment.consts.extend(map(np.dtype, code.dtypes))
    place = engine.get_global_value_address(ENVIRONMENT)
    ctypes.c_void_p.from_address(place).value = id(environment)
    module, entry = sys.modules[source.__module__], engine.get_function_address(ENTRY)
    return _dynfunc.make_function(module, source.__name__, "", entry, environment, engine)
