"""Random graphs with shared values, views, constants, gradients and effects, from few formulas: each compiles."""

import math
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from nnjit import ops
from nnjit.backends.device import Settings
from nnjit.compiler.engine import NativeEngine, ReferenceEngine
from nnjit.compiler.passes.gate_scatters import GATED_ASSIGN
from nnjit.compiler.passes.place import Location
from nnjit.compiler.store import Store
from nnjit.graph import Commit, Graph, Ref, Spec, constant, placeholder, scope
from nnjit.ops.elementwise import update
from nnjit.transforms.autodiff import gradients

DTYPE = np.dtype("float32")


class Program(NamedTuple):
    graph: Graph
    arrays: list[np.ndarray]
    variables: dict[Ref, tuple[Location, np.ndarray]]

    def engine(self, device, threads=1, merges=False):
        store, settings, is_reference = Store(), Settings(threads), device == "reference"
        for variable, (location, contents) in self.variables.items():
            store.create(variable, location._replace(device=device) if is_reference else location, contents)
        return ReferenceEngine(settings, store) if is_reference else NativeEngine(device, settings, store, merges)

    def results(self, engine, plan):
        """The outputs of two runs, the second on what the first left behind, and then the variables."""
        return [*plan(*self.arrays), *plan(*self.arrays), *map(engine.store.read, self.variables)]

    def expected(self):
        engine = self.engine("reference")
        return self.results(engine, engine.plan(self.graph))

    def __repr__(self):
        number = {value: n for n, value in enumerate(value for node in self.graph.nodes for value in node.outputs)}
        lines = [
            f"{number[node.outputs[0]]} = {node}{[number[value] for value in node.inputs]}: "
            f"{node.outputs[0].spec} on {node.scope.device}"
            for node in self.graph.nodes
        ]
        return "\n".join([*lines, f"outputs {[number[value] for value in self.graph.outputs]}"])


class Builder:
    """Each step is a method that makes a value from an earlier one, or gives None if that is of the wrong shape."""

    def __init__(self, random, devices):
        self.random, self.devices = random, devices
        self.inputs, self.variables, self.weights, self.values, self.commits = {}, {}, [], [], {}

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def source(self, *shape, kinds=("input", "variable", "constant")):
        array = (self.random.standard_normal(shape) / math.sqrt(math.prod(shape[1:]))).astype(DTYPE)
        kind, spec = self.pick(kinds), Spec(shape, DTYPE)
        if kind == "constant":
            return constant(array)
        if kind == "input":
            value = placeholder(spec)
            self.inputs[value] = array
            return value
        variable = Ref(f"v{len(self.variables)}", spec)
        layout = tuple(self.random.permutation(len(shape)).tolist())
        self.variables[variable] = Location(self.pick(self.devices), layout), array
        self.weights.append(variable())
        return self.weights[-1]

    def like(self, x):
        twins = [value for value in (*self.values, *self.weights) if value.shape == x.shape]
        return self.pick(twins) if twins and self.pick([True, True, False]) else self.source(*x.shape)

    def tanh(self, x):
        return ops.tanh(x)

    def subtract(self, x):
        return self.like(x) - x

    def broadcast(self, x):
        return x - self.source(*(self.pick([1, length]) for length in x.shape[1:]))

    def fold(self, x):
        return x - ops.tanh(self.source(*x.shape, kinds=["constant"]))

    def linear(self, x):
        width = self.pick([1, 3, 18])
        return ops.linear(x, self.source(width, x.shape[-1]), self.source(width)) if x.ndim else None

    def convolve(self, x):
        return ops.conv2d(x, self.source(self.pick([1, 5]), x.shape[1], 2, 3), padding="same") if x.ndim == 4 else None

    def pool(self, x):
        return ops.max_pool2d(x, 2) if x.ndim == 4 and min(x.shape[2:]) > 1 else None

    def transpose(self, x):
        return ops.transpose(x, tuple(self.random.permutation(x.ndim).tolist()))

    def reshape(self, x):
        shapes = [x.shape[::-1], (-1,), (*x.shape[:1], -1), tuple(n for n in x.shape if n > 1), (1, *x.shape)[-4:]]
        shape = self.pick(shapes)
        return ops.reshape(x, shape) if -1 in shape or math.prod(shape) == x.spec.size else None

    def mean(self, x):
        return ops.mean(x, axis=self.pick(range(x.ndim))) if x.ndim else None

    def exchange(self, x):
        """Two slices, which may overlap or leave a gap."""
        if not x.ndim or x.shape[-1] < 2:
            return None
        cut = self.pick(range(1, x.shape[-1]))
        return ops.concatenate([x[..., cut + self.pick([0, 0, 0, 1, -1]) :], x[..., :cut]], -1)

    def scatter(self, x):
        if not x.ndim:
            return None
        place = x.at[..., self.pick(range(x.shape[-1]))]
        return self.pick([place.set, place.add])(self.source(*x.shape[:-1]))

    def write(self, x):
        """As `v.assign(v.at[i].set(y))` is traced, in a call that has not diverged."""
        if not x.ndim:
            return None
        weight = self.source(*x.shape, kinds=["variable"])
        new = self.scatter(weight)
        with scope(device=self.variables[weight.node.op][0].device):
            self.commits[weight.node.op] = update(GATED_ASSIGN, [constant(1)], [new, weight], name="assign").output
        return x - self.pick([weight, new, new])

    def recall(self, x):
        return self.pick(self.weights) if self.weights else None

    def overwrite(self, x):
        """Between nodes that read the old value, so that a missing copy shows."""
        weight = self.source(*x.shape, kinds=["variable"])
        self.values.append(self.pick([self.transpose, self.tanh, self.subtract])(weight))
        new = self.step(weight, x)
        return x - self.pick([weight, new])

    def assign(self, x):
        """Often from another variable, which may be assigned too."""
        weight = self.source(*x.shape, kinds=["variable"])
        self.commits[weight.node.op] = self.like(x)
        return weight

    def step(self, weight, change):
        with scope(device=self.variables[weight.node.op][0].device):
            new = update(lambda change, weight: weight - 0.25 * change, [], [change, weight]).output
        self.commits[weight.node.op] = new
        return new


STEPS = ["tanh", "subtract", "broadcast", "fold", "linear", "convolve", "pool", "transpose", "reshape", "mean"]
STEPS += ["exchange", "scatter"]


@st.composite
def programs(draw, devices=("cpu",), effects=True):
    trains = effects and draw(st.booleans())
    names = st.sampled_from(
        [*STEPS, "overwrite", "overwrite", "assign", "recall", "write"] if effects and not trains else STEPS
    )
    steps = draw(st.lists(st.tuples(names, st.integers(1, 3), st.sampled_from(devices)), min_size=4, max_size=16))
    make = Builder(np.random.default_rng(draw(st.integers(0, 2**16))), devices)
    make.values.append(make.source(*(make.pick([1, 2, 3, 5]) for _ in range(4)), kinds=["input"]))
    for name, back, device in steps:
        with scope(name, device):
            value = getattr(make, name)(make.values[-back:][0])
        make.values += [] if value is None else [value]
    outputs = [make.values[-1], *(value for value in make.values if make.pick([True, False, False]))]
    if trains:
        first, weights = make.values[0], list(make.weights)
        cotangents = [make.source(*value.shape, kinds=["input"]) for value in outputs]
        of_first, *of_weights = gradients(outputs, cotangents, [first, *weights])
        outputs.append(of_first)
        for weight, gradient in zip(weights, of_weights, strict=True):
            make.step(weight, gradient)
    commits = [Commit(ref)(value).node for ref, value in make.commits.items()]
    return Program(Graph(make.inputs, outputs, commits), list(make.inputs.values()), make.variables)
