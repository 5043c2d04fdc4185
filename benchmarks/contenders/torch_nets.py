"""Each architecture in PyTorch eager: fused Adam, flash attention, packed batches, channels-last, sparse tables."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks import architectures as sizes
from benchmarks.architectures import HEADS, LAYERS, WIDTH, Architecture, initial_weights
from benchmarks.contenders import Settings
from benchmarks.contenders.torch_eager import at_precision, configure
from benchmarks.workloads import LEARNING_RATE


class Block(nn.TransformerEncoderLayer):
    """That layer's weights, with a `forward` that spares its checks and its copies, as nanoGPT's does."""

    def __init__(self) -> None:
        super().__init__(WIDTH, HEADS, 4 * WIDTH)

    def forward(self, x: Tensor, attend: Callable[..., Tensor]) -> Tensor:  # type: ignore[override]
        projected = functional.linear(self.norm1(x), self.self_attn.in_proj_weight, self.self_attn.in_proj_bias)
        heads = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in projected.split(WIDTH, 2))
        x = x + self.self_attn.out_proj(attend(*heads).transpose(1, 2).flatten(2))
        return x + self.linear2(functional.gelu(self.linear1(self.norm2(x))))


def _causal(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(query, key, value, is_causal=True)


class GPT(nn.Module):
    def __init__(self, length: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(sizes.VOCABULARY, WIDTH), nn.Embedding(length, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, sizes.VOCABULARY)

    def forward(self, text: Tensor) -> Tensor:
        x = self.tokens(text) + self.positions.weight
        for block in self.blocks:
            x = block(x, _causal)
        return self.head(self.norm(x))


class LSTM(nn.Module):
    def __init__(self, ragged: bool = False) -> None:
        super().__init__()
        self.rnn = getattr(nn, type(self).__name__)(WIDTH, WIDTH, LAYERS, batch_first=True)
        self.head = nn.Linear(WIDTH, sizes.CLASSES)

    def forward(self, x: Any, lengths: Tensor | None = None) -> Tensor:
        if lengths is not None:
            x = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        _, state = self.rnn(x)
        return self.head((state[0] if isinstance(state, tuple) else state)[-1])


class GRU(LSTM):
    pass


def _block(inputs: int, channels: int) -> nn.Sequential:
    convolutions = (nn.Conv2d(n, channels, 3, padding=1) for n in (inputs, channels))
    return nn.Sequential(*(x for conv in convolutions for x in (conv, nn.GroupNorm(4, channels), nn.SiLU())))


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down, self.middle, self.up = _block(3, 16), _block(16, 32), _block(32, 16)
        self.enlarge, self.head = nn.ConvTranspose2d(32, 16, 2, stride=2), nn.Conv2d(16, 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        skip = self.down(x)
        return self.head(self.up(torch.cat([self.enlarge(self.middle(functional.max_pool2d(skip, 2))), skip], 1)))


class Bag(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.table = nn.EmbeddingBag(rows, sizes.EMBEDDING_WIDTH, mode="mean", sparse=True)
        self.head = nn.Sequential(nn.Linear(sizes.EMBEDDING_WIDTH, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, indices: Tensor) -> Tensor:
        return self.head(self.table(indices))


class NNUE(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.table, clip = nn.EmbeddingBag(rows, sizes.ACCUMULATOR_WIDTH, mode="sum", sparse=True), nn.Hardtanh(0, 1)
        self.head = nn.Sequential(clip, nn.Linear(2 * sizes.ACCUMULATOR_WIDTH, 32), clip, nn.Linear(32, 1))

    def forward(self, views: Tensor) -> Tensor:
        return self.head(self.table(views.flatten(0, 1)).view(len(views), -1))


def initial_net(architecture: Architecture, settings: Settings) -> Any:
    configure(settings)
    net = globals()[architecture.kind](**architecture.options)
    weights = net.state_dict()
    if isinstance(net, NNUE):  # nnjit's table is a linear layer's weight
        weights["table.weight"] = weights["table.weight"].T
    for name, array in initial_weights({name: tuple(weight.shape) for name, weight in weights.items()}).items():
        weights[name].copy_(torch.from_numpy(array))
    return net.to(memory_format=torch.channels_last)


def loss_of(net: nn.Module) -> Callable[..., Tensor]:
    def loss(*batch: Tensor) -> Tensor:
        *inputs, target = batch
        if target.is_floating_point():
            return functional.mse_loss(net(*inputs), target)
        return functional.cross_entropy(net(*inputs).flatten(0, -2), target.flatten())

    return loss


def minimizing(net: nn.Module, loss_of_batch: Callable[..., Tensor]) -> Callable[..., float]:
    dense = [weight for name, weight in net.named_parameters() if name != "table.weight"]
    optimizers: list[torch.optim.Optimizer] = [torch.optim.Adam(dense, lr=LEARNING_RATE, fused=True)]
    if isinstance(net, Bag | NNUE):
        optimizers.append(torch.optim.SparseAdam(net.table.parameters(), lr=LEARNING_RATE))

    def step(*batch: np.ndarray) -> float:
        loss = loss_of_batch(*map(torch.from_numpy, batch))
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    return step


def train_step(architecture: Architecture, settings: Settings) -> Callable[..., float]:
    net = initial_net(architecture, settings)
    loss = loss_of(net)

    def rounded_loss(*batch: Tensor) -> Tensor:
        with at_precision(settings):
            return loss(*batch)

    return minimizing(net, loss if settings.precision == "full" else rounded_loss)


def through_cache(net: GPT, attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`attend(keys, values, position, query, key, value)` writes to a layer's cache, and reads it."""
    shape = 1, HEADS, net.positions.num_embeddings, WIDTH // HEADS
    caches = [(torch.zeros(shape), torch.zeros(shape)) for _ in net.blocks]

    def step(token: Tensor, position: Tensor) -> Tensor:
        x = (net.tokens(token) + net.positions(position)).view(1, 1, WIDTH)
        for block, cache in zip(net.blocks, caches, strict=True):
            x = block(x, lambda *heads, cache=cache: attend(*cache, position, *heads))
        return net.head(net.norm(x)).view(-1)

    return step


def on_arrays(step: Callable[..., Tensor]) -> Callable[..., np.ndarray]:
    return torch.inference_mode()(lambda *arrays: step(*map(torch.from_numpy, arrays)).numpy())


def next_logits(architecture: Architecture, settings: Settings) -> Callable[..., np.ndarray]:
    def attend(keys: Tensor, values: Tensor, position: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        end = int(position) + 1
        keys[:, :, end - 1 : end], values[:, :, end - 1 : end] = key, value
        return functional.scaled_dot_product_attention(query, keys[:, :, :end], values[:, :, :end])

    return on_arrays(through_cache(initial_net(architecture, settings), attend))
