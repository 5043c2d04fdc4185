"""The packages between a `@cuda.jit` function and the driver, and the proof that they work together.

They are released apart, and pip accepts many sets that fail. So each step from import to machine code is tried once,
before anything depends on it, and a failure names the packages that the step involves.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
import importlib.util
import math
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from nnjit.backends import cache
from nnjit.backends.fingerprint import fingerprint
from nnjit.errors import DeviceError

if TYPE_CHECKING:
    from nnjit.backends.cuda.context import Capability, Context

# NVIDIA's libraries have one name for CUDA 13 and another for CUDA 12.
NUMBA = ("numba-cuda", "numba", "llvmlite", "numpy")
BINDINGS = ("cuda-core", "cuda-bindings", "cuda-pathfinder")
NVVM = ("nvidia-nvvm", "nvidia-cuda-nvcc-cu12")
NVRTC = ("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12")
NVJITLINK = ("nvidia-nvjitlink", "nvidia-nvjitlink-cu12")
PACKAGES = (*NUMBA, *BINDINGS, *NVVM, *NVRTC, *NVJITLINK)
# Where both releases' libraries are installed these are loaded, and installing CUDA 12's again does not remove them.
CUDA_13_LIBRARIES = (
    "nvidia-nvjitlink",
    "nvidia-nvvm",
    "nvidia-cuda-nvrtc",
    "nvidia-cuda-runtime",
    "nvidia-cuda-cccl",
    "nvidia-nvfatbin",
    "nvidia-cufile",
)

MAJORS = (12, 13)  # of CUDA


def installed(packages: tuple[str, ...] = PACKAGES) -> dict[str, str]:
    """The version of each of these packages that is installed."""
    versions = {}
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def listed(*packages: str) -> str:
    """The names and versions of those of `packages` that are installed, as text."""
    return ", ".join(f"{name} {version}" for name, version in installed(packages).items()) or "the system's toolkit"


def how_to_install(driver_major: int) -> str:
    """The command for a set that works. It stays with the installed major release of CUDA, if the driver runs that."""
    in_use = installed().get("cuda-bindings", str(driver_major)).partition(".")[0]
    major = max(MAJORS[0], min(int(in_use), driver_major, MAJORS[-1]))
    packages = f'"numba-cuda[cu{major}]<0.31" "cuda-core[cu{major}]" "cuda-toolkit[nvjitlink]=={major}.*"'
    if major == 12 and (in_the_way := installed(CUDA_13_LIBRARIES)):
        return (
            f"Run `pip uninstall {' '.join(in_the_way)}`, then `pip install --upgrade {packages}`, and restart Python. "
            "A PyTorch built for CUDA 13 needs what that uninstalls: replace it with one for CUDA 12, or give nnjit "
            "an environment of its own."
        )
    return f"Run `pip install --upgrade {packages}`, and restart Python."


class Proof:
    """Checks that the CUDA packages work. A failure is a `DeviceError` that names those at fault, and the repair."""

    def __init__(self, driver_major: int) -> None:
        self.driver_major = driver_major  # the newest release of CUDA that the driver runs

    def imports(self) -> None:
        """Load numba-cuda, and register nnjit's kernels."""
        if importlib.util.find_spec("numba_cuda") is None:
            raise DeviceError(f"CUDA needs numba-cuda, which is not installed. {how_to_install(self.driver_major)}")
        if getattr(sys.modules.get("numba.cuda"), "implementation", None) == "Built-in":
            raise DeviceError(
                "Numba's built-in `numba.cuda` was imported in place of numba-cuda's, as happens when numba-cuda is "
                "found through PYTHONPATH. Put `import _numba_cuda_redirector` before the first import of `numba.cuda`."
            )
        with self._step("Importing NVIDIA's bindings", *BINDINGS):
            importlib.import_module("cuda.bindings.driver")
            importlib.import_module("cuda.core")
        with self._step("Importing numba-cuda", *NUMBA, *BINDINGS):
            importlib.import_module("nnjit.backends.cuda.kernels")

    def context(self, index: int) -> Context:
        """The driver's side of GPU `index`, once a kernel has been built for it."""
        if self.driver_major < MAJORS[0]:
            raise DeviceError(f"NVIDIA's driver supports CUDA {self.driver_major}, and nnjit needs 12. Update it.")
        with self._step("Calling the driver", *BINDINGS):
            from nnjit.backends.cuda.driver import DriverContext

            context = DriverContext(index)
        self._compiles(context.compute_capability())
        return context

    def _compiles(self, capability: Capability) -> None:
        """Take a small kernel to machine code. A success is kept on disk, until one of the tools changes."""
        from nnjit.backends.cuda import compile
        from nnjit.backends.cuda.toolkit import cuda, types

        with self._step("Loading NVVM, NVRTC and nvJitLink", *BINDINGS, *NVVM, *NVRTC, *NVJITLINK):
            from cuda.pathfinder import load_nvidia_dynamic_lib

            tools = compile.tool_versions()
            nvvm_file = load_nvidia_dynamic_lib("nvvm").abs_path  # it cannot be asked for its release
        if self.driver_major < tools.linker[0]:
            raise DeviceError(
                f"NVIDIA's driver supports CUDA {self.driver_major}, but the libraries are of CUDA {tools.linker[0]} "
                f"({listed(*BINDINGS, *NVJITLINK)}). Update the driver, or else change the libraries. "
                + how_to_install(self.driver_major)
            )

        def build() -> bytes:
            with self._step("Compiling a kernel to LLVM IR", *NUMBA):
                library = compile.lower(cuda.jit(_exponentiate), (types.float32[::1],), capability)
            with self._step("Compiling a kernel to PTX", "numba-cuda", "cuda-bindings", *NVVM, *NVRTC):
                library.get_asm_str(cc=capability)
            with self._step("Linking NVVM's PTX with nvJitLink {}.{}".format(*tools.linker), *NVVM, *NVJITLINK):
                return compile.link(library, capability)

        cache.cached(f"proof-{fingerprint(compile.lower, capability, tools, nvvm_file)}", build)

    @contextlib.contextmanager
    def _step(self, action: str, *packages: str) -> Iterator[None]:
        try:
            yield
        except DeviceError:
            raise
        except Exception as error:  # a clash of versions may raise anything
            raise DeviceError(
                f"{action} fails with {listed(*packages)}. {how_to_install(self.driver_major)} "
                f"The error was {type(error).__name__}: {' '.join(str(error).split())}"
            ) from error


def _exponentiate(x: Any) -> None:
    """The trial kernel. It needs libdevice, as most kernels do."""
    x[0] = math.exp(x[0])
