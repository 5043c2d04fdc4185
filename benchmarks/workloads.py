"""The workloads, described once for all contenders. Each trains with Adam at its defaults."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

Shape = tuple[int, ...]
SEED = 0
LEARNING_RATE, BETAS, EPSILON = 1e-3, (0.9, 0.999), 1e-8


@dataclass(frozen=True)
class Linear:
    features: int


@dataclass(frozen=True)
class Conv:
    channels: int
    size: int
    padding: int = 0
    stride: int = 1
    groups: int = 1
    bias: bool = True


@dataclass(frozen=True)
class MaxPool:
    size: int


@dataclass(frozen=True)
class Residual:
    """The ReLU of the sum of two chains. Their layers are named as in `resnet.Block`."""

    width: int
    stride: int = 1

    def chains(self) -> tuple[dict[str, Layer], dict[str, Layer]]:
        conv = Conv(self.width, 3, padding=1, bias=False)
        first, projection = replace(conv, stride=self.stride), Conv(self.width, 1, stride=self.stride, bias=False)
        return (
            {"conv1": first, "bn1": "batch_norm", "relu": "relu", "conv2": conv, "bn2": "batch_norm"},
            {"downsample.0": projection, "downsample.1": "batch_norm"} if self.stride > 1 else {},
        )


Layer = Linear | Conv | MaxPool | Residual | Literal["relu", "tanh", "flatten", "batch_norm", "global_pool"]


@dataclass(frozen=True)
class Stage:
    """A layer with its path in the net and its shapes, which leave out the batch."""

    path: str
    layer: Layer
    input: Shape

    @property
    def output(self) -> Shape:
        channels, *sides = self.input
        match self.layer:
            case Linear(features):
                return (features,)
            case Conv(channels, size, padding, stride):
                return (channels, *((side + 2 * padding - size) // stride + 1 for side in sides))
            case MaxPool(size):
                return (channels, *(side // size for side in sides))
            case Residual():
                return self.branches()[0][-1].output
            case "flatten":
                return (math.prod(self.input),)
            case "global_pool":
                return (channels,)
        return self.input

    @property
    def weight(self) -> Shape | None:
        """That of a matmul or a convolution, in PyTorch's layout."""
        match self.layer:
            case Linear(features):
                return (features, self.input[0])
            case Conv(channels, size, groups=groups):
                return (channels, self.input[0] // groups, size, size)
        return None

    def branches(self) -> list[list[Stage]]:
        chains = self.layer.chains() if isinstance(self.layer, Residual) else ()
        return [list(_stages(chain.items(), self.input, f"{self.path}.")) for chain in chains]


def _stages(layers: Iterable[tuple[object, Layer]], shape: Shape, prefix: str = "") -> Iterator[Stage]:
    for name, layer in layers:
        yield (stage := Stage(f"{prefix}{name}", layer, shape))
        shape = stage.output


@dataclass(frozen=True)
class Workload:
    name: str
    input_shape: Shape
    layers: tuple[Layer, ...]
    batch_size: int
    steps: int
    """Batches in an epoch: enough for a tenth of a second of nnjit on two fast cores."""
    loss: Literal["mse", "cross_entropy"] = "cross_entropy"
    dtype: Literal["float32", "float64"] = "float32"

    @property
    def rows(self) -> int:
        return self.steps * self.batch_size

    @property
    def family(self) -> str:
        """The name of the workload that this one is, or is a neighbour of."""
        return self.name.partition("-")[0]

    def stages(self) -> Iterator[Stage]:
        return _stages(enumerate(self.layers), self.input_shape)

    def _all_stages(self) -> Iterator[Stage]:
        for stage in self.stages():
            yield stage
            for branch in stage.branches():
                yield from branch

    def flops_per_step(self) -> int:
        """Those of the matmuls and convolutions: three passes each, but no gradient for the net's input."""
        products = [math.prod(s.weight) * math.prod(s.output[1:]) for s in self._all_stages() if s.weight]
        return 2 * self.batch_size * (3 * sum(products) - products[0])

    def initial_weights(self) -> dict[str, np.ndarray]:
        """A state dict, drawn from PyTorch's default distribution."""
        rng = np.random.default_rng(SEED)
        weights = {}
        for stage in self._all_stages():
            if stage.weight:
                bound = math.prod(stage.weight[1:]) ** -0.5
                weights[f"{stage.path}.weight"] = rng.uniform(-bound, bound, stage.weight)
                if not isinstance(stage.layer, Conv) or stage.layer.bias:
                    weights[f"{stage.path}.bias"] = rng.uniform(-bound, bound, stage.weight[0])
            elif stage.layer == "batch_norm":
                for name, value in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}.items():
                    weights[f"{stage.path}.{name}"] = np.full(stage.input[0], value)
        return {name: array.astype(self.dtype) for name, array in weights.items()}

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """One epoch of learnable examples. Noise in the targets keeps the loss away from zero."""
        rng, rows = np.random.default_rng(SEED + 1), self.rows
        (outputs,) = list(self.stages())[-1].output
        x = rng.standard_normal((rows, *self.input_shape), dtype=self.dtype)
        if self.loss == "mse":
            y = np.sin(x @ rng.standard_normal((x.shape[1], outputs))) + rng.normal(0, 0.1, (rows, outputs))
            return x, y.astype(self.dtype)
        classes = rng.integers(outputs, size=rows)
        x += 0.5 * rng.standard_normal((outputs, *self.input_shape), dtype=np.float32)[classes]
        return x, np.where(rng.random(rows) < 0.2, rng.integers(outputs, size=rows), classes)


def dense(*widths: int, activation: Layer = "relu") -> tuple[Layer, ...]:
    return tuple(layer for width in widths for layer in (Linear(width), activation))[:-1]


def _pooled(*convolutions: Conv) -> tuple[Layer, ...]:
    block: tuple[Layer, ...] = ("relu", MaxPool(2))
    return (*(layer for conv in convolutions for layer in (conv, *block)), "flatten")


def _by_name(*workloads: Workload) -> dict[str, Workload]:
    return {workload.name: workload for workload in workloads}


def _lenet(first: int = 6, second: int = 16) -> tuple[Layer, ...]:
    return _pooled(Conv(first, 5), Conv(second, 5)) + dense(120, 84, 10)


def _cnn(first: int = 32, second: int = 64, hidden: int = 128) -> tuple[Layer, ...]:
    return _pooled(Conv(first, 3, padding=1), Conv(second, 3, padding=1)) + dense(hidden, 10)


def _resnet8(first: int = 16, second: int = 32, third: int = 64) -> tuple[Layer, ...]:
    stem: tuple[Layer, ...] = (Conv(first, 3, padding=1, bias=False), "batch_norm", "relu")
    return (*stem, Residual(first), Residual(second, 2), Residual(third, 2), "global_pool", Linear(10))


GREY, COLOUR = (1, 28, 28), (3, 32, 32)
WORKLOADS = _by_name(
    Workload("tiny", (4,), dense(32, 16, 4, activation="tanh"), batch_size=32, steps=20_000, loss="mse"),
    Workload("mlp", (784,), dense(256, 128, 10), batch_size=128, steps=200),
    Workload("lenet", GREY, _lenet(), batch_size=64, steps=160),
    Workload("cnn", GREY, _cnn(), batch_size=64, steps=20),
    Workload("wide", (1024,), dense(2048, 2048, 10), batch_size=256, steps=6),
    Workload("resnet", COLOUR, _resnet8(), batch_size=64, steps=8),
)


def _near(name: str, change: str, **fields: Any) -> Workload:
    return replace(WORKLOADS[name], name=f"{name}-{change}", **fields)


_STRIDED = (Conv(32, 3, 1, stride=2), "relu", Conv(64, 3, 1, stride=2), "relu", "flatten", *dense(128, 10))
_DEPTHWISE = (
    *(Conv(32, 3, 1), "relu", MaxPool(2), Conv(32, 3, 1, groups=32), "relu"),
    *_pooled(Conv(64, 1)),
    *dense(128, 10),
)
_STEPS_AT_BATCH_1 = {"tiny": 5000, "mlp": 1000, "lenet": 1000, "cnn": 300, "wide": 20, "resnet": 150}

NEIGHBOURS = _by_name(
    _near("tiny", "odd", input_shape=(5,), layers=dense(33, 17, 3, activation="tanh"), batch_size=31, steps=5000),
    _near("mlp", "odd", input_shape=(783,), layers=dense(257, 131, 11), batch_size=127),
    _near("lenet", "odd", input_shape=(1, 29, 31), layers=_lenet(7, 17), batch_size=63),
    _near("cnn", "odd", input_shape=(1, 27, 29), layers=_cnn(33, 65, 129), batch_size=63),
    _near("wide", "odd", input_shape=(1023,), layers=dense(2049, 2047, 11), batch_size=255),
    _near("resnet", "odd", input_shape=(3, 31, 33), layers=_resnet8(17, 33, 65), batch_size=63),
    _near("lenet", "colour", input_shape=COLOUR),
    _near("cnn", "colour", input_shape=COLOUR),
    _near("cnn", "stride-2", layers=_STRIDED, steps=60),
    _near("cnn", "depthwise", layers=_DEPTHWISE, steps=40),
    *(_near(name, "batch-1", batch_size=1, steps=steps) for name, steps in _STEPS_AT_BATCH_1.items()),
    *(
        _near(name, "batch-1000", batch_size=1000, steps=math.ceil(base.steps * base.batch_size / 1000))
        for name, base in WORKLOADS.items()
    ),
    *(_near(name, "float64", dtype="float64", steps=base.steps // 2) for name, base in WORKLOADS.items()),
)
"""Each is one change away from a workload. Speed that is general carries over to them."""


def matmul_operands(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Square input and weight. Multiplying by the weight again and again keeps the input's scale."""
    x, weight = np.random.default_rng(SEED).standard_normal((2, size, size), dtype=np.float32)
    return x, weight / math.sqrt(size)
