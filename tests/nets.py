"""Small nets and data sets that several tests share. They use few kinds of layer, since each kind compiles."""

import numpy as np

import nnjit as nj
from tests.checks import assert_within


def mlp(*widths, device="cpu", inputs=4, **options):
    layers = [layer for width in widths or (8, 3) for layer in (nj.Linear(width), nj.ReLU())][:-1]
    return nj.Model(nj.Sequential(*layers), (inputs,), **{"loss": "cross_entropy", "seed": 0} | options, device=device)


def cnn(conv_device=None, head_device=None):
    return nj.Sequential(
        nj.Sequential(nj.Conv2d(4, 3, padding="same"), nj.ReLU(), nj.MaxPool2d(2), device=conv_device),
        nj.Sequential(nj.Flatten(), nj.Linear(10), device=head_device),
    )


def stateful(device="cpu", **options):
    """A model with every kind of state: Adam's, a schedule, running statistics and dropout."""
    net = nj.Sequential(nj.Linear(8), nj.BatchNorm(), nj.ReLU(), nj.Dropout(0.25), nj.Linear(3))
    optimizer = nj.optim.Adam(nj.schedules.Cosine(0.01, 20))
    defaults = {"loss": "cross_entropy", "optimizer": optimizer, "metrics": ["accuracy"], "seed": 0}
    return nj.Model(net, (4,), device=device, **defaults | options)


def blobs(rows=60, seed=0):
    """Three classes that a linear net can tell apart."""
    random = np.random.default_rng(seed)
    labels = random.integers(3, size=rows)
    return (3 * np.eye(3, 4)[labels] + random.standard_normal((rows, 4))).astype(np.float32), labels


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def passing_through(width, loss, device="reference", **options):
    """A model whose output is its input, and whose bias has the output's gradient."""
    layers = options.pop("then", ())
    return nj.Model(nj.Sequential(nj.Bias(), *layers), (width,), loss=loss, device=device, **options)


def assert_same(actual, expected):
    """Dicts of arrays, bit for bit."""
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], err_msg=name, strict=True)


def assert_near(actual, expected, tolerance=1e-5):
    """Dicts of arrays, each relative to its own size."""
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_within(actual[name], expected[name], tolerance, name=name)
