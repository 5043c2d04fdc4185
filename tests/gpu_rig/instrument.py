"""Bounds checks in the LLVM IR that numba-cuda makes.

Each check is one call with no result, named after its line of Python. The emulator gives those calls a meaning,
and they are deleted on the way to NVVM. So a kernel is lowered once for both gates, and all PTX is the real thing.
"""

import re
from pathlib import Path
from typing import NamedTuple

from llvmlite import ir
from numba.cuda import cgutils, lowering, target
from numba.cuda.cudadrv import nvvm
from numba.cuda.np import arrayobj

from nnjit.backends.cuda import compile
from nnjit.backends.fingerprint import fingerprint

from .products import kept, source_hash

I64 = ir.IntType(64)
ANY_CAPABILITY = (8, 0)  # the IR is the same for every card that nnjit supports
CHECK_LINE = re.compile(r'(?m)^.* @"check\.(?:index|allocated) at .*\n?')


class Lowered(NamedTuple):
    entry: str  # the kernel's symbol
    modules: list[str]  # LLVM IR: the kernel's, then that of each device function
    is_cooperative: bool
    dependencies: tuple


def lowered(kernel, signature):
    def build():
        library = compile.lower(kernel, signature, ANY_CAPABILITY)
        return library._entry_name, library.llvm_strs, library.use_cooperative, compile.dependencies(library)

    key = fingerprint(compile.identity(kernel, signature), compile.tool_versions(), source_hash("instrument.py"))
    return Lowered(*kept(key, build, unless=lambda built: Lowered(*built).dependencies))


def install():
    lower_instruction, populate_array = lowering.Lower.lower_inst, arrayobj.populate_array
    make_flat_class, prepare_for_nvvm = arrayobj.make_array_flat_cls, nvvm.llvm_replace

    def lower_and_note_line(self, instruction):
        self.builder.python_line = f"{Path(instruction.loc.filename).name}:{instruction.loc.line}"
        return lower_instruction(self, instruction)

    def populate_and_check(array, data, shape, strides, itemsize, *others, **named):
        """Arguments are checked at launch, so only arrays made from raw addresses are left."""
        pointer = data.operands[0] if getattr(data, "opname", None) == "addrspacecast" else None
        if getattr(pointer, "opname", None) == "inttoptr":
            _check(array._builder, "allocated", pointer.operands[0], array._builder.mul(shape[0], itemsize))
        return populate_array(array, data, shape, strides, itemsize, *others, **named)

    def make_checked_flat_class(flat_type):
        class CheckedFlat(make_flat_class(flat_type)):
            def getitem(self, context, builder, array_type, array, index):
                _check_index(context, builder, index, array.nitems)
                return super().getitem(context, builder, array_type, array, index)

            def setitem(self, context, builder, array_type, array, index, value):
                _check_index(context, builder, index, array.nitems)
                return super().setitem(context, builder, array_type, array, index, value)

        return CheckedFlat

    target.CUDATargetContext.enable_boundscheck = True
    cgutils.do_boundscheck = _check_index
    lowering.Lower.lower_inst = lower_and_note_line
    arrayobj.populate_array = populate_and_check
    arrayobj.make_array_flat_cls = make_checked_flat_class
    nvvm.llvm_replace = lambda text: prepare_for_nvvm(CHECK_LINE.sub("", text))


def _check_index(context, builder, index, length, axis=None):
    _check(builder, "index", index, length)


def _check(builder, kind, *values):
    name = f"check.{kind} at {getattr(builder, 'python_line', 'an unknown line')}"
    check = cgutils.get_or_insert_function(builder.module, ir.FunctionType(ir.VoidType(), [I64, I64]), name)
    builder.call(check, values)
