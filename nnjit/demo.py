"""`python -m nnjit demo`: train a small CNN on the bundled handwritten digits."""

import time
from typing import NamedTuple

import nnjit as nj

EPOCHS, BATCH_SIZE = 20, 32


class Score(NamedTuple):
    accuracy: float  # on the held-out digits
    samples_per_second: float  # after the first epoch


def main(device: str = "auto") -> int:
    train(device)
    return 0


def train(device: str, epochs: int = EPOCHS, rows: int | None = None) -> Score:
    """Train and evaluate aloud, on all the digits or on the first `rows` of each split."""
    (x_train, y_train), (x_test, y_test) = ((x[:rows], y[:rows]) for x, y in nj.datasets.digits())
    net = nj.Sequential(
        nj.Conv2d(32, 3, padding="same"),
        nj.ReLU(),
        nj.Conv2d(32, 3, padding="same"),
        nj.ReLU(),
        nj.MaxPool2d(2),
        nj.Flatten(),
        nj.Linear(10),
    )
    optimizer = nj.optim.Adam(3e-3)
    model = nj.Model(
        net, x_train.shape[1:], loss="cross_entropy", optimizer=optimizer, metrics=["accuracy"], device=device, seed=0
    )
    print(model.summary(), end="\n\n")

    print("The first epoch also compiles the kernels, unless they are cached.", flush=True)
    model.fit(x_train, y_train, batch_size=BATCH_SIZE)
    started = time.perf_counter()
    model.fit(x_train, y_train, epochs=epochs - 1, batch_size=BATCH_SIZE)
    rate = (epochs - 1) * len(x_train) / (time.perf_counter() - started)
    accuracy = float(model.evaluate(x_test, y_test)["accuracy"])

    print(f"\nAccuracy on {len(x_test)} held-out digits: {accuracy:.1%}")
    print(f"Training speed after the first epoch: {rate:,.0f} samples a second")
    return Score(accuracy, rate)
