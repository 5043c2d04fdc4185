"""Compiling kernels and their helpers no further than they need.

Numba optimises and assembles each function on its own, though one that is always inlined never runs in that form. It
also searches each for closures and array expressions, which code that cannot allocate has no use for.
"""

from typing import Any

from numba._dynfunc import make_function
from numba.core import typed_passes, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

IDLE_PASSES = untyped_passes.InlineClosureLikes, typed_passes.NopythonRewrites


class _HelperLibrary(JITCodeLibrary):
    """LLVM IR that is only ever linked into other libraries."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True


class KernelCompiler(Compiler):
    def define_pipelines(self) -> list[Any]:
        [pipeline] = super().define_pipelines()
        pipeline.passes = [each for each in pipeline.passes if each[0] not in IDLE_PASSES]
        return [pipeline]


class HelperCompiler(KernelCompiler):
    def compile_extra(self, function: Any) -> Any:
        context, self.state.flags.no_compile = self.state.targetctx, True
        self.state.library = library = _HelperLibrary(context.codegen(), function.__qualname__)
        result = super().compile_extra(function)
        # Numba finds a callee by its entry point. With no wrapper for Python that has no address, here as anywhere.
        entry_point = make_function(result.fndesc.lookup_module(), function.__name__, "", 0, result.environment, ())
        context.insert_user_function(entry_point, result.fndesc, [library])
        return result._replace(entry_point=entry_point)
