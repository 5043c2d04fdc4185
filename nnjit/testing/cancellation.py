"""The size of the terms behind a result, which sets its rounding error where they cancel."""

from collections.abc import Sequence

import numpy as np

from nnjit.backends.reference import widened
from nnjit.graph import Constant, Graph, Node, Value
from nnjit.ops.control import Control
from nnjit.transforms.decompose import decomposition, has_decomposition

NOISE, TRIALS = 1e-9, 4


def term_sizes(graph: Graph, arrays: Sequence[np.ndarray]) -> list[float]:
    """For each output of a graph, the size of its terms.

    Every value is disturbed by a small share of itself, as rounding would. A sum then moves by that share of its
    terms, however small the sum is.
    """
    random = np.random.default_rng(0)
    exact, *disturbed = (_outputs(graph, list(map(widened, arrays)), random, noise) for noise in [0] + [NOISE] * TRIALS)
    with np.errstate(invalid="ignore"):
        moves = [np.abs(np.array(others, float) - own) for own, *others in zip(exact, *disturbed, strict=True)]
    return [float(move[np.isfinite(move)].max(initial=0)) / NOISE for move in moves]


def _outputs(graph: Graph, arrays: Sequence[np.ndarray], random: np.random.Generator, noise: float) -> list[np.ndarray]:
    known: dict[Value, np.ndarray] = dict(zip(graph.inputs, arrays, strict=True))

    def read(value: Value) -> np.ndarray:
        array = known[value]
        return array * (1 + noise * random.uniform(-1, 1, array.shape)) if value.dtype.kind == "f" else array

    def inside(inner: Graph, inputs: Sequence[np.ndarray], values: Sequence[Value]) -> list[np.ndarray]:
        return _outputs(Graph(inner.inputs, values), inputs, random, noise)

    def results(node: Node) -> Sequence[np.ndarray]:
        if isinstance(node.op, Constant):
            return [widened(node.op.array)]
        if has_decomposition(node.op):
            return _outputs(decomposition(node), [known[value] for value in node.inputs], random, noise)
        if isinstance(node.op, Control):
            return node.op.reference(inside, range(len(node.outputs)), *map(read, node.inputs))
        with np.errstate(all="ignore"):
            result = node.op.reference(*map(read, node.inputs))
        return result if isinstance(result, tuple) else [result]

    for node in graph.nodes:
        if node.outputs[0] not in known:
            known.update(zip(node.outputs, map(np.asarray, results(node)), strict=True))
    return [known[value] for value in graph.outputs]
