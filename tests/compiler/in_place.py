"""An interpreter for graphs between passes. Unlike the reference, it follows jumps and lets ops overwrite operands."""

import numpy as np

from nnjit.backends.reference import interpret, widened
from nnjit.graph import Commit, Constant, Input, Ref
from nnjit.ops.control import Control
from nnjit.transforms.blocks import running_order


def interpret_in_place(graph, inputs, variables):
    """The outputs. `variables` maps each `Ref` to its array."""
    arrays, committed = dict(zip(graph.inputs, map(widened, inputs), strict=True)), {}
    for node in running_order(graph.nodes, lambda predicate: bool(arrays[predicate])):
        op, operands = node.op, [arrays[value] for value in node.inputs]
        if isinstance(op, Commit):
            committed[op.ref] = operands[0].copy()
        elif not isinstance(op, Input):
            results = _results(op, operands, variables, len(node.outputs))
            for output, position in op.overwrites(len(operands)).items():
                operands[position][...] = results[output]
                results[output] = operands[position]
            arrays.update(zip(node.outputs, results, strict=True))
    variables.update(committed)
    return [arrays[value].copy() for value in graph.outputs]


def _results(op, operands, variables, count):
    if isinstance(op, Ref | Constant):
        return [variables[op] if isinstance(op, Ref) else widened(op.array)]
    if isinstance(op, Control):
        results = op.reference(lambda graph, xs, ys: interpret(graph, xs, variables, ys), set(range(count)), *operands)
    else:
        with np.errstate(all="ignore"):
            results = op.reference(*operands)
    results = results if isinstance(results, tuple | list) else [results]
    return [np.asarray(result) if op.is_view else np.array(result) for result in results]
