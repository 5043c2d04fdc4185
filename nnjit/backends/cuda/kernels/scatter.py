"""Writing slices by indices. They are sorted, so that one thread makes all the writes to an element, in their order."""

from nnjit.backends import scatter
from nnjit.backends.cuda.kernels.grid import launch_over, split, unravel3
from nnjit.backends.cuda.kernels.index import sorted_keys
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.threads import device_function, my_share
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array
from nnjit.backends.registry import Call, kernel
from nnjit.backends.strides import flat
from nnjit.ops.scatter import Scatter, ScatterInPlace

slice_start = device_function(scatter.slice_start)


@cuda.jit
def copy_vector(source: Array, target: Array) -> None:
    for index in my_share(target.size):
        target[index] = source[index]


@cuda.jit
def write_slices(x: Array, axes: Array, runs: Array, keys: Array, length: int, slices: Array, adds: bool) -> None:
    for element in my_share(slices.size):
        first, run, i = unravel3(element, slices.shape)
        index, _ = split(keys[first], keys.size)
        base = index * keys.size
        if index == length or (first and keys[first - 1] >= base):
            continue
        at = slice_start(axes, index) + runs[run] + i
        for term in range(first, keys.size):
            place = keys[term] - base
            if place >= keys.size:
                break
            x[at] = x[at] + slices[place, run, i] if adds else slices[place, run, i]


@kernel(Scatter, "cuda")
@kernel(ScatterInPlace, "cuda")
def portable_scatter(program: CudaProgram, call: Call) -> None:
    op, (x, indices, slices), y = call.op, call.inputs, flat(call.output)
    if isinstance(op, Scatter):
        launch_over(program, copy_vector, y.size, flat(x), y)
    if slices.size:
        (axes, runs, width), length = scatter.slice_layout(call), op.length(x.shape)
        tables, keys = map(program.constant, (axes, runs)), sorted_keys(program, indices, length, op.wraps)
        slices = slices.reshape(indices.size, len(runs), width)
        launch_over(program, write_slices, slices.size, y, *tables, keys, length, slices, op.adds)
