"""The sizes that a traced graph can take on its free axes: checking some, and finding some."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from nnjit.errors import ShapeError
from nnjit.graph import Constant, Graph, Node, Size, Value
from nnjit.graph.conditions import Condition, assumptions, at_least
from nnjit.graph.size import Length, Sizes, bound, is_free, symbol, symbols_in
from nnjit.graph.sources import Arange
from nnjit.graph.spec import Shape
from nnjit.ops.creation import FIRST
from nnjit.ops.elementwise import Map
from nnjit.ops.index import Lookup
from nnjit.ops.reduce import Broadcast

USUAL_LENGTH = 32
LENGTHS = (*(USUAL_LENGTH << doublings for doublings in range(1, 12)), *range(1, 2049))  # to try, in this order
MOST_TRIALS = 100_000


def free_sizes() -> Iterator[Size]:
    """A new symbol for each free axis: n1, n2, ..."""
    return (symbol(f"n{number}") for number in itertools.count(1))


def matches(template: Shape, shape: Shape) -> bool:
    """Whether `shape` differs from `template` only on its free axes, none of which is empty."""
    pairs = zip(template, shape, strict=False)
    return len(shape) == len(template) and all(n != 0 if isinstance(own, Size) else n == own for own, n in pairs)


class FreeAxes:
    """Those of graphs with the same inputs, and all that their shape rules have assumed of them.

    Attributes:
        places: for each symbol, its input's position and its axis.
    """

    def __init__(self, *graphs: Graph) -> None:
        self._inputs = graphs[0].inputs
        axes = ((n, at, axis) for at, value in enumerate(self._inputs) for axis, n in enumerate(value.shape))
        self.places = {repr(length): (position, axis) for length, position, axis in axes if is_free(length)}
        self._conditions: dict[Condition, Node] = {}
        for node in (node for graph in graphs if self.places for node in graph.all_nodes()):
            for condition in _assumed_by(node):
                self._conditions.setdefault(condition, node)

    def check(self, sizes: Sizes, subject: str = "The net") -> None:
        """Unless `sizes` has the batch size, it passes over the conditions on that."""
        for condition, node in self._conditions.items():
            if ("batch" in sizes or "batch" not in symbols_in(tuple(condition))) and not condition.holds(sizes):
                shapes = " and ".join(str(bound(value.shape, sizes)) for value in self._inputs)
                raise ShapeError(f"{subject} cannot take {shapes}. {self._explained(condition, node, sizes)}")

    def _explained(self, condition: Condition, node: Node, sizes: Sizes) -> str:
        found = Condition(*bound(tuple(condition), sizes))
        text = f"For {node} it needs {condition}, where {self._legend(condition)}, but {found} is false"
        try:
            if not node.op.graphs:
                node.op.at(sizes).infer(*(bound(value.spec, sizes) for value in node.inputs))
        except ShapeError as error:
            text += f": {str(error).rstrip('.')}"
        return text + "."

    def _legend(self, condition: Condition) -> str:
        places = ((name, *self.places[name]) for name in self.places if name in symbols_in(tuple(condition)))
        is_listed = len(self._inputs) > 1
        return " and ".join(
            f"{name} is axis {axis} of {f'input {position}' if is_listed else 'the input'}"
            for name, position, axis in places
        )

    def example(self) -> dict[str, int]:
        """Sizes that meet every condition, to place and describe the graph by before any data has come.

        It mends the first condition that fails by moving its symbols, or all of them, without breaking an earlier one.
        """
        conditions, sizes = list(self._conditions), dict.fromkeys(self.places, USUAL_LENGTH)
        trials = iter(range(MOST_TRIALS))

        def hold(some: Sequence[Condition], sizes: Sizes) -> bool:
            return all(condition.holds({**sizes, "batch": 1}) for condition in some)

        for position, condition in enumerate(conditions):
            if hold([condition], sizes):
                continue
            own = [name for name in self.places if name in symbols_in(tuple(condition))]
            groups = dict.fromkeys([tuple(self.places), tuple(own), *((name,) for name in own)])
            moves = (sizes | dict.fromkeys(group, length) for length in LENGTHS for group in groups)
            so_far = conditions[position::-1]
            mended = next((move for move, _ in zip(moves, trials, strict=False) if hold(so_far, move)), None)
            if mended is None:
                raise ShapeError(
                    f"No sizes were found that suit this net. For {self._conditions[condition]} it needs {condition}, "
                    f"where {self._legend(condition)}. Give that axis a length in `input_shape`."
                )
            sizes = mended
        return sizes


def _assumed_by(node: Node) -> list[Condition]:
    with assumptions() as noted:
        node.op.infer(*(value.spec for value in node.inputs))
        if isinstance(node.op, Lookup) and (own := node.op.index_range(node)):
            at_least(own.length, _reach(own.indices))
    return [condition for condition in noted if is_free(condition.left) or is_free(condition.right)]


def _reach(indices: Value) -> Length:
    """The length that constant indices or those of an `arange` need, since a kernel would only give NaN. Else 0."""
    op = indices.node.op
    if op.is_view or isinstance(op, Broadcast) or (isinstance(op, Map) and op.formula == FIRST):
        return _reach(indices.node.inputs[0])
    if isinstance(op, Constant) and op.array.size:
        return max(int(op.array.max()) + 1, -int(op.array.min()))
    return op.size if isinstance(op, Arange) else 0
