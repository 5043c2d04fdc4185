"""What to write in place of the idioms of PyTorch and NumPy that a traced value does not have."""

from nnjit.errors import TraceError
from nnjit.graph.trace import at_users_line

IN_PLACE_OF = {
    **dict.fromkeys(("view", "view_as", "reshape_as"), "x.reshape(...)"),
    **dict.fromkeys(("expand", "expand_as"), "nj.ops.broadcast_to(x, shape)"),
    **dict.fromkeys(("contiguous", "cpu", "cuda", "numpy"), "x"),
    **dict.fromkeys(("to", "type", "type_as"), "x.astype(dtype)"),
    **dict.fromkeys(("chunk", "split"), "nj.ops.split(x, number_of_parts, axis)"),
    **{name: f"nj.ops.{name}(x, axis)" for name in ("flip", "logsumexp", "sort")},
    **{name: f"nj.ops.{name}(x)" for name in ("abs", "exp", "log", "log_softmax", "relu", "sigmoid", "softmax")},
    **{name: f"nj.ops.{name}(x)" for name in ("flatten", "sqrt", "tanh", "tril", "triu")},
    "bool": "x.astype(bool)",
    "clamp": "x.clip(low, high)",
    "clone": "x.copy()",
    "detach": "nj.ops.stop_gradient(x)",
    "dim": "x.ndim",
    "dot": "x @ y",
    "double": 'x.astype("float64")',
    "float": 'x.astype("float32")',
    "gather": "nj.ops.take_along_axis(x, indices, axis)",
    "long": 'x.astype("int64")',
    "masked_fill": "nj.ops.where(mask, value, x)",
    "matmul": "x @ y",
    "numel": "x.size",
    "permute": "x.transpose(...)",
    "pow": "x ** y",
    "repeat_interleave": "x.repeat(repeats, axis)",
    "roll": "nj.ops.roll(x, shift, axis)",
    "t": "x.T",
    "tile": "nj.ops.tile(x, reps)",
    "topk": "nj.ops.topk(x, k, axis)",
    "unsqueeze": "nj.ops.expand_dims(x, axis)",
}
KEYWORDS = {
    **dict.fromkeys(("dim", "dims"), "axis"),
    "descending": "nj.ops.topk(x, x.shape[axis], axis)",
    "diagonal": "k",
    "dtype": "x.astype(dtype)",
    "keepdim": "keepdims",
    "unbiased": "ddof",
}


class MissingAttribute(TraceError, AttributeError):
    pass


def missing_attribute(name: str) -> AttributeError:
    if name.startswith("_"):  # a library is asking
        return AttributeError(name)
    advice = f"Write `{IN_PLACE_OF[name]}`." if name in IN_PLACE_OF else "See `nnjit.ops`."
    return MissingAttribute(at_users_line(f"A traced value has no attribute {name!r}. {advice}"))


def bad_arguments(function: str, error: TypeError, keywords: dict[str, object]) -> TraceError:
    advice = "".join(f" For `{name}` write `{KEYWORDS[name]}`." for name in keywords if name in KEYWORDS)
    return TraceError(at_users_line(f"`{function}` cannot be traced with these arguments: {error}.{advice}"))
