"""Slicing and concatenation, with a thread for each element that is copied."""

from nnjit.backends import layouts
from nnjit.backends.cuda.kernels.grid import launch_over, unravel3
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.threads import my_share
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array
from nnjit.backends.registry import Call, kernel
from nnjit.backends.slices import Places, copies
from nnjit.backends.strides import flat
from nnjit.ops.slices import Concatenate, Slice, SliceGradient


@cuda.jit
def clear(vector: Array) -> None:
    for index in my_share(vector.size):
        vector[index] = vector.dtype.type(0)


@cuda.jit
def copy_places(source: Places, target: Places, shape: tuple[int, int, int]) -> None:
    for index in my_share(shape[0] * shape[1] * shape[2]):
        outer, place, inner = unravel3(index, shape)
        value = source.array[outer, source.start + place * source.step, inner]
        target.array[outer, target.start + place * target.step, inner] = value


@kernel(Slice, "cuda", layouts=layouts.all_alike)
@kernel(SliceGradient, "cuda", layouts=layouts.all_alike)
@kernel(Concatenate, "cuda", layouts=layouts.all_alike)
def portable_slices(program: CudaProgram, call: Call) -> None:
    if isinstance(call.op, SliceGradient):
        launch_over(program, clear, call.output.size, flat(call.output))
    for source, target, length in copies(call):
        outer, _, inner = target.array.shape
        launch_over(program, copy_places, outer * length * inner, source, target, (outer, length, inner))
