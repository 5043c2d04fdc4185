"""The libraries under test. To add one, write a module with a `Trainer` and list it below.

A module is imported only inside its contender's own process. Where the best way to use a library depends on the
workload, each way is a variant, named "library: variant", and the race picks the fastest. A variant
with nothing to offer on some workloads says so with a function `suits(workload)`.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from benchmarks.workloads import Workload

NNJIT = "nnjit"
PYTORCH = "PyTorch eager"
GRAPHS = "PyTorch CUDA graphs"
COMPILED = "torch.compile"


def _modules(names: dict[str, str]) -> dict[str, str]:
    return {name: f"{__name__}.{module}" for name, module in names.items()}


PLAIN = _modules({NNJIT: "nnjit_fit", PYTORCH: "torch_eager"})
ON_CPU = PLAIN | _modules(
    {
        f"{PYTORCH}: oneDNN": "torch_onednn",
        f"{COMPILED}: net": "torch_compiled_net",
        f"{COMPILED}: step": "torch_compiled_step",
        "JAX: loop": "jax_loop",
        "JAX: scan": "jax_scan",
    }
)
ON_CUDA = PLAIN | _modules({GRAPHS: "torch_graphs"})
MATMULS = _modules(
    {"PyTorch": "torch_eager", "PyTorch's oneDNN": "torch_onednn", "JAX": "jax_loop", "NumPy": "numpy_blas"}
)
STEPS = _modules(
    {
        NNJIT: "nnjit_steps",
        PYTORCH: "torch_steps",
        f"{COMPILED}: step": "torch_compiled_steps",
        f"{COMPILED}: step, C++ wrapper": "torch_wrapped_steps",
    }
)
NETS = _modules({NNJIT: "nnjit_nets", PYTORCH: "torch_nets", COMPILED: "torch_compiled_nets"})
IMPORTED = PLAIN | _modules({"ONNX Runtime": "onnx_runtime"})


def library(name: str) -> str:
    return name.partition(": ")[0]


def variant(name: str) -> str:
    return name.partition(": ")[2]


def beside_nnjit(peers: Collection[str], among: dict[str, str] = ON_CPU) -> dict[str, str]:
    """nnjit, and every variant of these libraries."""
    return {name: module for name, module in among.items() if library(name) in (NNJIT, *peers)}


@dataclass(frozen=True)
class Settings:
    """What all contenders of a run share."""

    device: str
    threads: int
    precision: str = "full"
    specialize: bool = False  # for nnjit


class Trainer(Protocol):
    """A workload's net at its initial weights, with its data."""

    def __init__(self, workload: Workload, settings: Settings) -> None: ...

    def first_batch_loss(self) -> float:
        """The loss on the first rows of the data, in inference mode. Changes nothing."""

    def weights_after(self, steps: int) -> dict[str, np.ndarray]:
        """Train on the first so many batches in order, and return a state dict."""

    def fit(self, epochs: int, shuffle: bool = True) -> float:
        """Train, wait for the device, and return the last epoch's mean loss."""


class CudaTrainer(Trainer, Protocol):
    """That of a contender in `ON_CUDA`."""

    def fit_until(self, is_done: Callable[[], bool]) -> None:
        """Train, and after each epoch wait for the device and ask whether to stop."""
