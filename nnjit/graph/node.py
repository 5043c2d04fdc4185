"""Nodes, the values that they produce, and the scope that says where they belong."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from nnjit.errors import ShapeError, TraceError
from nnjit.graph.advice import missing_attribute
from nnjit.graph.conditions import are_noted
from nnjit.graph.operators import ARRAY_FUNCTIONS, ARRAY_METHODS, called, traced_ufunc, untraceable
from nnjit.graph.places import Place, note_write, place_of, refuse_use
from nnjit.graph.size import Size
from nnjit.graph.spec import Shape, Spec
from nnjit.graph.trace import TRACE, at_users_line, users_place, within

if TYPE_CHECKING:
    from nnjit.graph.op import Op


class Scope(NamedTuple):
    layer: str = ""  # the path of the layer that a node belongs to
    device: str | None = None


_scope = ContextVar("scope", default=Scope())  # noqa: B039 (a Scope is immutable)
_serials = itertools.count()
_spec_of = operator.attrgetter("spec")


def current_scope() -> Scope:
    return _scope.get()


class scope:  # a class, since a generator would take longer than making a node
    """Nodes made inside belong to `layer` and run on `device`. What is left out is inherited."""

    def __init__(self, layer: str | None = None, device: str | None = None) -> None:
        self._layer, self._device = layer, device

    def __enter__(self) -> None:
        layer, device = _scope.get()
        self._token = _scope.set(Scope(layer if self._layer is None else self._layer, self._device or device))

    def __exit__(self, *exception: object) -> None:
        _scope.reset(self._token)


@contextmanager
def detached() -> Iterator[None]:
    """Suspend the current trace: nodes made inside are no part of it."""
    token = _scope.set(Scope())
    try:
        with within(None):
            yield
    finally:
        _scope.reset(token)


class Node:
    """One use of an op. Nodes never change, and run in the order in which they were made.

    Attributes:
        origin: in a net, the user's line that made it.
    """

    _overwritten: dict[Value, Value] | None = None

    def __init__(self, op: Op, inputs: Sequence[Value], where: Scope | None = None, like: Node | None = None) -> None:
        """`like` is a node of the same op. If its inputs have the same specs, the shape rule need not run again."""
        self.op, self.inputs = op, tuple([value.current() for value in inputs])
        self.scope = where or _scope.get()
        self.serial = next(_serials)
        self.trace = None if op.is_shared else TRACE.get()
        self.origin = users_place() if self.trace and self.trace.is_template else None
        for value in self.inputs:
            value.require_in_reach()
        for value in inputs if self.trace and self.trace.writes else ():
            value.require_unchanged()
        if like and not are_noted() and all(map(operator.is_, map(_spec_of, inputs), map(_spec_of, like.inputs))):
            specs: Any = map(_spec_of, like.outputs)
        else:
            try:
                specs = op.infer(*map(_spec_of, inputs))
            except ShapeError as error:
                raise ShapeError(f"{self}: {error}.") from None
        specs = [specs] if isinstance(specs, Spec) else specs
        self.outputs: tuple[Value, ...] = tuple([Value(spec, self) for spec in specs])
        if op.impure and self.trace:
            self.trace.effects.append(self)

    @property
    def output(self) -> Value:
        [output] = self.outputs
        return output

    @property
    def device(self) -> str:
        assert self.scope.device is not None, "the graph has not been placed"
        return self.scope.device

    @property
    def overwritten(self) -> dict[Value, Value]:
        """For each output that is computed in place, the input whose memory it takes over."""
        if self._overwritten is None:  # a `cached_property` takes a lock
            positions = self.op.overwrites(len(self.inputs))
            self._overwritten = (
                {self.outputs[new]: self.inputs[old] for new, old in positions.items()} if positions else {}
            )
        return self._overwritten

    @property
    def has_effect(self) -> bool:
        return self.op.impure or bool(self.overwritten)

    def __repr__(self) -> str:
        return f"{self.op.name} in layer '{self.scope.layer}'" if self.scope.layer else self.op.name


class Value(NDArrayOperatorsMixin):
    """An array that a graph will compute. `==` compares elements, so look values up in sets, not in lists."""

    _memory: Place | None = None  # once it has a view, or is one, or has been written to
    _writes_seen = 0  # how many of the writes to that memory it has in it

    def __init__(self, spec: Spec, node: Node) -> None:
        self.spec, self.node = spec, node

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> np.dtype:
        return self.spec.dtype

    @property
    def ndim(self) -> int:
        return self.spec.ndim

    __hash__ = object.__hash__

    def current(self) -> Value:
        """The value to compute with: itself, or for a variable what it holds at this point of the trace."""
        return self

    def assign(self, value: Any) -> None:
        raise TraceError(at_users_line(f"{self!r} is neither an `nj.Variable` nor a buffer, so it cannot be assigned."))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Value:
        result = traced_ufunc(ufunc, method, operands, options)(*operands)
        if not (options and (trace := TRACE.get()) and trace.follows_writes):
            return result
        if isinstance(operands[0], np.ndarray):
            note_write(place_of(operands[0]))
        return operands[0]._overwritten(result) if isinstance(operands[0], Value) else result

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], *arguments: Any, **options: Any) -> NoReturn:
        name = function.__name__
        raise TraceError(at_users_line(f"PyTorch's `{name}` cannot be traced; use nnjit's layers and `nj.ops`."))

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Value:
        if function.__name__ not in ARRAY_FUNCTIONS:
            raise untraceable(f"numpy.{function.__name__}")
        return called(function.__name__, ARRAY_FUNCTIONS[function.__name__], *args, **kwargs)

    def __getitem__(self, index: Any) -> Value:
        return ARRAY_FUNCTIONS["getitem"](self, index)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise TraceError(at_users_line(f"{self!r} cannot be changed in place; write `x = x.at[index].set(value)`."))

    def __len__(self) -> int:
        if not self.shape or isinstance(self.shape[0], Size):
            raise TraceError(f"{self!r} has no first axis of a known length to count or loop over; use its `shape`.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Value]:
        return map(self.__getitem__, range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name not in ARRAY_METHODS:
            raise missing_attribute(name)
        method = ARRAY_METHODS[name]
        return method.__get__(self) if isinstance(method, property) else partial(called, name, method, self)

    def viewed_as(self, result: Value, view: Callable[[np.ndarray], np.ndarray] | None) -> Value:
        """`result`, noted to lie in this value's memory as `view` of an array would."""
        viewer = Alias(result.current())
        viewer._memory, viewer._writes_seen = Place(result.shape, self._own_memory(), view), self._writes_seen
        trace = TRACE.get()
        if trace and viewer._memory.base in trace.writes and not viewer._memory.overlaps(self._own_memory()):
            self.require_unchanged()  # NumPy would copy it here, as for `x.T.ravel()`
        return viewer

    def _own_memory(self) -> Place:
        self._memory = self._memory or Place(self.shape)
        return self._memory

    def _overwritten(self, result: Value) -> Value:
        """What `self += y` gives, where `result` is `self + y`."""
        if (place := self._own_memory()).is_read_only:
            return result
        if place.base.is_state:
            advice = "Write `v.assign(v + x)` to change it, or `y = v + x` for a new value."
            raise TraceError(at_users_line(f"A variable or a buffer cannot be changed in place. {advice}"))
        new = Alias((result.astype(self.dtype) if result.dtype.kind == self.dtype.kind else result).current())
        writes = note_write(place)
        if new.spec == self.spec:  # if not, NumPy would refuse, and it is simply a new array
            new._memory, new._writes_seen = place, writes
        return new

    def __copy__(self) -> Value:
        return self.copy()

    def require_unchanged(self) -> None:
        """Raise if, in NumPy, an operation in place would have changed this value since it was made."""
        if self._memory and (trace := TRACE.get()) and trace.follows_writes:
            for write in trace.writes.get(self._memory.base, ())[self._writes_seen :]:
                if write.place.overlaps(self._memory):
                    refuse_use(self, write)

    def require_in_reach(self) -> None:
        if (trace := self.node.trace) and trace.is_sealed:
            advice = "Return it from there; only the results of a `cond`, `while_loop` or `scan` exist after it."
            raise TraceError(at_users_line(f"{self!r} was made in {trace.owner}, and is used outside it. {advice}"))

    def _refuse(self, use: str, advice: str) -> NoReturn:
        raise TraceError(at_users_line(f"{self!r} is being traced and holds no data yet, so {use}. {advice}"))

    def __bool__(self) -> NoReturn:
        self._refuse(
            "Python cannot branch on it",
            "Use `nj.cond` for `if`, `nj.while_loop` for `while`, `nj.ops.where` to choose between elements, and "
            "& | ~ for `and`, `or` and `not`.",
        )

    def __float__(self) -> NoReturn:
        self._refuse(
            "it cannot become a Python number",
            "Compute with `nj.ops`, count with `nj.while_loop`, or wrap the code that needs the number in `nj.lift`.",
        )

    __int__ = __index__ = __complex__ = item = tolist = __float__

    def __round__(self, digits: int | None = None) -> NoReturn:
        self.__float__()

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        self._refuse(
            "it cannot be given to NumPy, to a model or to other code that needs an array",
            "Compute with `nj.ops`, or wrap that code in `nj.lift`.",
        )

    def __repr__(self) -> str:
        return f"<{self.spec} from {self.node}>"


class Alias(Value):
    """Another object for a value, which the graph does not tell from it."""

    def __init__(self, value: Value) -> None:
        super().__init__(value.spec, value.node)
        self._value = value

    def current(self) -> Value:
        return self._value


def _rebinding_scalars(operator: Callable[[Value, Any], Any]) -> Callable[[Value, Any], Any]:
    """NumPy's scalars are immutable, so for one `x += y` is `x = x + y`."""
    return lambda x, y: operator(x, y) if x.ndim or x._own_memory().is_state else NotImplemented


for _name in vars(NDArrayOperatorsMixin):
    if _name.startswith("__i") and f"__{_name[3:]}" in vars(NDArrayOperatorsMixin):
        setattr(Value, _name, _rebinding_scalars(getattr(Value, _name)))
