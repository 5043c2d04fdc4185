"""Builds a kernel's LLVM IR for the CPU, and runs a grid of it. `native/fibers.c` plays the threads."""

import ctypes
import pickle
import re
from dataclasses import dataclass
from unittest import mock

import llvmlite.binding as llvm
from numba import _helperlib
from numba.cuda.cudadrv import nvvm

from nnjit.backends import cache
from nnjit.backends.cuda import compile
from nnjit.backends.cuda.toolkit import types
from nnjit.backends.fingerprint import fingerprint

from . import instrument, retarget, traffic
from .machine import KernelFault, traces
from .products import shared_library, source_hash

MAGIC = b"emulated"  # starts an image, followed by the length of a pickled `HostKernel`
PARAMETER_BYTES = {"i8": 1, "i16": 2, "half": 2, "i32": 4, "float": 4}  # and 8 for the rest


@dataclass
class HostKernel:
    name: str
    entry: str
    machine_code: bytes
    imports: list[str]
    parameter_bytes: list[int]
    arrays: list[tuple[int, int]]  # the first parameter, and the number of axes, of each array argument
    sites: list[str]
    static_shared: int
    dynamic_offset: int
    max_threads: int
    needs_ampere: bool
    is_cooperative: bool


class Launch(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("arguments", ctypes.c_char_p),
        ("allocations", ctypes.c_void_p),
        ("allocation_count", ctypes.c_uint32),
        ("grid", ctypes.c_uint32 * 3),
        ("block", ctypes.c_uint32 * 3),
        ("dynamic_shared", ctypes.c_uint32),
        ("total_shared", ctypes.c_uint32),
        ("reverse", ctypes.c_uint32),
    )


def runtime():
    return shared_library("libemulator.so", "fibers.c", "twins.c", "trace.c", "libdevice.c")


def image(kernel, signature, capability):
    """Stands in for the back end's `compile.image`: what the stand-in driver loads in place of a cubin."""
    host = llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    builders = source_hash("instrument.py", "retarget.py", "emulator.py")
    traced = kernel.__name__ in traces
    key = fingerprint(compile.identity(kernel, signature), compile.tool_versions(), host, builders, traced)
    if content := cache.load(f"rig-{key}"):
        return compile.Image(pickle.loads(content)["entry"], _framed(content))
    with cache.compiling():
        lowered = instrument.lowered(kernel, signature)
        content = pickle.dumps(vars(_build(kernel, signature, lowered, traced)))
    if lowered.dependencies:  # it must link for a card too
        return compile.real_image(kernel, signature, capability)._replace(entry=lowered.entry, code=_framed(content))
    cache.store(f"rig-{key}", content)
    return compile.Image(lowered.entry, _framed(content))


def _framed(content):
    return MAGIC + len(content).to_bytes(8, "little") + content


class LoadedKernel:
    def __init__(self, image_address):
        length = int.from_bytes(ctypes.string_at(image_address + len(MAGIC), 8), "little")
        self.kernel = HostKernel(**pickle.loads(ctypes.string_at(image_address + len(MAGIC) + 8, length)))
        for name in self.kernel.imports:
            llvm.add_symbol(name, _host_address(name))
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(self.kernel.machine_code))
        self._engine.finalize_object()
        self._address = self._engine.get_function_address("emu_entry")

    def run(self, grid, block, shared, arguments, allocations, reverse):
        """`arguments` has 8 bytes a parameter. `allocations` is a sorted array of starts and ends."""
        library, total_shared = runtime(), self.kernel.dynamic_offset + shared
        table = allocations.ctypes.data, len(allocations)
        library.emu_run(
            ctypes.byref(Launch(self._address, arguments, *table, grid, block, shared, total_shared, reverse))
        )
        if self.kernel.name in traces:
            for line, costs in traffic.by_line(traffic.taken_from(library), self.kernel.sites).items():
                traces[self.kernel.name][line] += costs
        if fault := (ctypes.c_char * 256).in_dll(library, "emu_fault").value:
            registers = (ctypes.c_uint32 * 9).in_dll(library, "emu_registers")
            site = ctypes.c_int.in_dll(library, "emu_fault_site").value
            line = f" at {self.kernel.sites[site]}" if site >= 0 else ""
            raise KernelFault(
                f"{self.kernel.name}{line}: {fault.decode()} "
                f"(block {tuple(registers[6:9])}, last thread to run {tuple(registers[:3])})"
            )


def _build(kernel, signature, lowered, traced):
    entry, texts = lowered.entry, lowered.modules
    host = retarget.Retargeted(texts, traced)
    # This supplies the atomics that Numba writes as loops.
    context = _context_with_opaque_pointers()
    module, *others = [llvm.parse_assembly(nvvm.llvm_replace(text), context) for text in host.modules]
    kinds = [str(parameter.type) for parameter in module.get_function(entry).arguments]
    for other in [*others, llvm.parse_assembly(_entry_point(entry, kinds), context)]:
        module.link_in(other)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != "emu_entry":
            symbol.linkage = "internal"  # so that what is inlined is not also compiled alone
    module.verify()
    machine = _target_machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    passes.getModulePassManager().run(module, passes)
    symbols = (*module.functions, *module.global_variables)
    imports = [symbol.name for symbol in symbols if symbol.is_declaration and not symbol.name.startswith("llvm.")]
    for name in imports:
        _host_address(name)
    launch_bound = re.search(r'!"maxntidx", i32 (\d+)', texts[0])
    return HostKernel(
        name=kernel.__name__,
        entry=entry,
        machine_code=machine.emit_object(module),
        imports=imports,
        parameter_bytes=[PARAMETER_BYTES.get(kind, 8) for kind in kinds],
        arrays=_find_arrays(signature),
        sites=host.sites,
        static_shared=host.static_shared,
        dynamic_offset=host.dynamic_offset,
        max_threads=int(launch_bound[1]) if launch_bound else 1024,
        needs_ampere=host.needs_ampere,
        is_cooperative=lowered.is_cooperative,
    )


def _context_with_opaque_pointers():
    """The rewritten IR says `ptr`, which llvmlite 0.44 reads only in a context that asks for it."""
    with mock.patch.object(llvm.context, "opaque_pointers_enabled", True, create=True):
        return llvm.create_context()


def _entry_point(entry, kinds):
    """A function that calls the kernel with parameters taken from consecutive words."""
    loads = "".join(
        f"%p{i} = getelementptr i64, ptr %words, i64 {i}\n%a{i} = load {kind}, ptr %p{i}\n"
        for i, kind in enumerate(kinds)
    )
    callee = f'void @"{entry}"({", ".join(f"{kind} %a{i}" for i, kind in enumerate(kinds))})'
    return f"declare {callee}\ndefine void @emu_entry(ptr %words) {{\n{loads}call {callee}\nret void\n}}"


def _find_arrays(signature):
    arrays, parameter, pending = [], 0, list(signature)
    while pending:
        kind = pending.pop(0)
        if isinstance(kind, types.BaseTuple):
            pending[:0] = kind
        elif isinstance(kind, types.Array):
            arrays.append((parameter, kind.ndim))
            parameter += 5 + 2 * kind.ndim
        else:
            parameter += 2 if isinstance(kind, types.Complex) else 1
    return arrays


def _host_address(name):
    """A function of libdevice that the runtime does not define is the C library's of the same name."""
    if name == "numba_attempt_nocopy_reshape":  # the CPU's Numba has a twin of what numba-cuda links
        return _helperlib.c_helpers["attempt_nocopy_reshape"]
    for candidate in name, re.sub("^__nv_(fast_)?", "", name):
        if hasattr(runtime(), candidate):
            return ctypes.cast(getattr(runtime(), candidate), ctypes.c_void_p).value
    raise NotImplementedError(f"The emulator has no {name}. Add it to tests/gpu_rig/native.")


def _target_machine():
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), opt=1, jit=True
    )
