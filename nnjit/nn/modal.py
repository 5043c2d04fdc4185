"""Ops that compute one thing in training and another in inference.

They stand in the traced graph, and in files. Each becomes ordinary ops once the mode and the batch are known.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from nnjit import ops
from nnjit.errors import ShapeError, TraceError
from nnjit.graph import Batched, Op, Spec, Value, Variable, constant
from nnjit.ops.collective import Shard
from nnjit.ops.random import Draw, Dropout, Part

SEED_STRIDE = 0x2545F4914F6CDD1D  # odd and large, so that no two turns of nested loops share a seed


class Average(NamedTuple):
    """A variable that follows a statistic of the batches: it moves `momentum` of the way at each update."""

    variable: Variable
    momentum: float


@dataclass
class Mode:
    training: bool
    seed: Variable
    step: Variable
    frozen: Container[str] = ()  # names of weights
    shard: Shard | None = None  # if the inputs are only this rank's part of the batch
    observed: list[tuple[Average, Value]] = field(default_factory=list)  # filled in as ops are expanded
    # These two are for the inside of a branch or a loop, where variables arrive as inputs.
    captured: Mapping[Value, Variable] = field(default_factory=dict)
    starts: Mapping[Variable, Value] = field(default_factory=dict)  # of the averages

    def variable_behind(self, value: Value) -> Variable | None:
        return value.node.op if isinstance(value.node.op, Variable) else self.captured.get(value)

    def shard_in(self, traced: Spec) -> Shard | None:
        """None if an array that was traced like this is the same on every rank."""
        return self.shard if any(isinstance(length, Batched) for length in traced.shape) else None

    def drawing(self, op: Draw, traced: Spec) -> Draw:
        """The op that draws for this rank's rows what one process would."""
        if not (shard := self.shard_in(traced)):
            return op
        corner = tuple(n.multiple * shard.rows.start if isinstance(n, Batched) else 0 for n in traced.shape)
        return op.for_part(Part(traced.with_batch(shard.batch).shape, corner))

    def so_far(self, variable: Variable) -> Value:
        """An average, once it has followed what has been observed."""
        value = self.starts[variable] if variable in self.starts else variable()
        for average, statistic in self.observed:
            if average.variable is variable:
                value = (1 - average.momentum) * value + average.momentum * statistic
        return value


class Modal(Op):
    def infer(self, x: Spec, *weights: Spec) -> Spec:
        return x

    def expand(self, mode: Mode, traced: Spec, *inputs: Value) -> Value:
        """`traced` is the first input as it was before the batch size was known."""
        raise NotImplementedError


@dataclass(frozen=True)
class Dropping(Modal, saved_as="op.dropout_layer"):
    """(x, *turns) -> x with a share `p` of it zeroed.

    The mask follows from the seed, the step, `stream`, and the turn of each loop around it alone.
    """

    p: float
    stream: int

    def expand(self, mode: Mode, traced: Spec, *inputs: Value) -> Value:
        x, *turns = inputs
        if not (mode.training and self.p):
            return x
        seed = mode.seed()
        for turn in turns:
            seed = seed * constant(SEED_STRIDE) + turn  # it wraps round
        return mode.drawing(Dropout(self.stream, self.p), traced)(x, seed, mode.step())


@dataclass(frozen=True)
class Normalizing(Modal, saved_as="op.batch_norm_layer"):
    """(x, weight, bias, running mean, running variance) -> x, normalised channel by channel."""

    eps: float
    momentum: float

    def infer(self, x: Spec, *weights: Spec) -> Spec:
        if len(weights) != 4 or any(spec.shape != x.shape[1:2] for spec in weights) or x.ndim < 2:
            raise ShapeError(f"expected 4 vectors with an element for each channel of {x}, but got {list(weights)}")
        return x

    def expand(self, mode: Mode, traced: Spec, *inputs: Value) -> Value:
        x, weight, bias, *running = inputs
        variables = list(filter(None, map(mode.variable_behind, running)))
        if mode.training and len(set(variables)) != len(running):
            raise TraceError("The running mean and variance of a batch norm must be two of the net's weights.")
        shard = mode.shard_in(traced)
        whole = traced.with_batch(shard.batch) if shard else x.spec
        count = whole.size // x.shape[1] if mode.training else 1  # for inference the batch may be unbound
        # One value a channel has no variance: normalising by it would erase the input.
        if count == 1 or variables[0].path in mode.frozen:
            return ops.batch_norm(x, *running, weight, bias, eps=self.eps)
        y, mean, variance = ops.norm.batch_norm_training(x, weight, bias, self.eps, shard)
        unbiased = variance * constant(count / (count - 1), x.dtype)
        for variable, statistic in zip(variables, (mean, unbiased), strict=True):
            mode.observed.append((Average(variable, self.momentum), statistic))
        return y
