"""`make card` with the rig as the card: `python -m tests.card.rehearsal`, which takes the same options."""

import os
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.card.command import main
from benchmarks.card.pool import CHECKOUT
from benchmarks.card.sizes import Sizes
from benchmarks.workloads import WORKLOADS, Linear

STAND_INS = Path(__file__).with_name("stand_ins")


def shrunk(workload):
    """The same kinds of layers, but few enough weights and pixels for the emulator."""
    *hidden, last = workload.layers
    layers = [Linear(min(layer.features, 16)) if isinstance(layer, Linear) else layer for layer in hidden]
    features, *sides = workload.input_shape
    side = 16 if workload.name == "lenet" else 4
    shape = (min(features, 16), *[side] * len(sides))
    return replace(workload, input_shape=shape, layers=(*layers, last), batch_size=4, steps=2)


SIZES = Sizes(
    notice="This is a rehearsal on an emulated card. Its times mean nothing.",
    most_lanes=2,
    kernel_cases=1,
    demo_epochs=5,
    demo_rows=64,
    demo_accuracy=0.5,
    workloads=tuple(map(shrunk, WORKLOADS.values())),
    round_seconds=0.002,
    matmul_size=64,
    sanitized_tests=("tests/cuda/test_kernels_edges.py::test_argmax_gives_the_first_nan_or_maximum",),
)

if __name__ == "__main__":
    # Only the processes that the command starts see these, as only they touch the card.
    folders = STAND_INS, CHECKOUT, os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, folders)))
    os.environ["PATH"] = os.pathsep.join((str(STAND_INS), os.environ["PATH"]))
    os.environ["OMP_WAIT_POLICY"] = "passive"  # on a busy host, spinning threads slow PyTorch a hundredfold
    sys.exit(main(sizes=SIZES))
