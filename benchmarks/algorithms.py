"""Training algorithms that are more than one net and one loss, described once for all contenders."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from benchmarks.workloads import SEED, Layer, Shape, Workload, dense

Batch = tuple[np.ndarray, ...]

DISCOUNT, FOLLOWING = 0.99, 0.005  # of DQN; the second is how far the target net moves in a step
LATENT = 16
PENALTY = 10  # the weight of the GAN's gradient penalty


@dataclass(frozen=True)
class Algorithm:
    """Each contender has a function of this name, which takes the nets and makes the step. All nets train with Adam."""

    name: str
    nets: dict[str, Workload]
    draw_batch: Callable[[np.random.Generator, int], Batch]
    batch_size: int
    noise: dict[str, Shape] = field(default_factory=dict)
    """A row of each random array that the step draws itself, by the name of the generator's method for it."""

    def batches(self, count: int, with_noise: bool = False) -> list[Batch]:
        """`with_noise` appends the random arrays to each, so that all contenders use the same."""
        rng, rows, noise = np.random.default_rng(SEED + 1), self.batch_size, self.noise if with_noise else {}
        return [
            (
                *self.draw_batch(rng, rows),
                *(getattr(rng, kind)((rows, *row), np.float32) for kind, row in noise.items()),
            )
            for _ in range(count)
        ]


def _net(inputs: int, *widths: int, activation: Layer = "relu") -> Workload:
    return Workload("net", (inputs,), dense(*widths, activation=activation), batch_size=1, steps=1, loss="mse")


def _transitions(rng: np.random.Generator, rows: int) -> Batch:
    state, after = rng.standard_normal((2, rows, 8), np.float32)
    done = (rng.random(rows) < 0.1).astype(np.float32)
    return state, rng.integers(4, size=rows), rng.standard_normal(rows, np.float32), after, done


def _points_and_sources(rng: np.random.Generator, rows: int) -> Batch:
    """For Poisson's equation on the unit square."""
    points = rng.random((rows, 2), np.float32)
    return points, np.sin(np.pi * points).prod(1)


def _images(rng: np.random.Generator, rows: int) -> Batch:
    return (rng.random((rows, 784), np.float32) ** np.linspace(1, 8, 784, dtype=np.float32),)


ALGORITHMS = {
    algorithm.name: algorithm
    for algorithm in (
        Algorithm("dqn", {"q": _net(8, 64, 64, 4)}, _transitions, batch_size=32),
        Algorithm("pinn", {"u": _net(2, 32, 32, 32, 1, activation="tanh")}, _points_and_sources, batch_size=256),
        Algorithm(
            "vae",
            {"encoder": _net(784, 256, 2 * LATENT), "decoder": _net(LATENT, 256, 784)},
            _images,
            batch_size=64,
            noise={"standard_normal": (LATENT,)},
        ),
        Algorithm(
            "gan",
            {"generator": _net(LATENT, 256, 784), "critic": _net(784, 256, 1)},
            _images,
            batch_size=64,
            noise={"standard_normal": (LATENT,), "random": (1,)},
        ),
    )
}
