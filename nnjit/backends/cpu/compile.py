"""From an `@njit` kernel to an entry: a C function of one record of arguments, cached on disk.

A record has a 64-bit word for each scalar, in the order in which Numba passes them. An entry returns 0, or
the address of Numba's description of the exception that the kernel raised.

An ordinary `numba.njit` function may allocate and call into the interpreter, which ties its code to this process.
Numba compiles it, and its entry is linked in memory.
"""

from __future__ import annotations

import ctypes
import functools
import pickle
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeAlias

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.core.serialize import runtime_build_excinfo_struct

from nnjit.backends.cache import cached, compiling
from nnjit.backends.cpu import host
from nnjit.backends.cpu.pipeline import HelperCompiler, KernelCompiler
from nnjit.backends.fingerprint import fingerprint
from nnjit.support.first_use import undisturbed

Signature: TypeAlias = tuple[types.Type, ...]

WORD = ir.IntType(64)
OTHER_FAILURE = 1  # an entry's result when Numba has no description of what went wrong

_entries: dict[Hashable, int] = {}
_owners: list[object] = []  # of the code


def njit(function: Callable[..., Any] | None = None, *, sums: bool = False, **options: Any) -> Any:
    """`numba.njit` with the flags that kernels and their helpers need.

    Without Numba's runtime they cannot allocate. Full `fastmath` would remove NaN checks, so they get only
    fused multiply-adds and, with `sums`, the freedom to reorder additions.
    """
    fastmath = {"contract", "reassoc"} if sums else {"contract"}
    flags = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    decorate = numba.njit(_nrt=False, **{"fastmath": fastmath, "pipeline_class": HelperCompiler} | flags | options)
    return decorate(function) if function else decorate


def bind(kernel: Any, *arguments: Any) -> tuple[int, list[int]]:
    """The address of `kernel`'s entry for these arguments, and their record. The caller keeps them alive."""
    record: list[int] = []
    key = (kernel, _pack(arguments, record))
    if key not in _entries:
        with undisturbed(), global_compiler_lock:
            if key not in _entries:  # another thread may have been first
                _entries[key] = _new_entry(kernel, signature_of(arguments))
    return _entries[key], record


def bind_loaded(kernel: Any, *arguments: Any) -> tuple[int, list[int]] | None:
    """`bind`, if that has nothing to compile or to load."""
    record: list[int] = []
    entry = _entries.get((kernel, _pack(arguments, record)))
    return (entry, record) if entry else None


def signature_of(arguments: Iterable[Any]) -> Signature:
    return tuple(map(_type_of, arguments))


def _new_entry(kernel: Any, signature: Signature) -> int:
    if not isinstance(kernel, CPUDispatcher):
        raise TypeError(f"A CPU kernel must be decorated with `@njit`, with NUMBA_DISABLE_JIT unset; got {kernel!r}.")
    if kernel.targetoptions.get("_nrt", True):
        with compiling():
            return _link(kernel, signature)
    return _load(compiled(kernel, signature))


def compiled(kernel: Any, signature: Signature) -> bytes:
    """The object code of one of nnjit's own kernels, from the cache or else into it."""
    return cached(cache_key(kernel, signature), functools.partial(_compile, kernel, signature))


@functools.cache
def cache_key(kernel: Any, signature: Signature) -> str:
    target = host.TRIPLE, host.CPU_NAME, host.CPU_FEATURES, host.VECTOR_UNIT
    return f"cpu-{fingerprint(kernel, signature, _compile, HelperCompiler.compile_extra, *target)}"


class _Failure(ctypes.Structure):
    """Numba's description of an exception. Arguments that were computed at run time are kept apart."""

    _fields_ = (
        ("pickled", ctypes.c_void_p),
        ("size", ctypes.c_int32),
        ("computed", ctypes.c_void_p),
        ("unwrap", ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p)),
        ("computed_count", ctypes.c_int32),
    )


def raise_failure(address: int) -> None:
    """Raise the exception that an entry returned."""
    if address == OTHER_FAILURE:
        raise RuntimeError("A kernel failed in a call into the interpreter.")
    failure = _Failure.from_address(address)
    pickled = ctypes.string_at(failure.pickled, failure.size)
    if failure.computed_count:
        exception, arguments, _ = runtime_build_excinfo_struct(pickled, failure.unwrap(failure.computed))
    else:
        exception, arguments, _ = pickle.loads(pickled)
    raise exception(*arguments or ())


def _pack(argument: Any, record: list[int]) -> object:
    """Append the argument's words. Returns what decides its type, which is quicker to find than the type."""
    if type(argument) is int:
        record.append(argument)
        return int
    if isinstance(argument, np.ndarray):
        record += (0, 0, argument.size, argument.itemsize, argument.ctypes.data, *argument.shape, *argument.strides)
        return argument.dtype, argument.ndim, argument.flags.c_contiguous
    if isinstance(argument, tuple):
        return type(argument), *[_pack(item, record) for item in argument]
    if isinstance(argument, float | np.floating):
        record.append(int.from_bytes(np.asarray(argument).tobytes(), "little", signed=True))
    elif isinstance(argument, int | np.integer | np.bool_):
        record.append(int(argument))
    else:
        raise TypeError(f"A kernel takes arrays, real numbers and tuples of these, but got {type(argument).__name__}.")
    return type(argument)


def _type_of(argument: Any) -> types.Type:
    if isinstance(argument, np.ndarray):  # never read-only or Fortran, each of which would be another compile
        return types.Array(numba.from_dtype(argument.dtype), argument.ndim, "C" if argument.flags.c_contiguous else "A")
    if isinstance(argument, tuple):
        return types.BaseTuple.from_types([_type_of(item) for item in argument], type(argument))
    return numba.typeof(argument)


def _compile(kernel: Any, signature: Signature) -> bytes:
    """The kernel is inlined into its entry, so that LLVM optimises and assembles it only once."""
    flags = compiler.Flags()
    kernel.targetdescr.options.parse_as_flags(flags, kernel.targetoptions)
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.noalias = getattr(kernel, "skips_overlap_checks", False)
    library = kernel.targetctx.codegen().create_library(kernel.__name__)
    library.enable_object_caching()
    if getattr(kernel, "has_literal_loops", False):
        add = library.add_ir_module
        library.add_ir_module = lambda module: add(_without_unrolling(module))
    contexts = kernel.typingctx, kernel.targetctx
    result = compiler.compile_extra(*contexts, kernel.py_func, signature, None, flags, {}, library, KernelCompiler)
    library.add_ir_module(_entry_module(result, "entry"))
    library.get_function(result.fndesc.llvm_func_name).linkage = "internal"
    library.finalize()
    if library.has_dynamic_globals:
        raise TypeError(
            f"`{kernel.__name__}` refers to a large global array or to a ctypes function, whose address cannot be "
            "kept on disk. Pass the array as an argument, or use `numba.njit`."
        )
    needed = [f.name for f in library._final_module.functions if f.is_declaration and not f.name.startswith("llvm.")]
    return " ".join(needed).encode() + b"\n" + library._get_compiled_object()


def _without_unrolling(module: ir.Module) -> ir.Module:
    """LLVM would unroll a short loop of known length into scalar code, before it had the chance to vectorise it."""
    afterwards = module.add_metadata(["llvm.loop.isvectorized", ir.IntType(32)(1)])  # with this alone, it may unroll
    hints = [["llvm.loop.unroll.disable"], ["llvm.loop.vectorize.followup_all", afterwards]]
    for function in module.functions:
        places = {block: place for place, block in enumerate(function.blocks)}
        for block, place in places.items():
            if any(isinstance(target, ir.Block) and places[target] <= place for target in block.terminator.operands):
                loop = ir.MDValue(module, [], str(len(module.metadata)))
                loop.operands = loop, *map(module.add_metadata, hints)  # a loop is known by a node that names itself
                block.terminator.set_metadata("llvm.loop", loop)
    return module


def _link(kernel: Any, signature: Signature) -> int:
    @numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True)
    def caller(arguments: Any) -> None:
        kernel(*arguments)  # Numba picks among declared signatures, and frees whatever is returned

    caller.compile((types.BaseTuple.from_types(signature),))
    [result], name = caller.overloads.values(), f"nnjit_entry_{len(_owners)}"
    library = result.library.codegen.create_library(name)
    library.add_ir_module(_entry_module(result, name))
    library.add_linking_library(result.library)
    _owners.append((caller, library))
    return library.get_pointer_to_function(name)


def _entry_module(result: Any, name: str) -> ir.Module:
    context = result.target_context
    module = context.create_module("entry")
    entry = ir.Function(module, ir.FunctionType(WORD, [WORD.as_pointer()]), name)
    # LLVM otherwise stops at 256 bits. llvmlite has no call for attributes with values.
    set.add(entry.attributes, f'"prefer-vector-width"="{8 * host.REGISTER_BYTES}"')
    builder = ir.IRBuilder(entry.append_basic_block())
    packer = context.get_arg_packer(result.signature.args)
    words = [
        builder.load(builder.bitcast(builder.gep(entry.args[0], [WORD(index)]), kind.as_pointer()))
        for index, kind in enumerate(packer.argument_types)
    ]
    status, _ = context.call_conv.call_function(
        builder,
        context.declare_function(module, result.fndesc),
        result.signature.return_type,
        result.signature.args,
        packer.from_arguments(builder, words),
    )
    otherwise = builder.select(status.is_error, WORD(OTHER_FAILURE), WORD(0))
    builder.ret(builder.select(status.is_user_exc, builder.ptrtoint(status.excinfoptr, WORD), otherwise))
    return module


def _load(compiled: bytes) -> int:
    needed, _, object_code = compiled.partition(b"\n")
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(host.TRIPLE).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    if not all(map(llvm.address_of_symbol, needed.decode().split())):
        numba.core.registry.cpu_target.target_context.refresh()  # makes Numba's own C helpers known
    engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
    engine.finalize_object()
    _owners.append(engine)
    return engine.get_function_address("entry")
