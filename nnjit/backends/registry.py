"""Which kernel runs a node: for each op and kind of device, an ordered chain of candidates."""

from __future__ import annotations

import importlib
import pkgutil
import threading
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from nnjit.backends.device import Array, Device, Program, Settings
from nnjit.backends.layouts import LayoutRule, row_major
from nnjit.errors import DeviceError
from nnjit.graph import Layout, Node, Op, Spec
from nnjit.ops.collective import AllReduce
from nnjit.ops.plumbing import Fused, Transfer
from nnjit.scalar import Formula
from nnjit.support.interruptions import fork_delayed


class Epilogue(NamedTuple):
    """output = formula(output, *operands), element by element. The operands lie as the output does."""

    formula: Formula
    operands: Sequence[Array]


@dataclass(frozen=True)
class Call:
    """A node with its memory. Arrays have the op's public shapes, and strides that follow their layouts."""

    op: Any
    inputs: Sequence[Array]
    outputs: Sequence[Array]
    layouts: Sequence[Layout]  # of the inputs, then of the outputs
    epilogue: Epilogue | None = None

    @property
    def output(self) -> Array:
        [output] = self.outputs
        return output

    @property
    def stored(self) -> list[Array]:
        """The inputs and then the outputs, each with its axes in memory order, and so C-contiguous."""
        arrays = (*self.inputs, *self.outputs)
        return [array.transpose(layout) for array, layout in zip(arrays, self.layouts, strict=True)]


Lowering = TypeVar("Lowering", bound=Callable[[Any, Call], None])
Objection = Callable[[Any, Sequence[Spec], Any, Settings], str | None]


@dataclass(frozen=True)
class Kernel:
    name: str
    lower: Callable[[Any, Call], None]
    layouts: LayoutRule
    declines: Objection | None
    fuses: Callable[[Formula], bool] | None
    tuned: bool
    reuses: Callable[[Any], Container[int]] | None = None

    @property
    def is_built_in(self) -> bool:
        return self.lower.__module__.startswith("nnjit.")


class Unprofitable(str):
    """A kernel's reason for declining what it could run, but at these sizes more slowly than the next one."""


class Choice(NamedTuple):
    kernel: Kernel | None
    passed_over: list[str]  # each kernel ahead of it in the chain, with its reason


CHAINS: defaultdict[tuple[type[Op], str], list[Kernel]] = defaultdict(list)
_registering = threading.RLock()


def kernel(
    op: type[Op],
    device: str,
    *,
    layouts: LayoutRule | None = None,
    declines: Objection | None = None,
    fuses: Callable[[Formula], bool] | None = None,
    tuned: bool = False,
    reuses: Callable[[Any], Container[int]] | None = None,
) -> Callable[[Lowering], Lowering]:
    """Register `lower(program, call)`, which records in `program` the launches that compute `call`.

    It runs when a plan is made, not at each step, and is not called when every output is empty.

    Args:
        device: "cpu" or "cuda".
        layouts: `(op, input specs, their layouts)` -> the layouts that it needs for the inputs, and those that it gives
            the outputs. A layout lists an array's axes in memory order. The default is row-major for all.
        declines: `(op, input specs, device, settings)` -> why the kernel cannot run this node, or None.
        fuses: for built-in kernels, whether it can apply a given element-wise formula to its output.
        tuned: whether it goes ahead of the portable kernels. Among equals, the latest goes first.
        reuses: `op` -> the positions of the inputs that it can write its one output over. A plan may then give the
            output the memory of one that lies just as it does, and that nothing needs later.
    """
    if not (isinstance(op, type) and issubclass(op, Op)):
        raise TypeError(f"A kernel is registered for a subclass of `Op`, but got {op!r}.")
    if device not in ("cpu", "cuda"):
        raise DeviceError(f"A kernel is registered for 'cpu' or for 'cuda', but got {device!r}.")

    def register(lower: Lowering) -> Lowering:
        entry = Kernel(lower.__name__, lower, layouts or row_major, declines, fuses, tuned, reuses)
        with fork_delayed(), _registering:
            chain = CHAINS[op, device]
            chain[:] = sorted([entry, *chain], key=lambda candidate: not candidate.tuned)
        return lower

    return register


def any_formula(formula: Formula) -> bool:
    """The `fuses` of a kernel that takes every epilogue."""
    return True


def import_modules(package: str, path: Iterable[str]) -> None:
    """Import every module of a package, in alphabetical order so that what they register has one order everywhere."""
    for name in sorted(module.name for module in pkgutil.iter_modules(path)):
        importlib.import_module(f"{package}.{name}")


def needs_kernel(node: Node) -> bool:
    return bool(node.inputs) and not (node.op.is_view or node.op.on_host or isinstance(node.op, Transfer | AllReduce))


def unfused(node: Node) -> tuple[Op, int]:
    """The op whose kernel runs `node`, and how many of the node's inputs are that op's own."""
    if isinstance(node.op, Fused):
        return node.op.head, node.op.head_inputs(len(node.inputs))
    return node.op, len(node.inputs)


def choose(node: Node, device: Device, settings: Settings) -> Choice:
    op, count = unfused(node)
    return _first_willing(op, [value.spec for value in node.inputs[:count]], device, settings)


def lower_part(program: Program, call: Call) -> None:
    """Record `call` as a part of another op's kernel. Its arrays must lie as every kernel of its op wants them."""
    specs = [Spec(array.shape, array.dtype) for array in call.inputs]
    chosen, passed_over = _first_willing(call.op, specs, program.device, program.settings)
    assert chosen, passed_over
    chosen.lower(program, call)


def _first_willing(op: Op, specs: Sequence[Spec], device: Device, settings: Settings) -> Choice:
    passed_over: list[str] = []
    for candidate in CHAINS.get((type(op), device.kind), ()):
        reason = candidate.declines(op, specs, device, settings) if candidate.declines else None
        if reason is None:
            return Choice(candidate, passed_over)
        passed_over.append(f"{candidate.name}: {reason}")
    return Choice(None, passed_over or [f"no {device.kind} kernel is registered for {type(op).__name__}"])
