"""The layers of image-to-image nets are exported with dynamic sizes."""

import pytest

import nnjit as nj
from tests.integrations.onnx_files import Exported, assert_all_close
from tests.nets import floats
from tests.nn.test_images import SIZES, every_image_layer

LAYERS = [
    *every_image_layer()[:-1],
    every_image_layer(),
    nj.Upsample(3),
    nj.Upsample(2.1),
    nj.Upsample(2, mode="bilinear", align_corners=True),
    nj.AdaptiveAvgPool2d((None, 2)),
]


def assert_serves_every_size(layer, sizes):
    model = nj.Model(layer, (4, *[None] * len(sizes[0])), device="reference", seed=0)
    exported = Exported(model.export_onnx)
    for rows, size in enumerate(sizes, 1):
        x = floats(rows, 4, *size)
        assert_all_close(exported(x), [model.predict(x)])


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: repr(layer)[:60])
def test_images(layer):
    assert_serves_every_size(layer, SIZES)


@pytest.mark.parametrize(
    "layer",
    [
        nj.ConvTranspose1d(2, 4, stride=2, padding=1, groups=2),
        nj.Upsample(2, mode="linear"),
        nj.Upsample(1.7),
        nj.MaxPool1d(2, stride=3, dilation=2, ceil_mode=True),
        nj.AvgPool1d(3, padding=1, ceil_mode=True),
        nj.GroupNorm(2),
    ],
    ids=repr,
)
def test_sequences(layer):
    assert_serves_every_size(layer, [(1,), (2,), (34,)])
