"""A workload's net and loss in plain JAX, with images in NHWC."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import workloads

Arrays = dict[str, jax.Array]
NORM_EPSILON, NORM_MOMENTUM = 1e-5, 0.1


def initial_weights(workload: workloads.Workload) -> tuple[Arrays, Arrays]:
    """The trained weights, as (in, out) or HWIO, and batch norm's running statistics."""
    weights = {
        name: array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T
        for name, array in workload.initial_weights().items()
    }
    for stage, following in itertools.pairwise(workload.stages()):
        if stage.layer == "flatten":  # Reorder the next layer's rows once, so that no step transposes an image.
            name = f"{following.path}.weight"
            weights[name] = np.moveaxis(weights[name].reshape(*stage.input, -1), 0, 2).reshape(weights[name].shape)
    statistics = {name: jnp.array(weights.pop(name)) for name in list(weights) if ".running_" in name}
    return {name: jnp.array(array) for name, array in weights.items()}, statistics


def state_dict(workload: workloads.Workload, arrays: Arrays) -> dict[str, np.ndarray]:
    """In PyTorch's layouts again."""
    weights = {name: np.array(array) for name, array in arrays.items()}
    for stage, following in itertools.pairwise(workload.stages()):
        if stage.layer == "flatten":
            name, (channels, *sides) = f"{following.path}.weight", stage.input
            weights[name] = np.moveaxis(weights[name].reshape(*sides, channels, -1), 2, 0).reshape(weights[name].shape)
    return {name: array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T for name, array in weights.items()}


class Pass:
    """One forward pass. In training, it leaves the new running statistics in `statistics`."""

    def __init__(self, weights: Arrays, statistics: Arrays, training: bool) -> None:
        self.weights, self.statistics, self.training = weights, dict(statistics), training

    def loss(self, workload: workloads.Workload, x: jax.Array, y: jax.Array) -> jax.Array:
        prediction = self.chain(workload.stages(), x)
        if workload.loss == "mse":
            return jnp.mean((prediction - y) ** 2)
        return -jnp.mean(jnp.take_along_axis(jax.nn.log_softmax(prediction), y[:, None], axis=1))

    def chain(self, stages: Iterable[workloads.Stage], x: jax.Array) -> jax.Array:
        for stage in stages:
            x = self.layer(stage, x)
        return x

    def layer(self, stage: workloads.Stage, x: jax.Array) -> jax.Array:
        weight, bias = self.weights.get(f"{stage.path}.weight"), self.weights.get(f"{stage.path}.bias", 0)
        match stage.layer:
            case workloads.Linear():
                return x @ weight + bias
            case workloads.Conv(_, _, padding, stride, groups):
                options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": groups}
                return jax.lax.conv_general_dilated(x, weight, [stride] * 2, [(padding, padding)] * 2, **options) + bias
            case workloads.MaxPool(size):
                return _max_pool(x, size)
            case workloads.Residual():
                body, shortcut = stage.branches()
                return jax.nn.relu(self.chain(body, x) + self.chain(shortcut, x))
            case "batch_norm":
                mean, variance = self.moments(stage.path, x)
                return (x - mean) * (weight * jax.lax.rsqrt(variance + NORM_EPSILON)) + bias
            case "global_pool":
                return x.mean(axis=(1, 2))
            case "flatten":
                return x.reshape(len(x), -1)
        return {"relu": jax.nn.relu, "tanh": jnp.tanh}[stage.layer](x)

    def moments(self, path: str, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        mean_name, variance_name = f"{path}.running_mean", f"{path}.running_var"
        if not self.training:
            return self.statistics[mean_name], self.statistics[variance_name]
        mean, variance, count = x.mean(axis=(0, 1, 2)), x.var(axis=(0, 1, 2)), x.size // x.shape[-1]
        for name, value in (mean_name, mean), (variance_name, variance * (count / (count - 1))):
            self.statistics[name] += NORM_MOMENTUM * (value - self.statistics[name])
        return mean, variance


def _max_pool(x: jax.Array, size: int) -> jax.Array:
    batch, height, width, channels = x.shape
    rows, columns = height // size, width // size
    return x[:, : rows * size, : columns * size].reshape(batch, rows, size, columns, size, channels).max(axis=(2, 4))
