"""What a test can plant in each worker of a rehearsal, by naming it in PLANTED_FAULTS.

The name of a sanitizer's tool is also a fault, which the stand-in for compute-sanitizer plants.
"""

import ctypes
import dataclasses
import os
import shutil
import subprocess
import sys

from benchmarks.card.tasks import sanitizer
from benchmarks.contenders import nnjit_fit
from nnjit import check, demo
from nnjit.backends.cuda import driver
from nnjit.backends.devices import open_device
from nnjit.backends.registry import CHAINS
from nnjit.errors import DeviceError
from nnjit.ops.dense import Linear
from nnjit.ops.softmax import Softmax
from nnjit.testing.table import ROWS
from tests import gpu_rig


def crash(*_):
    ctypes.string_at(1)


def hang(*_):
    """The test that reads the named pipe sees it open when the hang begins, and close when both processes are dead."""
    with open(os.environ["HANG_PIPE"], "w") as pipe:
        subprocess.run(["sleep", "1000"], stdout=pipe)


def poison_the_context(*_):
    """As on a card, and unlike on the rig, every later call to the driver fails too."""

    def fail(*_):
        raise DeviceError("cuStreamSynchronize failed with CUDA_ERROR_ILLEGAL_ADDRESS")

    driver.call = fail
    fail()


def bad_kernels():
    open_device("cuda")
    right = CHAINS[Softmax, "cuda"][-1]

    def wrong(program, call):
        right.lower(program, dataclasses.replace(call, op=dataclasses.replace(call.op, log=not call.op.log)))

    # Both lanes are poisoned at the start, so whichever takes a right kernel would fail it.
    lowerings = {"illegal_1": poison_the_context, "illegal_2": poison_the_context, "right_1": right.lower}
    lowerings |= {"wrong": wrong, "crashing": crash, "right_2": right.lower}
    CHAINS[Softmax, "cuda"] = [dataclasses.replace(right, name=name, lower=lower) for name, lower in lowerings.items()]
    check.ROWS = {Softmax: ROWS[Softmax]}


def crashing_demo():
    demo.train = crash


def hanging_demo():
    demo.train = hang


def hanging_shards():
    whole = sanitizer.pytest_command
    sanitizer.pytest_command = lambda _, *rest: whole(["tests/card/hanging_shard.py"], *rest)


def untrained_demo():
    demo.train = lambda *_: demo.Score(accuracy=0.1, samples_per_second=1)


def wrong_loss():
    right = nnjit_fit.Trainer.first_batch_loss
    nnjit_fit.Trainer.first_batch_loss = lambda self: right(self) + 0.01 * (self.model.placement["0"] == "cuda")


def rounding_matmul():
    right = nnjit_fit.matmul_chain

    def in_bf16(size, depth, settings):
        return right(size, depth, dataclasses.replace(settings, precision="bf16"))

    nnjit_fit.matmul_chain = in_bf16


def bare_t4():
    """A card without our tensor-core kernels, on a host with neither PyTorch nor NVIDIA's tools."""
    gpu_rig.settings.compute_capability = (7, 5)
    check.ROWS = {Linear: ROWS[Linear]}
    sys.modules["torch"] = None
    shutil.which = lambda name: None


def plant(names):
    for name in names:
        if not name.endswith("check"):
            globals()[name]()
