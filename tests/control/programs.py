"""Random nested programs, written once against a dialect: nnjit's control flow, or Python's own."""

import random
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

import nnjit as nj
from nnjit.graph import Op, scope
from nnjit.ops.norm import batch_norm_training

SIZE = 3  # of the square matrices, so that a transposed one fits anywhere
RAMP = np.arange(SIZE**2, dtype=np.float32).reshape(SIZE, SIZE) / 17  # so that equal cells do not tie in a max-pool


def python_while(test, body, state, max_steps=None):
    steps = 0
    while steps != max_steps and test(state):
        state, steps = body(state), steps + 1
    return state


def python_scan(step, carry, xs, reverse=False):
    ys = [None] * len(xs)
    for turn in range(len(xs))[:: -1 if reverse else 1]:
        carry, ys[turn] = step(carry, xs[turn])
    return carry, np.stack(ys)


PYTHON = SimpleNamespace(
    cond=lambda predicate, if_true, if_false, *operands: (if_true if predicate else if_false)(*operands),
    while_loop=python_while,
    scan=python_scan,
    lift=lambda function, **options: function,
)


class Program:
    """A function of two matrices. Its impure calls write to `log`, and its parts are spread over `devices`.

    It draws on few formulas, so that many programs compile few kernels. No branch hangs on a rounding error, since
    predicates are of counters or come from the host.
    """

    depth = 3  # to which branches and loops nest

    def __init__(self, seed, dialect=nj, devices=(None,)):
        self.seed, self.dialect, self.devices, self.log = seed, dialect, devices, []
        self.wave = dialect.lift(np.sin, grad=lambda x, cotangent: cotangent * np.cos(x))
        self.note = dialect.lift(lambda tag, x: self.log.append((int(tag), x.sum())), out=(), pure=False)
        self.toss = dialect.lift(self._toss, out=nj.Spec((), bool), pure=False)

    def _toss(self):
        self.log.append((-1, 0.0))
        return random.Random(len(self.log)).random() < 0.5

    def __call__(self, a, b):
        self.log.clear()
        return self._block(self.seed, [a, b], self.depth)

    def _block(self, seed, values, depth):
        """Two matrices, from any that are in reach. A block is the same program however often it is entered."""
        draw, values = random.Random(seed), list(values)
        for _ in range(draw.randint(1, 3)):
            kind, own_seed, place = draw.choice(self._kinds(depth)), draw.getrandbits(32), draw.random()
            with scope(device=self.devices[int(place * len(self.devices))]):
                values += kind(random.Random(own_seed), values, depth - 1)
        return values[-1], draw.choice(values)

    def _kinds(self, depth):
        return [self._arithmetic, self._host] + [self._cond, self._while, self._scan] * (depth > 0)

    def _arithmetic(self, draw, values, depth):
        a, b = draw.choices(values, k=2)
        return [draw.choice([lambda: np.tanh(a + b), lambda: np.tanh(a @ b), lambda: a.T, lambda: a * b])()]

    def _host(self, draw, values, depth):
        self.note(draw.randrange(1000), draw.choice(values))
        return [self.wave(draw.choice(values))]

    def _predicate(self, draw, values):
        return self.toss()

    def _cond(self, draw, values, depth):
        first, second = draw.getrandbits(32), draw.getrandbits(32)
        return self.dialect.cond(
            self._predicate(draw, values),
            lambda x: self._block(first, [*values, x], depth),
            lambda x: self._block(second, [*values, x], depth),
            draw.choice(values),
        )

    def _while(self, draw, values, depth):
        seed, turns, max_steps, swaps = (
            draw.getrandbits(32),
            draw.randrange(4),
            draw.choice([2, 5]),
            draw.random() < 0.3,
        )

        def body(state):
            count, a, b = state
            new = self._block(seed, [*values, a, b], depth)
            return (count + 1, new[0], a.T) if swaps else (count + 1, *new)

        test = draw.choice(
            [lambda state: state[0] < turns, lambda state: self._predicate(random.Random(seed), state[1:])]
        )
        return self.dialect.while_loop(test, body, (0, *draw.choices(values, k=2)), max_steps)[1:]

    def _scan(self, draw, values, depth):
        seed, rows = draw.getrandbits(32), draw.choices(values, k=2)
        carry, ys = self.dialect.scan(
            lambda carry, x: self._block(seed, [*values, carry, x], depth),
            draw.choice(values),
            np.stack(rows),
            reverse=draw.random() < 0.3,
        )
        return [carry, ys[0] + ys[1]]


@dataclass(frozen=True)
class Blend(Op):
    """An op that has only a decomposition."""

    def infer(self, a, b):
        return a

    def reference(self, a, b):
        return np.tanh(a + b) * b.T

    decompose = reference


class SmoothProgram(Program):
    """A pure program in nnjit's dialect, with layers' ops and with gradients of its own blocks, nested in any way.

    `orders` holds, for each `nj.grad` that was traced, how many it lies in, itself included.
    """

    depth = 2

    def __init__(self, seed, devices=(None,)):
        super().__init__(seed, nj, devices)
        self.orders, self._order = set(), 0

    def _kinds(self, depth):
        return [self._arithmetic, self._layer] + [self._cond, self._while, self._scan, self._grad, self._grad] * (
            depth > 0
        )

    def _predicate(self, draw, values):
        """It depends on the data, but has a margin that rounding seldom crosses."""
        return draw.choice(values)[0, 1] > draw.uniform(-0.3, 0.3)

    def _layer(self, draw, values, depth):
        a, b = draw.choices(values, k=2)
        image, filters = (x.reshape(1, 1, SIZE, SIZE) for x in (a, b))
        layers = [
            lambda: nj.ops.conv2d(image, filters, padding=1) / 2,
            lambda: nj.ops.max_pool2d(nj.ops.relu(image + RAMP), 3, stride=1, padding=1) - RAMP,
            lambda: nj.ops.avg_pool2d(image, 3, stride=1, padding=1),
            lambda: nj.ops.layer_norm(a, b[0], b[1], eps=0.5),
            lambda: batch_norm_training(a, b[0], b[1], 0.5)[0],
            lambda: a[[2, 0, 0]],
            lambda: Blend()(a, b),
        ]
        return [np.tanh(draw.choice(layers)().reshape(SIZE, SIZE))]

    def _grad(self, draw, values, depth):
        """The block also captures the value that it is differentiated at, which must count as a constant."""
        seed = draw.getrandbits(32)

        def energy(x):
            first, second = self._block(seed, [*values, x, x], depth)
            return np.tanh(first * x + second).sum()

        self._order += 1
        self.orders.add(self._order)
        gradient = nj.grad(energy)(draw.choice(values))
        self._order -= 1
        return [np.tanh(gradient)]


def with_gradients(program, weights):
    """The program's results, and the gradients of a weighted sum of them."""

    def objective(a, b):
        first, second = program(a, b)
        return (first * weights[0] + second * weights[1]).sum()

    return lambda a, b: (*program(a, b), *nj.grad(objective, argnums=(0, 1))(a, b))


def matrices(seed, dtype=np.float32):
    return np.random.default_rng(seed).uniform(-0.7, 0.7, (2, SIZE, SIZE)).astype(dtype)
