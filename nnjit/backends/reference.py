"""The interpreter that runs a graph by its ops' NumPy references, in float64, with no planning."""

from collections.abc import MutableMapping, Sequence

import numpy as np

from nnjit.graph import Commit, Constant, Graph, Input, Ref, Value
from nnjit.ops.control import Control


def widened(array: np.ndarray, copy: bool = True) -> np.ndarray:
    """The array, in float64 if it holds floats."""
    array = np.asarray(array)
    return array.astype(np.float64 if array.dtype.kind == "f" else array.dtype, copy=copy)


def interpret(
    graph: Graph,
    inputs: Sequence[np.ndarray],
    variables: MutableMapping[Ref, np.ndarray],
    values: Sequence[Value] | None = None,
) -> list[np.ndarray]:
    """The outputs of `graph`, or other `values` of it. Its commits replace entries of `variables`."""
    values = graph.outputs if values is None else values
    arrays = {value: widened(array, copy=False) for value, array in zip(graph.inputs, inputs, strict=True)}
    committed: dict[Ref, np.ndarray] = {}

    def run(inner: Graph, inputs: Sequence[np.ndarray], values: Sequence[Value]) -> list[np.ndarray]:
        return interpret(inner, inputs, variables, values)

    for node in graph.nodes:
        op, operands = node.op, [arrays[value] for value in node.inputs]
        if isinstance(op, Ref | Constant):
            arrays[node.output] = widened(variables[op] if isinstance(op, Ref) else op.array)
        elif isinstance(op, Commit):
            [committed[op.ref]] = operands
        elif isinstance(op, Control):
            asked = set(values)
            wanted = {n for n, value in enumerate(node.outputs) if value in asked or graph.consumers[value]}
            arrays.update(zip(node.outputs, op.reference(run, wanted, *operands), strict=True))
        elif not isinstance(op, Input):
            with np.errstate(all="ignore"):
                results = op.reference(*operands)
            results = results if isinstance(results, tuple) else (results,)
            arrays.update(zip(node.outputs, map(np.asarray, results), strict=True))
    variables.update(committed)
    return [arrays[value].copy() for value in values]
