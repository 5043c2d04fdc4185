"""Finding the op at which a step that diverged first gave NaN."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from nnjit.backends.reference import interpret
from nnjit.compiler.store import STORE
from nnjit.data.columns import Column
from nnjit.data.examples import Examples
from nnjit.errors import DivergenceError
from nnjit.graph import Node, Ref, Value
from nnjit.graph.trace import quoted
from nnjit.nn.network import Network
from nnjit.ops.host import HostCall
from nnjit.ops.softmax import Softmax
from nnjit.ops.softmax_cross_entropy import SoftmaxCrossEntropy
from nnjit.training import tasks
from nnjit.training.runtime import Runtime

MOST_BYTES = 2**28  # of a step's values. For more, the reference would keep the user waiting.
MOST_LINES = 3


def explained(error: DivergenceError, runtime: Runtime, batch: Examples[Column], rows: slice | np.ndarray) -> Exception:
    """`error`, with the source of the NaN if the reference finds one in a step on these rows."""
    batch = batch.map(lambda column: Column(column.name, column.on_host(rows), column.row))
    graph = runtime.trace(runtime.task(tasks.differentiate), runtime.kind_of(batch).forms, batch.rows).graph
    values = [*graph.outputs, *(value for node in graph.nodes for value in node.inputs)]
    values = [value for value in dict.fromkeys(values) if value.dtype.kind == "f"]
    calls_users_code = any(isinstance(node.op, HostCall) for node in graph.all_nodes())
    if calls_users_code or sum(value.spec.nbytes for value in values) > MOST_BYTES:
        return error
    variables = {node.op: STORE.read(node.op) for node in graph.all_nodes() if isinstance(node.op, Ref)}
    arrays = dict(
        zip(values, interpret(graph, [column.array for column in batch.flat], variables, values), strict=True)
    )
    source, suspects = None, graph.outputs
    while (value := next((x for x in suspects if x in arrays and np.isnan(arrays[x]).any()), None)) is not None:
        source, suspects = value.node, value.node.inputs
    if source is None:
        return error
    return DivergenceError(f"{error} The first NaN comes from {source}{_cause(source, arrays, runtime.state.network)}")


def _cause(node: Node, arrays: Mapping[Value, np.ndarray], network: Network) -> str:
    cause = "."
    is_softmax = isinstance(node.op, Softmax | SoftmaxCrossEntropy)
    if is_softmax and np.isneginf(arrays[node.inputs[0]]).all(getattr(node.op, "axis", -1)).any():
        cause = (
            ", where a whole row is masked with -inf. Mask with a large finite number, as in "
            "`nj.ops.where(mask, scores, -1e9)`, or leave at least one place open in each row."
        )
    alike = (each for each in network.all_nodes() if each.origin and repr(each) == repr(node))
    return cause + "".join(list(dict.fromkeys(quoted(each.origin) for each in alike))[:MOST_LINES])
