"""Builds a kernel for a real architecture with NVIDIA's tools, and finds what would make it fail or crawl."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from numba.cuda.cudadrv import nvrtc, nvvm

from nnjit.backends.cuda import compile
from nnjit.backends.fingerprint import fingerprint

from . import instrument
from .products import kept, source_hash
from .wheels import wheel_tool

REGISTERS_PER_BLOCK = 65536

# libdevice's sinf and cosf multiply once in float64, to reduce a huge argument.
TRIGONOMETRIC_REDUCTION = re.compile(
    r"cvt\.rn\.f64\.s64[^;]*;\s*mul(\.rn)?\.f64[^;]*0d3BF921FB54442D19;\s*cvt\.rn\.f32\.f64[^;]*;"
)
FLOAT64_INSTRUCTION = re.compile(r"(?m)^\s*(?:@!?%\w+\s+)?([a-z][\w.]*\.f64[\w.]*)")


class Report(NamedTuple):
    registers: int
    spilled_bytes: int
    stack_bytes: int  # local arrays that did not become registers, and spills
    shared_bytes: int  # static
    float64_instructions: list[str]
    ptx: str
    cubin: bytes


def report(record, capability):
    builders = compile.tool_versions(), source_hash("instrument.py", "compile_gate.py")
    key = fingerprint(compile.identity(record.kernel, record.signature), capability, builders)
    return Report(*kept(key, lambda: tuple(_build(record, capability))))


def disassemble(record, capability):
    cubin = report(record, capability).cubin
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        return kept(fingerprint("sass", cubin), lambda: _run("nvdisasm", "--print-code", file.name))


def check(record, capability, *, tensor_cores=False, allow_float64=False):
    """Raise `AssertionError` unless the kernel builds cleanly. Returns its `Report`."""
    built, faults = report(record, capability), []
    if built.spilled_bytes:
        faults.append(f"it spills {built.spilled_bytes} bytes of registers")
    # Registers are handed out to whole warps, eight at a time.
    if -(-built.registers // 8) * 8 * -(-record.threads // 32) * 32 > REGISTERS_PER_BLOCK:
        faults.append(f"{record.threads} threads cannot have {built.registers} registers each")
    if built.float64_instructions and not (allow_float64 or "float64" in str(record.signature)):
        faults.append(f"it has no float64 argument, yet uses {', '.join(built.float64_instructions)}")
    if tensor_cores and "HMMA" not in disassemble(record, capability):
        faults.append("it has no HMMA instruction")
    if faults:
        raise AssertionError(f"{record} for {_architecture(capability)}: {'; '.join(faults)}")
    return built


def to_ptx(kernel, signature, capability):
    """What the back end gets from NVVM, but from LLVM IR that is kept, and shared by all architectures."""
    options, modules = kernel.targetoptions, instrument.lowered(kernel, signature).modules
    arch = nvrtc.get_arch_option(*capability)
    ptx = nvvm.compile_ir(modules, arch=arch, fastmath=options["fastmath"], opt=3 if options["opt"] else 0)
    return ptx.decode().strip("\0").strip()


def _build(record, capability):
    ptx = to_ptx(record.kernel, record.signature, capability)
    limit = record.kernel.targetoptions.get("max_registers")
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        options = ["--verbose", f"-arch={_architecture(capability)}", *([f"-maxrregcount={limit}"] if limit else [])]
        log = _run("ptxas", *options, source, "-o", cubin)

        def most(pattern):
            return max(map(int, re.findall(pattern, log)), default=0)

        return Report(
            registers=most(r"Used (\d+) registers"),
            spilled_bytes=most(r"(\d+) bytes spill stores"),
            stack_bytes=most(r"(\d+) bytes stack frame"),
            shared_bytes=most(r"(\d+) bytes smem"),
            float64_instructions=sorted(set(FLOAT64_INSTRUCTION.findall(TRIGONOMETRIC_REDUCTION.sub("", ptx)))),
            ptx=ptx,
            cubin=cubin.read_bytes(),
        )


def _architecture(capability):
    return "sm_{}{}".format(*capability)


def _run(tool, *args):
    done = subprocess.run([wheel_tool(tool), *args], capture_output=True, text=True)
    if done.returncode:
        raise AssertionError(f"{tool} failed: {done.stderr}")
    return done.stdout + done.stderr
