"""What the table's cases do not reach: long, empty and extreme inputs, and the promises about launches."""

import gc
import re
import weakref

import numpy as np
import pytest

import nnjit as nj
from nnjit.backends.cuda import open_device
from nnjit.backends.device import Settings
from nnjit.backends.registry import CHAINS, Call, choose
from nnjit.graph import Node, Spec, constant, placeholder
from nnjit.ops.attention import Attention, AttentionGradient
from nnjit.ops.conv import Conv2d, Conv2dInputGradient, Conv2dWeightGradient
from nnjit.ops.dense import LinearWeightGradient
from nnjit.ops.elementwise import Map, Update
from nnjit.ops.group_norm import GroupNorm
from nnjit.ops.index import TakeGradient
from nnjit.ops.norm import BatchNormWeightGradients, Moments, Spread
from nnjit.ops.plumbing import Relayout
from nnjit.ops.pool import MaxPool2d, MaxPool2dGradient
from nnjit.ops.recurrent import Recurrent
from nnjit.ops.reduce import Broadcast, Reduce, SquaredNorm
from nnjit.ops.softmax import Softmax
from nnjit.ops.softmax_cross_entropy import SoftmaxCrossEntropy
from nnjit.ops.weight_and_bias import WeightAndBiasGradients
from nnjit.ops.window import Window
from nnjit.scalar import Formula
from nnjit.testing import Case
from nnjit.testing.comparison import run
from tests import gpu_rig
from tests.checks import assert_close, check_op
from tests.cuda.cases import conv_passes, momentum_case
from tests.cuda.gates import assert_passes_gates, every_kernel
from tests.cuda.launches import launches_of

FLOAT32 = np.dtype(np.float32)


def floats(*shape):
    return np.asarray(np.random.default_rng(shape).standard_normal(shape), np.float32)


@every_kernel(Reduce)
@pytest.mark.parametrize("kind", ["sum", "mean", "argmax"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((50_000, 32), 0), ((9_000, 10), 0), ((3, 700, 45), 1), ((3, 20_000), 1), ((300_001,), 0)]
)
def test_long_reductions(cuda, entry, kind, shape, axis):
    """The terms are of one sign, which is where a running sum loses most."""
    x = floats(*shape) + 5
    assert_passes_gates(entry, Case(Reduce(kind, (axis,)), [x.round() if kind == "argmax" else x]))


def test_a_sum_in_parts_is_right_again_in_the_next_run(cuda):
    total = nj.function(lambda x: x.sum(1), cuda)
    for x in floats(2, 3, 900, 45) + 5:
        assert_close(total(x), x.sum(1, np.float64))


@every_kernel(Spread, BatchNormWeightGradients)
@pytest.mark.parametrize("shape", [(30_000, 3), (2_000, 37)])
def test_batch_norm_over_many_rows(cuda, entry, shape):
    x = floats(*shape) + 100
    center, ones = x.mean(0), np.ones(shape[1], np.float32)
    gradients = Case(BatchNormWeightGradients(1e-5), [x - 99, x, center, 0 * ones, ones])
    assert_passes_gates(entry, Case(Spread(), [x, center]) if entry.op_type is Spread else gradients)


@pytest.mark.parametrize("rows", [70, 9_000])
def test_moments_keep_a_variance_that_is_tiny_beside_the_mean_or_an_outlier(cuda, rows):
    x = floats(rows, 3) * np.float32([0.01, 1, 1]) + np.float32([10_000, 0, 0])
    x[0, 1], x[:, 2] = 1e6, np.sort(x[:, 2]) + 1000  # and the parts of the last channel have means of their own
    center, offset, variance = run(Case(Moments(), [x]), cuda)
    np.testing.assert_allclose(variance, x.var(0, np.float64), rtol=4e-6)
    assert np.all(abs(center + offset.astype(np.float64) - x.mean(0, np.float64)) < 1e-6 * x.std(0, np.float64))


@every_kernel(SquaredNorm)
@pytest.mark.parametrize(("fault", "expected"), [(1e30, 25), (np.inf, np.nan), (np.nan, np.nan)])
def test_an_array_that_is_only_checked_adds_nothing_unless_it_is_not_finite(cuda, entry, fault, expected):
    case = Case(SquaredNorm(checked=2), [np.float32([3, 4]), floats(300), np.float32([1, fault])])
    with entry.alone():
        results = [run(case, cuda), run(case, "cpu"), run(case, "cpu", specialize=True)]
    np.testing.assert_array_equal(results, [[expected]] * 3)


@every_kernel(Conv2d, Conv2dInputGradient, Conv2dWeightGradient)
@pytest.mark.parametrize(
    "passes",
    [
        conv_passes(2, 12, 12, (9, 11), 3, padding=1, groups=12),
        conv_passes(2, 8, 8, (10, 13), (2, 5), stride=(3, 2), padding="same", dilation=(2, 1), groups=8),
        conv_passes(40, 132, 132, (8, 6), 3, stride=(1, 2), padding=1, groups=132),
    ],
    ids=["usual", "strided", "summed in parts"],
)
def test_depthwise_convolution_by_vectors_of_channels(cuda, entry, passes):
    [case] = [case for case in passes if isinstance(case.op, entry.op_type)]
    assert bool(entry.precisions_for(case)) == ("product" not in entry.kernel.name)
    if entry.precisions_for(case):
        assert_passes_gates(entry, case)


@every_kernel(TakeGradient)
@pytest.mark.parametrize("count", [4096, 4097, pytest.param(65_537, marks=pytest.mark.full)])
def test_lookups_sum_in_order_whether_or_not_runs_are_merged(cuda, entry, count):
    indices, terms = np.random.default_rng(0).integers(-9, 9, count), floats(count, 2)
    expected = np.zeros((9, 2), np.float32)
    np.add.at(expected, indices, terms)
    with entry.alone():
        np.testing.assert_array_equal(run(Case(TakeGradient(0, True, 9), [terms, indices]), cuda)[0], expected)


@every_kernel(SoftmaxCrossEntropy)
def test_cross_entropy_of_long_and_extreme_rows(cuda, entry):
    logits = floats(5, 20_000)
    logits[1], logits[1, 7] = -17, 0
    logits[2, ::2], logits[3, 19_999], logits[4, 3] = -np.inf, np.nan, 1000
    assert_passes_gates(entry, Case(SoftmaxCrossEntropy(), [logits, np.array([19_999, 7, 1, 20_000, 3])]))


@every_kernel(SoftmaxCrossEntropy)
def test_a_loss_near_zero_keeps_its_digits(cuda, entry):
    with entry.alone():
        losses, _ = run(Case(SoftmaxCrossEntropy(), [np.float32([[20, 0], [3, 3]]), np.array([0, 1])]), cuda)
    np.testing.assert_allclose(losses, [np.exp(-20), np.log(2)], rtol=1e-6)


@every_kernel(Attention, AttentionGradient)
@pytest.mark.parametrize("width", [pytest.param(128, marks=pytest.mark.full), 8])
def test_attention_skips_only_tiles_that_nothing_sees(cuda, entry, width):
    """The last query sees up to the last key read, so a short key length leaves the first queries with none."""
    operands = [floats(3, 2, 70, width), floats(3, 1, 100, width), floats(3, 1, 100, width - 1), np.array([100, 33, 0])]
    cotangent = [floats(3, 2, 70, width - 1)] * (entry.op_type is AttentionGradient)
    assert_passes_gates(entry, Case(entry.op_type(width**-0.5, True, has_key_length=True), cotangent + operands))


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case(Attention(1.0, False), [floats(1, 1, 3, 129)] * 3), "heads of up to 128"),
        (Case(GroupNorm(1, 1e-5), [floats(1, 1, 2**18 + 1), floats(1), floats(1)]), "groups of up to 262,144"),
        (
            Case(
                Recurrent("tanh"),
                [floats(*s) for s in [(1, 2, 1), (1025, 1), (1025, 1025), (1025,), (1025,), (1, 1025)]],
            ),
            "too large",
        ),
        (
            Case(
                Recurrent("tanh"), [floats(*s) for s in [(513, 2, 1), (512, 1), (512, 512), (512,), (512,), (1, 512)]]
            ),
            "each of 513 sequences",
        ),
    ],
    ids=["attention", "group norm", "recurrent weight", "recurrent batch"],
)
def test_past_its_limit_a_twin_leaves_the_op_to_its_decomposition(cuda, case, reason):
    node = Node(case.op, [placeholder(Spec(array.shape, array.dtype)) for array in case.arrays])
    kernel, [objection] = choose(node, open_device(), Settings())
    assert kernel is None
    assert reason in objection


@pytest.mark.parametrize(
    "head",
    [
        lambda x: nj.ops.max_pool2d(x, 1),
        lambda x: nj.ops.batch_norm(x, floats(6), floats(6) ** 2),
        lambda x: GroupNorm(2, 1e-5)(x, constant(floats(6)), constant(floats(6))),
    ],
    ids=["pool", "batch norm", "group norm"],
)
def test_a_formula_and_its_operand_are_fused_into_the_kernel_before_them(rig, head):
    def residual(x, other):
        return nj.ops.relu(head(x) + other)

    arrays = floats(2, 6, 3, 5), floats(2, 2, 6, 3, 5)[1]
    with rig.counting() as counts:
        actual = nj.function(residual, "cuda")(*arrays)
    assert_close(actual, nj.function(residual, "reference")(*arrays))
    assert counts["kernels"] == 3  # with the two copies to channels-last


@every_kernel(Reduce)
def test_argmax_gives_the_first_nan_or_maximum(cuda, entry):
    x = np.full((4, 700), -np.inf, np.float32)
    x[1, [300, 45, 699]] = 2
    x[2, [5, 650, 333]] = np.inf, np.nan, np.nan
    x[3, 699] = np.nan
    with entry.alone():
        assert run(Case(Reduce("argmax", (1,)), [x]), cuda)[0].tolist() == [0, 45, 333, 699]


@every_kernel(Softmax)
@pytest.mark.parametrize("log", [False, True])
def test_softmax_of_long_and_extreme_rows(cuda, entry, log):
    x = floats(5, 20_000)
    x[1], x[1, 7] = -17, 0  # each small term is below the rounding of the large one
    x[2, ::2], x[3, 19_999], x[4] = -np.inf, np.nan, -np.inf
    assert_passes_gates(entry, Case(Softmax(1, log), [x]))
    assert_passes_gates(entry, Case(Softmax(0, log), [np.float32([1000, 0, -1000])]))


@every_kernel(MaxPool2d, MaxPool2dGradient)
@pytest.mark.parametrize("fill", [-3, -np.inf])
def test_padding_never_wins_a_pool(cuda, entry, fill):
    window, x = Window.over((4, 5), 3, 1, 1, 1), np.full((1, 2, 4, 5), fill, np.float32)
    arrays = [x] if entry.op_type is MaxPool2d else [floats(*x.shape), x]
    assert_passes_gates(entry, Case(entry.op_type(window), arrays))


@every_kernel(Update, SquaredNorm)
def test_many_arrays_of_unlike_sizes(cuda, entry):
    shapes = [(0, 3), (), (600_001,), (257,), (0,)]
    norm = Case(SquaredNorm(), [floats(*shape) for shape in shapes])
    assert_passes_gates(entry, momentum_case(*shapes) if entry.op_type is Update else norm)


@every_kernel(Relayout)
@pytest.mark.parametrize("dtype", ["float32", "int64", "bool"])
def test_relayout_of_images_in_every_dtype(cuda, entry, dtype):
    images = (floats(2, 35, 6, 11) * 100).clip(0).astype(dtype)
    assert_passes_gates(entry, Case(Relayout((0, 2, 3, 1)), [images]))


SUMS_OF_NOTHING = {
    Reduce: Case(Reduce("sum", (1,)), [floats(3, 0, 2)]),
    SquaredNorm: Case(SquaredNorm(), [floats(0), floats(2, 0)]),
    LinearWeightGradient: Case(LinearWeightGradient(), [floats(0, 3), floats(0, 5)]),
    WeightAndBiasGradients: Case(WeightAndBiasGradients(LinearWeightGradient()), [floats(0, 3), floats(0, 5)]),
    Conv2dWeightGradient: Case(
        Conv2dWeightGradient(Window.over((4, 4), 3, 1, 0, 1), 1), [floats(0, 5, 2, 2), floats(0, 3, 4, 4)]
    ),
}


@every_kernel(*SUMS_OF_NOTHING)
def test_a_sum_of_nothing_is_zero(cuda, entry):
    case = SUMS_OF_NOTHING[entry.op_type]
    if not entry.precisions_for(case):
        pytest.skip(f"{entry.kernel.name} leaves empty inputs to the next in its chain")
    assert_passes_gates(entry, case)


def test_a_depthwise_weight_gradient_of_no_images_is_zero(cuda):
    [dweight] = run(conv_passes(0, 8, 8, (4, 4), 3, groups=8)[2], cuda)
    np.testing.assert_array_equal(dweight, np.zeros((8, 1, 3, 3), np.float32), strict=True)


def test_a_grid_smaller_than_the_array_covers_it(rig, monkeypatch):
    monkeypatch.setattr(open_device(), "multiprocessors", 1)
    check_op(Case(Broadcast((3, 70, 99)), [floats(70, 1)]), "cuda", gradient=False)


@pytest.mark.parametrize(
    ("case", "launches"),
    [
        (momentum_case(*[(n, 30) for n in range(1, 40)]), 1),
        (Case(SquaredNorm(), [floats(n, 30) for n in range(1, 40)]), 1),
        (Case(Reduce("sum", (0,)), [floats(128, 256)]), 1),
        (Case(Reduce("sum", (0,)), [floats(50_000, 32)]), 1),
        (Case(TakeGradient(0, False, 50), [floats(4096, 3), np.arange(4096) % 50]), 2),
        (Case(TakeGradient(0, False, 50), [floats(20_000, 3), np.arange(20_000) % 50]), 3),
    ],
    ids=["update", "squared norm", "short columns", "long columns", "embedding", "long embedding"],
)
def test_number_of_launches(rig, case, launches):
    with rig.counting() as counts:
        run(case, "cuda")
    assert counts["kernels"] == launches


@pytest.mark.parametrize(
    ("workload", "launches"),
    {
        "tiny": 13,
        "mlp": 13,
        "lenet": 26,
        "cnn": 23,
        "wide": 13,
        "resnet": 76,
        "lstm": 25,
        "gpt": 97,
        "unet": 69,
    }.items(),
)
def test_a_training_step_is_one_graph_of_so_many_launches(rig, workload, launches):
    assert launches_of(workload) == [launches]


def test_a_long_chain_is_merged_in_pieces(cuda):
    """As one kernel, its constants would be more arguments than a card takes."""

    def iterate(x):
        for i in range(1100):
            x = x * 0.5 + (i + 2)
        return x

    assert_close(nj.function(iterate, cuda)(floats(3)), iterate(floats(3).astype(np.float64)))


def test_a_product_is_not_fused_with_a_sum(rig, dtype):
    """A card would round one square and not the other, and take the root of a negative number."""
    from tests.gpu_rig.compile_gate import disassemble

    with rig.recording() as records:
        nj.function(lambda a, b: a * a - b * b, "cuda")(*floats(2, 5).astype(dtype))
    [merged] = records
    assert set(re.findall(r"\b[FD](MUL|ADD|FMA)\b", disassemble(merged, (9, 0)))) == {"MUL", "ADD"}


def test_a_program_keeps_alive_what_its_table_points_to(cuda):
    gpu = open_device()
    program, x = gpu.program(Settings()), gpu.empty((5,), FLOAT32)
    tuned = CHAINS[SquaredNorm, "cuda"][0]
    tuned.lower(program, Call(SquaredNorm(), [x], [gpu.empty((), FLOAT32)], [(0,), ()]))
    memory = weakref.ref(x.owner)
    del x
    gc.collect()
    assert memory() is not None


def test_new_shapes_and_constants_compile_nothing(rig):
    pairs = [((), ()), ((1, 5), (5,)), ((7, 5), (7, 5)), ((2, 3, 4, 5, 6), (3, 1, 5, 1)), ((4, 1), (1, 3))]
    with rig.recording() as records:
        for slope, (left, right) in enumerate(pairs, start=2):
            formula = Formula.trace(lambda a, b, slope=slope: a * slope + b, 2, f"slope {slope}")
            check_op(Case(Map(formula, FLOAT32), [floats(*left), floats(*right)]), "cuda", gradient=False)
    assert len(records) == 1


def test_portable_kernels_run_in_the_simulator():
    pytest.importorskip("numba_cuda")
    code = "from tests.cuda.simulated import main; main()"
    assert gpu_rig.run_python(code, rig=False, NUMBA_ENABLE_CUDASIM=1).split() == ["passed"]
