"""Transformers, recurrent nets, a U-Net and nets over large tables, described once for all contenders."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from benchmarks.algorithms import Batch
from benchmarks.workloads import SEED, Shape

VOCABULARY, WIDTH, HEADS, LAYERS = 96, 128, 4, 2  # of the GPT. The recurrent nets have its width and layers.
STEPS, CLASSES = 50, 10
BAG, EMBEDDING_WIDTH = 16, 64
PIECES, ACCUMULATOR_WIDTH = 30, 256


@dataclass(frozen=True)
class Architecture:
    """Each contender has a class for each `kind`, which takes the `options`. All train with Adam."""

    kind: str
    batch_size: int
    options: dict[str, int] = field(default_factory=dict)

    def batches(self, count: int) -> list[Batch]:
        """Each holds the net's inputs, and then the target."""
        rng = np.random.default_rng(SEED + 1)
        return [self._batch(rng, self.batch_size) for _ in range(count)]

    def _batch(self, rng: np.random.Generator, rows: int) -> Batch:
        match self.kind:
            case "GPT":
                text = rng.integers(VOCABULARY, size=(rows, self.options["length"] + 1))
                return text[:, :-1].copy(), text[:, 1:].copy()
            case "LSTM" | "GRU":
                lengths = [rng.integers(1, STEPS + 1, rows)] if self.options.get("ragged") else []
                return rng.standard_normal((rows, STEPS, WIDTH), np.float32), *lengths, rng.integers(CLASSES, size=rows)
            case "UNet":
                return tuple(rng.standard_normal((2, rows, 3, 32, 32), np.float32))
            case "Bag":
                return rng.integers(self.options["rows"], size=(rows, BAG)), rng.standard_normal((rows, 1), np.float32)
        return rng.integers(self.options["rows"], size=(rows, 2, PIECES)), rng.standard_normal((rows, 1), np.float32)


def initial_weights(shapes: Mapping[str, Shape]) -> dict[str, np.ndarray]:
    """A state dict that depends only on the names and shapes. Scales of norms are near 1, and all else is small."""
    weights = {}
    for name, shape in shapes.items():
        noise = np.random.default_rng([SEED, zlib.crc32(name.encode())]).random(shape, np.float32) - 0.5
        if len(shape) == 1:
            weights[name] = name.endswith("weight") + noise / 10
        else:
            weights[name] = noise * 2 / math.sqrt(min(math.prod(shape[1:]), 1024))
    return weights


def tokens_in_turn(length: int) -> list[Batch]:
    """A token and its position, for each position of one text."""
    text = np.random.default_rng(SEED + 1).integers(VOCABULARY, size=length)
    return [(np.array(token), np.array(position)) for position, token in enumerate(text)]


ARCHITECTURES = {
    "gpt": Architecture("GPT", 16, {"length": 64}),
    "gpt-1024": Architecture("GPT", 16, {"length": 1024}),
    "lstm": Architecture("LSTM", 32),
    "gru": Architecture("GRU", 32),
    "lstm-ragged": Architecture("LSTM", 32, {"ragged": True}),
    "unet": Architecture("UNet", 16),
    "embedding": Architecture("Bag", 256, {"rows": 1_000_000}),
    "nnue": Architecture("NNUE", 256, {"rows": 40_960}),
    "token": Architecture("GPT", 1, {"length": 256}),
}
