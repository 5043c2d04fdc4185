"""JAX with a jitted step on donated buffers, called from a Python loop that waits once an epoch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import workloads
from benchmarks.contenders import Settings, jax_net
from benchmarks.contenders.jax_net import Arrays
from benchmarks.workloads import BETAS, EPSILON, LEARNING_RATE


class State(NamedTuple):
    weights: Arrays
    statistics: Arrays
    means: Arrays
    squares: Arrays
    count: jax.Array
    loss_sum: jax.Array


def _adam(state: State, gradients: Arrays) -> State:
    count = state.count + 1
    step_size, scale = LEARNING_RATE / (1 - BETAS[0] ** count), jax.lax.rsqrt(1 - BETAS[1] ** count)
    means = {name: BETAS[0] * state.means[name] + (1 - BETAS[0]) * g for name, g in gradients.items()}
    squares = {name: BETAS[1] * state.squares[name] + (1 - BETAS[1]) * g * g for name, g in gradients.items()}
    weights = {
        name: weight - step_size * means[name] / (scale * jnp.sqrt(squares[name]) + EPSILON)
        for name, weight in state.weights.items()
    }
    return state._replace(weights=weights, means=means, squares=squares, count=count)


class Trainer:
    def __init__(self, workload: workloads.Workload, settings: Settings) -> None:
        self.workload, self.rng = workload, np.random.default_rng(workloads.SEED)
        x, y = workload.data()
        self.x, self.y = jnp.array(np.moveaxis(x, 1, -1)), jnp.array(y)
        weights, statistics = jax_net.initial_weights(workload)
        means, squares = (jax.tree.map(jnp.zeros_like, weights) for _ in range(2))
        self.state = State(weights, statistics, means, squares, count=jnp.zeros(()), loss_sum=jnp.zeros(()))
        self.jitted_step = jax.jit(self.step, donate_argnums=0)

    def step(self, state: State, x: jax.Array, y: jax.Array, rows: jax.Array) -> State:
        batch = [array.at[rows].get(mode="promise_in_bounds") for array in (x, y)]

        def objective(weights: Arrays) -> tuple[jax.Array, Arrays]:
            forward = jax_net.Pass(weights, state.statistics, training=True)
            return forward.loss(self.workload, *batch), forward.statistics

        (loss, statistics), gradients = jax.value_and_grad(objective, has_aux=True)(state.weights)
        return _adam(state, gradients)._replace(statistics=statistics, loss_sum=state.loss_sum + loss)

    def epoch(self, state: State, x: jax.Array, y: jax.Array, batches: np.ndarray) -> State:
        for rows in batches:
            state = self.jitted_step(state, x, y, rows)
        return state

    def first_batch_loss(self) -> float:
        forward, rows = jax_net.Pass(self.state.weights, self.state.statistics, False), self.workload.batch_size
        return float(jax.jit(forward.loss, static_argnums=0)(self.workload, self.x[:rows], self.y[:rows]))

    def weights_after(self, steps: int) -> dict[str, np.ndarray]:
        batches = np.arange(steps * self.workload.batch_size, dtype=np.int32).reshape(steps, -1)
        self.state = self.epoch(self.state, self.x, self.y, batches)
        return jax_net.state_dict(self.workload, self.state.weights | self.state.statistics)

    def fit(self, epochs: int, shuffle: bool = True) -> float:
        # On a CPU, NumPy shuffles faster than `jax.random.permutation`, which sorts.
        losses, order = [], self.rng.permutation if shuffle else np.arange
        for _ in range(epochs):
            batches = order(len(self.x)).astype(np.int32).reshape(self.workload.steps, -1)
            self.state = self.epoch(self.state._replace(loss_sum=jnp.zeros(())), self.x, self.y, batches)
            losses.append(float(jax.block_until_ready(self.state).loss_sum) / self.workload.steps)
        return losses[-1]


def matmul_chain(size: int, depth: int, settings: Settings) -> Callable[[], object]:
    """A function that does `depth` square matmuls, each on the result of the last, and waits for them."""
    x, weight = map(jnp.array, workloads.matmul_operands(size))
    chain = jax.jit(lambda x, weight: functools.reduce(jnp.matmul, [weight] * depth, x))
    return lambda: chain(x, weight).block_until_ready()
