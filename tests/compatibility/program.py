"""A program that uses only what release 1's API reference lists. It is never edited to suit a later release.

Each part returns what it computed, and may write files in the current folder. Nothing depends on NumPy's generators.
Every batch has the same total of class and sample weights, so the results do not depend on which total divides a loss.
"""

import copy
import math
import pickle
from dataclasses import dataclass
from pathlib import Path

import numba
import numpy as np

import nnjit as nj
from nnjit import ops
from nnjit.callbacks import Callback, Checkpoint, EarlyStopping, StopAt
from nnjit.kernels import Op, array_function, kernel
from nnjit.optim import SGD, Adam, AdamW
from tests.compatibility.record import wave, with_fixed_weights

X, Y, LABELS = wave(12, 4), wave(12, 3, phase=1), np.arange(12) % 3
WEIGHTS = np.tile([1, 2, 3, 0.5, 1.5, 1], 2)
QUIET = {"shuffle": False, "verbose": False}
PARTS = {}


def part(function):
    PARTS[function.__name__] = function
    return function


def built(net, input_shape=(4,), **options):
    options = {"loss": "mse", "optimizer": SGD(0.1), "device": "reference", "seed": 7} | options
    return with_fixed_weights(nj.Model(net, input_shape, **options))


def perceptron():
    return nj.Sequential(nj.Linear(3), nj.Tanh(), nj.Linear(3))


def with_norm_and_dropout():
    return nj.Sequential(nj.Linear(3, bias=False), nj.BatchNorm(), nj.Tanh(), nj.Dropout(0.25), nj.Linear(3))


def told(history):
    return dict(history), history.steps, history.epochs


def reference(function):
    return nj.function(function, "reference")


@part
def fitting_with_validation_and_weights():
    model = built(perceptron(), loss="cross_entropy", metrics=["accuracy", nj.metrics.TopK(2)])
    held_out = X[:6] / 2, LABELS[:6]
    options = QUIET | {"epochs": 2, "batch_size": 6}
    return [
        told(model.fit(X, LABELS, validation_data=held_out, class_weight=[1, 2, 4], **options)),
        told(model.fit(X, LABELS, validation_data=(*held_out, WEIGHTS[:6]), sample_weight=WEIGHTS, **options)),
        told(model.fit(X, LABELS, sample_weight=WEIGHTS, class_weight={0: 3, 1: 1, 2: 2}, **options)),
        told(model.fit(X, LABELS, validation_split=0.25, **options)),
        model.evaluate(X, LABELS, sample_weight=WEIGHTS),
        model.predict(X, batch_size=5),
    ]


@part
def fitting_on_batches():
    def batches():
        yield X[:7], Y[:7]
        yield X[7:], Y[7:]

    model = built(perceptron(), metrics=["mae", "r2"])
    history = model.fit(batches, epochs=2, validation_data=[(X[:4], Y[:4])], verbose=False)
    return told(history), history is model.history, told(model.fit(list(batches()), verbose=False))


@part
def shuffling_follows_the_seed():
    def steps(seed):
        return built(perceptron(), seed=seed).fit(X, Y, batch_size=3, validation_split=0.25, verbose=False).steps

    def weights(seed):
        return nj.Model(nj.Linear(2), (4,), device="reference", seed=seed).state_dict()["weight"].tolist()

    return steps(1) == steps(1), steps(1) == steps(2), weights(1) == weights(1), weights(1) == weights(2)


@part
def callbacks():
    class Diary(Callback):
        def __init__(self):
            self.lines = []

        def on_train_begin(self):
            self.lines.append("begin")

        def on_step_end(self, step, logs):
            self.lines.append((step, logs["loss"]))

        def on_epoch_end(self, epoch, logs):
            self.lines.append((epoch, dict(logs)))
            self.model.optimizer.lr /= 2
            self.model.stop_training = epoch == 2

        def on_train_end(self):
            self.lines.append("end")

    model, diary, seen = built(perceptron()), Diary(), []
    given = [diary, lambda epoch, logs: seen.append(epoch), Checkpoint("epoch-{epoch}")]
    model.fit(X, Y, epochs=5, batch_size=6, callbacks=given, **QUIET)
    files = sorted(path.name for path in Path().iterdir())
    stopping = EarlyStopping(patience=2, mode="max")
    stopped = model.fit(X, Y, epochs=9, validation_data=(X, Y), callbacks=[stopping], **QUIET)
    restored = model.evaluate(X, Y)
    reached = model.fit(X, Y, epochs=9, callbacks=[StopAt("loss", 100)], **QUIET)
    saved = nj.load("epoch-2", device="reference").predict(X[:2])
    return diary.lines, seen, files, told(stopped), restored, reached.epochs, saved


def stepping_by_hand(device):
    model = built(with_norm_and_dropout(), optimizer=SGD(0.1, momentum=0.9), device=device)
    results = [model.train_step(X, Y), model.train_step(X, Y, sample_weight=WEIGHTS)]
    loss, gradients = model.loss_and_gradients(X, Y)
    results += [loss, gradients, model.state_dict()]
    model.apply_gradients(gradients)
    output = model.predict(X / 2, training=True)
    input_gradient, gradients = model.backward(X / 2, (output - Y) / 12)
    model.apply_gradients(gradients)
    return results, output, input_gradient, gradients, model.state_dict(), model.backward(X, Y, training=False)


@part
def stepping_by_hand_on_the_reference():
    return stepping_by_hand("reference")


@part
def stepping_by_hand_on_the_cpu():
    return stepping_by_hand("cpu")


@part
def batch_norm_takes_in_only_the_latest_batch():
    model = built(with_norm_and_dropout())
    _, first = model.loss_and_gradients(X[:6], Y[:6])
    _, second = model.loss_and_gradients(X[6:], Y[6:])
    model.predict(2 * X, training=True)
    model.apply_gradients({name: first[name] + second[name] for name in first})
    return model.state_dict()


@part
def freezing():
    model = built(with_norm_and_dropout(), optimizer=Adam(0.05))
    model.train_step(X, Y)
    model.freeze("0", "1")
    model.train_step(X, Y)
    results = [sorted(model.loss_and_gradients(X, Y)[1]), model.state_dict()]
    model.freeze()
    model.unfreeze("0")
    model.train_step(X, Y)
    model.unfreeze()
    model.train_step(X, Y)
    return results, model.state_dict()


@part
def changing_the_optimizer():
    rate = nj.schedules.Sequence([nj.schedules.LinearWarmup(0.1, 2), nj.schedules.Cosine(0.1, 3)], [2])
    given = AdamW(rate, weight_decay=0.2, clip_norm=0.5, overrides={"2": {"lr": 0.01}, "2.bias": {"weight_decay": 0}})
    model = built(perceptron(), optimizer=given)
    losses = [model.train_step(X, Y) for _ in range(4)]
    is_copied = model.optimizer is not given
    model.optimizer = SGD(0.1, momentum=0.5)
    losses.append(model.train_step(X, Y))
    model.optimizer.momentum, model.optimizer.lr = 0.9, lambda step: 0.2
    losses.append(model.train_step(X, Y))
    return losses, is_copied, model.state_dict()


@part
def moving_copying_and_saving():
    model = built(with_norm_and_dropout(), optimizer=SGD(0.1, momentum=0.9))
    model.train_step(X, Y)
    model.save("model.safetensors")
    others = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), nj.load("model.safetensors", device="reference")]
    model.to("cpu")
    results = [model.placement, model.seed]
    for each in model, *others:
        results.append([each.train_step(X, Y), each.train_step(X, Y)])
    fresh = built(with_norm_and_dropout())
    fresh.load_state_dict(model.state_dict(), skip=["4"])
    return results, fresh.state_dict()


@part
def a_net_is_only_a_description():
    """Two models of one net share nothing, and a layer that is used twice shares its weights."""
    shared = nj.Linear(4)
    net = nj.Sequential(shared, nj.ReLU(), shared, nj.Linear(3))
    trained, untouched = built(net), built(net)
    trained.train_step(X, Y)
    return trained.predict(X[:2]), untouched.predict(X[:2]), trained.activations(X[:2]), trained.state_dict()


@part
def a_modules_attributes_are_its_own():
    class Own(nj.Module):
        """Nothing sets these attributes, whether or not the model is training."""

        def __init__(self, training):
            self.training, self.mode, self.state, self.name, self.path, self.step = training, "wide", [2], "own", 3, 4
            self.layers = [nj.Linear(3)]

        def forward(self, x):
            gain = self.parameter("gain", (3,), 1.0) + self.buffer("offset", (3,), 0.5)
            y = self.layers[0](x) * gain * self.state[0] + self.path / self.step
            return y if self.training else -y

    class Late(nj.Module):
        """It has no `training` of its own until `forward` sets one."""

        def forward(self, x):
            self.training = vars(self).get("training", 3.0)
            return x[:, :3] * self.training

    nets, results = [Own(True), Own(False), Own("yes")], []
    for net in nets:
        model = built(net)
        results += [model.predict(X[:2]), model.predict(X[:2], training=True), model.train_step(X, Y)]
    late = built(Late(), loss=None)
    return results, [(net.training, net.mode, net.name) for net in nets], late.predict(X[:2], training=True)


@part
def several_inputs_and_outputs():
    class Pair(nj.Module):
        def __init__(self):
            self.words, self.norm = nj.Embedding(3, 2), nj.LayerNorm()
            self.image = nj.Sequential(nj.Conv2d(2, 2, padding=1), nj.GELU(), nj.MaxPool2d(2), nj.GlobalAvgPool())
            self.policy, self.value = nj.Linear(3), nj.Linear(1)

        def forward(self, image, words):
            features = self.norm(ops.concatenate([self.image(image), self.words(words).mean(axis=1)], 1))
            return ops.softmax(self.policy(features)), self.value(features)

    options = {"loss": ["cross_entropy", "huber"], "loss_weights": [1, 0.5], "metrics": [["accuracy"], ["mae"]]}
    model = built(Pair(), [(1, 2, 2), (2,)], input_dtype=[None, "int64"], dtype="float64", **options)
    x, y = [X.reshape(12, 1, 2, 2), np.arange(24).reshape(12, 2) ** 2 % 3], [LABELS, Y[:, 0]]
    history = model.fit(x, y, epochs=2, batch_size=8, **QUIET)
    outputs = model.predict([each[:2] for each in x])
    return told(history), outputs, model.backward([each[:2] for each in x], outputs)[0]


@part
def your_own_maths():
    @nj.activation
    def soft_knee(x, knee=0.0):
        return x if x > knee else math.tanh(x)

    @nj.loss
    def pinball(prediction, target, q=0.9):
        return max(q * (target - prediction), (q - 1) * (target - prediction))

    @nj.optimizer
    def heavy_ball(weight, gradient, velocity, lr=0.1, step=1, beta=0.9):
        velocity = beta * velocity + gradient
        return weight - lr * velocity / step, velocity

    def distance(prediction, target):
        return ops.sqrt(ops.sum((prediction - target) ** 2, -1))

    def worst(prediction, target):
        return np.abs(prediction - target).max()

    net = nj.Sequential(nj.Linear(3), soft_knee(knee=0.25), ops.sin)
    models = (built(net, loss=loss, optimizer=heavy_ball(beta=0.5), metrics=[worst]) for loss in (pinball, distance))
    return [told(model.fit(X, Y, epochs=2, batch_size=6, **QUIET)) for model in models]


@part
def your_own_op():
    @dataclass(frozen=True)
    class RunningSum(Op):
        backwards: bool = False

        def infer(self, x):
            return x

        def reference(self, x):
            return x[:, ::-1].cumsum(axis=1)[:, ::-1] if self.backwards else x.cumsum(axis=1)

        def gradient(self, node, upstream):
            return [RunningSum(not self.backwards)(upstream * ops.ones_like(node.inputs[0]))]

    @nj.kernels.njit
    def sum_rows(x, y, backwards):
        for row in range(len(x)):
            total = x.dtype.type(0)
            for step in range(x.shape[1]):
                column = x.shape[1] - 1 - step if backwards else step
                total += x[row, column]
                y[row, column] = total

    @kernel(RunningSum, "cpu")
    def on_cpu(program, call):
        program.launch(sum_rows, call.inputs[0], call.output, call.op.backwards)

    @array_function("x")
    def running_sum(x):
        return RunningSum()(x)

    nj.testing.check_op(nj.testing.Case(RunningSum(), [X]), ["cpu"], gradient=False)
    nj.testing.gradcheck(running_sum, X)
    built(nj.Sequential(nj.Linear(3), running_sum)).save("model.safetensors")
    model = nj.load("model.safetensors", device="reference", functions=[RunningSum])
    return running_sum(X[:2]), nj.function(running_sum, "cpu")(X[:2]), model.loss_and_gradients(X, Y)


@part
def functions_and_gradients():
    def energy(weights, x, *, scale):
        return (ops.tanh(x @ weights["matrix"] + weights["bias"][0]) ** 2).mean() * scale

    weights, run = {"matrix": wave(4, 2), "bias": [wave(2)]}, reference(energy)
    output, pullback = nj.vjp(ops.linear, X[:2], wave(3, 4), wave(3), device="reference")
    second = nj.grad(nj.grad(reference(lambda x: x * ops.sin(x))))
    return (
        run(weights, X, scale=2.0),
        nj.grad(run, (0, 1))(weights, X[:2], scale=2.0),
        output,
        pullback(Y[:2]),
        second(0.5),
    )


@part
def array_ops():
    def many(x, labels):
        return {
            "sums": (x.sum(0), ops.var(x, 1, ddof=1), ops.max(x, keepdims=True), x.argmax(1), ops.mean(labels)),
            "shapes": (x.T[::2], ops.stack([x, -x], 1).reshape(3, -1), ops.moveaxis(x[None], 0, 2)),
            "picks": (ops.take(x, labels, 1), ops.take_along_axis(x, labels[:, None]), x[ops.arange(3), labels]),
            "tests": (ops.where((x > 0) & (x < 0.9), x, 0), ops.any(x > 0.99, 0), ops.clip(x, -0.5, 0.5)),
            "integers": (labels * 3 // 2 % 3, (4 * x).astype("int64")),
            "numpy": (np.exp(x), np.maximum(x, 0), np.concatenate([x, x], 1)),
            "losses": (ops.cross_entropy(x, labels), ops.mse_loss(x, -x), ops.log_softmax(x)),
        }

    return reference(many)(X[:3], LABELS[:3])


@part
def branches_and_loops():
    def root(a):
        return nj.while_loop(lambda x: abs(x * x - a) > 1e-12 * a, lambda x: (x + a / x) / 2, a, max_steps=60)

    def walk(start, rows):
        def step(state, row):
            state = nj.cond(row.sum() > 0, lambda h: ops.tanh(h + row), lambda h: h * row, state)
            return state, state.sum()

        last, sums = nj.scan(step, start, rows, reverse=True)
        return (last * last).sum() + sums[0]

    def counted(start):
        return nj.scan(lambda total, _: (total + start, total), 0, length=3)

    root, walk = nj.function(root, "cpu"), reference(walk)
    return (
        root(9.0),
        nj.grad(root)(9.0),
        walk(X[0], X[1:5]),
        nj.grad(walk, [0, 1])(X[0], X[1:5]),
        reference(counted)(1.5),
    )


@part
def a_recurrent_net():
    class Recurrent(nj.Module):
        def __init__(self):
            self.cell, self.norm, self.drop = nj.Linear(3, bias=False), nj.BatchNorm(), nj.Dropout(0.25)

        def forward(self, x):
            def step(state, column):
                return self.drop(ops.tanh(self.norm(self.cell(state) + column[:, None]))), None

            return nj.scan(step, ops.broadcast_to(np.ones(3, x.dtype), (x.shape[0], 3)), x.swapaxes(0, 1))[0]

    model = built(Recurrent())
    return told(model.fit(X, Y, epochs=2, **QUIET)), model.state_dict(), model.predict(X[:2])


@part
def host_functions():
    shown = []
    show = nj.lift(lambda x: shown.append(float(x)), out=(), pure=False)
    sort = nj.lift(np.sort, grad=lambda x, upstream: upstream[np.argsort(np.argsort(x))])
    norm = nj.foreign(cpu=np.linalg.norm, fallback=lambda x: ops.sqrt((x * x).sum()), name="norm")

    @reference
    def spread(x):
        show(x[0])
        show(x[1])
        return (sort(x)[-1] - sort(x)[0]) * norm(x)

    nj.testing.check_foreign(norm, X[0], devices=["cpu"])
    return spread(X[0]), nj.grad(spread)(X[0]), shown


def predicting_while_traced(device):
    """On plain arrays `predict` runs at once, so the trace gets a constant. In a lifted function it runs each time."""
    teacher, seen = built(perceptron(), device=device), []

    def shifted(y):
        constant = teacher.predict(X[:2])
        seen.append(type(constant) is np.ndarray)
        return y + constant * float(constant[0, 0])

    class Student(nj.Module):
        def forward(self, x):
            return x[:, :3] + teacher.predict(X[:1])[0]

    fixed, student = reference(shifted), built(Student(), loss=None)
    live = reference(nj.lift(teacher.predict, out=nj.Spec((2, 3), "float32")))
    before = fixed(Y[:2]), student.predict(X[:2]), live(X[:2])
    teacher.train_step(X, Y)
    return before, (fixed(Y[:2]), student.predict(X[:2]), live(X[:2])), seen, sorted(student.state_dict())


@part
def predicting_on_the_reference_while_traced():
    return predicting_while_traced("reference")


@part
def predicting_on_the_cpu_while_traced():
    return predicting_while_traced("cpu")


@part
def seeded_random_ops():
    def draws(x, seed):
        def step(count, _):
            return count + 1, ops.random_uniform((2,), seed=count)

        return (
            ops.random_uniform((2, 3), -1, 2, seed=5),
            ops.random_uniform((3,), seed=seed, dtype="float64"),
            ops.random_normal((2, 3), 1, 2, seed=seed),
            ops.dropout(x, 0.5, seed=seed),
            nj.scan(step, seed, length=3)[1],
        )

    run = reference(draws)
    return run(X[:3], 1), run(X[:3], 2), run(X[:3], 1), ops.dropout(X[:3], 0.5, seed=1)


@numba.njit
def follow(predictor, state, steps):
    force = np.empty(3, np.float32)
    for _ in range(steps):
        predictor.predict(state, force)
        for axis in range(3):
            state[axis] += force[axis]


@part
def predictors():
    model = built(with_norm_and_dropout(), optimizer=SGD(0.1, momentum=0.9), device="cpu")
    predictor = model.predictor()
    twin, outputs, state = predictor.copy(), np.empty((3, 2, 3), np.float32), X[0].copy()
    predictor.predict_batch(X[:2], outputs[0])
    model.train_step(X, Y)
    predictor.predict_batch(X[:2], outputs[1])
    predictor.sync(model)
    twin.predict_batch(X[:2], outputs[2])
    follow(predictor, state, 3)
    return outputs, state


@part
def accumulators():
    accumulator, outputs = built(perceptron()).accumulator(max_depth=4), np.empty((4, 3), np.float32)
    accumulator.refresh(X[0])
    accumulator.push(np.array([1, 3]), np.float32([0.5, -1]))
    accumulator.evaluate(outputs[0])
    accumulator.update(np.array([0]), np.float32([2]))
    accumulator.evaluate(outputs[1])
    depth = accumulator.depth
    accumulator.pop()
    accumulator.evaluate(outputs[2])
    accumulator.refresh_sparse(np.array([2, -1]), np.float32([1, 1]))
    accumulator.evaluate(outputs[3])
    return outputs, depth


@part
def errors():
    """Which errors are raised, and that the model is as it was. Their text is not promised."""
    model = built(perceptron())
    Path("empty").touch()
    attempts = [
        (nj.ShapeError, ValueError, lambda: model.predict(X[:, :2])),
        (nj.DataError, ValueError, lambda: model.fit(X, Y, epochs=-1)),
        (nj.DeviceError, RuntimeError, lambda: model.to("abacus")),
        (nj.FormatError, ValueError, lambda: nj.load("empty")),
        (nj.TraceError, TypeError, lambda: reference(lambda x: x if x > 0 else -x)(1.0)),
        (
            nj.DivergenceError,
            FloatingPointError,
            lambda: built(nj.Sequential(nj.Linear(3), ops.log)).fit(X, Y, **QUIET),
        ),
    ]
    results = []
    for kind, built_in, attempt in attempts:
        try:
            attempt()
        except nj.NnjitError as error:
            results.append((kind.__name__, isinstance(error, kind), isinstance(error, built_in)))
    return results, model.predict(X[:2])


@part
def the_digits():
    (x_train, y_train), (x_test, y_test) = nj.datasets.digits()
    return x_train.shape, x_test.shape, x_train[0, 0, 3], y_train[:12], y_test[:12]
