"""PyTorch eager at its best: fused Adam, channels-last, no DataLoader, and one loss read-back an epoch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks import imported_nets, workloads
from benchmarks.contenders import Settings

LOSSES: dict[str, Callable[..., torch.Tensor]] = {
    "mse": functional.mse_loss,
    "cross_entropy": functional.cross_entropy,
}


def configure(settings: Settings) -> None:
    # Adam's averages for dead units decay into subnormals, which are slow. New threads inherit this mode.
    torch.set_flush_denormal(True)
    torch.set_num_threads(settings.threads)
    torch.manual_seed(workloads.SEED)
    if settings.device == "cuda":
        torch.backends.cudnn.benchmark = True
        # Left alone, cuDNN rounds convolutions to tf32.
        allow_tf32 = settings.precision == "tf32"
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allow_tf32


def at_precision(settings: Settings) -> contextlib.AbstractContextManager[object]:
    if settings.precision == "bf16":
        return torch.autocast(settings.device, torch.bfloat16, cache_enabled=False)  # Graphs forbid the cache.
    return contextlib.nullcontext()


class Trainer:
    capturable = False

    def __init__(self, workload: workloads.Workload, settings: Settings) -> None:
        configure(settings)
        self.workload, self.settings = workload, settings
        self.x, self.y = (torch.from_numpy(array).to(settings.device) for array in workload.data())
        self.net = nn.Sequential(*map(self.layer, workload.stages())).to(settings.device, self.x.dtype)
        self.load_initial_weights()
        if self.x.ndim == 4:
            self.net.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
            self.x = self.x.contiguous(memory_format=torch.channels_last)
        self.optimizer = torch.optim.Adam(
            self.net.parameters(), lr=workloads.LEARNING_RATE, fused=True, capturable=self.capturable
        )
        self.loss_sum = torch.zeros((), device=settings.device)

    def layer(self, stage: workloads.Stage) -> nn.Module:
        inputs = stage.input[0]
        match stage.layer:
            case workloads.Linear(features):
                return nn.Linear(inputs, features)
            case workloads.Conv(channels, size, padding, stride, groups, bias):
                return nn.Conv2d(inputs, channels, size, stride, padding, groups=groups, bias=bias)
            case workloads.Residual(width, stride):
                from benchmarks.resnet import torch_block  # Late: it imports nnjit, which would slow our start-up.

                return torch_block(inputs, width, stride)
            case workloads.MaxPool(size):
                return nn.MaxPool2d(size)
            case "batch_norm":
                return nn.BatchNorm2d(inputs)
            case "global_pool":
                return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
            case "relu":
                return nn.ReLU(inplace=True)
        return {"tanh": nn.Tanh, "flatten": nn.Flatten}[stage.layer]()

    def load_initial_weights(self) -> None:
        weights = self.workload.initial_weights()
        self.net.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})

    def loss(self, rows: torch.Tensor) -> torch.Tensor:
        with at_precision(self.settings):
            prediction = self.net(self.x.index_select(0, rows))
            return LOSSES[self.workload.loss](prediction, self.y.index_select(0, rows))

    def step(self, rows: torch.Tensor) -> None:
        loss = self.loss(rows)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.loss_sum += loss.detach()

    def first_batch_loss(self) -> float:
        self.net.eval()
        with torch.no_grad():
            loss = Trainer.loss(self, torch.arange(self.workload.batch_size, device=self.x.device))
        self.net.train()
        return loss.item()

    def weights_after(self, steps: int) -> dict[str, np.ndarray]:
        for rows in torch.arange(len(self.x), device=self.x.device).split(self.workload.batch_size)[:steps]:
            self.step(rows)
        return {name: tensor.cpu().numpy().copy() for name, tensor in self.net.state_dict().items()}

    def fit(self, epochs: int, shuffle: bool = True) -> float:
        losses, order = [], torch.randperm if shuffle else torch.arange
        for _ in range(epochs):
            self.loss_sum.zero_()
            for rows in order(len(self.x), device=self.x.device).split(self.workload.batch_size):
                self.step(rows)
            losses.append(self.loss_sum.item() / self.workload.steps)
        return losses[-1]

    def fit_until(self, is_done: Callable[[], bool]) -> None:
        self.fit(epochs=1)
        while not is_done():
            self.fit(epochs=1)


def predict(workload: workloads.Workload, settings: Settings) -> Callable[[np.ndarray], np.ndarray]:
    """With no weight that requires a gradient, a call need not enter `inference_mode`, which takes time."""
    net = Trainer(workload, settings).net.eval().requires_grad_(False)
    return lambda x: net(torch.from_numpy(x)).numpy()


def train_step(workload: workloads.Workload, settings: Settings) -> Callable[[np.ndarray, np.ndarray], float]:
    trainer = Trainer(workload, settings)

    def step(x: np.ndarray, y: np.ndarray) -> float:
        with at_precision(settings):
            loss = LOSSES[workload.loss](trainer.net(torch.from_numpy(x)), torch.from_numpy(y))
        loss.backward()
        trainer.optimizer.step()
        trainer.optimizer.zero_grad()
        return loss.item()

    return step


def matmul_chain(size: int, depth: int, settings: Settings) -> Callable[[], np.ndarray]:
    """A function that does `depth` square matmuls, each on the result of the last, and returns the last row."""
    configure(settings)
    dtype = torch.bfloat16 if settings.precision == "bf16" else torch.float32
    x, weight = (torch.from_numpy(array).to(settings.device, dtype) for array in workloads.matmul_operands(size))
    buffers = torch.empty_like(x), torch.empty_like(x)

    def run() -> np.ndarray:
        result = x
        for index in range(depth):
            result = torch.mm(result, weight.T, out=buffers[index % 2])
        return result[-1].to("cpu", torch.float32).numpy()

    return run


def imported(name: str, settings: Settings) -> Callable[[], np.ndarray]:
    """Images are channels-last, and batch norm is folded into the convolutions."""
    from torch.fx.experimental.optimization import fuse

    configure(settings)
    net, inputs = imported_nets.torch_module(name), list(map(torch.from_numpy, imported_nets.inputs(name)))
    if name == imported_nets.MINILM:
        return torch.inference_mode()(lambda: net(*inputs).last_hidden_state.numpy())
    net = fuse(net).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    image = inputs[0].contiguous(memory_format=torch.channels_last)
    return torch.inference_mode()(lambda: net(image).numpy())
