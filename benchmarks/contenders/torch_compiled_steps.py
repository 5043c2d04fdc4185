"""`torch.compile` on each algorithm's whole step. Traced with it, `autograd.grad` can be differentiated again."""

from typing import Any

from benchmarks.algorithms import Algorithm
from benchmarks.contenders import Settings, torch_steps
from benchmarks.contenders.torch_compiled_step import TraceableAdam, compiled_whole


def step(algorithm: Algorithm, settings: Settings, **options: Any) -> torch_steps.Step:
    eager = torch_steps.on_tensors(algorithm, settings, lambda weights: TraceableAdam(weights).minimize)
    return torch_steps.on_arrays(compiled_whole(eager, **options))
