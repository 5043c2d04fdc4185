"""An op that has only a decomposition runs on every device and has gradients, and `explain` says how."""

from dataclasses import dataclass

import numpy as np
import pytest

import nnjit as nj
from nnjit.backends.device import Settings
from nnjit.backends.registry import CHAINS
from nnjit.compiler import new_engine
from nnjit.kernels import Op, kernel
from nnjit.ops.layer_norm import LayerNorm, LayerNormInputGradient
from nnjit.testing import Case
from nnjit.testing.comparison import traced
from nnjit.transforms.decompose import decomposition
from tests.checks import assert_close, check_layer, check_op, gradcheck
from tests.extending.test_testing import Triple, triple
from tests.nets import floats


class LikeItsInput(Op):
    def infer(self, x, *others):
        return x


@dataclass(frozen=True)
class Gated(LikeItsInput):
    def reference(self, x, gate):
        return x * np.tanh(gate)

    def decompose(self, x, gate):
        return x * np.tanh(gate)


@dataclass(frozen=True)
class RunningSum(LikeItsInput):
    """Its decomposition holds a loop."""

    def reference(self, x):
        return x.cumsum(axis=1)

    def decompose(self, x):
        return nj.scan(lambda total, column: (total + column,) * 2, nj.ops.zeros_like(x[:, 0]), x.T)[1].T


@dataclass(frozen=True)
class Halves(Op):
    """It has several outputs, one of integers, and its decomposition holds decomposed ops."""

    def infer(self, x):
        return x, x, nj.Spec(x.shape[:1], np.int64)

    def reference(self, x):
        return x * np.tanh(x), x.cumsum(axis=1), x.argmax(1)

    def decompose(self, x):
        return Gated()(x, x), RunningSum()(x), x.argmax(1)


@dataclass(frozen=True)
class Given(LikeItsInput):
    """The first input, according to its reference."""

    decomposed: object

    def reference(self, x, *others):
        return x

    def decompose(self, *inputs):
        return self.decomposed(*inputs)


@pytest.mark.parametrize(("op", "count"), [(Gated(), 2), (RunningSum(), 1), (Halves(), 1)])
def test_it_gives_both_devices_and_the_gradient(device, op, count):
    check_op(Case(op, list(floats(count, 3, 4))), device)


def test_it_gives_the_second_derivative():
    gradcheck(nj.grad(lambda x: sum((y * y).sum() for y in Halves()(x)[:2])), floats(3, 4))


def test_one_value_for_two_inputs_gets_the_gradient_of_both():
    gradcheck(lambda x: Gated()(x, x), floats(3, 4))


def looping(gated, running_sum):
    def step(state, row):
        state = nj.cond(row.sum() > 0, lambda: gated(state, row), lambda: running_sum(state))
        return np.tanh(gated(row, state)), state

    return nj.grad(lambda state, rows: np.tanh(nj.scan(step, state, rows)[1]).sum(), argnums=(0, 1))


def test_inside_loops_and_branches(device):
    arrays = floats(3, 4), np.abs(floats(4, 3, 4)) * np.float32([1, -1, -1, 1])[:, None, None]
    actual = nj.function(looping(Gated(), RunningSum()), device)(*arrays)
    expected = nj.function(looping(Gated().decompose, RunningSum().decompose), "reference")(*arrays)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs)


def test_a_decomposition_that_gives_its_input_survives_a_swap_of_a_loops_state(device):
    same = Given(lambda x: x)
    swap = nj.function(lambda a, b: nj.scan(lambda s, _: ((same(s[1]), same(s[0])), None), (a, b), length=3)[0], device)
    a, b = floats(2, 5)
    np.testing.assert_array_equal(swap(a, b), [b, a])


class Gate(nj.Module):
    def __init__(self, op):
        self.op = op

    def forward(self, x):
        return RunningSum()(self.op(x, self.parameter("gate", x.shape[1:], 0.5)))


def test_as_a_layer(device):
    check_layer(Gate(Gated()), (4,), device)


def test_a_weight_that_the_decomposition_does_not_read():
    model, x = nj.Model(Gate(Given(lambda x, gate: x)), (4,), device="cpu"), floats(3, 4)
    assert_close(model.predict(x), x.cumsum(axis=1))
    assert model.state_dict()["gate"].tolist() == [0.5] * 4


def test_a_predictor_runs_it_row_by_row():
    model, x = nj.Model(Gate(Gated()), (4,), device="cpu"), floats(30, 4)
    model.predictor().predict_batch(x, outputs := np.empty_like(x))
    assert_close(outputs, (x * np.tanh(0.5)).cumsum(axis=1))


def test_explain_says_so():
    report = nj.Model(nj.Sequential(Gate(Gated())), (4,), device="cpu").explain()
    assert "gated in layer '0' runs as its decomposition on cpu: no cpu kernel is registered for Gated." in report


@dataclass(frozen=True)
class Thrice(LikeItsInput):
    def reference(self, x):
        return 3 * x

    def decompose(self, x):
        return x + x + x


@kernel(Thrice, "cpu", declines=lambda op, specs, *_: "it takes short vectors" if specs[0].size > 9 else None)
def short_thrice(program, call):
    program.launch(triple, call.inputs[0], call.output, 0)


def test_a_kernel_runs_unless_it_declines():
    run, short, long = nj.function(Thrice(), "cpu"), floats(9), floats(10)
    assert "short_thrice" in run.explain(short)
    assert "decomposition" not in run.explain(short)
    assert "runs as its decomposition on cpu: short_thrice: it takes short vectors." in run.explain(long)
    for x in short, long:
        check_op(Case(Thrice(), [x]), "cpu")


def test_a_device_is_refused_if_it_cannot_run_a_part(cuda):
    op, x = Given(lambda x: Triple()(x) / 3), floats(5)
    with pytest.raises(nj.DeviceError, match="in its decomposition, no cuda kernel is registered for Triple"):
        nj.function(op, cuda)(x)
    assert "given is on the CPU" in nj.function(op).explain(x)
    assert_close(nj.function(op)(x), x)


@pytest.mark.usefixtures("true_estimates")
def test_auto_counts_the_work_of_the_decomposition(cuda):
    placer, op = new_engine("auto", Settings()).placer, Given(lambda x: x @ x @ x)
    graph = traced(op, [floats(1024, 1024)])
    assert placer.estimate(graph).layers[""] == pytest.approx(
        placer.estimate(decomposition(graph.nodes[-1])).layers[""]
    )
    assert placer.choose(graph)("") == cuda
    assert placer.choose(traced(op, [floats(4, 4)]))("") == "cpu"


def test_a_wrong_decomposition_is_caught():
    with pytest.raises(AssertionError, match="The decomposition of"):
        check_op(Case(Given(lambda x: 1.001 * x), [floats(5)]), devices=[])


@pytest.mark.parametrize(
    ("decomposed", "message"),
    [
        (lambda x: x.sum(), r"gives \[float32\[\]\], but its `infer` gives \[float32\[5\]\]"),
        (lambda x: None, "gives .'NoneType'."),
        (lambda x: (nj.lift(print, out=(), pure=False)(x), x)[1], "has a side effect"),
        (lambda x: ENDLESS(x), "calls the same op again"),
    ],
)
def test_a_decomposition_that_cannot_stand_in_is_refused(decomposed, message):
    with pytest.raises(nj.TraceError, match=message):
        nj.function(Given(decomposed), "cpu")(floats(5))


ENDLESS = Given(lambda x: ENDLESS(x))


def test_a_decomposition_may_use_only_its_inputs():
    with pytest.raises(nj.TraceError, match="pass it to the op as an input"):
        nj.grad(lambda x, y: Given(lambda x: x + y)(x).sum())(floats(5), floats(5))


def test_layer_norm_needs_no_kernel_and_no_rule_to_be_accurate(device, monkeypatch):
    """The rows' values differ only in their last digits."""
    x, cotangent = np.float32(10000 + np.array([[0, 0.1, 0.2, 0.3], [0, 0.001, 0.001, 0.003]])), floats(2, 4)
    expected, expected_pullback = nj.vjp(nj.ops.layer_norm, x, device="reference")
    expected_gradient = expected_pullback(cotangent)[0]
    nj.function(np.negative, device).explain(x)  # so that the device's kernels are registered before they go
    monkeypatch.delattr(LayerNorm, "gradient")
    for op_type in LayerNorm, LayerNormInputGradient:
        monkeypatch.setitem(CHAINS, (op_type, device), [])
    assert "layer norm runs as its decomposition" in nj.function(nj.ops.layer_norm, device).explain(x)
    actual, pullback = nj.vjp(nj.ops.layer_norm, x, device=device)
    assert_close(actual, expected)
    assert_close(pullback(cotangent)[0], expected_gradient)
