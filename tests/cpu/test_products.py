"""The matrix product over several blocks, and how work is shared among many threads."""

from unittest import mock

import numpy as np
import pytest

from benchmarks.contenders import Settings, nnjit_fit
from benchmarks.workloads import WORKLOADS
from nnjit.backends.cpu.runner import POOL
from nnjit.compiler.cost import flops
from nnjit.training.inspection.reports import usual_step
from tests.checks import check_op
from tests.cpu.test_bf16 import passes
from tests.nets import floats

THREADS = 16


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("sizes", [(7, 1030, 520), (50, 513, 257), (300, 260, 333), (530, 128, 1025)], ids=str)
def test_several_blocks_each_way(sizes, threads, dtype):
    rows, inputs, outputs = sizes
    shapes = (rows, inputs), (outputs, inputs), (rows, outputs)
    for case in passes(*(floats(*shape).astype(dtype) for shape in shapes)):
        check_op(case, "cpu", gradient=False, threads=threads)


@pytest.mark.parametrize("name", ["mlp", "cnn", "wide", "resnet"])
def test_each_large_kernel_has_work_for_many_threads(name):
    workload = WORKLOADS[name]
    runtime = nnjit_fit.initial_model(workload, Settings("cpu", THREADS))._runtime
    with mock.patch.object(POOL, "grow"):  # nothing is run
        plan = runtime.executor.plan(runtime.trace(*usual_step(runtime, {}), workload.batch_size))
        nodes = list(plan.pieces())
    shards = {node: program.table[:, 1].max() for node, program in zip(nodes, plan.programs[1:], strict=True)}
    is_large = [flops(node) > 4e7 or max(x.spec.nbytes for x in (*node.inputs, *node.outputs)) > 2e6 for node in nodes]
    counts = np.array([*shards.values()])[is_large]
    assert len(counts) >= 2
    assert counts.min() >= THREADS - 1, shards
