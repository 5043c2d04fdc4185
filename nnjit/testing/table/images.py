"""Cases for convolutions, pools and resizing."""

from typing import Any, get_args

from nnjit.ops import conv, pool, resize
from nnjit.ops.window import Window
from nnjit.testing.maker import Case, Maker
from nnjit.testing.table.rows import for_sums_of, row


def drawn_window(make: Maker) -> Window:
    size, stride = (make.size(4), make.size(5)), (make.size(3), make.size(3))
    dilation = make.size(2), make.size(3)
    borders = make.size(3, least=0), make.size(3, least=0)
    padding = make.choice("same", "valid", borders)
    least = [1 if padding == "same" else (taps - 1) * gap + 1 for taps, gap in zip(size, dilation, strict=True)]
    height, width = (n + make.size(12, least=0) for n in least)
    return Window.over((height, width), size, stride, padding, dilation)


def _pooling_window(make: Maker, dilated: bool = False) -> Window:
    size, stride = (make.size(4), make.size(5)), (make.size(3), make.size(3))
    dilation = make.choice((1, 1), (make.size(2), make.size(3))) if dilated else (1, 1)
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(size, dilation, strict=True)]
    padding = make.choice("same", "valid", tuple(make.size(span // 2, least=0) for span in spans))
    height, width = (n + make.size(12, least=0) for n in (dilation if padding == "same" else spans))
    window = Window.over((height, width), size, stride, padding, dilation)
    return make.choice(window, window.rounded_up())


def _convolution(make: Maker) -> tuple[Any, ...]:
    """The settings, input, weight and output of a convolution."""
    window, groups, batch = drawn_window(make), make.choice(1, 1, 2, 3), make.size(5)
    channels, filters = make.size(36 // groups), groups * make.size(80 // groups)
    match make.choice("any", "any", "any", "depthwise", "depthwise", "3x3", "batch"):  # these have kernels of their own
        case "depthwise":
            groups = filters = make.choice(make.size(7, least=2), 8)
            channels = 1
        case "3x3" if not make.few:
            window = Window.over((make.size(14, least=10), make.size(14, least=10)), 3, 1, make.size(2, least=0), 1)
            groups, batch, channels, filters = 1, 3, make.size(36, least=12), make.size(40, least=12)
        case "batch" if not make.few:
            window = Window.over((make.size(6, least=3), make.size(6, least=3)), 3, 1, make.size(2, least=0), 1)
            groups, batch, channels, filters = 1, make.size(20, least=16), make.size(4), make.size(7)
    x, weight = (make.floats(batch, groups * channels, *window.image), make.floats(filters, channels, *window.size))
    return (window, groups), x, weight, make.floats(batch, filters, *window.output)


@row(conv.Conv2d)
def _(make: Maker) -> Case:
    settings, x, weight, _ = _convolution(make)
    return Case(
        conv.Conv2d(*settings), [x, for_sums_of(weight[0].size, weight), make.floats(len(weight))][: make.choice(2, 3)]
    )


@row(conv.Conv2dInputGradient)
def _(make: Maker) -> Case:
    settings, _, weight, y = _convolution(make)
    bias = make.floats(weight.shape[1] * settings[1])
    return Case(conv.Conv2dInputGradient(*settings), [y, weight, bias][: make.choice(2, 3)])


@row(conv.Conv2dWeightGradient)
def _(make: Maker) -> Case:
    settings, x, _, y = _convolution(make)
    return Case(conv.Conv2dWeightGradient(*settings), [y, x])


@row(pool.MaxPool2d)
def _(make: Maker) -> Case:
    window = _pooling_window(make, dilated=True)
    return Case(pool.MaxPool2d(window), [make.floats(make.size(4), make.size(40), *window.image)])


@row(pool.MaxPool2dGradient)
def _(make: Maker) -> Case:
    window, leading = _pooling_window(make, dilated=True), (make.size(4), make.size(40))
    with_ties = make.floats(*leading, *window.image).round()
    return Case(pool.MaxPool2dGradient(window), [make.floats(*leading, *window.output), with_ties])


@row(pool.AvgPool2d)
def _(make: Maker) -> Case:
    window = _pooling_window(make)
    return Case(pool.AvgPool2d(window), [make.floats(make.size(4), make.size(40), *window.image)])


@row(pool.AvgPool2dGradient)
def _(make: Maker) -> Case:
    window = _pooling_window(make)
    return Case(pool.AvgPool2dGradient(window), [make.floats(make.size(4), make.size(40), *window.output)])


def _resizing(make: Maker) -> tuple[Any, ...]:
    """The settings of a resize, and the shape of its batch and channels."""
    image, mode = (make.size(12), make.size(12)), make.choice(*get_args(resize.Mode))
    scale = tuple(make.choice(2.0, 1.0, 3.0, 0.5, 1.7) for _ in image)
    size = tuple(max(1, int(length * factor)) for length, factor in zip(image, scale, strict=True))
    return (image, size, mode, scale), (make.size(4), make.size(40))


@row(resize.Resize)
def _(make: Maker) -> Case:
    settings, leading = _resizing(make)
    return Case(resize.Resize(*settings), [make.floats(*leading, *settings[0])])


@row(resize.ResizeGradient)
def _(make: Maker) -> Case:
    settings, leading = _resizing(make)
    return Case(resize.ResizeGradient(*settings), [make.floats(*leading, *settings[1])])
