"""nnjit, through its public API alone."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import nnjit as nj
from benchmarks import imported_nets, resnet, workloads
from benchmarks.contenders import Settings

PLAIN_LAYERS = {
    "relu": nj.ReLU,
    "tanh": nj.Tanh,
    "flatten": nj.Flatten,
    "batch_norm": nj.BatchNorm,
    "global_pool": nj.GlobalAvgPool,
}


def build_net(workload: workloads.Workload) -> nj.Sequential:
    return nj.Sequential(*map(_layer, workload.layers))


def _layer(layer: workloads.Layer) -> Any:
    match layer:
        case workloads.Linear(features):
            return nj.Linear(features)
        case workloads.Conv(channels, size, padding, stride, groups, bias):
            return nj.Conv2d(channels, size, padding=padding, stride=stride, groups=groups, bias=bias)
        case workloads.Residual(width, stride):
            return resnet.Block(width, stride)
        case workloads.MaxPool(size):
            return nj.MaxPool2d(size)
    return PLAIN_LAYERS[layer]()


def _model(net: nj.Module, input_shape: workloads.Shape, settings: Settings, **options: Any) -> nj.Model:
    return nj.Model(
        net,
        input_shape,
        device=settings.device,
        threads=settings.threads,
        precision=settings.precision,
        specialize=settings.specialize,
        seed=workloads.SEED,
        **options,
    )


def initial_model(workload: workloads.Workload, settings: Settings) -> nj.Model:
    options = {"loss": workload.loss, "optimizer": nj.optim.Adam(workloads.LEARNING_RATE), "dtype": workload.dtype}
    model = _model(build_net(workload), workload.input_shape, settings, **options)
    model.load_state_dict(workload.initial_weights())
    return model


class StopWhen(nj.callbacks.Callback):
    def __init__(self, is_done: Callable[[], bool]) -> None:
        self.is_done = is_done

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        self.model.stop_training = self.is_done()


class Trainer:
    def __init__(self, workload: workloads.Workload, settings: Settings) -> None:
        self.model = initial_model(workload, settings)
        self.batch_size = workload.batch_size
        self.x, self.y = workload.data()

    def first_batch_loss(self) -> float:
        return float(self.model.evaluate(self.x[: self.batch_size], self.y[: self.batch_size])["loss"])

    def weights_after(self, steps: int) -> dict[str, np.ndarray]:
        rows = slice(steps * self.batch_size)
        self.model.fit(self.x[rows], self.y[rows], batch_size=self.batch_size, shuffle=False, verbose=False)
        return self.model.state_dict()

    def fit(self, epochs: int, shuffle: bool = True) -> float:
        history = self.model.fit(
            self.x, self.y, epochs=epochs, batch_size=self.batch_size, shuffle=shuffle, verbose=False
        )
        return float(history["loss"][-1])

    def fit_until(self, is_done: Callable[[], bool]) -> None:
        """One call of `fit`, so that the data goes to the device once, before the first epoch."""
        callbacks = [StopWhen(is_done)]
        self.model.fit(self.x, self.y, epochs=10**9, batch_size=self.batch_size, callbacks=callbacks, verbose=False)


def predict(workload: workloads.Workload, settings: Settings) -> Callable[[np.ndarray], np.ndarray]:
    return initial_model(workload, settings).predict


def train_step(workload: workloads.Workload, settings: Settings) -> Callable[[np.ndarray, np.ndarray], float]:
    return initial_model(workload, settings).train_step


class Repeated(nj.Module):
    """One layer, applied again and again. A `Sequential` would list a copy of its weight for each time."""

    def __init__(self, layer: nj.Module, times: int) -> None:
        self.layer, self.times = layer, times

    def forward(self, x: Any) -> Any:
        for _ in range(self.times):
            x = self.layer(x)
        return x


def matmul_chain(size: int, depth: int, settings: Settings) -> Callable[[], np.ndarray]:
    """A function that does `depth` square matmuls, each on the result of the last, and returns the last row."""
    x, weight = workloads.matmul_operands(size)
    model = _model(Repeated(nj.Linear(size, bias=False), depth), (size,), settings)
    model.load_state_dict({"layer.weight": weight})
    return lambda: model.predict(x, batch_size=size)[-1]


def imported(net: str, settings: Settings) -> Callable[[], np.ndarray]:
    x, options = imported_nets.inputs(net), {"device": settings.device, "threads": settings.threads}
    if net == imported_nets.MINILM:
        return partial(nj.from_onnx(imported_nets.minilm_file(), **options).predict, x)
    return partial(nj.from_torch(imported_nets.torch_module(net), x[0], **options).predict, x[0])
