"""A sliding window, as the kernels of convolution and pooling take it."""

from typing import NamedTuple

from nnjit.backends.cuda.kernels.grid import split
from nnjit.backends.cuda.threads import device_function
from nnjit.ops.window import Window


class Slide(NamedTuple):
    """The window along one axis."""

    taps: int
    stride: int
    dilation: int
    before: int


def slides(window: Window) -> tuple[Slide, ...]:
    """The window along the height, and along the width."""
    return tuple(map(Slide, window.size, window.stride, window.dilation, window.before))


@device_function
def cell_under(slide: Slide, position: int, tap: int) -> int:
    """Where in the image a tap of the window at `position` falls. Outside it is padding."""
    return position * slide.stride + tap * slide.dilation - slide.before


@device_function
def position_over(slide: Slide, cell: int, tap: int) -> int:
    """The position of the window at which a tap falls on `cell`, or -1 if there is none."""
    distance = cell - cell_under(slide, 0, tap)
    position, missed_by = split(abs(distance), slide.stride)
    return position if distance >= 0 and missed_by == 0 else -1
