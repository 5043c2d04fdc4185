"""No tuned kernel spills, has bank conflicts in a loop, or scatters its loads. The measures are tested too."""

import numpy as np
import pytest

from nnjit.backends.cuda import open_device
from nnjit.backends.device import Settings
from tests.cuda.evidence import SUBJECTS, evidence_for, occupancy

cuda = pytest.importorskip("nnjit.backends.cuda.toolkit").cuda

EVERYDAY = "product, 32, full", "depthwise convolution", "batch norm", "layer norm", "transpose"
LEAST_ARITHMETIC = {
    "product, 128, full": 0.7,
    "product, packed, full": 0.9,
    "product, packed, bf16": 0.45,
    "attention": 0.7,
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in EVERYDAY else pytest.mark.full) for name in SUBJECTS]
)
def test_a_tuned_kernel(rig, name):
    found = evidence_for(SUBJECTS[name])
    assert found.local_bytes == 0
    assert found.arithmetic >= LEAST_ARITHMETIC.get(name, 0)
    assert found.excess("load") < 1.1
    conflicted = {line.partition(":")[0] for line, costs in found.lines.items() if costs["conflicts"]}
    assert conflicted <= {"packing.py"}  # which has no loop: it reads each word once, in the order of the copy


def test_every_registered_family_of_tuned_kernels_has_evidence(rig):
    from nnjit.backends.registry import CHAINS, choose
    from nnjit.graph import Node, Spec, placeholder

    def chosen(subject, case):
        node = Node(case.op, [placeholder(Spec(array.shape, array.dtype)) for array in case.arrays])
        return choose(node, open_device(), Settings(precision=subject.precision)).kernel.name

    covered = {chosen(subject, case) for subject in SUBJECTS.values() for case in subject.cases()}
    tuned = {kernel.name for (_, kind), chain in CHAINS.items() for kernel in chain if kind == "cuda" and kernel.tuned}
    assert tuned - covered == set()


@cuda.jit
def strided(source, stride, target):
    tile = cuda.shared.array(2048, np.float32)
    tile[cuda.threadIdx.x * stride] = source[cuda.threadIdx.x * stride]
    cuda.syncthreads()
    target[cuda.threadIdx.x] = tile[0]


@pytest.mark.parametrize(
    ("stride", "conflicts", "sectors"), [(0, 0, 1), (1, 0, 4), (2, 1, 8), (32, 31, 32), (33, 0, 32)]
)
def test_conflicts_and_sectors_are_those_of_the_programming_guide(rig, stride, conflicts, sectors):
    gpu = open_device()
    with rig.tracing("strided") as lines:
        program = gpu.program(Settings())
        program.launch(strided, 1, 32, gpu.empty((2048,), np.float32), stride, gpu.empty((32,), np.float32))
        program.finish()
        program.run()
    scattered, broadcast = (lines[line] for line in sorted(lines))
    assert (scattered["conflicts"], scattered["load sectors"], scattered["load requests"]) == (conflicts, sectors, 1)
    assert (broadcast["conflicts"], broadcast["shared requests"], broadcast["store sectors"]) == (0, 1, 4)


@pytest.mark.parametrize(
    ("threads", "registers", "shared", "expected"),
    [(256, 32, 0, 1), (256, 33, 0, 0.75), (256, 128, 0, 0.25), (32, 16, 0, 0.5), (256, 32, 100 << 10, 0.25)],
)
def test_occupancy(threads, registers, shared, expected):
    assert occupancy(threads, registers, shared) == expected
