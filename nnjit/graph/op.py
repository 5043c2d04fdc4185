"""The protocol that every operation follows."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from nnjit.errors import TraceError
from nnjit.graph.node import Node
from nnjit.graph.size import Sizes, bound

if TYPE_CHECKING:
    from nnjit.graph.graph import Graph
    from nnjit.graph.node import Value
    from nnjit.graph.spec import Spec


SAVED_OPS: dict[str, type] = {}
"""The built-in ops that a model file can hold, by their names in it. `class X(Op, saved_as=name)` adds one."""


class Op:
    """A coarse operation: a shape rule, a NumPy reference, and a gradient rule or a decomposition into other ops.

    A subclass is a frozen dataclass of its settings. Calling an instance on values adds a node. With several
    outputs, `infer`, `reference` and the call itself give a tuple. While a net is traced, settings and shapes may hold
    symbolic sizes; `infer` runs again once those are numbers, before `reference` or any kernel does.
    """

    infer: Callable[..., Any]
    """`infer(*specs)`: the output's `Spec`. Raises `ShapeError` for all that kernels may assume away."""

    reference: Callable[..., Any]
    """`reference(*arrays)`: the definition that every kernel answers to. Floats arrive as float64."""

    decompose: Callable[..., Any]
    """Optional. `decompose(*values)`: the same outputs, computed by simpler ops.

    It supplies whatever the op lacks: a gradient rule, a kernel that takes the node on some device, or an ONNX rule.
    """

    is_view: ClassVar[bool] = False
    """Whether the output is the input's memory under another shape, and so needs no kernel."""

    impure: ClassVar[bool] = False
    """Whether each node must run, once and in order, even if nothing reads its outputs."""

    on_host: ClassVar[bool] = False
    """Whether the plan itself carries it out, in place of a kernel."""

    is_shared: ClassVar[bool] = False
    """Whether its value is the same everywhere, and so belongs to no branch or loop that it is made in."""

    def __init_subclass__(cls, saved_as: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if saved_as is not None and SAVED_OPS.setdefault(saved_as, cls) is not cls:
            raise TypeError(f"{cls.__name__} cannot be saved as {saved_as!r}: {SAVED_OPS[saved_as].__name__} is.")

    @property
    def graphs(self) -> tuple[Graph, ...]:
        """The graphs inside a branch or a loop. An op that has any defines `with_graphs` and `parameters`."""
        return ()

    @property
    def residual_count(self) -> int:
        """How many of its last outputs are there only for `gradient` to read, which gets no cotangents for them.

        Where one has a cotangent after all, as in a second derivative, the op's decomposition gives the gradient.
        """
        return 0

    def with_graphs(self, *graphs: Graph) -> Op:
        """A copy of the op that holds these graphs in place of its own."""
        raise NotImplementedError

    def parameters(self, inputs: Sequence[Spec]) -> list[Spec]:
        """The specs of its graphs' inputs, in a node with these inputs."""
        raise NotImplementedError

    def at(self, sizes: Sizes) -> Op:
        """The op with `sizes` for the symbols in its settings, apart from its graphs. Itself, if there are none."""
        return bound(self, sizes)

    def gradient(self, node: Node, cotangent: Any, /) -> Sequence[Value | None]:
        """The gradient for each of `node`'s inputs, given the gradient of its output. None means zero."""
        raise TraceError(f"{self.name} has no gradient. Give its op a `gradient` or a `decompose` method.")

    def keeps_rows_independent(self, batched: Sequence[bool]) -> bool:
        """Whether running the rows of a batch together gives each what it would get alone. False is always safe.

        `batched` says which inputs have the batch as their first axis. It is asked only if every output has too, and
        no input or output has the batch on another axis.
        """
        return False

    def overwrites(self, input_count: int) -> Mapping[int, int]:
        """For an op with an effect: which input's memory each output takes over, by their positions."""
        return {}

    @property
    def name(self) -> str:
        return re.sub(r"(?<!^)(?=[A-Z])", " ", type(self).__name__).lower()

    def __call__(self, *inputs: Value) -> Any:
        outputs = Node(self, inputs).outputs
        return outputs[0] if len(outputs) == 1 else outputs
