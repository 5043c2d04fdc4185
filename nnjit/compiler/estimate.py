"""What `device="auto"` goes by: the time of each layer on the CPU and on a GPU, and of the transfers between them.

Nothing is timed, so one machine always makes the same choice.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from nnjit.backends.device import Device, Settings, Work
from nnjit.backends.registry import needs_kernel
from nnjit.compiler.cost import work_of
from nnjit.graph import Constant, Graph, Input, Node, Ref, Value
from nnjit.ops.control import NO_LIMIT, Control, Loop
from nnjit.transforms.decompose import decomposition, runs_decomposed

TRANSFER_SECONDS, BUS_BYTES_PER_SECOND = 25e-6, 8e9  # a transfer goes through Python, and waits for the GPU
UNKNOWN_TURNS = 16  # what a loop is taken to run, if only its test ends it

# A training step, from its forward pass.
PASSES = 3  # the forward pass, the input gradients and the weight gradients
STEP_KERNELS = 12  # to fetch the batch, take the loss, check the gradients and log the results
UPDATE_PASSES = 8  # over each weight's bytes, by the check and by Adam
STATE_COPIES = 4  # arrays for each weight: itself, its gradient and Adam's two averages
STEP_TRANSFERS = 5  # where the device changes: the values, their gradients, and the scalars that gate the update


class Site(NamedTuple):
    """Where a node runs: on a device that is settled, or else with the rest of its layer."""

    layer: str = ""
    device: str | None = None


HOST = Site(device="cpu")


class Estimate:
    """The seconds that one run of a graph takes, or with `training` one step of which it is the forward pass.

    `settled(node, asked)` gives a node's device, or None if "auto" may choose. `asked` is the device that the node, or
    the branch or loop around it, names. The layers within a branch or a loop count as one.
    """

    def __init__(
        self,
        graph: Graph,
        settled: Callable[[Node, str | None], str | None],
        devices: tuple[Device, Device],
        settings: Settings,
        training: bool,
    ) -> None:
        self.cpu, self.gpu = (device.name for device in devices)
        self.training = training
        self.layers: dict[str, dict[str, float]] = {}  # in running order; seconds by device
        self.nbytes: Counter[str] = Counter()  # the memory that each layer keeps on its device
        self._settled, self._devices, self._settings = settled, devices, settings
        self._leaders = leaders(graph)
        self._transfers = defaultdict[tuple[Site, Site], float](float)  # seconds, if the two sites' devices differ
        # `fit` keeps its data on the device of the first layer, and only a log comes back.
        sites = self._add(graph, None if training else HOST, None, iterations=1)
        for value in graph.outputs:
            if training:
                self._charge(sites.get(value), Work(0, 0, value.dtype), STEP_KERNELS / len(graph.outputs))
            else:
                self._cross(sites.get(value), HOST, value.spec.nbytes, 1)

    def total(self, choice: Mapping[str, str]) -> float:
        """The seconds in all, with each layer on the device that `choice` gives it."""
        transfers = (
            seconds
            for (source, target), seconds in self._transfers.items()
            if (source.device or choice[source.layer]) != (target.device or choice[target.layer])
        )
        return sum(seconds[choice[layer]] for layer, seconds in self.layers.items()) + sum(transfers)

    def fastest(self) -> dict[str, str]:
        """A device for each layer, by the shortest path through them in running order.

        A change of device pays for every value that is live across it. That is exact for a chain, and otherwise too
        much, so the result is never slower than a single device.
        """
        devices, layers = (self.cpu, self.gpu), list(self.layers)
        own, changes = self._own_seconds(), self._change_seconds()
        best, came_from = dict.fromkeys(devices, 0.0), []
        for layer, change in zip(layers, changes, strict=True):
            ways = {to: min((best[at] + change * (at != to), at) for at in devices) for to in devices}
            best = {to: seconds + own[layer][to] for to, (seconds, _) in ways.items()}
            came_from.append({to: at for to, (_, at) in ways.items()})
        choice, device = {}, min(devices, key=best.__getitem__)
        for layer, previous in zip(reversed(layers), reversed(came_from), strict=True):
            choice[layer], device = device, previous[device]
        return {layer: choice[leader] for layer, leader in self._leaders.items() if leader in choice} | choice

    def _own_seconds(self) -> dict[str, dict[str, float]]:
        """Each layer's seconds by device, with its transfers to and from settled devices."""
        own = {layer: seconds.copy() for layer, seconds in self.layers.items()}
        for sites, seconds in self._transfers.items():
            for free, settled in itertools.permutations(sites):
                if settled.device and not free.device:
                    for device in own[free.layer].keys() - {settled.device}:
                        own[free.layer][device] += seconds
        return own

    def _change_seconds(self) -> list[float]:
        """What a change of device costs just before each layer."""
        position = {layer: place for place, layer in enumerate(self.layers)}
        steps = [0.0] * (len(position) + 1)
        for (source, target), seconds in self._transfers.items():
            if not (source.device or target.device):
                first, last = sorted((position[source.layer], position[target.layer]))
                steps[first + 1] += seconds
                steps[last + 1] -= seconds
        return list(itertools.accumulate(steps))[:-1]

    def _add(self, graph: Graph, entry: Site | None, around: str | None, iterations: int) -> dict[Value, Site]:
        """Count `iterations` runs of a graph whose inputs lie at `entry`. Returns where each of its values lies."""
        sites = dict.fromkeys(graph.inputs, entry) if entry else {}
        copied: set[tuple[Value, Site]] = set()
        for node in graph.nodes:
            if isinstance(node.op, Input | Constant | Ref):
                continue
            asked, layer = node.scope.device or around, self._leaders.get(node.scope.layer, node.scope.layer)
            site = Site(device=device) if (device := self._settled(node, asked)) else Site(layer)
            if not site.device:
                self.layers.setdefault(layer, {self.cpu: 0, self.gpu: 0})
            for value in node.inputs:
                if isinstance(value.node.op, Ref) and value not in sites:
                    sites[value] = site
                    self._keep(site, value)
                elif (value, site) not in copied:
                    copied.add((value, site))
                    self._cross(sites.get(value), site, value.spec.nbytes, iterations)
            if isinstance(node.op, Control):
                self._add_inside(node, site, asked, iterations)
            elif not site.device:
                runs = iterations * (PASSES if self.training else 1)
                for each in self._devices:
                    self.layers[layer][each.name] += runs * self._seconds(node, each)
            sites.update(dict.fromkeys(node.outputs, site))
        return sites

    def _seconds(self, node: Node, device: Device) -> float:
        """The seconds for one run of a node: of its kernel, or else of all the parts of its decomposition."""
        if isinstance(node.op, Control):
            wait = TRANSFER_SECONDS if device.name == self.gpu else 0
            iteration = sum(wait + sum(self._seconds(part, device) for part in graph.nodes) for graph in node.op.graphs)
            return iteration * (_iterations(node.op, node) if isinstance(node.op, Loop) else 1)
        if runs_decomposed(node, device, self._settings):
            return sum(self._seconds(part, device) for part in decomposition(node).nodes)
        return device.estimate(work_of(node), self._settings) if needs_kernel(node) else 0

    def _add_inside(self, node: Node, site: Site, asked: str | None, iterations: int) -> None:
        """The host directs branches and loops, so at every iteration a GPU waits for it once for each graph."""
        iterations *= _iterations(node.op, node) if isinstance(node.op, Loop) else 1
        for graph in node.op.graphs:
            self._add(graph, site, asked, iterations)
            if not site.device:
                self.layers[site.layer][self.gpu] += iterations * TRANSFER_SECONDS * (2 if self.training else 1)

    def _charge(self, site: Site | None, work: Work, times: float) -> None:
        if site and not site.device:
            for device in self._devices:
                self.layers[site.layer][device.name] += times * device.estimate(work, self._settings)

    def _keep(self, site: Site, weight: Value) -> None:
        if site.device:
            return
        self.nbytes[site.layer] += weight.spec.nbytes * (STATE_COPIES if self.training else 1)
        if self.training:  # all weights share the update's launch
            self._charge(site, Work(0, UPDATE_PASSES * weight.spec.nbytes, weight.dtype), 1)
            self._charge(site, Work(0, 0, weight.dtype), -1)

    def _cross(self, source: Site | None, target: Site, nbytes: int, iterations: int) -> None:
        if source and source != target:
            transfers, ways = (STEP_TRANSFERS, 2) if self.training else (1, 1)
            seconds = transfers * TRANSFER_SECONDS + ways * nbytes / BUS_BYTES_PER_SECOND
            self._transfers[source, target] += iterations * seconds


def _iterations(loop: Loop, node: Node) -> int:
    limit = node.inputs[0].node.op
    most = int(limit.array) if isinstance(limit, Constant) else NO_LIMIT
    if (rows := loop.row_count(node.inputs)) is not None:
        most = min(most, rows)
    return max(0, min(most, UNKNOWN_TURNS) if loop.test or most == NO_LIMIT else most)


def leaders(graph: Graph) -> dict[str, str]:
    """For each layer in a branch or a loop, the layer whose device it takes."""
    follows: dict[str, str] = {}

    def leader(layer: str) -> str:
        while layer in follows:
            layer = follows[layer]
        return layer

    for node in graph.nodes:
        for inner in (inner for own in node.op.graphs for inner in own.all_nodes() if inner.inputs):
            if (follower := leader(inner.scope.layer)) != leader(node.scope.layer):
                follows[follower] = leader(node.scope.layer)
    return {layer: leader(layer) for layer in follows}
