"""The objects that release 1 pickled, and a use for each.

The pickles refer to this module's functions and classes by name, so those keep their names and stay here.
A use may write files in the current folder.

Release 1 cannot pickle a predictor, an accumulator, or what `function`, `grad`, `vjp` and `optimizer` return.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import nnjit as nj
from nnjit import ops
from tests.compatibility.record import wave, with_fixed_weights

X, Y, LABELS = wave(4, 3), wave(4, 3, phase=1), np.array([0, 1, 2, 1])


class Sample(NamedTuple):
    make: Callable[[], Any]
    use: Callable[[Any], Any]


def knee(x, at=0.0):
    return x if x > at else math.tanh(x)


def pinball(prediction, target, q=0.9):
    return max(q * (target - prediction), (q - 1) * (target - prediction))


def heavy_ball(weight, gradient, velocity, lr=0.1, beta=0.9):
    velocity = beta * velocity + gradient
    return weight - lr * velocity, velocity


def decay(step):
    return 0.1 / (1 + step)


def worst(prediction, target):
    return np.abs(prediction - target).max()


def cube(x):
    return x**3


def cube_gradient(x, upstream):
    return 3 * x**2 * upstream


@nj.lift
def doubled(x):
    return 2 * x


class Residual(nj.Module):
    def __init__(self):
        self.blocks, self.scale = [nj.Linear(3), nj.Linear(3)], 0.5
        self.again = self.blocks[0]

    def forward(self, x):
        return x + self.scale * self.again(self.blocks[1](self.blocks[0](x))) * self.parameter("gain", (3,), 1.0)


class Counting(nj.callbacks.Callback):
    def __init__(self):
        self.epochs = []

    def on_epoch_end(self, epoch, logs):
        self.epochs.append(epoch)


@dataclass(frozen=True)
class RunningSum(nj.kernels.Op):
    backwards: bool = False

    def infer(self, x):
        return x

    def reference(self, x):
        return x[:, ::-1].cumsum(axis=1)[:, ::-1] if self.backwards else x.cumsum(axis=1)

    def gradient(self, node, upstream):
        return [RunningSum(not self.backwards)(upstream)]


def built(net=None, shape=(3,), **options):
    options = {"loss": "mse", "optimizer": nj.optim.SGD(0.1), "device": "reference", "seed": 1} | options
    return with_fixed_weights(nj.Model(net or nj.Sequential(nj.Linear(3)), shape, **options))


def fitted(model, epochs=2, **options):
    model.fit(X, Y, epochs=epochs, shuffle=False, verbose=False, **options)
    return model


def with_everything(device):
    lifted = nj.lift(cube, grad=cube_gradient)
    net = nj.Sequential(doubled, nj.Linear(3, bias=False), nj.BatchNorm(), nj.Dropout(0.25), lifted, nj.Linear(3))
    model = built(net, optimizer=nj.optim.Adam(decay), metrics=["mae", worst], device=device)
    model.freeze("5")
    return fitted(model)


def go_on_training(model):
    before = model.predict(X), model.evaluate(X, Y), model.seed
    return before, describe_history(fitted(model).history), model.state_dict()


def layer(make, *shape, x=None):
    """One that is used on inputs of this shape, in inference and in training."""
    x = wave(2, *shape) if x is None else x

    def use(net):
        model = built(net, x.shape[1:], loss=None, input_dtype=x.dtype)
        return model.predict(x), model.predict(x, training=True), model.state_dict()

    return Sample(make, use)


def used(net):
    built(net)
    return net


def loss(make, y=Y):
    return Sample(make, lambda loss: built(loss=loss).loss_and_gradients(X, y))


def metric(make, y=Y, loss="mse"):
    return Sample(make, lambda metric: (metric.name, built(loss=loss, metrics=[metric]).evaluate(X, y)))


def optimizer(make):
    return Sample(make, lambda optimizer: fitted(built(optimizer=optimizer), epochs=3).state_dict())


def schedule(make):
    return Sample(make, lambda rate: ([rate(step) for step in range(6)], optimizer(None).use(nj.optim.SGD(rate))))


def initializer(make):
    def use(init):
        """The weights are random, so they are compared with those of a new initializer."""
        models = (nj.Model(nj.Linear(2, weight_init=each), (3,), device="reference", seed=1) for each in (init, make()))
        unpickled, new = (model.state_dict()["weight"] for model in models)
        return np.array_equal(unpickled, new), bool(unpickled.any())

    return Sample(make, use)


def callback(make):
    def use(callback):
        model = fitted(built(), epochs=4, validation_data=(X, -Y), callbacks=[callback])
        files = sorted(path.name for path in Path().iterdir())
        return model.history.epochs, model.predict(X), files, getattr(callback, "epochs", None)

    return Sample(make, use)


def after_use(callback):
    """It holds its model by then."""
    fitted(built(), validation_data=(X, -Y), callbacks=[callback])
    return callback


def describe_history(history):
    return dict(history), history.steps, history.epochs


def error(kind):
    return Sample(lambda: kind("a message"), lambda error: (type(error) is kind, str(error)))


def raised(call):
    try:
        call()
    except nj.NnjitError as error:
        return error
    raise AssertionError("It raised nothing.")


def shape_error(call, detail):
    """One that nnjit raised. Its text may change, but must still have the `detail`."""
    return Sample(lambda: raised(call), lambda error: (isinstance(error, nj.ShapeError), detail in str(error)))


def report(make):
    return Sample(make, lambda report: (isinstance(report, str), str(report), "<table" in report._repr_html_()))


def use_profile(profile):
    return str(profile), [timing.op for timing in profile.timings], len(profile.plot().axes)


def host_function(make):
    def use(function):
        run = nj.function(lambda x: function(x).sum(), "reference")
        return run(X), nj.grad(run)(X)

    return Sample(make, use)


def on_reference(function):
    return nj.function(function, "reference")(X)


def use_maker(maker):
    return maker.size(5), maker.floats(2, 3).shape, maker.dtype == np.float64, maker.few


def least(low, high):
    return low


SAMPLES = {
    "Model": Sample(lambda: with_everything("reference"), go_on_training),
    "Model on the CPU": Sample(lambda: fitted(built(device="cpu")), go_on_training),
    "Model without a loss": Sample(lambda: built(Residual(), loss=None), lambda model: model.predict(X)),
    "History": Sample(
        lambda: fitted(built(metrics=["mae"]), validation_data=(X, -Y)).history,
        lambda history: (describe_history(history), len(history.plot().axes)),
    ),
    "Module": layer(Residual, 3),
    "Sequential": layer(lambda: nj.Sequential(nj.Linear(2), ops.relu, nj.Sequential(nj.Linear(1)), device="cpu"), 3),
    "Sequential after use": layer(lambda: used(nj.Sequential(nj.DiffLinear(3), nj.BatchNorm(), Residual())), 3),
    "AvgPool1d": layer(lambda: nj.AvgPool1d(3, stride=2, padding=1), 1, 4),
    "AvgPool2d": layer(lambda: nj.AvgPool2d((2, 3), stride=1), 1, 3, 3),
    "BatchNorm": layer(lambda: nj.BatchNorm(eps=0.1, momentum=0.5), 3),
    "Bias": layer(lambda: nj.Bias(bias_init=0.5), 3),
    "ClippedReLU": layer(lambda: nj.ClippedReLU(0.5), 3),
    "Conv1d": layer(lambda: nj.Conv1d(2, 2, dilation=2, groups=2, bias=False), 2, 4),
    "Conv2d": layer(lambda: nj.Conv2d(1, (3, 2), stride=2, padding="same", weight_init="he_normal"), 1, 3, 3),
    "DiffLinear": layer(lambda: nj.DiffLinear(2, in_features=3), 3),
    "Dropout": layer(lambda: nj.Dropout(0.25), 6),
    "ELU": layer(lambda: nj.ELU(0.5), 3),
    "Embedding": layer(lambda: nj.Embedding(3, 2), x=LABELS.reshape(2, 2)),
    "Flatten": layer(nj.Flatten, 2, 2),
    "GELU": layer(nj.GELU, 3),
    "GlobalAvgPool": layer(nj.GlobalAvgPool, 2, 3),
    "Identity": layer(nj.Identity, 3),
    "LayerNorm": layer(lambda: nj.LayerNorm(eps=0.1), 3),
    "LeakyReLU": layer(lambda: nj.LeakyReLU(0.2), 3),
    "Linear": layer(lambda: nj.Linear(2, weight_init=nj.init.HeUniform(), bias_init=0.5, device="cpu"), 3),
    "LogSoftmax": layer(lambda: nj.LogSoftmax(axis=1), 2, 2),
    "MaxPool1d": layer(lambda: nj.MaxPool1d(3, stride=2, padding=1), 1, 4),
    "MaxPool2d": layer(lambda: nj.MaxPool2d(2, stride=1), 1, 3, 3),
    "ReLU": layer(nj.ReLU, 3),
    "Reshape": layer(lambda: nj.Reshape((2, -1)), 4),
    "Sigmoid": layer(nj.Sigmoid, 3),
    "Softmax": layer(lambda: nj.Softmax(axis=1), 2, 2),
    "Softplus": layer(nj.Softplus, 3),
    "Standardize": layer(lambda: nj.Standardize([0.5, 0, -1], [2, 0, 4]), 3),
    "Swish": layer(nj.Swish, 3),
    "Tanh": layer(nj.Tanh, 3),
    "activation": Sample(lambda: nj.activation(knee), lambda factory: layer(None, 3).use(factory(at=0.5))),
    "layer from activation": layer(lambda: nj.activation(knee)(at=0.5), 3),
    "loss": Sample(lambda: nj.loss(pinball), lambda factory: loss(None).use(factory(q=0.25))),
    "loss from loss": loss(lambda: nj.loss(pinball)(q=0.25)),
    "losses.MAE": loss(nj.losses.MAE),
    "losses.MSE": loss(nj.losses.MSE),
    "losses.Huber": loss(lambda: nj.losses.Huber(0.5)),
    "losses.MeanBias": loss(nj.losses.MeanBias),
    "losses.BinaryCrossEntropy": loss(lambda: nj.losses.BinaryCrossEntropy(label_smoothing=0.2), Y > 0),
    "losses.CrossEntropy": loss(lambda: nj.losses.CrossEntropy(from_logits=True, label_smoothing=0.2), LABELS),
    "metrics.MAE": metric(nj.metrics.MAE),
    "metrics.MSE": metric(nj.metrics.MSE),
    "metrics.R2": metric(nj.metrics.R2),
    "metrics.Accuracy": metric(nj.metrics.Accuracy, LABELS, "cross_entropy"),
    "metrics.TopK": metric(lambda: nj.metrics.TopK(2), LABELS, "cross_entropy"),
    "optimizer from optimizer": optimizer(lambda: nj.optimizer(heavy_ball)(0.2, overrides={"0.bias": {"beta": 0.1}})),
    "optimizer of a model": optimizer(lambda: fitted(built(optimizer=nj.optim.Adam(decay))).optimizer),
    "optim.SGD": optimizer(lambda: nj.optim.SGD(0.1, 0.9, nesterov=True, overrides={"0.bias": {"lr": 0.5}})),
    "optim.Adagrad": optimizer(lambda: nj.optim.Adagrad(0.1, lr_decay=0.5, maximize=True)),
    "optim.Adam": optimizer(lambda: nj.optim.Adam(0.1, (0.8, 0.5), amsgrad=True, clip_norm=0.5)),
    "optim.AdamW": optimizer(lambda: nj.optim.AdamW(nj.schedules.Cosine(0.1, 4), weight_decay=0.5)),
    "optim.RMSprop": optimizer(lambda: nj.optim.RMSprop(decay, 0.8, momentum=0.5, centered=True)),
    "schedules.Cosine": schedule(lambda: nj.schedules.Cosine(0.1, 4, 0.01)),
    "schedules.LinearWarmup": schedule(lambda: nj.schedules.LinearWarmup(0.1, 3)),
    "schedules.Step": schedule(lambda: nj.schedules.Step(0.1, 2, 0.5)),
    "schedules.Sequence": schedule(lambda: nj.schedules.Sequence([0.2, decay, nj.schedules.Step(0.1, 1)], [1, 3])),
    "init.Constant": initializer(lambda: nj.init.Constant(wave(2, 3))),
    "init.GlorotNormal": initializer(lambda: nj.init.GlorotNormal(2.0)),
    "init.GlorotUniform": initializer(lambda: nj.init.GlorotUniform(2.0)),
    "init.HeNormal": initializer(lambda: nj.init.HeNormal(2.0)),
    "init.HeUniform": initializer(lambda: nj.init.HeUniform(2.0)),
    "init.Normal": initializer(lambda: nj.init.Normal(1.0, 0.5)),
    "init.Uniform": initializer(lambda: nj.init.Uniform(-2.0, 3.0)),
    "callbacks.Callback": callback(lambda: after_use(Counting())),
    "callbacks.Checkpoint": callback(lambda: nj.callbacks.Checkpoint("epoch-{epoch}", monitor="val_loss")),
    "callbacks.EarlyStopping": callback(lambda: nj.callbacks.EarlyStopping("val_loss", 2, False)),
    "EarlyStopping after use": callback(lambda: after_use(nj.callbacks.EarlyStopping(patience=1))),
    "callbacks.LivePlot": callback(lambda: nj.callbacks.LivePlot("loss.svg", interval=60)),
    "callbacks.StopAt": callback(lambda: nj.callbacks.StopAt("loss", 10.0)),
    "Spec": Sample(
        lambda: nj.Spec((2, 3), "float32"),
        lambda spec: (spec.shape, spec.dtype.name, spec.nbytes, spec == nj.Spec((2, 3), "float32")),
    ),
    "DataError": error(nj.DataError),
    "DeviceError": error(nj.DeviceError),
    "DivergenceError": error(nj.DivergenceError),
    "FormatError": error(nj.FormatError),
    "NnjitError": error(nj.NnjitError),
    "RankError": error(nj.RankError),
    "ShapeError": error(nj.ShapeError),
    "TraceError": error(nj.TraceError),
    "error of a lifted function": shape_error(lambda: on_reference(nj.lift(np.ravel)), "ravel"),
    "error of a predictor": shape_error(lambda: built(device="cpu").predictor().predict(X, X[0].copy()), "12"),
    "summary": report(lambda: built().summary()),
    "explanation": report(lambda: built(device="cpu", threads=1).explain()),
    "Profile": Sample(lambda: built(device="cpu").profile(X), use_profile),
    "lift": host_function(lambda: nj.lift(cube, nj.Spec((4, 3), "float32"), cube_gradient)),
    "lift as a decorator": Sample(lambda: doubled, on_reference),
    "foreign": host_function(lambda: nj.foreign(cpu=np.tanh, fallback=ops.tanh, name="squash")),
    "function of ops": Sample(lambda: ops.softmax, on_reference),
    "element-wise function of ops": Sample(lambda: ops.sin, on_reference),
    "kernels.Op": Sample(lambda: RunningSum(True), on_reference),
    "testing.Case": Sample(
        lambda: nj.testing.Case(RunningSum(), [X]), lambda case: on_reference(lambda x: case.op(x + case.arrays[0]))
    ),
    "testing.Maker": Sample(lambda: nj.testing.Maker(least, np.dtype("float64"), True), use_maker),
}
