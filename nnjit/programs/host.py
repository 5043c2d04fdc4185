"""Putting functions that cannot be traced into a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from nnjit.errors import DataError, ShapeError, TraceError
from nnjit.graph import Node, Spec, Value, constant
from nnjit.graph.closure import Closure
from nnjit.graph.size import has_batch
from nnjit.graph.sources import placeholder
from nnjit.graph.trace import at_users_line, tracing
from nnjit.ops.creation import checked_shape
from nnjit.ops.dispatch import DTYPES, Eager, as_array
from nnjit.ops.host import Chain, HostCall, Link, Opaque, Signature
from nnjit.programs.operands import as_values, is_traced, require_callable, result_value, typed
from nnjit.support.options import function_name

Out: TypeAlias = Spec | Sequence[Spec] | Callable[..., Spec | Sequence[Spec]] | None


class Declared(Opaque):
    """An opaque function, with what its user has said of its results."""

    def __init__(self, links: dict[Link, Any], out: Out, pure: bool, named_after: Any, name: str | None) -> None:
        super().__init__({link: function for link, function in links.items() if function is not None}, bool(pure))
        for link, function in self.links.items():
            require_callable(function, f"`{link}=`")
        self.__name__, self.__doc__ = name or function_name(named_after), named_after.__doc__
        self.__module__ = getattr(named_after, "__module__", __name__)
        self.out = out if out is None or callable(out) else self._checked(out)

    def _signature(self, arguments: Sequence[Any]) -> Signature:
        specs = tuple(Spec(argument.shape, argument.dtype) for argument in arguments)
        if self.out is None and not specs:
            raise TraceError(
                at_users_line(f"`{self.__name__}` has no argument for its result to be like; give `out=`.")
            )
        out = specs[0] if self.out is None else self._checked(self.out(*specs)) if callable(self.out) else self.out
        results = (out,) if isinstance(out, Spec) else tuple(out)
        if _has_batch(results) and not _has_batch(specs):
            raise ShapeError(
                at_users_line(f"`{self.__name__}` cannot give {out}: none of its arguments has the batch.")
            )
        return Signature(specs, results, isinstance(out, Spec))

    def _checked(self, out: Any) -> Any:
        specs = out if isinstance(out, tuple | list) else [out]
        if not all(isinstance(spec, Spec) and any(np.can_cast(spec.dtype, own) for own in DTYPES) for spec in specs):
            raise DataError(
                f"`out` of `{self.__name__}` must be an `nj.Spec(shape, dtype)` of real numbers, or a tuple of them, "
                f"but it is {out!r}."
            )
        checked = tuple(Spec(checked_shape(x.shape), as_array(np.empty(0, x.dtype), "out").dtype) for x in specs)
        return checked if specs is out else checked[0]

    def _names(self, arguments: Sequence[Any]) -> list[str]:
        return [f"argument {n} of {self.__name__}" for n in range(len(arguments))]


def _has_batch(specs: Sequence[Spec]) -> bool:
    return any(has_batch(length) for spec in specs for length in spec.shape)


def _returned(signature: Signature, outputs: Sequence[Any]) -> Any:
    return outputs[0] if signature.is_bare else tuple(outputs[: len(signature.results)]) or None


class Lifted(Declared):
    def __call__(self, *args: Any) -> Any:
        if not is_traced(args):
            arrays = typed(args, self._names(args))
            op = HostCall(self, "cpu", self._signature(arrays))
            results = [np.empty(spec.shape, spec.dtype) for spec in op.signature.results]
            op.call(arrays, results)
            return _returned(op.signature, results)
        values = as_values(args, self._names(args))
        op = HostCall(self, "cpu", self._signature(values))
        return _returned(op.signature, Node(op, values or [constant(False)]).outputs)


class Foreign(Declared):
    fallback: Callable[..., Any] | None

    def __call__(self, *args: Any) -> Any:
        if not args:
            raise TraceError(at_users_line(f"The foreign function `{self.__name__}` needs at least one argument."))
        if not is_traced(args):
            return Eager.run(self, *typed(args, self._names(args)))
        values = as_values(args, self._names(args))
        signature, graph, captured = self._signature(values), None, []
        if self.fallback:
            closure, is_bare = self._traced_fallback(self.fallback, values)
            graph, captured = closure.closed(closure.captured), closure.captured
            if self.out is None:
                signature = Signature(signature.arguments, tuple(value.spec for value in graph.outputs), is_bare)
        if not signature.results:
            raise TraceError(at_users_line(f"The foreign function `{self.__name__}` needs at least one result."))
        return _returned(signature, Node(Chain(self, signature, graph), [*values, *captured]).outputs)

    def _traced_fallback(self, fallback: Callable[..., Any], values: Sequence[Value]) -> tuple[Closure, bool]:
        owner = f"the fallback of `{self.__name__}`"
        with tracing(owner) as trace:
            trace.is_read_only = True
            parameters = [placeholder(value.spec) for value in values]
            returned = fallback(*parameters)
            is_bare = not isinstance(returned, tuple | list)
            outputs = [result_value(leaf, owner) for leaf in ([returned] if is_bare else returned)]
        return Closure.of(trace, parameters, outputs), is_bare


def lift(
    host_fn: Callable[..., Any],
    out: Out = None,
    grad: Callable[..., Any] | None = None,
    pure: bool = True,
    *,
    name: str | None = None,
) -> Lifted:
    """Let traced code call any function of NumPy arrays, on every device. One from `numba.njit` is called natively.

    The function gets copies, which it may keep or change, and NumPy scalars in place of arrays without axes.

    Args:
        out: the `Spec` of its result, a tuple of them, or a function from the arguments' specs to either. None means
            like the first argument, and `()` that it returns nothing.
        grad: a host function too: `grad(*arguments, *cotangents)`, with the gradient of each result, gives that of
            each argument. None in its tuple means zero.
        pure: False makes every call run, once and in order. Otherwise one whose result is not used is dropped.
        name: for messages and for `load(functions=)`; by default the function's own.
    """
    require_callable(host_fn, "The argument of `lift`")
    return Lifted({"cpu": host_fn, "grad": grad}, out, pure, host_fn, name)


def foreign(
    *,
    cuda: Callable[..., Any] | None = None,
    cpu: Callable[..., Any] | None = None,
    fallback: Callable[..., Any] | None = None,
    out: Out = None,
    grad: Callable[..., Any] | None = None,
    pure: bool = True,
    name: str | None = None,
) -> Foreign:
    """A function with its own code for some devices. The link is chosen when the graph is built, and is final.

    Args:
        cuda: a `@cuda.jit` kernel of `(*arguments, *results)`, launched with at least a thread for each element of
            the largest result; or a Python function from and to arrays that have `__cuda_array_interface__`.
        cpu: a host function, as `lift` takes.
        fallback: for a device that has no link: another foreign function, a lifted one, or one of `nnjit.ops`.
        out, grad, pure, name: as for `lift`. Without `out` or `grad`, those of the fallback serve every link.
    """
    named_after = fallback or cpu or cuda
    if named_after is None:
        raise TraceError("`foreign` needs at least one of `cuda=`, `cpu=` and `fallback=`.")
    if isinstance(cpu, Lifted):
        out, grad, pure = out or cpu.out, grad or cpu.links.get("grad"), pure and cpu.pure
        cpu = cpu.links["cpu"]
    if fallback is not None:
        require_callable(fallback, "`fallback=`")
    if name is None and isinstance(fallback, Opaque):  # a file names both, and must tell them apart
        name = f"foreign_{fallback.__name__}"
    chain = Foreign(
        {"cuda": cuda, "cpu": cpu, "grad": grad}, out, pure and getattr(fallback, "pure", True), named_after, name
    )
    chain.fallback = fallback
    return chain
