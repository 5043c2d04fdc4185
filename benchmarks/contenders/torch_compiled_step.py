"""`torch.compile` on the whole step as one graph, Adam included. `torch.optim` would break the graph."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from benchmarks.contenders import Settings, torch_eager
from benchmarks.workloads import BETAS, EPSILON, LEARNING_RATE, Workload


class TraceableAdam:
    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        self.weights = list(weights)
        self.moments = [(torch.zeros_like(weight), torch.zeros_like(weight)) for weight in self.weights]
        self.count = torch.zeros(())

    def minimize(self, loss: torch.Tensor) -> None:
        gradients = torch.autograd.grad(loss, self.weights, materialize_grads=True)
        with torch.no_grad():
            self.count.add_(1)
            step_size, scale = LEARNING_RATE / (1 - BETAS[0] ** self.count), (1 - BETAS[1] ** self.count).rsqrt()
            for weight, gradient, (mean, square) in zip(self.weights, gradients, self.moments, strict=True):
                mean.lerp_(gradient, 1 - BETAS[0])
                square.lerp_(gradient * gradient, 1 - BETAS[1])
                weight.sub_(step_size * mean / (scale * square.sqrt() + EPSILON))


def compiled_whole(step: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    torch.compiler.reset()  # Or earlier workloads would count against the limit on recompiles.
    torch._dynamo.config.trace_autograd_ops = True
    return torch.compile(step, fullgraph=True, dynamic=False, options=options)


class Trainer(torch_eager.Trainer):
    def __init__(self, workload: Workload, settings: Settings) -> None:
        super().__init__(workload, settings)
        self.adam = TraceableAdam(self.net.parameters())
        self.step = compiled_whole(self.step)  # type: ignore[method-assign]

    def step(self, rows: torch.Tensor) -> None:
        loss = self.loss(rows)
        self.adam.minimize(loss)
        self.loss_sum.add_(loss.detach())
