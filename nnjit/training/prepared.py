"""The net that `predict` runs on the CPU, with its weights packed and folded once, and again only after a change."""

from __future__ import annotations

import copy
from dataclasses import replace

from nnjit.backends.prepared import PreparedWeights
from nnjit.compiler.store import Changes
from nnjit.data.examples import Examples
from nnjit.graph import Value
from nnjit.runtime.call import current_call
from nnjit.support.interruptions import Exclusive, fork_delayed
from nnjit.training.folding import FoldedNet, is_worth_folding
from nnjit.training.state import State

FEWEST_BYTES = 2**18  # of weights; fewer are packed within the cache, at little cost


def is_worth_preparing(state: State) -> bool:
    """Whether it is a large net on the CPU, with no branch, loop, host function or state of its own."""
    network = state.network
    return (
        (sum(ref.spec.nbytes for ref in network.weights.values()) >= FEWEST_BYTES or is_worth_folding(state))
        and all(node.device == "cpu" and not node.op.on_host for node in state.placed.nodes)
        and not (network.graph.effects or network.draws(training=False))
        and not any(node.op.graphs for node in network.graph.nodes)
    )


class PreparedNet(Exclusive):
    """It takes no memory until it is first used. `engine` must plan each trace that has it among its owners."""

    def __init__(self, state: State) -> None:
        self._state, self._changes = state, Changes(weight._ref for weight in state.weights.values())
        self._weights, self.engine = PreparedWeights(), copy.copy(state.engine)
        self.engine.settings = replace(state.engine.settings, prepared=self._weights)
        self._folded: FoldedNet | None = None
        self._folds = is_worth_folding(state)
        self._version: object = None  # that of the weights from which the copies were made

    def is_ready(self, is_to_run: bool) -> bool:
        """False if the copies could not be kept current. If it `is_to_run`, its plans then give current results."""
        if not self._changes.are_followed:
            return False
        if self._version is not self._changes.version:
            with self._changing, fork_delayed():
                if self._folds and not self._folded:
                    self._folded = FoldedNet(self._state)
                if is_to_run and self._version is not (version := self._changes.version):
                    if self._folded:
                        self._folded.fold()
                    self._weights.outdate()
                    self._version = version
        return True

    def infer(self, batch: Examples[Value]) -> dict[int, Value]:
        current_call("A model").use(self)
        if self._folded:
            return dict(enumerate(self._folded.outputs(batch.inputs)))
        outputs = self._state.apply(batch.inputs, training=False, frozen=frozenset())
        return dict(enumerate(outputs[: self._state.network.output_count]))
