"""A net as cards and arrows. A card is a run of layers or ops that follow one another on one device."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from nnjit.graph import Graph, Node, Value, placeholder
from nnjit.graph.graph import remade
from nnjit.graph.trace import tracing
from nnjit.nn.modes import ModeDependent
from nnjit.nn.network import LayerUse
from nnjit.ops.control import Cond, Loop
from nnjit.ops.grad import Grad
from nnjit.ops.shape import Transpose
from nnjit.training.state import State


class Row(NamedTuple):
    path: str
    description: str
    shape: str = ""


@dataclass(eq=False)
class Card:
    rows: list[Row]
    device: str | None  # None for an input or an output
    bands: tuple[Band, ...] = ()  # those around it, outermost first
    heads_a_loop: bool = False


@dataclass(eq=False)
class Band:
    """A loop, or a choice between branches."""

    title: str


class Arrow(NamedTuple):
    source: Card
    target: Card
    note: str = ""

    @property
    def goes_back(self) -> bool:
        """From inside a loop to its head."""
        return self.target.heads_a_loop and self.target.bands[-1] in self.source.bands

    @property
    def is_transfer(self) -> bool:
        """Whether it joins two devices. Never for an input or an output, which lies where it is read or made."""
        return len({self.source.device, self.target.device} - {None}) == 2

    @property
    def label(self) -> str:
        return ", ".join(filter(None, [self.note, "transfer" * self.is_transfer]))


@dataclass
class Diagram:
    cards: list[Card] = field(default_factory=list)  # in running order
    arrows: list[Arrow] = field(default_factory=list)


Origins: TypeAlias = dict[Value, Card]
"""The card that gives each value. Weights, constants and what follows from them alone have none."""


def diagram_of(state: State) -> Diagram:
    return _stacked(Walker(state).diagram)


class Walker:
    """Makes a card for each use of a layer, and for each op that is in none."""

    def __init__(self, state: State) -> None:
        network = state.network
        self.diagram, self._engine = Diagram(), state.engine
        self._sizes = {**network.example_sizes, "batch": 2}
        self._bands: tuple[Band, ...] = ()
        self._layers, self._counts = _whole_layers(network.uses, network.graph), Counter[str]()
        self._ends = defaultdict[str, set[Node]](set)  # the last node of each use of a layer
        for use in network.uses:
            results = [network.graph.outputs[position].node for position in use.outputs]
            self._ends[use.path].update(sorted(results, key=lambda node: node.serial)[-1:])
        owners = {name.rpartition(".")[0] for name in network.weights}
        self._shared = {use.path for use in network.uses if use.name != use.path and use.path in owners}

        origins = {value: self._card(row, None) for value, row in _numbered("input", network.graph.inputs)}
        self._walk(network.graph, origins)
        for value, row in _numbered("output", network.outputs):
            self._connect([value], origins, self._card(row, None))

    def _walk(self, graph: Graph, origins: Origins) -> None:
        card: Card | None = None  # of the layer that the previous node is in
        previous: Node | None = None
        for node in graph.nodes:
            path, op = node.scope.layer, node.op
            if not (any(value in origins for value in node.inputs) or (node.inputs and path in self._layers)):
                continue
            device = self._device(node)
            if path not in self._layers:
                card = None
            elif not (card and previous and path == previous.scope.layer and previous not in self._ends[path]):
                card = self._card(self._use(path), device)
            elif card.device != device:  # the rest of a layer that is split between devices
                card = self._card(card.rows[0], device)
            if isinstance(op, Cond):
                self._cond(op, node, device, origins)
            elif isinstance(op, Loop):
                self._loop(op, node, device, origins)
            else:
                self._add(node, card or self._card(Row(path, op.name), device), origins)
            previous = node

    def _add(self, node: Node, card: Card, origins: Origins) -> None:
        card.rows = [card.rows[0]._replace(shape=_shapes(node.outputs))]
        self._connect(node.inputs, origins, card)
        origins |= dict.fromkeys(node.outputs, card)

    def _use(self, path: str) -> Row:
        earlier = self._counts[path]
        self._counts[path] += 1
        name = f"{path}:{earlier}" if earlier else path
        return Row(name + " (shared)" * (path in self._shared), self._layers[path])

    def _cond(self, op: Cond, node: Node, device: str, origins: Origins) -> None:
        predicate, *captured = node.inputs
        with self._band("one branch runs"):
            inside = [self._inside(graph, list(map(origins.get, captured))) for graph in op.graphs]
            card = self._card(Row(node.scope.layer, "cond", _shapes(op.if_true.outputs)), device)
        self._connect([predicate], origins, card, "if")
        for graph, own, note in zip(op.graphs, inside, ("true", "false"), strict=True):
            self._connect(graph.outputs, own, card, note)
        origins |= dict.fromkeys(node.outputs, card)

    def _loop(self, op: Loop, node: Node, device: str, origins: Origins) -> None:
        limit, state, sequences, captured = op.split(node.inputs)
        rows = op.row_count(node.inputs)
        with self._band(f"for each of {rows} rows" if op.sequences else "while the test holds"):
            head = self._card(Row(node.scope.layer, op.name, _shapes(state)), device)
            head.heads_a_loop = True
            self._connect([limit, *state, *sequences], origins, head)
            arguments = [head] * (1 + op.states + op.sequences) + list(map(origins.get, captured))
            if op.test:
                self._connect(op.test.outputs, self._inside(op.test, arguments), head, "test")
            inside = self._inside(op.body, arguments)
            self._connect(op.body.outputs[: op.states], inside, head, "next iteration")
        origins |= dict.fromkeys(node.outputs, head)
        results = zip(node.outputs[1:], op.body.outputs, strict=False)
        origins |= {outer: inside.get(inner, head) for outer, inner in results}

    def _inside(self, graph: Graph, arguments: Sequence[Card | None]) -> Origins:
        origins = {value: card for value, card in zip(graph.inputs, arguments, strict=True) if card}
        self._walk(graph, origins)
        return origins

    @contextmanager
    def _band(self, title: str) -> Iterator[None]:
        self._bands += (Band(title),)
        yield
        self._bands = self._bands[:-1]

    def _card(self, row: Row, device: str | None) -> Card:
        self.diagram.cards.append(Card([row], device, self._bands))
        return self.diagram.cards[-1]

    def _connect(self, values: Iterable[Value], origins: Origins, target: Card, note: str = "") -> None:
        sources = (origins[value] for value in values if value in origins)
        self.diagram.arrows += [Arrow(source, target, note) for source in sources if source is not target]

    def _device(self, node: Node) -> str:
        """Where the engine puts this node. A view stands in for an op that has no kernel of its own."""
        with tracing():
            inputs = [placeholder(value.spec) for value in node.inputs]
            if isinstance(node.op, ModeDependent | Cond | Loop | Grad):
                inputs = inputs[:1] or [placeholder(node.outputs[0].spec)]
                outputs: Sequence[Value] = Node(Transpose(tuple(range(inputs[0].ndim))), inputs, node.scope).outputs
            else:
                outputs = remade(node, inputs, lambda *_: None, node.scope)
        return self._engine.place(Graph(inputs, outputs).at(self._sizes)).outputs[0].node.device


def _whole_layers(uses: Sequence[LayerUse], graph: Graph) -> dict[str, str]:
    """The description of each layer that has neither layers nor control flow to show inside it."""
    opened = {node.scope.layer for node in graph.all_nodes() if isinstance(node.op, Cond | Loop)}
    for parts in (use.path.split(".") for use in uses if use.path):
        opened |= {".".join(parts[:length]) for length in range(len(parts))}
    return {use.path: use.description for use in uses if use.path not in opened and not use.is_container}


def _numbered(name: str, values: Sequence[Value]) -> Iterator[tuple[Value, Row]]:
    for number, value in enumerate(values):
        yield value, Row("", f"{name} {number}" if len(values) > 1 else name, _shapes([value]))


def _shapes(values: Iterable[Value]) -> str:
    return ", ".join(str(value.shape) for value in values)


def _stacked(diagram: Diagram) -> Diagram:
    """Join each card to the one before it, if nothing else leaves the one or enters the other."""
    arrows = list(dict.fromkeys(diagram.arrows))
    leaving, entering = Counter(arrow.source for arrow in arrows), Counter(arrow.target for arrow in arrows)
    joined, kept = dict[Card, Card](), []
    for arrow in arrows:
        source, target = arrow.source, arrow.target
        is_alike = source.device and (source.device, source.bands) == (target.device, target.bands)
        if is_alike and not (arrow.note or source.heads_a_loop) and leaving[source] == entering[target] == 1:
            joined[target] = joined.get(source, source)
            joined[target].rows += target.rows
        else:
            kept.append(arrow)
    return Diagram(
        [card for card in diagram.cards if card not in joined],
        [arrow._replace(source=joined.get(arrow.source, arrow.source)) for arrow in kept],
    )
