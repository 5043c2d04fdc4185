"""Each architecture in nnjit's layers, with its training step, and a GPT's step through its cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import nnjit as nj
from benchmarks import architectures as sizes
from benchmarks.architectures import HEADS, LAYERS, WIDTH, Architecture, initial_weights
from benchmarks.contenders import Settings
from benchmarks.workloads import LEARNING_RATE, SEED
from nnjit import ops


class GPT(nj.Module):
    def __init__(self, length: int) -> None:
        self.tokens, self.positions = nj.Embedding(sizes.VOCABULARY, WIDTH), nj.Embedding(length, WIDTH)
        options: Any = {"dim_feedforward": 4 * WIDTH, "dropout": 0, "activation": "gelu", "norm_first": True}
        self.blocks = nj.Sequential([nj.TransformerEncoderLayer(HEADS, causal=True, **options) for _ in range(LAYERS)])
        self.norm, self.head = nj.LayerNorm(), nj.Linear(sizes.VOCABULARY)

    def forward(self, text: Any) -> Any:
        x = self.tokens(text) + self.positions(ops.arange(text.shape[1]))
        return self.head(self.norm(self.blocks(x)))


class LSTM(nj.Module):
    def __init__(self, ragged: bool = False) -> None:
        self.rnn = getattr(nj, type(self).__name__)(WIDTH, num_layers=LAYERS, output="last")
        self.head = nj.Linear(sizes.CLASSES)

    def forward(self, x: Any, lengths: Any = None) -> Any:
        return self.head(self.rnn(x, lengths=lengths))


class GRU(LSTM):
    pass


def _block(channels: int) -> nj.Sequential:
    return nj.Sequential(
        [x for _ in range(2) for x in (nj.Conv2d(channels, 3, padding=1), nj.GroupNorm(4), nj.Swish())]
    )


class UNet(nj.Module):
    def __init__(self) -> None:
        self.down, self.middle, self.up = _block(16), _block(32), _block(16)
        self.enlarge, self.head = nj.ConvTranspose2d(16, 2, stride=2), nj.Conv2d(3, 1)

    def forward(self, x: Any) -> Any:
        skip = self.down(x)
        return self.head(self.up(ops.concatenate([self.enlarge(self.middle(ops.max_pool2d(skip, 2))), skip], 1)))


class Bag(nj.Module):
    def __init__(self, rows: int) -> None:
        self.table = nj.Embedding(rows, sizes.EMBEDDING_WIDTH, sparse=True)
        self.head = nj.Sequential(nj.Linear(32), nj.ReLU(), nj.Linear(1))

    def forward(self, indices: Any) -> Any:
        return self.head(self.table(indices).mean(1))


class NNUE(nj.Module):
    def __init__(self, rows: int) -> None:
        self.table = nj.DiffLinear(sizes.ACCUMULATOR_WIDTH, in_features=rows, bias=False, sparse=True)
        self.head = nj.Sequential(nj.ClippedReLU(1), nj.Linear(32), nj.ClippedReLU(1), nj.Linear(1))

    def forward(self, views: Any) -> Any:
        return self.head(ops.flatten(self.table.sparse(views)))


def initial_model(architecture: Architecture, settings: Settings) -> nj.Model:
    *inputs, target = architecture.batches(1)[0]
    shapes, dtypes = [x.shape[1:] for x in inputs], [x.dtype for x in inputs]
    model = nj.Model(
        globals()[architecture.kind](**architecture.options),
        shapes if len(inputs) > 1 else shapes[0],
        input_dtype=dtypes if len(inputs) > 1 else dtypes[0],
        loss="mse" if target.dtype.kind == "f" else "cross_entropy",
        optimizer=nj.optim.Adam(LEARNING_RATE),
        device=settings.device,
        threads=settings.threads,
        precision=settings.precision,
        seed=SEED,
    )
    model.load_state_dict(initial_weights({name: weight.shape for name, weight in model.weights.items()}))
    return model


def train_step(architecture: Architecture, settings: Settings) -> Callable[..., float]:
    model = initial_model(architecture, settings)
    return lambda *batch: model.train_step(list(batch[:-1]) if len(batch) > 2 else batch[0], batch[-1])


def next_logits(architecture: Architecture, settings: Settings) -> Callable[..., np.ndarray]:
    weights = initial_model(architecture, settings).weights
    empty = np.zeros((HEADS, architecture.options["length"], WIDTH // HEADS), np.float32)
    caches = [(nj.Variable(empty), nj.Variable(empty)) for _ in range(LAYERS)]

    def affine(op: Callable[..., Any], prefix: str, x: Any) -> Any:
        return op(x, weights[prefix + "weight"], weights[prefix + "bias"])

    def step(token: Any, position: Any) -> Any:
        x = weights["tokens.weight"][token] + weights["positions.weight"][position]
        for layer, (keys, values) in enumerate(caches):
            block = f"blocks.{layer}."
            projected = affine(ops.linear, block + "self_attn.in_proj_", affine(ops.layer_norm, block + "norm1.", x))
            query, key, value = projected.reshape(3, HEADS, -1)
            keys.assign(keys.at[:, position].set(key))
            values.assign(values.at[:, position].set(value))
            attended = ops.scaled_dot_product_attention(query[:, None], keys, values, key_length=position + 1)
            x = x + affine(ops.linear, block + "self_attn.out_proj.", attended.ravel())
            hidden = ops.gelu(affine(ops.linear, block + "linear1.", affine(ops.layer_norm, block + "norm2.", x)))
            x = x + affine(ops.linear, block + "linear2.", hidden)
        return affine(ops.linear, "head.", affine(ops.layer_norm, "norm.", x))

    return nj.function(step, settings.device, threads=settings.threads)
