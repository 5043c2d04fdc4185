"""The linear layer over lists. Weights lie as (in, out), so that neighbouring threads read neighbouring weights."""

from nnjit.backends.cuda.kernels.grid import launch_over, split
from nnjit.backends.cuda.kernels.index import first_not_below, sorted_keys
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.cuda.threads import my_share
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.device import Array
from nnjit.backends.layouts import OUTPUTS_LAST, ROW_MAJOR, fixed
from nnjit.backends.registry import Call, kernel
from nnjit.backends.strides import as_matrix
from nnjit.ops.index import missing
from nnjit.ops.sparse import PADDING, SparseLinear, SparseLinearValueGradient, SparseLinearWeightGradient


@cuda.jit
def sum_lists(values: Array, weight: Array, indices: Array, starts: Array, y: Array, fill: float) -> None:
    """`starts` has a row for each of `y`'s, or one for all."""
    for element in my_share(y.size):
        row, column = split(element, y.shape[1])
        total = y.dtype.type(0)
        for k in range(indices.shape[1]):
            index = indices[row, k]
            if 0 <= index < weight.shape[0]:
                total += values[row, k] * weight[index, column]
            elif index != PADDING:
                total = fill
        y[row, column] = starts[min(row, starts.shape[0] - 1), column] + total


@cuda.jit
def dot_with_rows(cotangent: Array, weight: Array, indices: Array, dvalues: Array) -> None:
    for element in my_share(dvalues.size):
        row, k = split(element, dvalues.shape[1])
        index, total = indices[row, k], dvalues.dtype.type(0)
        if 0 <= index < weight.shape[0]:
            for column in range(weight.shape[1]):
                total += cotangent[row, column] * weight[index, column]
        dvalues[row, k] = total


@cuda.jit
def sum_weighted_terms(cotangent: Array, values: Array, keys: Array, dweight: Array) -> None:
    for element in my_share(dweight.size):
        index, column = split(element, dweight.shape[1])
        base, total = index * keys.size, dweight.dtype.type(0)
        for term in range(first_not_below(keys, 0, keys.size, base), keys.size):
            place = keys[term] - base
            if place >= keys.size:
                break
            row, k = split(place, values.shape[1])
            total += values[row, k] * cotangent[row, column]
        dweight[index, column] = total


@kernel(SparseLinear, "cuda", layouts=fixed(ROW_MAJOR, OUTPUTS_LAST))
def portable_sparse_linear(program: CudaProgram, call: Call) -> None:
    launch_over(program, sum_lists, call.output.size, *map(as_matrix, call.stored), missing(call.output.dtype))


@kernel(SparseLinearValueGradient, "cuda", layouts=fixed(ROW_MAJOR, OUTPUTS_LAST))
def portable_sparse_linear_value_gradient(program: CudaProgram, call: Call) -> None:
    launch_over(program, dot_with_rows, call.output.size, *map(as_matrix, call.stored))


@kernel(SparseLinearWeightGradient, "cuda", layouts=fixed(output=OUTPUTS_LAST))
def portable_sparse_linear_weight_gradient(program: CudaProgram, call: Call) -> None:
    cotangent, values, indices, dweight = map(as_matrix, call.stored)
    keys = sorted_keys(program, indices, call.op.in_features, wraps=False)
    launch_over(program, sum_weighted_terms, dweight.size, cotangent, values, keys, dweight)
