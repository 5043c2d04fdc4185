"""The layers of image-to-image nets: free sizes, files, both devices and mistakes."""

import pickle
import re

import numpy as np
import pytest

import nnjit as nj
from nnjit import DataError, ShapeError, TraceError, ops
from tests.checks import assert_close
from tests.nets import floats

SIZES = (4, 4), (5, 9), (12, 7)


def every_image_layer():
    return nj.Sequential(
        nj.ConvTranspose2d(4, 3, stride=2, padding=1, output_padding=1),
        nj.GroupNorm(2),
        nj.PReLU(4),
        nj.MaxPool2d(2, padding=1, dilation=2, ceil_mode=True),
        nj.Upsample(1.7),
        nj.ConvTranspose2d(2, 2, dilation=2, output_padding=1),
        nj.AvgPool2d(3, stride=2, ceil_mode=True),
        nj.Upsample((2, 0.75), mode="bilinear"),
        nj.Upsample(1.5, mode="bilinear", align_corners=True),
        nj.AdaptiveAvgPool2d((3, 5)),
        nj.RMSNorm(),
    )


def test_one_saved_model_takes_every_size(tmp_path):
    free = nj.Model(every_image_layer(), (3, None, None), device="reference", seed=0)
    free.save(tmp_path / "model.safetensors")
    for model in nj.load(tmp_path / "model.safetensors", device="reference"), pickle.loads(pickle.dumps(free)):
        for size in SIZES:
            fixed, x = nj.Model(every_image_layer(), (3, *size), device="reference", seed=0), floats(2, 3, *size)
            assert_close(model.predict(x), fixed.predict(x))


@pytest.mark.full
def test_a_device_trains_as_the_reference_does_on_batches_of_differing_sizes(device):
    batches = [(floats(2, 3, *size), floats(2, 2, 3, 5)) for size in SIZES]
    options = {"loss": "mse", "optimizer": "sgd", "dtype": "float64", "seed": 0}
    models = [nj.Model(every_image_layer(), (3, None, None), device=name, **options) for name in (device, "reference")]
    ours, theirs = ([model.train_step(*batch) for batch in batches] for model in models)
    assert ours == pytest.approx(theirs, rel=1e-12)


def test_a_predictor_gives_what_predict_does():
    net = nj.Sequential(nj.ConvTranspose2d(4, 2, stride=2), nj.GroupNorm(2), nj.Upsample(2))
    model, x = nj.Model(net, (3, 2, 3), device="cpu", seed=0), floats(5, 3, 2, 3)
    out = np.empty((5, 4, 8, 12), np.float32)
    model.predictor().predict_batch(x, out)
    assert_close(out, model.predict(x))


def test_group_norm_keeps_its_digits_far_from_zero():
    x = 10_000 + floats(2, 4, 90, 100) / 8
    ours, exact = (nj.Model(nj.GroupNorm(2), x.shape[1:], device=name) for name in ("cpu", "reference"))
    assert_close(ours.predict(x), exact.predict(x))
    cotangent = floats(*x.shape)[::-1]
    assert_close(ours.backward(x, cotangent)[0], exact.backward(x, cotangent)[0])


def test_a_pool_that_was_pickled_without_the_newer_options_has_their_defaults():
    old = nj.MaxPool2d(2)
    del old.dilation, old.ceil_mode
    model, x = nj.Model(pickle.loads(pickle.dumps(old)), (1, 5, 5), device="reference"), floats(1, 1, 5, 5)
    assert_close(model.predict(x), x[..., :4, :4].reshape(1, 1, 2, 2, 2, 2).max((3, 5)))


def on(shape, layer):
    return nj.Model(layer, shape, device="reference")


MISTAKES = [
    (lambda: nj.ConvTranspose2d(8, 4, 2, stride=2), TraceError, "write `ConvTranspose2d(4, 2, stride=2)`"),
    (lambda: nj.ConvTranspose2d(4, 3, padding="same"), ShapeError, "`padding` must be an integer"),
    (lambda: nj.ConvTranspose1d(4, 3, stride=2, output_padding=2), ShapeError, "less than the stride (2) or the"),
    (lambda: on((3, 5), nj.ConvTranspose1d(4, 3, groups=2)), ShapeError, "groups=2 must divide the 3 channels"),
    (lambda: on((3, 1, 9), nj.ConvTranspose2d(4, 2, padding=1)), ShapeError, "(1, 9) would become (0, 8)"),
    (
        lambda: ops.conv_transpose2d(floats(1, 3, 2, 2), floats(5, 3, 2, 2)),
        ShapeError,
        "a weight (3, out / groups, height, width), but got (5, 3, 2, 2)",
    ),
    (lambda: ops.conv_transpose1d(floats(1, 3, 2), floats(3, 5, 2), floats(3)), ShapeError, "a bias of shape (5,)"),
    (lambda: nj.GroupNorm(4, 16), TraceError, "write `GroupNorm(4)`"),
    (lambda: nj.GroupNorm(4, num_channels=16, eps=0.1), TraceError, "write `GroupNorm(4, eps=0.1)`"),
    (lambda: on((6, 2), nj.GroupNorm(4)), ShapeError, "num_groups=4 must divide the 6 channels"),
    (lambda: on((None, 2), nj.GroupNorm(1)), ShapeError, "the shape of 'weight' would depend on n1"),
    (lambda: nj.RMSNorm(64), TraceError, "write `RMSNorm()`"),
    (lambda: on((4, 2), nj.PReLU(2)), ShapeError, "(batch, 2, ...) for 2 slopes, but got (batch, 4, 2)"),
    (lambda: nj.PReLU(0.25), ShapeError, "`num_parameters` must be an integer of at least 1, but got 0.25"),
    (lambda: nj.Upsample(0), DataError, "`scale_factor` must be a finite number from"),
    (lambda: nj.Upsample(2, mode="bicubic"), DataError, "The choices are 'nearest', 'linear', 'bilinear'"),
    (lambda: nj.Upsample(2, align_corners=True), DataError, "but the mode is 'nearest'"),
    (lambda: on((1, 4), nj.Upsample((2, 2))), ShapeError, "one for each of 1 axes, but got (2, 2)"),
    (lambda: on((1, 4, 4), nj.Upsample(2, mode="linear")), ShapeError, "(batch, channels, length) for mode 'linear'"),
    (lambda: on((1, 1, 4), nj.Upsample(0.5)), ShapeError, "which becomes (batch, 1, 0, 2)"),
    (lambda: nj.AdaptiveAvgPool2d((1, 2, 3)), ShapeError, "an integer or a pair (height, width), but got (1, 2, 3)"),
    (lambda: nj.AdaptiveAvgPool2d(0), ShapeError, "`output_size` must be an integer of at least 1, but got 0"),
    (lambda: nj.AvgPool2d(2, ceil_mode="yes"), DataError, "`ceil_mode` must be True or False"),
    (lambda: on((1, 1), nj.MaxPool1d(2, padding=1, dilation=2)), ShapeError, "a dilation of 2 could step over all"),
]


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES, ids=[message for *_, message in MISTAKES])
def test_message(mistake, error, message):
    with pytest.raises(error, match=re.escape(message)):
        mistake()
