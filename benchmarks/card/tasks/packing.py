"""The launches that pack a large product's operands, apart from the product."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nnjit.backends.device import Settings
from nnjit.backends.devices import open_device
from nnjit.backends.layouts import OUTPUTS_LAST, natural
from nnjit.backends.registry import Call, lower_part
from nnjit.ops.dense import Linear


def packing(size: int, precision: str) -> Callable[[int], None]:
    """A function that packs both operands of a square product so many times, and waits. A small one is not packed."""
    gpu: Any = open_device("cuda")
    x, weight, y = (gpu.empty((size, size), np.float32) for _ in range(3))
    whole, packs = (gpu.program(Settings(precision=precision)) for _ in range(2))
    lower_part(whole, Call(Linear(), [x, weight.T], [y], [natural(2), OUTPUTS_LAST, natural(2)]))
    for kernel, grid, block, args, _ in whole.launches:
        if kernel.__name__ == "pack":
            packs.launch(kernel, grid, block, *args)
    packs.finish()

    def run(times: int) -> None:
        packs.run(times)
        gpu.synchronize()

    return run
