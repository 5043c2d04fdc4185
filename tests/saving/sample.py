"""The model in the sample files, which uses every op that a file can hold.

When a format is introduced, `python -m tests.saving.sample` writes its sample. A released sample never changes.
"""

import dataclasses
import json
import math
from pathlib import Path

import numpy as np

import nnjit as nj
from nnjit import ops
from nnjit.io.saving import Snapshot
from nnjit.io.saving.file import FORMAT
from nnjit.io.saving.kinds import KINDS
from nnjit.ops.norm import batch_norm_training
from nnjit.scalar.primitives import PRIMITIVES

FOLDER = Path(__file__).parent


def halve(x):
    return x / 2


def worst(prediction, target):
    return np.abs(prediction - target).max()


HALVED, NEGATED = nj.lift(halve), nj.foreign(cpu=np.negative, fallback=ops.negative, name="negate")
FUNCTIONS = [HALVED, NEGATED, worst]


class NewerLayers(nj.Module):
    """The ops that format 1 did not have."""

    def __init__(self):
        self.image = nj.Sequential(
            nj.ConvTranspose2d(2, 2, stride=2),
            nj.GroupNorm(1),
            nj.MaxPool2d(2, stride=3, dilation=2, ceil_mode=True),
            nj.Upsample(1.5, mode="bilinear"),
            nj.AvgPool2d(3, ceil_mode=True),
            nj.Flatten(),
        )
        self.words, self.attention = (
            nj.Embedding(5, 2, padding_idx=0, sparse=True),
            nj.MultiheadAttention(2, dropout=0.1),
        )
        self.lstm = nj.LSTM(2, bidirectional=True, output="last")

    def forward(self, image, words):
        vectors = self.attention(self.words(words), key_padding_mask=words == 0)
        state = self.lstm(vectors.at[:, 0].add(1).cumsum(1), lengths=(words > 0).sum(1))
        surprise = ops.cross_entropy(state, words[:, 0] % 4)
        return ops.concatenate([self.image(image), ops.topk(state, 2).values + surprise], 1)


class Sample(nj.Module):
    def __init__(self):
        knee = nj.activation(lambda x: x if x > 0 else math.tanh(x))
        self.image = nj.Sequential(
            nj.Standardize(0.5, 2),
            HALVED,
            NEGATED,
            nj.Conv2d(2, (3, 2), padding="same", bias=False),
            nj.BatchNorm(),
            knee(),
            nj.MaxPool2d(2),
        )
        self.pool = nj.Sequential(nj.AvgPool2d(2), nj.Flatten(), nj.Dropout(0.25))
        self.words, self.norm, self.sparse = nj.Embedding(5, 2), nj.LayerNorm(), nj.DiffLinear(2, in_features=5)
        self.cell, self.policy, self.value = nj.Linear(2), nj.Linear(3), nj.Linear(1)
        self.same_cell, self.newer = self.cell, NewerLayers()

    def energy(self, h):
        return ops.tanh(self.cell(h)).sum()

    def forward(self, image, words):
        vectors = self.norm(self.words(words))
        attended = ops.softmax(vectors @ vectors.mT) @ vectors
        state, _ = nj.scan(lambda h, x: (ops.tanh(self.cell(h) + x), h), attended[:, 0], ops.swapaxes(attended, 0, 1))
        state = nj.cond(ops.sum(state) > 0, lambda h: h + 1, ops.negative, state)
        noise = ops.broadcast_to(ops.random_uniform((1,), seed=ops.sum(words)), (6, 1)).mean() + vectors[:, 0]
        picked = attended[ops.arange(image.shape[0]), 1]
        seen = self.buffer("seen", (), 0.0)
        if self.training:
            seen.assign(seen + 1 / words.shape[1])
            state = state + ops.random_uniform(state.shape)
        force = nj.grad(self.energy)(state) + ops.stop_gradient(state) * seen
        whitened, _, _ = batch_norm_training(picked, None, None, 0.1)
        parts = (
            self.pool(self.image(image)),
            self.sparse.sparse(words),
            ops.dropout(state, 0.5, seed=1),
            noise,
            whitened,
            force,
            self.newer(image, words),
        )
        features = ops.concatenate(parts, 1)
        return ops.softmax(self.policy(features)), self.value(features)


def batch():
    """From arithmetic, since NumPy's generators may change."""
    image, words = np.sin(np.arange(96.0)).reshape(6, 1, 4, 4), np.arange(18).reshape(6, 3) % 5
    return [image, words], [np.arange(6) % 3, np.cos(np.arange(6.0))]


def behaviour(model):
    """What the model does, and what two more steps do to it."""
    x, y = batch()
    before = [*np.concatenate(model.predict(x), axis=None), *model.evaluate(x, y).values()]
    model.unfreeze()
    losses = [model.train_step(x, y) for _ in range(2)]
    return [float(number) for number in (*before, *losses, *np.concatenate(model.predict(x), axis=None))]


def vocabulary():
    kinds = {name: sorted(field.name for field in dataclasses.fields(cls)) for name, cls in KINDS.items()}
    return {"snapshot": sorted(Snapshot._fields), "primitives": sorted(PRIMITIVES), **kinds}


def write():
    schedules = nj.schedules
    rates = [schedules.LinearWarmup(0.02, 2), schedules.Cosine(0.02, 9), lambda step: 0.01 / (1 + step)]
    overrides = {"policy": {"lr": schedules.Step(0.05, 2), "weight_decay": 0}}
    model = nj.Model(
        Sample(),
        [(1, 4, 4), (None,)],
        input_dtype=[None, "int64"],
        loss=[nj.losses.CrossEntropy(label_smoothing=0.1), lambda prediction, target: (prediction - target) ** 4],
        loss_weights=[1, 0.5],
        metrics=[["accuracy", "top_2"], ["mae", "mse", "r2", worst]],
        optimizer=nj.optim.AdamW(schedules.Sequence(rates, [2, 4]), clip_norm=2, overrides=overrides),
        device="cpu",
        seed=1,
    )
    model.freeze("value")
    model.fit(*batch(), epochs=3, verbose=False)
    model.save(FOLDER / f"format-{FORMAT}.safetensors")
    record = json.dumps({"behaviour": behaviour(model), "vocabulary": vocabulary()})
    (FOLDER / f"format-{FORMAT}.json").write_text(record.replace("], ", "],\n") + "\n")


if __name__ == "__main__":
    write()
