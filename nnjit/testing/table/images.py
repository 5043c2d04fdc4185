"""Cases for convolutions and pools."""

from typing import Any

from nnjit.ops import (
    conv,
    pool,
)
from nnjit.ops.window import Window
from nnjit.testing.maker import Case, Maker
from nnjit.testing.table.rows import for_sums_of, row


def drawn_window(make: Maker, pooling: bool = False) -> Window:
    size, stride = (make.size(4), make.size(5)), (make.size(3), make.size(3))
    dilation = (1, 1) if pooling else (make.size(2), make.size(3))
    borders = [make.size(taps // 2 if pooling else 3, least=0) for taps in size]
    padding = make.choice("same", "valid", tuple(borders))
    least = [1 if padding == "same" else (taps - 1) * gap + 1 for taps, gap in zip(size, dilation, strict=True)]
    height, width = (n + make.size(12, least=0) for n in least)
    return Window.over((height, width), size, stride, padding, dilation)


def _convolution(make: Maker) -> tuple[Any, ...]:
    """The settings, input, weight and output of a convolution."""
    window, groups, batch = drawn_window(make), make.choice(1, 1, 2, 3), make.size(5)
    channels, filters = make.size(36 // groups), groups * make.size(80 // groups)
    match make.choice("any", "any", "any", "any", "depthwise", "3x3"):  # the last two have kernels of their own
        case "depthwise":
            groups = filters = make.size(7, least=2)  # as many as the tiled CUDA kernel takes
            channels = 1
        case "3x3" if not make.few:
            window = Window.over((make.size(14, least=10), make.size(14, least=10)), 3, 1, make.size(2, least=0), 1)
            groups, batch, channels, filters = 1, 3, make.size(36, least=12), make.size(40, least=12)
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
    return Case(conv.Conv2dInputGradient(*settings), [y, weight])


@row(conv.Conv2dWeightGradient)
def _(make: Maker) -> Case:
    settings, x, _, y = _convolution(make)
    return Case(conv.Conv2dWeightGradient(*settings), [y, x])


@row(pool.MaxPool2d)
def _(make: Maker) -> Case:
    window = drawn_window(make, pooling=True)
    return Case(pool.MaxPool2d(window), [make.floats(make.size(4), make.size(40), *window.image)])


@row(pool.MaxPool2dGradient)
def _(make: Maker) -> Case:
    window, leading = drawn_window(make, pooling=True), (make.size(4), make.size(40))
    with_ties = make.floats(*leading, *window.image).round()
    return Case(pool.MaxPool2dGradient(window), [make.floats(*leading, *window.output), with_ties])


@row(pool.AvgPool2d)
def _(make: Maker) -> Case:
    window = drawn_window(make, pooling=True)
    return Case(pool.AvgPool2d(window), [make.floats(make.size(4), make.size(40), *window.image)])


@row(pool.AvgPool2dGradient)
def _(make: Maker) -> Case:
    window = drawn_window(make, pooling=True)
    return Case(pool.AvgPool2dGradient(window), [make.floats(make.size(4), make.size(40), *window.output)])
