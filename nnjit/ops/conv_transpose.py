"""Transposed convolution: the gradient of a convolution's input, used as a layer."""

from nnjit.errors import ShapeError
from nnjit.graph import Size, Value
from nnjit.graph.conditions import at_least
from nnjit.ops.conv import Conv2dInputGradient
from nnjit.ops.creation import zeros_like
from nnjit.ops.dispatch import array_function
from nnjit.ops.reduce import broadcast_to
from nnjit.ops.slices import Slice, concatenate
from nnjit.ops.window import Pair, PairLike, Window, along_row, as_images, as_sequences, image_size, pair
from nnjit.support.options import whole_length


def check_output_padding(output_padding: tuple[int, ...], stride: tuple[int, ...], dilation: tuple[int, ...]) -> None:
    for extra, step, gap in zip(output_padding, stride, dilation, strict=True):
        if extra >= max(step, gap):
            raise ShapeError(
                f"`output_padding` must be less than the stride ({step}) or the dilation ({gap}), but got {extra}."
            )


def _check_weight(name: str, x: Value, weight: Value, groups: int, taps: str) -> None:
    is_fixed = all(not isinstance(length, Size) and length for length in weight.shape)
    if weight.ndim != x.ndim or not is_fixed or weight.shape[0] != x.shape[1]:
        raise ShapeError(
            f"{name} expected for {x.shape} a weight ({x.shape[1]}, out / groups, {taps}), but got {weight.shape}."
        )
    if x.shape[1] % whole_length("groups", groups):
        raise ShapeError(f"groups={groups} must divide the {x.shape[1]} channels of the input {x.shape}.")


def _with_zeros_after(x: Value, counts: Pair) -> Value:
    for axis, count in enumerate(counts, start=2):
        if count:
            shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
            x = concatenate([x, broadcast_to(zeros_like(Slice(axis, 0, 1, 1)(x)), shape)], axis)
    return x


@array_function("x", "weight", "bias")
def conv_transpose2d(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    stride: PairLike = 1,
    padding: PairLike = 0,
    output_padding: PairLike = 0,
    dilation: PairLike = 1,
    groups: int = 1,
) -> Value:
    """The transpose of `conv2d`, for images (batch, in, height, width) and a weight (in, out / groups, height, width).

    A length n becomes (n - 1) * stride + dilation * (size - 1) + 1 - 2 * padding + output_padding.
    """
    lengths = image_size(x.spec)
    _check_weight("conv_transpose2d", x, weight, groups, "height, width")
    stride, dilation = pair("stride", stride), pair("dilation", dilation)
    padding, extra = pair("padding", padding, least=0), pair("output_padding", output_padding, least=0)
    check_output_padding(extra, stride, dilation)
    height, width = (
        (length - 1) * step + (taps - 1) * gap + 1 - 2 * border + more
        for length, taps, step, gap, border, more in zip(
            lengths, weight.shape[2:], stride, dilation, padding, extra, strict=True
        )
    )
    if not (at_least(height, 1) and at_least(width, 1)):
        raise ShapeError(f"`padding` crops away the whole output: {lengths} would become {height, width}.")
    # A convolution would fit one more window into each whole stride of output padding. Those windows add nothing.
    x = _with_zeros_after(x, (extra[0] // stride[0], extra[1] // stride[1]))
    op = Conv2dInputGradient(Window.over((height, width), weight.shape[2:], stride, padding, dilation), int(groups))
    return op(x, weight) if bias is None else op(x, weight, bias)


@array_function("x", "weight", "bias")
def conv_transpose1d(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    stride: int = 1,
    padding: int = 0,
    output_padding: int = 0,
    dilation: int = 1,
    groups: int = 1,
) -> Value:
    """`conv_transpose2d` for sequences (batch, in, length) and a weight (in, out / groups, size)."""
    images = as_images(x)
    _check_weight("conv_transpose1d", x, weight, groups, "size")
    settings = along_row(stride=stride, padding=padding, output_padding=output_padding, dilation=dilation)
    return as_sequences(conv_transpose2d(images, as_images(weight), bias, groups=groups, **settings))
