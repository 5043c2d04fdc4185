"""What to write in place of the idioms of PyTorch and NumPy that a traced value does not have."""

from nnjit.errors import TraceError
from nnjit.graph.trace import at_users_line

IN_PLACE_OF = {
    **dict.fromkeys(("view", "view_as", "reshape_as"), "x.reshape(...)"),
    **dict.fromkeys(("expand", "expand_as"), "nj.ops.broadcast_to(x, shape)"),
    **dict.fromkeys(("contiguous", "cpu", "cuda", "numpy"), "x"),
    **dict.fromkeys(("to", "type", "type_as"), "x.astype(dtype)"),
    **dict.fromkeys(("chunk", "split"), "x[:, :n], x[:, n:]"),
    **{name: f"nj.ops.{name}(x)" for name in ("abs", "exp", "log", "log_softmax", "relu", "sigmoid", "softmax")},
    **{name: f"nj.ops.{name}(x)" for name in ("flatten", "sqrt", "tanh")},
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
    "t": "x.T",
    "unsqueeze": "nj.ops.expand_dims(x, axis)",
}
KEYWORDS = {"dim": "axis", "keepdim": "keepdims", "dtype": "x.astype(dtype)", "unbiased": "ddof"}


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
