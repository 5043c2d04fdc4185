"""A user's kernel that needs more than its own code: a library of NVIDIA's, a file of CUDA C++, or a global array."""

import numpy as np
import pytest

import nnjit as nj
from tests import gpu_rig

pytest.importorskip("numba_cuda")
pytestmark = pytest.mark.usefixtures("cuda")

from nnjit.backends.cuda import compile, open_device, stack  # noqa: E402
from nnjit.backends.cuda.toolkit import cuda, types  # noqa: E402

X = np.arange(6, dtype=np.float32)


def run(kernel, x=X):
    return nj.function(nj.foreign(cuda=kernel), "cuda")(x)


def links(kernel):
    """The machine code, for what the emulator cannot run. The linker fails if a function is missing."""
    gpu, vector = open_device(), types.float32[::1]
    with gpu.context._current():
        image = getattr(compile, "real_image", compile.image)(kernel, (vector, vector), gpu.compute_capability)
    assert image.code.startswith(b"\x7fELF")
    return image.code


def test_reshape():
    @cuda.jit
    def transpose(x, y):
        i = cuda.grid(1)
        if i < y.size:
            y[i] = x.reshape(2, 3)[i % 2, i // 2]

    np.testing.assert_array_equal(run(transpose), X.reshape(2, 3).T.ravel())


def test_a_barrier_for_the_whole_grid():
    @cuda.jit
    def reverse(x, y):
        i = cuda.grid(1)
        if i < y.size:
            y[i] = x[i]
        cuda.cg.this_grid().sync()
        mirrored = y[y.size - 1 - i] if i < y.size else x[0]
        cuda.cg.this_grid().sync()
        if i < y.size:
            y[i] = mirrored

    x = np.arange(200 if gpu_rig.installed() else 2000, dtype=np.float32)  # the emulator has one block at a time
    np.testing.assert_array_equal(run(reverse, x), x[::-1])
    with pytest.raises(nj.DeviceError, match="reverse with 16384 blocks that wait for each other: its limit is"):
        run(reverse, np.zeros(2**22, np.float32))


def test_float16():
    @cuda.jit
    def square_in_half(x, y):
        i = cuda.grid(1)
        if i < y.size:
            y[i] = types.float16(x[i]) * types.float16(x[i])

    links(square_in_half)
    if not gpu_rig.installed():
        np.testing.assert_array_equal(run(square_in_half, X / 3), np.square((X / 3).astype(np.float16)))


def scaling_by(factor, folder, declared):
    source = folder / f"scale{factor}.cu"
    source.write_text(f'extern "C" __device__ int scale(float *out, float x) {{ *out = {factor} * x; return 0; }}')
    scale = cuda.declare_device("scale", "float32(float32)", link=[str(source)] * declared)

    @cuda.jit(link=[str(source)] * (not declared))
    def kernel(x, y):
        i = cuda.grid(1)
        if i < y.size:
            y[i] = scale(x[i])

    return kernel


@pytest.mark.parametrize("declared", [True, False], ids=["declare_device", "jit"])
def test_equal_kernels_that_link_different_files(tmp_path, declared):
    by_three, by_five = (scaling_by(factor, tmp_path, declared) for factor in (3, 5))
    assert np.float32(3).tobytes() in links(by_three)
    assert np.float32(5).tobytes() in links(by_five)
    if not gpu_rig.installed():
        np.testing.assert_array_equal([run(by_three), run(by_five)], [3 * X, 5 * X])


def test_equal_kernels_that_read_different_global_arrays():
    if stack.installed()["numba-cuda"] < "0.23":
        pytest.skip("this release of numba-cuda cannot read a global array")

    class OnGpu:
        def __init__(self, values):
            self.array = open_device().empty(values.shape, values.dtype)
            open_device().write(self.array, values)
            self.__cuda_array_interface__ = self.array.__cuda_array_interface__

    def adding(table):
        @cuda.jit
        def kernel(x, y):
            i = cuda.grid(1)
            if i < y.size:
                y[i] = x[i] + table[i]

        return kernel

    kernels = [adding(OnGpu(factor * X)) for factor in (1, 2)]
    np.testing.assert_array_equal(list(map(run, kernels)), [2 * X, 3 * X])


def test_code_that_needs_setting_up_is_refused():
    @cuda.jit(link=[cuda.CUSource("", setup_callback=print)])
    def kernel(x, y):
        y[0] = x[0]

    with pytest.raises(nj.DeviceError, match="kernel links code that has a `setup_callback`"):
        run(kernel)
