"""No CPU kernel reads or writes outside its buffers. Each test has a process of its own, since a fault kills it."""

import functools
import itertools

import numpy as np
import pytest

import nnjit as nj
from nnjit.backends.cpu.compile import njit
from nnjit.backends.devices import open_device
from nnjit.backends.registry import CHAINS
from nnjit.compiler.plan import Plan
from nnjit.ops.dense import Linear
from nnjit.testing import Case
from nnjit.testing.maker import samples
from nnjit.testing.table import ROWS
from tests.checks import check_op
from tests.cpu.test_bf16 import check_every_pass
from tests.cpu.test_convolutions import PASSES, batch, depthwise, few_squares, many_images, narrow, winograd
from tests.gpu_rig import run_python
from tests.nets import blobs, cnn, floats, stateful
from tests.robustness.guard_pages import SIDES

OTHER_PLACES = [("value", "before"), ("scratch", "after"), ("table", "after")]


def few_rows(make):
    rows, inputs, outputs = make.size(3), make.size(600), make.size(300)
    arrays = [make.floats(rows, inputs), make.floats(outputs, inputs), make.floats(outputs)]
    return Case(Linear(), arrays[: make.choice(2, 3)])


def check_every_kernel(dtype, count):
    used, make_plan = set(), Plan.__init__

    def recording(plan, graph, steps, *others):
        used.update(step.choice.kernel for step in steps.values())
        make_plan(plan, graph, steps, *others)

    Plan.__init__ = recording
    recipes = winograd, narrow, depthwise, batch, many_images, few_squares
    special = [functools.partial(recipe, op_type=op) for recipe in recipes for op in PASSES]
    for recipe in *ROWS.values(), *special, few_rows:
        for case, threads in zip(samples(recipe, dtype, count), itertools.cycle([1, 2, 3, 2])):
            print(case, threads, flush=True)  # the last line names the culprit
            check_op(case, "cpu", gradient=False, threads=threads)
    check_every_pass(count)
    assert not {kernel for (_, kind), chain in CHAINS.items() if kind == "cpu" for kernel in chain} - used


def train_whole_models():
    """These add epilogues, other layouts, the feed and the update."""
    assert np.isfinite(stateful().fit(*blobs(67), validation_split=0.1, verbose=False).steps).all()
    model, x = nj.Model(cnn(), (3, 9, 11), loss="cross_entropy", device="cpu"), floats(37, 3, 9, 11)
    assert np.isfinite(model.fit(x, np.arange(37) % 10, batch_size=17, verbose=False).steps).all()
    assert np.isfinite(model.predict(x[:1])).all()


def run_guarded(side, call, **environment):
    prelude = f"from {__name__} import *; from tests.robustness.guard_pages import install; install({side!r})\n"
    return run_python(prelude + call, rig=False, **environment)


@pytest.mark.parametrize("side", [pytest.param("before", marks=pytest.mark.full), "after"])
def test_kernels_stay_within_their_buffers(side):
    run_guarded(side, "check_every_kernel('float32', 12); train_whole_models()")


@pytest.mark.full
@pytest.mark.parametrize("side", SIDES)
def test_kernels_stay_within_their_buffers_at_more_sizes(side, dtype):
    run_guarded(side, f"check_every_kernel('{dtype}', 30)")


@njit
def peek(array, index, out):
    out[0] = array[index:][0] if index >= 0 else array[index - len(array)]  # -1 alone would wrap


def plant_overrun(buffer, side, overrun):
    """Have `Linear` also read the element at one end of a buffer or, with an overrun of 1, the one beyond."""
    open_device("cpu")
    record = Plan._record

    def record_and_peek(plan, nodes, program, specialize):
        nodes = list(nodes)
        record(plan, nodes, program, specialize)
        array = {
            "value": plan.call(nodes[-1]).output.reshape(-1),
            "scratch": program.scratch((7,), np.float32),
            "table": np.zeros(7, np.float32),
        }[buffer]
        if side == "after" or overrun:
            index = len(array) - 1 + overrun if side == "after" else -overrun
            program.launch(peek, array, index, np.zeros(1, np.float32))
        return program

    Plan._record = record_and_peek
    check_op(Case(Linear(), [floats(5, 3), floats(7, 3)]), "cpu", gradient=False)
    Plan._record = record


@pytest.mark.parametrize(
    ("buffer", "side"), [("value", "after"), *(pytest.param(*each, marks=pytest.mark.full) for each in OTHER_PLACES)]
)
def test_a_planted_overrun_of_one_element_is_caught(buffer, side):
    plant = f"plant_overrun({buffer!r}, {side!r}, {{}})"
    with pytest.raises(AssertionError, match=r"within bounds\n.*(Segmentation fault|Bus error)"):
        run_guarded(side, f"{plant.format(0)}; print('within bounds', flush=True); {plant.format(1)}")
