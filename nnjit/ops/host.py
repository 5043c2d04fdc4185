"""Functions that nnjit calls but cannot look into: lifted ones, and foreign ones with a version for each device."""

from __future__ import annotations

import sys
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from nnjit.errors import DataError, DeviceError, ShapeError, TraceError
from nnjit.graph import Graph, Node, Op, Spec, Value
from nnjit.graph.spec import NOTHING
from nnjit.graph.trace import TRACE
from nnjit.ops.control import Control, Run
from nnjit.support.arrays import plain_array
from nnjit.support.first_use import undisturbed

Link = Literal["cpu", "cuda", "grad"]


class Opaque:
    """What `lift` and `foreign` return. A file holds only its name."""

    __name__: str

    def __init__(self, links: dict[Link, Callable[..., Any]], pure: bool) -> None:
        self.links, self.pure = links, pure

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and (other.__name__, other.links) == (self.__name__, self.links)

    def __hash__(self) -> int:
        return hash(self.__name__)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As a decorator it takes the place of its function, so it is pickled by name, as that would have been."""
        is_global = getattr(sys.modules.get(self.__module__), self.__name__, None) is self
        return self.__name__ if is_global else super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.__name__}>"


@dataclass(frozen=True)
class Signature:
    """The specs of a call."""

    arguments: tuple[Spec, ...]
    results: tuple[Spec, ...]
    is_bare: bool  # whether the function returns one array, not a tuple

    @property
    def of_gradient(self) -> Signature:
        return Signature((*self.arguments, *self.results), self.arguments, len(self.arguments) == 1)


class WrongResult(ShapeError):
    """A host function's result has the wrong form. `args` are the message's parts: compiled code cannot format."""

    def __str__(self) -> str:
        if len(self.args) == 1:  # whoever caught it has reworded it
            return str(self.args[0])
        what, expected, came = self.args
        return (
            f"{what} must be {expected}, but it is {came}. Correct the function, or the `out=` of `lift` or `foreign`."
        )


@dataclass(frozen=True)
class HostCall(Op, saved_as="op.host_call"):
    """(*arguments) -> (*results), by one link of an opaque function.

    So that it has an input and an output, a function without arguments is given a spare one that it never sees, and
    one without results gives an empty array.
    """

    function: Opaque
    link: Link
    signature: Signature

    on_host = True

    @property
    def impure(self) -> bool:  # type: ignore[override]
        return not self.function.pure

    @property
    def name(self) -> str:
        return f"the gradient of `{self.function.__name__}`" if self.link == "grad" else f"`{self.function.__name__}`"

    @cached_property
    def callee(self) -> Any:
        return self.function.links[self.link]

    @cached_property
    def is_compiled(self) -> bool:
        """Whether the callee is a function of Numba's, for the device that it is called on."""
        kinds = {cls.__name__ for cls in type(self.callee).__mro__}  # by name, so that Numba is not imported
        return bool(kinds & ({"CUDADispatcher", "FakeCUDAKernel"} if self.link == "cuda" else {"CPUDispatcher"}))

    def infer(self, *inputs: Spec) -> list[Spec]:
        if len(inputs) < (count := max(len(self.signature.arguments), 1)):
            raise ShapeError(f"expected {count} input{'s' * (count > 1)}, but got {len(inputs)}")
        return list(self.signature.results) or [NOTHING]

    def reference(self, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        specs = self.signature.results
        results = [np.empty(spec.shape, np.float64 if spec.dtype.kind == "f" else spec.dtype) for spec in specs]
        self.call(inputs[: len(self.signature.arguments)], results)
        return tuple(results) or (np.empty(0, bool),)

    def gradient(self, node: Node, cotangent: Any) -> Sequence[Value | None]:
        return by_grad(self.function, self.signature, node, cotangent if isinstance(cotangent, tuple) else [cotangent])

    def call(self, arguments: Sequence[np.ndarray], targets: Sequence[np.ndarray]) -> None:
        """Call it from Python, on copies that it may keep or change, and store what it returns."""
        copies = [array.copy() if array.ndim else array[()] for array in arguments]
        if self.is_compiled and (kinds := tuple(map(self.callee.typeof_pyval, copies))) not in self.callee.overloads:
            with undisturbed(), suppress(Exception):  # the call reports what is wrong
                self.callee.get_call_template(kinds, {})
        returned = self.untraced(copies)
        for position, (result, target) in enumerate(zip(self.listed(returned), targets, strict=True)):
            target[...] = self.checked(position, result, target)

    def untraced(self, arguments: Sequence[Any]) -> Any:
        """Call the function outside any trace, so that its own use of nnjit adds no nodes to one."""
        token = TRACE.set(None)  # `within` would add a quarter to a short call
        try:
            return self.callee(*arguments)
        finally:
            TRACE.reset(token)

    def listed(self, returned: Any) -> Sequence[Any]:
        count, is_tuple = len(self.signature.results), isinstance(returned, tuple | list)
        if self.signature.is_bare and not (self.link == "grad" and type(returned) is tuple and len(returned) == 1):
            return [returned]
        if count and not (is_tuple and len(returned) == count):
            came = f"a tuple of {len(returned)}" if is_tuple else "a single thing"
            raise WrongResult(f"The result of {self.name}", f"a tuple of {count}", came)
        return returned if count else ()

    def checked(self, position: int, result: Any, target: Any) -> Any:
        if self.link == "grad" and (result is None or target.dtype.kind != "f"):
            return 0
        try:
            array = plain_array(result, "result")
        except DataError:  # it is ragged, or masked
            array = np.empty((), object)
        if array.dtype.kind == "O":
            raise WrongResult(f"The type of {self.result_name(position)}", "an array", type(result).__name__)
        self.check(position, array, target)
        return array

    def check(self, position: int, result: Any, target: Any) -> None:
        if result.shape != target.shape:
            raise WrongResult(f"The shape of {self.result_name(position)}", target.shape, result.shape)
        if result.dtype != target.dtype and not np.can_cast(result.dtype, target.dtype, "same_kind"):
            raise WrongResult(f"The dtype of {self.result_name(position).lower()}", target.dtype, result.dtype)

    def result_name(self, position: int) -> str:
        return f"{'the result' if self.signature.is_bare else f'result {position}'} of {self.name}"


def by_grad(function: Opaque, signature: Signature, node: Node, cotangents: Sequence[Value]) -> list[Value | None]:
    if isinstance(node.op, HostCall) and node.op.link == "grad":
        raise TraceError(
            f"There is no second derivative for `{function.__name__}`: its `grad=` cannot be differentiated. Write the "
            "function with `nj.ops`, or give `foreign` such a `fallback=` and no `grad=`."
        )
    if "grad" not in function.links:
        raise TraceError(f"There is no gradient for {node}. Give `lift` or `foreign` one with `grad=`.")
    arguments = node.inputs[: len(signature.arguments)]
    gradients = Node(HostCall(function, "grad", signature.of_gradient), [*arguments, *cotangents]).outputs
    return [*gradients, *[None] * (len(node.inputs) - len(arguments))]


@dataclass(frozen=True, eq=False)
class Chain(Control, saved_as="op.chain"):
    """(*arguments, *captured) -> (*results), by the function's link for the device, or else by `fallback`."""

    function: Opaque
    signature: Signature
    fallback: Graph | None

    @property
    def impure(self) -> bool:  # type: ignore[override]
        return super().impure or not self.function.pure

    @property
    def name(self) -> str:
        return f"`{self.function.__name__}`"

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return (self.fallback,) if self.fallback else ()

    def with_graphs(self, *graphs: Graph) -> Self:
        return replace(self, fallback=graphs[0])

    def parameters(self, inputs: Sequence[Spec]) -> list[Spec]:
        return list(inputs)

    @cached_property
    def sources(self) -> list[frozenset[int]]:  # type: ignore[override]
        inputs = self.fallback.inputs if self.fallback else self.signature.arguments
        return [frozenset(range(len(inputs)))] * len(self.signature.results)

    def infer(self, *inputs: Spec) -> list[Spec]:
        results = list(self.signature.results)
        if self.fallback:
            self._check_inputs(inputs)
            given = [value.spec for value in self.fallback.outputs]
            if len(given) != len(results) or not all(map(Spec.agrees_with, given, results)):
                raise ShapeError(f"`out` is {results}, but the fallback gives {given}")
        return results

    def by(self, link: Link) -> HostCall:
        return HostCall(self.function, link, self.signature)

    def reference(self, run: Run, wanted: Container[int], *inputs: np.ndarray) -> Any:
        if self.fallback:
            return tuple(run(self.fallback, inputs, self.fallback.outputs))
        if objection := self.objection("cpu"):
            raise DeviceError(f"{self.name} cannot run on the reference: {objection}.")
        return self.by("cpu").reference(*inputs)

    def objection(self, kind: str) -> str | None:
        """Why it cannot run on this kind of device."""
        if self.fallback or kind in self.function.links:
            return None
        return f"`foreign` was given neither `{kind}=` nor `fallback=`"
