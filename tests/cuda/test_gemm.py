"""The tuned matrix kernels, beyond what test_kernels.py does for every kernel: each tiling, fusion, and limits."""

import itertools
import re
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import nnjit as nj
from nnjit.backends.cuda import open_device
from nnjit.backends.device import Settings
from nnjit.backends.registry import CHAINS, Call, choose
from nnjit.compiler.settings import PRECISIONS
from nnjit.graph import Node, Spec, placeholder
from nnjit.ops.activation import RELU
from nnjit.ops.conv import Conv2dWeightGradient, Convolution
from nnjit.ops.dense import Linear
from nnjit.ops.matrix_product import Matmul
from nnjit.ops.weight_and_bias import WeightAndBiasGradients
from nnjit.testing import Case, cases
from nnjit.testing.comparison import run
from nnjit.testing.table import ROWS
from tests import gpu_rig
from tests.checks import assert_close
from tests.cuda.cases import PACKED, conv_passes, floats, linear_passes, tiled, with_bias
from tests.cuda.gates import as_rounded, compile_gate, run_both_ways

pytest.importorskip("numba_cuda")
from nnjit.backends.cuda.kernels.gemm import launch, matrices, ops, tiling
from nnjit.backends.cuda.kernels.gemm.kernel import shared_bytes
from nnjit.backends.cuda.kernels.gemm.splits import nodes_in_tree

every_side = pytest.mark.parametrize("side", tiling.SIDES)
every_precision = pytest.mark.parametrize("precision", PRECISIONS)


def unfilled(*shape):
    """Stands in for an array where only its shape matters."""
    return np.broadcast_to(np.float32(0), shape)


def spying(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def assert_right(case, precision="full"):
    with compile_gate(precision=precision), spying(ops, "launch_product") as launched:
        actual, *dbias = run_both_ways(case, precision=precision)
    assert launched.called, "a portable kernel took the case"
    assert_close(actual, run(as_rounded(case, precision), "reference")[0])
    for total in dbias:  # which is never rounded
        assert_close(total, run(case, "reference")[1])


def choice_for(case, precision="full"):
    node = Node(case.op, [placeholder(Spec(array.shape, array.dtype)) for array in case.arrays])
    return choose(node, open_device(), Settings(precision=precision))


def is_tuned(case):
    return choice_for(case).kernel.name == "tiled_product"


# Results.


@every_precision
@every_side
@pytest.mark.parametrize(("splits", "crews"), [(1, 1), (3, 2)])
def test_several_tiles_with_ragged_edges(cuda, precision, side, splits, crews):
    in_quads = [
        *linear_passes(2 * side + 5, side + 20, side + 4),
        *conv_passes(3, 16, 24, (9, 8), (3, 2), padding=1, groups=2),
    ]
    in_singles = [
        *linear_passes(side + 1, side + 3, 2 * side - 1),
        *conv_passes(3, 3, 5, (11, 14), (4, 3), stride=(2, 1), padding="same", dilation=(1, 2)),
    ]
    with tiled(side, splits, crews), spying(matrices.Matrix, "access") as access:
        for case in *in_quads, *in_singles, *map(with_bias, in_quads[2::3] + in_singles[2::3]):
            assert_right(case, precision)
    ways = {matrices.Matrix.access(*call.args) for call in access.call_args_list}
    assert ways == set(itertools.product([False, True], repeat=2))


@every_precision
@every_side
@pytest.mark.parametrize("op_type", ops.LAYOUTS, ids=lambda op_type: op_type.__name__)
@pytest.mark.full
@settings(max_examples=15)
@given(data=st.data())
def test_any_tiling_suits_any_case(cuda, precision, side, op_type, data):
    with tiled(side, data.draw(st.sampled_from([1, 2, 11])), data.draw(st.sampled_from([1, 4]))):
        assert_right(data.draw(cases(ROWS[op_type], "float32").filter(is_tuned)), precision)


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_the_tolerance_tells_each_precision_from_the_others(cuda, precision):
    case = linear_passes(20, 70, 30)[0]
    [actual] = run(case, cuda, precision=precision)
    for other in set(PRECISIONS) - {precision}:
        with pytest.raises(AssertionError):
            assert_close(actual, *run(as_rounded(case, other), "reference"))


def test_full_precision_keeps_every_bit(cuda):
    x = floats(70, 50)
    np.testing.assert_array_equal(run(Case(Linear(), [x, np.eye(50, dtype=np.float32)]), cuda)[0], x)


def test_more_splits_than_steps(cuda):
    with tiled(32, 48, 2):
        passes = conv_passes(2, 4, 6, (5, 6), 3, padding=1)
        for case in *passes, with_bias(passes[2]):
            assert_right(case)


@pytest.mark.parametrize(("splits", "crews"), [(1, 8), (16, 1), (17, 4), (257, 1)])
def test_splits_add_up_through_every_level_and_again_in_the_next_run(cuda, splits, crews):
    weight = floats(5, 4200)
    with tiled(32, splits, crews):
        product = nj.function(lambda x: nj.ops.linear(x, weight), cuda)
        for x in floats(2, 33, 4200):
            assert_close(product(x), x.astype(np.float64) @ weight.T)


@pytest.mark.parametrize("precision", ["bf16", *(pytest.param(p, marks=pytest.mark.full) for p in ("full", "tf32"))])
def test_packed_operands(cuda, precision):
    """The depths give fewer stages than shared memory holds, and more, and an odd number of slices."""
    with tiled(PACKED):
        passes = conv_passes(2, 4, 6, (9, 8), 3, padding=1)
        for case in *linear_passes(133, 7, 261), *passes[::2], with_bias(passes[2]):
            assert_right(case, precision)


@pytest.mark.parametrize("precision", ["bf16", *(pytest.param(p, marks=pytest.mark.full) for p in ("full", "tf32"))])
def test_packed_operands_with_sections(cuda, precision):
    """A stack, and an input gradient whose sections have unlike depths, one of them none."""
    stack = Case(Matmul(), [floats(3, 130, 40), floats(3, 40, 9)])
    with tiled(PACKED):
        for case in stack, conv_passes(2, 4, 20, (7, 5), (3, 1), stride=2)[1]:
            assert_right(case, precision)


def test_float64_in_several_tiles_and_parts(cuda):
    def doubles(*shape):
        return np.random.default_rng(shape).standard_normal(shape)

    passes = *linear_passes(150, 300, 70, doubles), *conv_passes(3, 6, 10, (9, 8), 3, padding=1, groups=2, make=doubles)
    stack, no_rows = Case(Matmul(), [doubles(3, 70, 130), doubles(3, 130, 9)]), linear_passes(0, 5, 3, doubles)[2]
    for case in *passes, stack, no_rows:
        kernel, passed_over = choice_for(case, "tf32")
        assert kernel.name == "tiled_float64_product"
        assert ["takes float32, not float64" in objection for objection in passed_over] == [True, True]
        assert_close(*run_both_ways(case), *run(case, "reference"))


def test_a_stack_whose_factors_broadcast_and_are_transposed(cuda):
    a, b = floats(2, 1, 20, 37), floats(3, 34, 20)
    with spying(ops, "launch_product") as launched:
        actual = nj.function(lambda a, b: a.swapaxes(2, 3) @ b.swapaxes(1, 2), cuda)(a, b)
    assert launched.call_count == 1
    assert_close(actual, a.swapaxes(2, 3).astype(np.float64) @ b.swapaxes(1, 2))


@pytest.mark.parametrize(
    "passes",
    [
        conv_passes(1, 1, 2, (1, 70_000), (1, 3), stride=(1, 50), padding=(0, 1)),
        conv_passes(1, 2, 1, (5_000, 1), (3, 1), stride=(7, 1), padding=(2, 0)),
        conv_passes(2, 4, 4, (2, 3), 3, padding=(40, 60), dilation=(39, 60)),
        conv_passes(2, 4, 3, (3, 4), 1, padding=(2, 19)),
        conv_passes(2, 3, 4, (13, 12), 2, stride=(5, 4)),
        conv_passes(3, 2, 5, (7, 9), (7, 9)),
    ],
    ids=[
        "wide",
        "tall",
        "taps far outside",
        "padding wider than image",
        "pixels that no tap reaches",
        "window as large as image",
    ],
)
def test_extreme_geometry(cuda, passes):
    for case in passes:
        assert_right(case)


@pytest.mark.parametrize("misaligned", range(3))
def test_arrays_off_a_16_byte_boundary(cuda, misaligned):
    gpu, case = open_device(), linear_passes(12, 20, 8)[2]
    shapes = [(12, 8), (12, 20), (20, 8)]
    cotangent, x, stored = (
        gpu.view(gpu.allocate(1024), 4 * (position == misaligned), shape, np.float32)
        for position, shape in enumerate(shapes)
    )
    gpu.write(cotangent, case.arrays[0])
    gpu.write(x, case.arrays[1])
    program = gpu.program(Settings())
    ops.tiled_product(program, Call(case.op, [cotangent, x], [stored.T], [(0, 1), (0, 1), (1, 0)]))
    program.finish()
    program.run()
    assert_close(gpu.read(stored.T), *run(case, "reference"))


# Fusion.


def two_dense_layers(x, first, bias, second):
    return nj.ops.linear(nj.ops.relu(nj.ops.linear(x, first, bias)), second)


def two_convolutions(x, first, bias, second):
    return nj.ops.conv2d(nj.ops.relu(nj.ops.conv2d(x, first, bias, padding=1, groups=2)), second, stride=2, groups=2)


@pytest.mark.parametrize(
    ("net", "shapes"),
    [
        (two_dense_layers, [(70, 40), (44, 40), (44,), (9, 44)]),
        (two_dense_layers, [(33, 7), (35, 7), (35,), (50, 35)]),
        (two_convolutions, [(2, 6, 7, 8), (10, 3, 3, 3), (10,), (4, 5, 3, 2)]),
    ],
)
@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize("with_nan", [False, True])
def test_bias_relu_and_its_gradient_are_fused(cuda, net, shapes, splits, with_nan):
    arrays = [floats(*shape) for shape in shapes]
    arrays[1][0] = arrays[2][0] = 0  # a unit that sits exactly on the kink
    if with_nan:
        arrays[0].flat[5] = np.nan

    def results(device):
        output, pullback = nj.vjp(net, *arrays, device=device)
        return output, *pullback(floats(*output.shape))

    with tiled(32, splits), spying(ops, "launch_product") as launched:
        actual = results(cuda)
    for got, expected in zip(actual, results("reference"), strict=True):
        assert_close(got, expected)
    epilogues = [call.args[5] for call in launched.call_args_list]
    assert {epilogue.formula for epilogue in epilogues if epilogue} == {RELU, RELU.pullback(0).pruned()[0]}


@pytest.mark.parametrize(("side", "launches"), [(32, 1), (128, 2)])
def test_a_long_formula_is_fused_only_into_a_small_tile(cuda, side, launches):
    def gated(x, weight, bias, gate):
        return np.tanh(nj.ops.linear(x, weight, bias) * 0.5 + 1) * gate * gate + 0.25

    arrays = *linear_passes(5, 6, 7)[0].arrays, floats(5, 7)
    with tiled(side), compile_gate(), spying(launch.CudaProgram, "_add") as launched:
        actual = nj.function(gated, cuda)(*arrays)
    names = [call.args[1].kernel.__name__ for call in launched.call_args_list]
    assert names[names.index("matrix_product") :] == ["matrix_product", "map_elements"][:launches]
    assert_close(actual, nj.function(gated, "reference")(*arrays))


# What is built, and what is launched.


def kernels_for(case, precision="full"):
    with gpu_rig.recording() as records:
        run(case, "cuda", precision=precision)
    return [record for record in records if ".gemm." in record.kernel.py_func.__module__]


def machine_code_cases():
    for side, precision in itertools.product([*tiling.SIDES, PACKED], PRECISIONS):
        for capability in (9, 0), (7, 5), (8, 0), (8, 6), (10, 0), (12, 0):
            if capability >= (8, 0) or (precision == "full" and side != PACKED):
                is_quick = capability == (9, 0) and (side != PACKED or precision == "bf16")
                name = "sm_{}{}-{}-{}".format(*capability, side, precision)
                yield pytest.param(side, precision, capability, id=name, marks=() if is_quick else pytest.mark.full)


@pytest.mark.parametrize(("side", "precision", "capability"), list(machine_code_cases()))
def test_machine_code(rig, precision, side, capability):
    from tests.gpu_rig.compile_gate import disassemble

    with tiled(side):
        *_, product = kernels_for(linear_passes(1, 1, 1)[0], precision)
    report, sass = rig.check_compiles(product, capability), disassemble(product, capability)
    assert report.stack_bytes == 0, "the sums must stay in registers"
    opcodes = set(re.findall(r"\*/\s+(?:@\S+ )?([A-Z][\w.]*)", sass))
    families = {opcode.partition(".")[0] for opcode in opcodes}
    loads = {"LDGSTS"} if side == PACKED else {"LDG", "STS"}
    assert {opcode.partition(".")[0] for opcode in opcodes if ".128" in opcode} >= {*loads, "LDS", "STG"}
    assert ("FFMA" in families, "HMMA" in families) == (precision == "full", precision != "full")
    atomics = {opcode for opcode in opcodes if opcode.startswith(("ATOM", "RED"))}
    assert all(".INC" in opcode for opcode in atomics), "only a count of blocks may be atomic"


def test_small_nets_need_one_product_kernel(rig):
    layers = linear_passes(32, 4, 32) + linear_passes(64, 256, 10) + conv_passes(32, 1, 8, (8, 8), 3, padding=1)
    records = {(record.kernel, record.signature) for case in layers for record in kernels_for(case)}
    assert [kernel.__name__ for kernel, _ in records] == ["matrix_product"]


@pytest.mark.parametrize(("batch", "is_split"), [(1, False), (200, True)])
def test_a_weight_gradient_is_one_launch(cuda, batch, is_split):
    with spying(launch.CudaProgram, "launch") as launched:
        run(conv_passes(batch, 6, 12, (8, 8), 3, groups=3)[2], cuda)
    [grid] = [call.args[2] for call in launched.call_args_list if ".gemm." in call.args[1].py_func.__module__]
    assert (grid[1] > 1) == is_split


def tiling_for(rows, columns, depth, precision, capability=(9, 0), shared=227 << 10, stack=1):
    def matrix(outer):
        outer_axis, depth_axis = (matrices.Axis(*[np.arange(n)] * 3, np.full(stack, n)) for n in (outer, depth))
        return matrices.Matrix(None, outer_axis, depth_axis, 0)

    card = SimpleNamespace(multiprocessors=132, compute_capability=capability, shared_bytes=shared)
    return tiling.choose_tiling(matrices.Product(matrix(rows), matrix(columns), None, 1), precision, card)


@every_precision
def test_the_tiling_follows_the_shape(precision):
    assert tiling_for(4096, 4096, 4096, precision) is None, "a large product is packed"
    assert tiling_for(2048, 2048, 2048, precision, stack=4) is None, "and so is a stack of them"
    assert tiling_for(64, 64, 32, precision, stack=64) is not None
    assert tiling_for(4096, 4096, 4096, precision, capability=(7, 5)) == (128, 1, 1)
    assert tiling_for(100_000, 64, 576, precision) == (64, 1, 1)
    assert tiling_for(32, 16, 16, precision) == (32, 1, 1)
    side, splits, _ = tiling_for(9, 32, 50_000, precision)
    assert side == 32
    assert splits >= 96, "a thin product must still reach most multiprocessors"


@every_precision
@given(rows=st.integers(1, 9000), columns=st.integers(1, 9000), depth=st.integers(0, 200_000))
@example(rows=3_900_000, columns=256, depth=17)
def test_a_tiling_takes_bounded_memory(precision, rows, columns, depth):
    if not (choice := tiling_for(rows, columns, depth, precision, shared=64 << 10)):
        assert (rows + columns) * -(-depth // 16) * 16 <= tiling.MOST_PACKED_FLOATS
        return
    assert nodes_in_tree(choice.splits) * rows * columns <= tiling.MOST_PART_FLOATS
    assert shared_bytes(choice.side, precision, choice.crews) <= 64 << 10


# What is left to the next kernel in the chain.


def test_the_order_of_each_chain(cuda):
    open_device()
    for op_type in ops.LAYOUTS:
        first, second, *between, last = (kernel.name for kernel in CHAINS[op_type, "cuda"])
        depthwise = ["depthwise_conv2d" + "_weight_gradient" * (op_type is Conv2dWeightGradient)]
        float64 = ["tiled_float64_product"] * (op_type is not WeightAndBiasGradients)
        assert between == float64 + depthwise * issubclass(op_type, Convolution)
        assert (first, second, last.partition("_")[0]) == ("tensor_core_product", "tiled_product", "portable")


def test_a_card_without_tensor_cores_computes_in_full_and_says_why(rig):
    with rig.configured(compute_capability=(7, 5)):
        kernel, passed_over = choice_for(linear_passes(2, 3, 4)[0], "bf16")
    assert kernel.name == "tiled_product"
    assert passed_over == ["tensor_core_product: bf16 needs compute capability 8.0, not 7.5"]


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (linear_passes(2**16, 1, 2**15, unfilled)[0], "past its 32-bit indices"),
        (conv_passes(1, 1, 1, (9_000, 9_000), 1, make=unfilled)[0], "padded images of up to"),
        (conv_passes(1, 2**17, 2**16, (1, 1), 1, groups=2**16, make=unfilled)[2], "up to 65,535 groups"),
        (conv_passes(1, 4, 64, (1, 2_000), (1, 512), make=unfilled)[1], "tables of 16,777,216 entries"),
        (Case(Matmul(), [unfilled(2**15, 128, 1), unfilled(2**15, 1, 1)]), "tables of 8,388,608 entries"),
    ],
    ids=["elements", "pixels", "groups", "taps", "matrices"],
)
def test_what_no_tuned_kernel_takes(cuda, case, reason):
    kernel, passed_over = choice_for(case, "tf32")
    assert not kernel.tuned
    assert [reason in objection for objection in passed_over[:2]] == [True, True]
    assert "takes float64, not float32" in passed_over[2]


def test_several_filters_for_each_channel_are_tiled_only_when_they_must_round(cuda):
    for case in conv_passes(2, 8, 16, (5, 6), 3, groups=8):
        assert "groups of one channel" in choice_for(case).passed_over[1]
        assert_right(case, "bf16")
