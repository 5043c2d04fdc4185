"""Running a function of `nnjit.ops` on arrays at once, forward or backward."""

import os
import secrets
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from nnjit.backends.registry import CHAINS
from nnjit.compiler.engine import new_engine
from nnjit.compiler.pool import ObjectPool
from nnjit.compiler.settings import checked_settings
from nnjit.errors import ShapeError, TraceError
from nnjit.graph import Constant, Graph, Input, Node, Spec, Value, constant, placeholder
from nnjit.graph.closure import Closure
from nnjit.graph.trace import tracing
from nnjit.ops.dispatch import Eager, as_array
from nnjit.ops.sampling import key_of
from nnjit.transforms.autodiff import gradients

KEPT_BYTES = (
    4 * 2**20
)  # the most that a graph's values may take for its plan to be kept: a larger one would save little

_plans = ObjectPool(kinds=64)


def vjp(
    fn: Callable[..., Any], *args: Any, device: str = "auto", threads: int | None = None, precision: str = "full"
) -> tuple[Any, Callable[..., tuple[np.ndarray | None, ...]]]:
    """Run `fn`, a function of `nnjit.ops`, on `device`. Returns its output and its pullback.

    `pullback(g)` gives the gradient of sum(g * output) for each argument, or None for one that holds no
    floats. If `fn` returns a tuple or a list, the output is a tuple, and so is `g`.

        y, pullback = nj.vjp(nj.ops.linear, x, weight, bias)
        dx, dweight, dbias = pullback(np.ones_like(y))
    """
    engine = new_engine(device, checked_settings(threads, precision))
    arrays = [as_array(arg, f"argument {position}").copy() for position, arg in enumerate(args)]
    graph, returned = _trace(fn, arrays)
    is_single = isinstance(returned, Value)
    # The pullback runs the forward pass again, apart from what is impure: it is given those outputs.
    impure = [value for node in graph.effects for value in node.outputs]
    results = engine.plan(Graph(graph.inputs, [*graph.outputs, *impure], graph.effects))(*arrays)
    outputs, kept = results[: len(graph.outputs)], results[len(graph.outputs) :]

    def pullback(cotangent: Any) -> tuple[np.ndarray | None, ...]:
        given = [as_array(each, "the gradient") for each in ([cotangent] if is_single else cotangent)]
        shapes, expected = [array.shape for array in given], [value.shape for value in graph.outputs]
        if shapes != expected:
            raise ShapeError(f"The gradient must be shaped like the output, {expected}, but got {shapes}.")
        floats = [value for value in graph.inputs if value.dtype.kind == "f"]
        with tracing() as trace:
            cotangents = [placeholder(value.spec) for value in graph.outputs]
            found = gradients(graph.outputs, cotangents, floats)
        backward = Closure([*graph.inputs, *impure, *cotangents], found, trace.effects, lambda node: True).closed()
        given = [array.astype(output.dtype) for array, output in zip(given, outputs, strict=True)]
        results = dict(zip(floats, engine.plan(backward)(*arrays, *kept, *given), strict=True))
        return tuple(results.get(value) for value in graph.inputs)

    return outputs[0] if is_single else tuple(outputs), pullback


def _trace(function: Callable[..., Any], arrays: Sequence[np.ndarray]) -> tuple[Graph, Any]:
    """The function's graph, and what it returned: a value, or a sequence of them."""
    with tracing() as trace:
        trace.follows_writes = True
        trace.new_key = lambda shape: key_of(constant(secrets.randbits(63)))
        inputs = [placeholder(Spec(array.shape, array.dtype)) for array in arrays]
        returned = function(*inputs)
        outputs = returned if isinstance(returned, tuple | list) else [returned]
        for output in outputs:
            if not isinstance(output, Value):
                kind = type(output).__name__
                raise TraceError(f"The function must compute its result from its arguments, but gave a {kind}.")
            output.require_in_reach()
            output.require_unchanged()
    return Graph(inputs, outputs, trace.effects), returned


def _run(function: Callable[..., Any], *arrays: np.ndarray) -> Any:
    graph, returned = _trace(function, arrays)
    key = _key(graph)

    def prepare() -> Any:
        return new_engine("auto", checked_settings()).plan(graph)

    plan = prepare() if key is None else _plans.take(key, prepare)
    outputs = plan(*arrays)
    if key is not None:
        _plans.put_back(key, plan)
    return outputs[0] if isinstance(returned, Value) else getattr(returned, "_make", tuple)(outputs)


def _key(graph: Graph) -> Hashable | None:
    """Equal for graphs that one plan can serve, or None if the plan is not to be kept."""
    number = {value: index for index, value in enumerate(value for node in graph.nodes for value in node.outputs)}
    if sum(value.spec.nbytes for value in number) > KEPT_BYTES or any(node.op.graphs for node in graph.nodes):
        return None
    nodes = ((_what(node), node.scope.device, *map(number.get, node.inputs)) for node in graph.nodes)
    key = os.getpid(), tuple(map(number.get, graph.outputs)), *nodes  # a forked child cannot use its parent's GPU
    try:
        hash(key)
    except TypeError:  # a user's op with an array among its settings
        return None
    return key


def _what(node: Node) -> Hashable:
    if isinstance(node.op, Constant):
        return node.output.spec, node.op.array.tobytes()
    if isinstance(node.op, Input):
        return node.op.spec
    return node.op, *(kernel for kind in ("cpu", "cuda") for kernel in CHAINS.get((type(node.op), kind), ()))


Eager.run = _run
