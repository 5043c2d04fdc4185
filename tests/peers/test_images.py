"""The layers of image-to-image nets against PyTorch's, in float64: outputs, and the gradients of inputs and weights."""

import itertools

import numpy as np
import pytest

import nnjit as nj
from tests.checks import assert_close

torch = pytest.importorskip("torch")
nn = torch.nn

CHANNELS = 6
SEQUENCES, IMAGES = [(1,), (2,), (7,), (34,)], [(1, 1), (2, 7), (5, 3), (17, 10)]


def assert_like(layer, peer, sizes, device="cpu", channels=CHANNELS):
    """With each size fixed, and with one model for all. A size that PyTorch refuses must be refused."""
    random, peer, compared = np.random.default_rng(0), peer.double(), 0
    for tensor in peer.state_dict().values():
        tensor.copy_(torch.from_numpy(random.standard_normal(tensor.shape)))

    def built(size):
        model = nj.Model(layer, (channels, *size), dtype="float64", device=device)
        model.load_state_dict(peer.state_dict())
        return model

    free = built([None] * len(sizes[0]))
    for size in sizes:
        x = random.standard_normal((3, channels, *size))
        tensor = torch.tensor(x, requires_grad=True)
        try:
            y = peer(tensor)
        except RuntimeError:
            y = None
        if y is None or not y.numel() or y.isinf().any():  # a dilated window that misses the image gives -inf
            with pytest.raises(nj.ShapeError):
                free.predict(x)
            continue
        cotangent, weights = random.standard_normal(y.shape), dict(peer.named_parameters())
        dx, *dweights = torch.autograd.grad(y, [tensor, *weights.values()], torch.from_numpy(cotangent))
        for model in built(size), free:
            assert_close(model.predict(x), y.detach().numpy(), 1e-11)
            of_x, of_weights = model.backward(x, cotangent)
            assert_close(of_x, dx.numpy(), 1e-11, floor=1)
            assert of_weights.keys() == weights.keys()
            for name, expected in zip(weights, dweights, strict=True):
                assert_close(of_weights[name], expected.numpy(), 1e-11, floor=1)
        compared += 1
    assert compared


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (2, {"stride": 2}),
        (4, {"stride": 2, "padding": 1}),
        (3, {"stride": 2, "padding": 1, "output_padding": 1, "bias": False}),
        (3, {"padding": 2, "groups": 2}),
        (1, {"stride": 3, "output_padding": 2}),
        (3, {"stride": 2, "dilation": 2, "groups": 6}),
        (2, {"dilation": 3, "output_padding": 2}),
    ],
    ids=str,
)
def test_transposed_convolution(size, options):
    assert_like(nj.ConvTranspose1d(6, size, **options), nn.ConvTranspose1d(CHANNELS, 6, size, **options), SEQUENCES)
    assert_like(nj.ConvTranspose2d(6, size, **options), nn.ConvTranspose2d(CHANNELS, 6, size, **options), IMAGES)


def test_transposed_convolution_with_settings_for_each_axis():
    options = {"stride": (3, 1), "padding": (0, 1), "output_padding": (2, 1), "dilation": (1, 2), "groups": 2}
    assert_like(nj.ConvTranspose2d(4, (2, 3), **options), nn.ConvTranspose2d(CHANNELS, 4, (2, 3), **options), IMAGES)


def test_transposed_convolution_starts_from_pytorchs_range():
    ours = nj.Model(nj.ConvTranspose2d(200, 2, groups=2), (8, 2, 2), device="reference", seed=0).state_dict()
    torch.manual_seed(0)
    for name, theirs in nn.ConvTranspose2d(8, 200, 2, groups=2).state_dict().items():
        assert abs(ours[name]).max() == pytest.approx(theirs.abs().max().item(), rel=0.03)


@pytest.mark.parametrize("factor", [1, 2, 3, 0.5, 1.5, 1.7, 2.5, 1 / 3])
@pytest.mark.parametrize("corners", [None, False, True], ids=["nearest", "linear", "corners"])
def test_upsample(factor, corners):
    for linear, sizes in ("linear", SEQUENCES), ("bilinear", IMAGES):
        options = {"mode": "nearest" if corners is None else linear, "align_corners": corners}
        assert_like(nj.Upsample(factor, **options), nn.Upsample(scale_factor=factor, **options), sizes)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("factors", [(1.5, 2), (1.05, 2.1)], ids=str)
def test_upsample_with_a_factor_for_each_axis(mode, factors):
    """The second pair rounds to 1 and 2 at some sizes. For sequences, PyTorch's two passes then pick unlike cells."""
    assert_like(nj.Upsample(factors, mode=mode), nn.Upsample(scale_factor=factors, mode=mode), IMAGES)


@pytest.mark.parametrize("size", [1, 2, 7, (3, 5), (None, 2)], ids=str)
def test_adaptive_average_pool(size):
    assert_like(nj.AdaptiveAvgPool2d(size), nn.AdaptiveAvgPool2d(size), IMAGES)


@pytest.mark.parametrize(("size", "stride", "padding"), [(2, 2, 0), (3, 2, 1), (2, 3, 1), (1, 2, 0), (4, 3, 0)])
def test_pools_that_round_up_or_are_dilated(size, stride, padding):
    settings = {"stride": stride, "padding": padding}
    kinds = [("Avg", {"ceil_mode": True}), ("Max", {"ceil_mode": True}), ("Max", {"dilation": 2})]
    kinds += [("Max", {"dilation": 2, "ceil_mode": True})]
    for (kind, options), sizes in itertools.product(kinds, (SEQUENCES[1:], IMAGES[1:])):
        name = f"{kind}Pool{len(sizes[0])}d"
        assert_like(*(getattr(library, name)(size, **settings, **options) for library in (nj, nn)), sizes, "reference")


@pytest.mark.parametrize("groups", [1, 2, CHANNELS])
@pytest.mark.parametrize("sizes", [SEQUENCES, [*IMAGES, (70, 61)], [(2, 3, 2)]], ids=["1d", "2d", "3d"])
def test_group_norm(groups, sizes):
    assert_like(nj.GroupNorm(groups, eps=0.01), nn.GroupNorm(groups, CHANNELS, eps=0.01), sizes)


@pytest.mark.parametrize("count", [1, CHANNELS])
def test_prelu(count):
    for sizes in [()], IMAGES:
        assert_like(nj.PReLU(count), nn.PReLU(count), sizes, "reference")


@pytest.mark.parametrize("eps", [None, 0.1])
def test_rms_norm(eps):
    for features in 1, 13:
        assert_like(nj.RMSNorm(eps=eps), nn.RMSNorm(features, eps=eps), [()], "reference", features)


@pytest.mark.parametrize(
    ("layer", "peer"), [(nj.RMSNorm(), nn.RMSNorm(4)), (nj.GroupNorm(2), nn.GroupNorm(2, 4)), (nj.PReLU(), nn.PReLU())]
)
def test_defaults_on_an_input_small_enough_for_eps_to_matter(layer, peer):
    x = 1e-4 * np.random.default_rng(0).standard_normal((3, 4, 4), np.float32)
    assert_close(peer(torch.from_numpy(x)).detach().numpy(), nj.Model(layer, (4, 4), device="reference").predict(x))
