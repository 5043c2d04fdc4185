"""`torch.compile` on each architecture's net and loss, both ways, and on the whole of a GPT's step through its cache.

It leaves recurrent layers and the updates to eager.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.architectures import Architecture
from benchmarks.contenders import Settings, torch_nets
from benchmarks.contenders.torch_compiled_step import compiled_whole


def train_step(architecture: Architecture, settings: Settings) -> Callable[..., float]:
    net = torch_nets.initial_net(architecture, settings)
    torch.compiler.reset()  # Or earlier workloads would count against the limit on recompiles.
    return torch_nets.minimizing(net, torch.compile(torch_nets.loss_of(net), dynamic=False))


def next_logits(architecture: Architecture, settings: Settings) -> Callable[..., np.ndarray]:
    def attend(keys: Tensor, values: Tensor, position: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys.index_copy_(2, position[None], key)
        values.index_copy_(2, position[None], value)
        is_seen = torch.arange(keys.shape[2]) <= position  # shapes are static, so the whole cache is read
        return functional.scaled_dot_product_attention(query, keys, values, is_seen[None])

    step = torch_nets.through_cache(torch_nets.initial_net(architecture, settings), attend)
    return torch_nets.on_arrays(compiled_whole(step, cpp_wrapper=True))
