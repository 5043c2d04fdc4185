"""The intrinsics of `ptx.py` and CUDA's own: run on a card, or else emulated and built for a real architecture."""

import math

import numpy as np
import pytest
from numba import float32, int32, uint32

from nnjit.backends.cuda import ptx
from nnjit.backends.cuda.toolkit import cuda
from tests import gpu_rig
from tests.checks import assert_close
from tests.gpu_rig import compile_gate
from tests.gpu_rig.rounding import bf16, tf32

ALL_LANES = 0xFFFFFFFF
AMPERE = (8, 0)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


@cuda.jit
def shuffles(x, out):
    lane = cuda.threadIdx.x
    out[0, lane] = cuda.shfl_sync(ALL_LANES, x[lane], 5)
    out[1, lane] = cuda.shfl_up_sync(ALL_LANES, x[lane], 3)
    out[2, lane] = cuda.shfl_down_sync(ALL_LANES, x[lane], 3)
    out[3, lane] = cuda.shfl_xor_sync(ALL_LANES, x[lane], 9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_shuffles(run, dtype):
    x, lane = (normal(32, dtype=float) * 1e8).astype(dtype), np.arange(32)
    sources = [lane * 0 + 5, np.where(lane < 3, lane, lane - 3), np.where(lane > 28, lane, lane + 3), lane ^ 9]
    np.testing.assert_array_equal(run(shuffles, 1, 32, x, np.zeros((4, 32), dtype)), x[np.array(sources)])


def test_votes_and_integer_intrinsics(run):
    @cuda.jit
    def kernel(out):
        i = cuda.threadIdx.x
        out[i, 0] = uint32(cuda.ballot_sync(ALL_LANES, i % 3 == 0))
        out[i, 1] = cuda.all_sync(ALL_LANES, i < 40)
        out[i, 2] = cuda.any_sync(ALL_LANES, i == 40)
        out[i, 3] = cuda.syncthreads_count(int32(i % 3 == 0))
        out[i, 4] = 2 * cuda.syncthreads_and(int32(i < 64)) + cuda.syncthreads_and(int32(i < 63))
        out[i, 5] = 2 * cuda.syncthreads_or(int32(i == 63)) + cuda.syncthreads_or(int32(i == 64))
        out[i, 6] = cuda.popc(uint32(i)) + 100 * cuda.clz(uint32(i)) + 10000 * cuda.ffs(uint32(i))
        out[i, 7] = cuda.brev(uint32(i))
        out[i, 8] = cuda.libdevice.umulhi(int32(i << 20), int32(1 << 20))

    def row(i):
        ballot = sum(1 << lane for lane in range(32) if (i // 32 * 32 + lane) % 3 == 0)
        bits = i.bit_count() + 100 * (32 - i.bit_length()) + 10000 * (i & -i).bit_length()
        return [ballot, i < 32, i >= 32, 22, 2, 2, bits, int(f"{i:032b}"[::-1], 2), i << 8]

    np.testing.assert_array_equal(run(kernel, 1, 64, np.zeros((64, 9), np.int64)), [row(i) for i in range(64)])


def maths(x, y):
    first = math.exp(x), math.log(y), math.log1p(y), math.expm1(x), math.tanh(x), math.erf(x), math.erfc(x)
    return first, (y**x, math.sqrt(y), math.sin(x), math.cos(x), math.fabs(x), math.atan2(x, y), math.log2(y))


compiled_maths = cuda.jit(device=True)(maths)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_maths(run, dtype):
    @cuda.jit
    def kernel(xs, ys, out):
        i = cuda.threadIdx.x
        x, y = xs[i], ys[i]
        first, second = compiled_maths(x, y)
        for column in range(7):
            out[i, column], out[i, 7 + column] = first[column], second[column]
        out[i, 14], out[i, 15], out[i, 16] = math.floor(x), cuda.fma(x, y, x), max(x, y)
        out[i, 17] = math.isfinite(x) and not (math.isnan(x) or math.isinf(x))

    xs = normal(20, dtype=dtype)
    ys = np.exp(xs[::-1])
    pairs = zip(xs.tolist(), ys.tolist(), strict=True)
    expected = [(*np.ravel(maths(x, y)), math.floor(x), x * y + x, max(x, y), 1) for x, y in pairs]
    with gpu_rig.recording() as records:
        got = run(kernel, 1, 20, xs, ys, np.zeros((20, 18), dtype))
    np.testing.assert_allclose(got, expected, rtol=4 * np.finfo(dtype).eps)
    if gpu_rig.installed():
        gpu_rig.check_compiles(records[0], AMPERE)


def test_vectors_move_128_bits_at_a_time(run):
    @cuda.jit
    def reverse(x, out):
        tile = cuda.shared.array((32, 4), float32, alignment=16)
        i = cuda.threadIdx.x
        ptx.store4(tile, 4 * i, ptx.load4(x, 4 * i))
        cuda.syncthreads()
        a, b, c, d = ptx.load4(tile, 4 * (31 - i))
        ptx.store4(out, 4 * i, (d, c, b, a))
        ptx.store2(out, 128 + 2 * i, ptx.load2(x, 2 * i))

    x = normal(128)
    with gpu_rig.recording() as records:
        np.testing.assert_array_equal(run(reverse, 1, 32, x, normal(192)), np.r_[x[::-1], x[:64]])
    if gpu_rig.installed():
        sass = compile_gate.disassemble(records[0], AMPERE)
        assert [op for op in ("LDG.E.128", "STS.128", "LDS.128", "STG.E.128", "LDG.E.64") if op not in sass] == []


@cuda.jit(device=True)
def store_sums(out, sums):
    g, t = cuda.laneid // 4, cuda.laneid % 4
    out[g, 2 * t], out[g, 2 * t + 1], out[g + 8, 2 * t], out[g + 8, 2 * t + 1] = sums


ONES = (np.float32(1),) * 4


@pytest.fixture
def ampere(gpu):
    if gpu.compute_capability < AMPERE:
        pytest.skip("this card has neither tf32 nor bf16")


def assert_tensor_core_product(records, got, expected):
    """The emulator sums in float64. A card sums in float32, so there the error follows the largest term."""
    if gpu_rig.installed():
        np.testing.assert_allclose(got, expected, rtol=1e-6)
        gpu_rig.check_compiles(records[0], AMPERE, tensor_cores=True)
    else:
        assert_close(got, expected)


def test_tf32_product(run, ampere):
    @cuda.jit
    def kernel(a, b, out):
        g, t = cuda.laneid // 4, cuda.laneid % 4
        top_left, low_left = ptx.to_tf32(a[g, t]), ptx.to_tf32(a[g + 8, t])
        left = top_left, low_left, ptx.to_tf32(a[g, t + 4]), ptx.to_tf32(a[g + 8, t + 4])
        store_sums(out, ptx.mma_tf32(left, (ptx.to_tf32(b[t, g]), ptx.to_tf32(b[t + 4, g])), ONES))

    a, b = normal(16, 8), normal(8, 8)
    with gpu_rig.recording() as records:
        got = run(kernel, 1, 32, a, b, normal(16, 8))
    assert_tensor_core_product(records, got, tf32(a).astype(float) @ tf32(b) + 1)


def test_bf16_product(run, ampere):
    @cuda.jit(device=True)
    def pair(values, k):
        return ptx.to_bf16_pair(values[k], values[k + 1])

    @cuda.jit
    def kernel(a, b, out):
        g, k = cuda.laneid // 4, cuda.laneid % 4 * 2
        left = pair(a[g], k), pair(a[g + 8], k), pair(a[g], k + 8), pair(a[g + 8], k + 8)
        store_sums(out, ptx.mma_bf16(left, (pair(b[:, g], k), pair(b[:, g], k + 8)), ONES))

    a, b = normal(16, 16), normal(16, 8)
    with gpu_rig.recording() as records:
        got = run(kernel, 1, 32, a, b, normal(16, 8))
    assert_tensor_core_product(records, got, bf16(a).astype(float) @ bf16(b) + 1)


def test_ties_and_special_values_round_as_documented(run, ampere):
    @cuda.jit
    def kernel(x, out):
        i = cuda.threadIdx.x
        out[0, i], out[1, i] = ptx.to_tf32(x[i]), ptx.to_bf16_pair(0, x[i])

    x = np.float32([1 + 2**-11, -1 - 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, np.inf, np.nan])
    as_tf32, as_bf16 = run(kernel, 1, 6, x, np.zeros((2, 6), np.uint32)).view(np.float32)
    np.testing.assert_array_equal(as_tf32, [1 + 2**-10, -1 - 2**-10, *x[2:]])
    np.testing.assert_array_equal(as_bf16, [1, -1, 1, 1 + 2**-6, np.inf, np.nan])


def test_arrays_from_addresses(run, put):
    @cuda.jit
    def totals(table, out):
        i = cuda.threadIdx.x
        first = ptx.array_at(table[i, 0], table[i, 1], np.float32)[0]
        out[i] = first + ptx.array_at(table[i, 0], table[i, 1], out)[table[i, 1] - 1]

    arrays = put(np.float32([1, 2, 3])), put(np.float32([10, 20]))
    table = np.int64([(array.address, array.size) for array in arrays])
    with gpu_rig.recording() as records:
        np.testing.assert_array_equal(run(totals, 1, 2, table, normal(2)), [4, 30])
    if gpu_rig.installed():
        assert "ld.global.f32" in gpu_rig.check_compiles(records[0], AMPERE).ptx
