"""A model's variables, on their devices."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from nnjit.backends import host_memory
from nnjit.backends.device import Settings
from nnjit.backends.registry import needs_kernel
from nnjit.compiler import new_engine
from nnjit.compiler.engine import NativeEngine
from nnjit.compiler.estimate import leaders
from nnjit.compiler.place import AutoDevices, Location
from nnjit.errors import DataError, ShapeError
from nnjit.graph import Graph, Input, Spec, Variable, placeholder
from nnjit.graph.trace import tracing
from nnjit.nn.modal import Mode
from nnjit.nn.module import is_within
from nnjit.nn.network import Network
from nnjit.options import as_paths, listed, unknown
from nnjit.training.arrays import host_array

USUAL_BATCH = 32  # what "auto" chooses for, since the weights are placed before any batch is known
PASSING_BYTES = 16  # for each element of the weight that is being made: it is drawn in float64, and then converted


def host_bytes(variables: Iterable[tuple[Variable, Location]]) -> int:
    """What those that are not on a GPU take. The reference keeps float64."""
    return sum(
        {"cpu": variable.spec.nbytes, "reference": 8 * variable.spec.size}.get(location.device, 0)
        for variable, location in variables
    )


class State:
    """Making one places the net and allocates its weights. They must be written before anything runs.

    "auto" chooses for training steps if the model `trains`, and otherwise for inference.
    """

    def __init__(self, network: Network, device: str, settings: Settings, seed: int, trains: bool) -> None:
        self.network, self.engine, self.trains = network, new_engine(device, settings), trains
        self.step, self.seed, self.healthy = (
            Variable(name, Spec((), np.int64)) for name in ("step", "seed", "healthy")
        )
        self.frozen: frozenset[str] = frozenset()

        values = (value for node in network.graph.all_nodes() if not node.op.graphs for value in node.outputs)
        computed = (value.spec.with_batch(1).nbytes for value in values if not isinstance(value.node.op, Variable))
        host_memory.require(max(computed), "For a single sample, this net's largest value")
        if isinstance(self.engine, NativeEngine) and (placer := self.engine.placer).has_choice(network.graph):
            placer.kept = placer.choose(self.forward_graph(USUAL_BATCH), trains)
        self.placed = self.engine.place(self.forward_graph(2, every_layer=True))
        self.home = self.placed.outputs[0].node.device  # of the counters
        self.entry = next((node.device for node in self.placed.nodes if needs_kernel(node)), self.home)  # of data sets
        if isinstance(self.engine, NativeEngine) and (kept := self.engine.placer.kept):
            self.engine.placer.kept = kept._replace(layers={**self._followers(kept), **kept.layers})
        locations = {
            node.op: self.engine.best_location(node.output, self.placed)
            for node in self.placed.nodes
            if isinstance(node.op, Variable)
        }
        in_passing = PASSING_BYTES * max((variable.spec.size for variable in locations), default=0)
        weights = host_bytes(locations.items())
        host_memory.require(weights + in_passing, f"This net has {weights:,} bytes of weights, and making them")
        for variable, location in locations.items():
            self.engine.create(variable, location, None)
        for counter, start in (self.step, 0), (self.seed, seed), (self.healthy, 1):
            self.engine.create(counter, Location(self.home, ()), start)

    def _followers(self, chosen: AutoDevices) -> dict[str, str]:
        """Devices for what inference leaves out. A loss goes with its output, and dropout with its input or loop."""
        busy = {node.scope.layer for node in self.placed.nodes if node.inputs}
        in_loops = {layer: chosen(leader) for layer, leader in leaders(self.network.graph).items()}
        idle = {layer: device for layer, device in (in_loops | self.placement).items() if layer not in busy}
        return idle | {f"{prefix}loss": self._device_of(n) for n, prefix in enumerate(self.network.output_prefixes)}

    def _device_of(self, activation: int) -> str:
        node = self.placed.outputs[activation].node
        return self.entry if isinstance(node.op, Input) else node.device

    def forward_graph(self, batch: int, every_layer: bool = False) -> Graph:
        """Inference on one batch. It gives the net's outputs, and with `every_layer` those of its layers too."""
        inputs = [placeholder(value.spec.with_batch(batch)) for value in self.network.graph.inputs]
        with tracing() as trace:
            forward = self.network.apply(inputs, self.mode(training=False))
        return Graph(inputs, forward.activations if every_layer else forward.outputs, trace.effects)

    def mode(self, training: bool) -> Mode:
        return Mode(training, self.seed, self.step, self.frozen)

    @property
    def trainable(self) -> list[str]:
        return [name for name in self.network.parameters if name not in self.frozen]

    @property
    def steps(self) -> int:
        """How many updates have been made."""
        return int(self.engine.read(self.step))

    @property
    def placement(self) -> dict[str, str]:
        working = {node.scope.layer: node.device for node in reversed(self.placed.nodes) if needs_kernel(node)}
        placement: dict[str, str] = {}
        for use in self.network.uses:
            if use.outputs and not use.is_container:
                placement.setdefault(use.path, working.get(use.path, self._device_of(use.outputs[0])))
            elif use.path in working and not use.is_container:  # in a branch or a loop
                placement.setdefault(use.path, working[use.path])
        return placement

    def read(self) -> dict[str, np.ndarray]:
        return {name: self.engine.read(variable) for name, variable in self.network.weights.items()}

    def write(self, weights: Mapping[str, np.ndarray]) -> None:
        for name, array in weights.items():
            self.engine.write(self.network.weights[name], array)

    def checked_weights(self, given: Mapping[str, Any], skip: Iterable[str]) -> dict[str, np.ndarray]:
        """A complete and valid set of weights, apart from those within `skip`, under their first names."""
        if not isinstance(given, Mapping):
            raise DataError(f"Expected a dict of arrays by name, but got a {type(given).__name__}.")
        names, paths = self.network.names, as_paths("skip", skip)
        for path in paths:
            if not any(is_within(str(name), path) for name in (*names, *given)):
                raise unknown("weight or layer to skip called", path, names)

        def counts(name: str) -> bool:
            return not name.endswith("num_batches_tracked") and not any(is_within(name, path) for path in paths)

        skipped = {first for name, first in names.items() if not counts(name)}
        unexpected = [name for name in given if counts(str(name)) and name not in names]
        present = {names[name] for name in given if name in names}
        missing = [name for name in self.network.weights if name not in present | skipped]
        if missing or unexpected:
            faults = [
                f"{kind}: {listed(found)}."
                for kind, found in (("Missing", missing), ("Unexpected", unexpected))
                if found
            ]
            raise DataError(f"The weights do not match the net. {' '.join(faults)} To leave layers out, pass `skip=`.")

        weights: dict[str, np.ndarray] = {}
        for name in given:
            if name in names and names[name] not in skipped:
                array = self.checked_like(name, given[name], "weight")
                if not np.array_equal(weights.setdefault(names[name], array), array):
                    raise DataError(f"'{name}' and '{names[name]}' are one shared weight, but their values differ.")
        return weights

    def checked_like(self, name: str, given: Any, kind: str, finite: bool = True) -> np.ndarray:
        spec, array = self.network.weights[self.network.names[name]].spec, host_array(given, name)
        if array.shape != spec.shape:
            hint = " It looks transposed: a linear weight is (out, in)." * (array.shape[::-1] == spec.shape)
            raise ShapeError(f"The {kind} '{name}' must have the shape {spec.shape}, but it has {array.shape}.{hint}")
        with np.errstate(over="ignore"):
            if finite and not np.isfinite(array.astype(spec.dtype, copy=False)).all():
                raise DataError(f"The {kind} '{name}' holds values that are not finite in {spec.dtype}.")
        return array if array.dtype.kind == "f" else array.astype(np.float64)
