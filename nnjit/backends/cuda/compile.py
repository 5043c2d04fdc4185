"""From a `@cuda.jit` function to machine code: Python, LLVM IR, PTX, cubin. The result is kept on disk."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from cuda.bindings import nvjitlink, nvvm

from nnjit.backends import cache
from nnjit.backends.cuda import stack, toolkit
from nnjit.backends.cuda.context import Capability, Kernel
from nnjit.backends.fingerprint import fingerprint
from nnjit.errors import DeviceError

Signature: TypeAlias = tuple[Any, ...]
"""The Numba types of a kernel's arguments."""

Library: TypeAlias = Any
"""numba-cuda's `CUDACodeLibrary`: a kernel's LLVM IR, and what is to be linked with it."""


class Image(NamedTuple):
    entry: str  # the kernel's symbol
    code: bytes  # what the driver loads
    is_cooperative: bool = False  # whether its blocks wait for each other
    dependencies: tuple[Any, ...] = ()  # the linked files and captured arrays, which `identity` does not cover


class ToolVersions(NamedTuple):
    packages: dict[str, str]
    nvvm_ir: tuple[int, ...]
    nvrtc: tuple[int, int]
    linker: tuple[int, int]


def image(kernel: Kernel, signature: Signature, capability: Capability) -> Image:
    """One with dependencies is not kept on disk, since a linked file may change and an array's address will."""
    key = fingerprint("cubin", identity(kernel, signature), capability, tool_versions())
    if stored := cache.load(key):
        entry, _, code = stored.partition(b"\0")
        return Image(entry.decode(), code)
    with cache.compiling():
        library = lower(kernel, signature, capability)
        built = Image(library._entry_name, link(library, capability), library.use_cooperative, dependencies(library))
    if not built.dependencies:
        cache.store(key, built.entry.encode() + b"\0" + built.code)
    return built


def lower(kernel: Kernel, signature: Signature, capability: Capability) -> Library:
    """The kernel's LLVM IR, with the libraries that numba-cuda would link for a launch of its own."""
    options = kernel.targetoptions
    chosen = {name: options[name] for name in ("fastmath", "launch_bounds", "lineinfo", "opt")}
    with toolkit.compiler.global_compiler_lock:
        library, _ = toolkit.compiler._compile_pyfunc_with_fixup(
            kernel.py_func, signature, device=False, abi="numba", debug=False, cc=capability, **chosen
        )
        for file in options.get("link") or ():
            library.add_linking_file(file)
        # numba-cuda lists a device function once for each caller, and NVVM refuses two of one shared array.
        library._llvm_strs = list(dict.fromkeys(library.llvm_strs))
        if any(name in module for name in toolkit.dispatcher.reshape_funcs for module in library.llvm_strs):
            library.add_linking_file(str(Path(toolkit.dispatcher.__file__).with_name("reshape_funcs.cu")))
        if library.use_cooperative:
            library.add_linking_file(toolkit.libs.get_cudalib("cudadevrt", static=True))
    # One of numba-cuda's own only warns when float16 is slow.
    if any(not callback.__module__.startswith("numba.cuda.") for callback in library._setup_functions):
        raise DeviceError(
            f"{kernel.__name__} links code that has a `setup_callback`, which nnjit does not call. Launch the kernel "
            "yourself, from a Python function given to `nj.foreign(cuda=...)`."
        )
    library._max_registers = options.get("max_registers")
    library._lto = bool(options.get("lto") and library._linking_files)  # so that calls into those files are inlined
    return library


def dependencies(library: Library) -> tuple[Any, ...]:
    captured = getattr(library, "referenced_objects", {})  # older releases of numba-cuda capture no arrays
    return *library._linking_files, *captured.values()


def link(library: Library, capability: Capability) -> bytes:
    """A cubin, which unlike PTX also loads on a driver a few releases older than the toolkit."""
    if toolkit.nvrtc.find_closest_arch(capability) == capability:
        return bytes(library.get_cubin(cc=capability).code)
    if library._linking_files:
        raise DeviceError(
            "{} needs a linked library, and the toolkit, CUDA {}.{}, cannot link for compute capability {}.{}. "
            "Install a newer one.".format(library.name, *tool_versions().nvrtc, *capability)
        )
    return library.get_asm_str(cc=capability).encode() + b"\0"  # the driver of a newer card compiles this itself


def identity(kernel: Kernel, signature: Signature) -> tuple[str, str]:
    """What tells one compiled kernel from another in any process, apart from its dependencies."""
    return _kernel_fingerprint(kernel), ", ".join(map(_describe, signature))


@functools.cache
def tool_versions() -> ToolVersions:
    return ToolVersions(stack.installed(), nvvm.ir_version(), toolkit.nvrtc._get_nvrtc_version(), nvjitlink.version())


@functools.cache
def _kernel_fingerprint(kernel: Kernel) -> str:
    return fingerprint(kernel, lower)  # `lower` brings in this file, and so the way that kernels are built


def _describe(numba_type: Any) -> str:
    """Numba's name for a named tuple leaves out the names of its fields, which the code depends on."""
    if not isinstance(numba_type, toolkit.types.BaseTuple):
        return str(numba_type)
    return f"{getattr(numba_type, 'fields', '')}({', '.join(map(_describe, numba_type))})"
