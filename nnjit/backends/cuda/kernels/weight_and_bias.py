"""The gradients of a weight and its bias, one after the other, where the tuned product does not take them together."""

from nnjit.backends import layouts
from nnjit.backends.cuda.program import CudaProgram
from nnjit.backends.registry import Call, kernel, lower_part
from nnjit.ops.weight_and_bias import WeightAndBiasGradients


@kernel(WeightAndBiasGradients, "cuda", layouts=layouts.weight_and_bias)
def portable_weight_and_bias_gradients(program: CudaProgram, call: Call) -> None:
    op, (cotangent, _), (dweight, dbias) = call.op, call.inputs, call.outputs
    lower_part(program, Call(op.product, call.inputs, [dweight], call.layouts[:3]))
    lower_part(program, Call(op.bias_gradient(cotangent.ndim), [cotangent], [dbias], call.layouts[::3]))
