"""Numba's passes from Python to LLVM IR, without the work that kernels do not need."""

import inspect
from typing import Any

from numba import types
from numba.core import cgutils, typed_passes, untyped_passes
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import register_pass
from numba.core.lowering import Lower
from numba.np.arrayobj import load_item, store_item

# For `with`, closures, `inline=`, `literal_unroll`, and fusing arithmetic on whole arrays.
_UNUSED = {
    untyped_passes.WithLifting,
    untyped_passes.InlineClosureLikes,
    untyped_passes.MakeFunctionToJitFunction,
    untyped_passes.InlineInlinables,
    untyped_passes.LiteralUnroll,
    typed_passes.NopythonRewrites,
}


class _Lower(Lower):  # type: ignore[misc]
    """Indexes an array in a few instructions, where Numba emits dozens for LLVM to remove."""

    def lower_getitem(self, result: Any, expr: Any, array: Any, index: Any, signature: Any) -> Any:
        if (pointer := self._element(array, index)) is None:
            return super().lower_getitem(result, expr, array, index, signature)
        kind = self.typeof(array.name)
        value = load_item(self.context, self.builder, kind, pointer)
        return self.context.cast(self.builder, value, kind.dtype, result)

    def lower_setitem(self, array: Any, index: Any, value: Any, signature: Any) -> Any:
        if (pointer := self._element(array, index)) is None:
            return super().lower_setitem(array, index, value, signature)
        kind = self.typeof(array.name)
        given = self.loadvar(value.name), self.typeof(value.name)
        item = self.context.cast(self.builder, *given, kind.dtype)
        return store_item(self.context, self.builder, kind, item, pointer)

    def _element(self, array: Any, index: Any) -> Any:
        """A pointer to `array[index]`, or `None` unless that is one number."""
        kind, index_kind = self.typeof(array.name), self.typeof(index.name)
        is_tuple = isinstance(index_kind, types.BaseTuple)
        kinds = list(index_kind) if is_tuple else [index_kind]
        if (
            not isinstance(kind, types.Array)
            or not isinstance(kind.dtype, types.Number | types.Boolean)
            or [isinstance(each, types.Integer) for each in kinds] != [True] * kind.ndim
            or self.context.enable_boundscheck
        ):
            return None
        builder, model = self.builder, self.context.data_model_manager[kind]
        whole, given = self.loadvar(array.name), self.loadvar(index.name)
        shape = cgutils.unpack_tuple(builder, model.get(builder, whole, "shape"))
        places = cgutils.unpack_tuple(builder, given, kind.ndim) if is_tuple else [given]
        for axis, own in enumerate(kinds):
            places[axis] = at = self.context.cast(builder, places[axis], own, types.intp)
            if getattr(own, "literal_value", -own.signed) < 0:  # It may count from the end.
                is_negative = builder.icmp_signed("<", at, at.type(0))
                places[axis] = builder.select(is_negative, builder.add(at, shape[axis]), at)
        strides = []
        if kind.layout == "A":
            strides = cgutils.unpack_tuple(builder, model.get(builder, whole, "strides"))
        data = model.get(builder, whole, "data")
        return cgutils.get_item_pointer2(
            self.context, builder, data, shape, strides, kind.layout, places
        )


@register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(typed_passes.NativeLowering):  # type: ignore[misc]
    _name = "diskreplay_lowering"
    lowering_class = _Lower


class Pipeline(CompilerBase):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        pipeline = DefaultPassBuilder.define_nopython_pipeline(self.state)
        has_closures = any(map(inspect.iscode, self.state.func_id.code.co_consts))
        pipeline.passes = [
            (_Lowering if step is typed_passes.NativeLowering else step, description)
            for step, description in pipeline.passes
            if has_closures or step not in _UNUSED
        ]
        pipeline.finalize()
        return [pipeline]
