"""Compiling a function of arrays, and differentiating one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnjit.compiler import gradients, new_engine
from nnjit.compiler.control_gradients import distinct
from nnjit.compiler.settings import checked_settings
from nnjit.compiler.shelf import Shelf
from nnjit.errors import DataError, ShapeError, TraceError
from nnjit.graph import Batched, Graph, Spec, Value, constant, placeholder, scope
from nnjit.graph.graph import ancestors
from nnjit.graph.sketch import Sketch
from nnjit.graph.trace import at_users_line, tracing
from nnjit.graph.tree import Structure, flatten
from nnjit.options import function_name
from nnjit.programs.operands import as_values, is_traced, require_callable, result_value, typed, with_lists_as_arrays
from nnjit.training.display.reports import explain_graph
from nnjit.training.display.tables import Report


class Traced(NamedTuple):
    graph: Graph
    results: Structure


class Function:
    """What `function` returns. Any number of threads may call it, and a lifted function may call it from inside."""

    def __init__(
        self, fn: Callable[..., Any], device: str, threads: int | None = None, precision: str = "full"
    ) -> None:
        require_callable(fn, "The argument of `function`")
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._device, self._name = fn, device, function_name(fn)
        self._engine = new_engine(device, checked_settings(threads, precision))
        self._traces: dict[Hashable, Traced] = {}
        self._plans = Shelf(kinds=16)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = _flattened(args, kwargs)
        if is_traced(leaves):
            with scope(device=None if self._device in ("auto", "reference") else self._device):
                return self._apply(structure, as_values(leaves, _names(structure)))
        arrays = typed(leaves, _names(structure))
        graph, results = self._traced(structure, arrays)
        plan = self._plans.take(graph, lambda: self._engine.plan(graph))
        try:
            return results.filled(plan(*arrays))
        finally:
            self._plans.put_back(graph, plan)

    def explain(self, *args: Any, **kwargs: Any) -> Report:
        """The kernels, jumps, calls and transfers that a call with these arguments would run. Nothing is compiled."""
        leaves, structure = _flattened(args, kwargs)
        graph, _ = self._traced(structure, typed(leaves, _names(structure)))
        return explain_graph(self._engine, graph, f"`{self._name}` of {[value.spec for value in graph.inputs]}")

    def _apply(self, structure: Structure, values: Sequence[Value]) -> Any:
        args, kwargs = structure.filled(values)
        return self._fn(*args, **kwargs)

    def _traced(self, structure: Structure, arrays: Sequence[np.ndarray]) -> Traced:
        key = structure, *((array.shape, array.dtype) for array in arrays)
        if key not in self._traces:
            owner = f"a call of `{self._name}`"
            with tracing(owner) as trace:
                inputs = [placeholder(Spec(array.shape, array.dtype)) for array in arrays]
                leaves, results = flatten(self._apply(structure, inputs))
                sketch = Sketch.of(trace, inputs, [result_value(leaf, owner) for leaf in leaves])
            for value in sketch.captured:
                raise TraceError(f"`{self._name}` uses {value!r}, which is from another trace; pass it as an argument.")
            self._traces[key] = Traced(sketch.closed(), results)
        return self._traces[key]

    def __repr__(self) -> str:
        return f"<function {self._name} on {self._device!r}>"


def _flattened(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], Structure]:
    named = {name: with_lists_as_arrays(argument) for name, argument in kwargs.items()}
    return flatten((tuple(map(with_lists_as_arrays, args)), named))


@functools.lru_cache(maxsize=256)
def _names(structure: Structure) -> tuple[str, ...]:
    args, kwargs = structure.parts
    return *args.paths("args"), *kwargs.paths("kwargs")


def function(
    fn: Callable[..., Any], device: str = "auto", *, threads: int | None = None, precision: str = "full"
) -> Function:
    """Compile `fn`, a function of `nnjit.ops`, to one that takes and returns NumPy arrays.

    Arguments and results may be nested in tuples, lists and dicts. `fn` is traced once for each set of shapes and
    dtypes, and what else it reads is fixed then. Called while something else is traced, it becomes part of that, and
    a device that it names is kept. The options are those of `Model`.
    """
    return Function(fn, device, threads, precision)


def grad(fn: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Function:
    """The function that gives the gradient of `fn`'s scalar result, for the argument at `argnums`.

    For a sequence of positions it gives a tuple. It runs where `fn` does if that came from `function`.
    """
    require_callable(fn, "The argument of `grad`")
    positions = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not all(type(n) is int and n >= 0 for n in positions) or len(set(positions)) < len(positions):
        raise DataError(f"`argnums` must be a position from 0, or a sequence of different ones, but got {argnums!r}.")

    @functools.wraps(fn, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        if max(positions, default=-1) >= len(args):
            raise TraceError(f"`argnums` is {argnums}, but `{function_name(fn)}` was given {len(args)} by position.")
        leaves, structure = flatten(tuple(args[n] for n in positions))
        variables = list(map(distinct, leaves))
        replaced = dict(zip(positions, structure.filled(variables), strict=True))
        result = fn(*(replaced.get(n, argument) for n, argument in enumerate(args)), **kwargs)
        found = structure.filled(_gradients_of(result, variables, f"`{function_name(fn)}`"))
        return found if isinstance(argnums, Sequence) else found[0]

    if isinstance(fn, Function):
        return Function(gradient, fn._device, fn._engine.settings.threads, fn._engine.settings.precision)
    return Function(gradient, "auto")


def _gradients_of(result: Any, variables: list[Value], name: str) -> list[Value]:
    for value in variables:
        if value.dtype.kind != "f":
            raise TraceError(at_users_line(f"`grad` needs floats, but an argument of {name} is {value.spec}."))
    output = None if isinstance(result, tuple | list | dict) else result_value(result, name)
    if output is None or output.shape or output.dtype.kind != "f":
        came = f"a {type(result).__name__}" if output is None else output.spec
        raise ShapeError(at_users_line(f"`grad` needs one float from {name}, but got {came}. For more, use `nj.vjp`."))
    lengths = (length for node in ancestors([output.node]) for value in node.outputs for length in value.shape)
    if any(isinstance(length, Batched) for length in lengths):
        raise TraceError(at_users_line("`grad` needs the batch size, which is not known while a net is traced."))
    return gradients([output], [constant(1, output.dtype)], variables)
