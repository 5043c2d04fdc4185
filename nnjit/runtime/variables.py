"""Variables: arrays that outlive every call, and that any function may read and assign."""

from __future__ import annotations

import weakref
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from nnjit.backends.layouts import natural
from nnjit.compiler.passes.place import Location
from nnjit.compiler.store import STORE
from nnjit.errors import TraceError
from nnjit.graph import Ref, Spec, Value
from nnjit.graph.state import Mutable
from nnjit.graph.trace import TRACE, at_users_line
from nnjit.ops.assignment import assignable, checked_contents
from nnjit.ops.dispatch import as_array
from nnjit.runtime.call import current_call


class Allocation:
    """A variable's array in the store, which is freed with the last reference to this object."""

    def __init__(self, name: str, spec: Spec, location: Location, contents: ArrayLike | None) -> None:
        self.ref = Ref(name, spec)
        STORE.create(self.ref, location, contents)
        weakref.finalize(self, STORE.release, self.ref).atexit = False


class Variable(Mutable):
    """State of your own, with the shape and dtype of `array`.

    In an `nj.function` it is a value like any other, which `assign` replaces. Outside, `numpy()` gives a copy and
    `assign` takes an array. It is kept on the device of the first function that uses it.
    """

    _is_placed = False  # whether it has its device for good
    _like: Variable | None = None  # until then, the variable that it is to lie beside
    _is_users = False  # whether `nj.Variable(...)` made it
    _owner: weakref.ref[Any] | None = None  # the model whose weight it is
    _sparse_axis: int | None = None  # of its rows, if an optimizer is to update only those that were looked up

    def __init__(self, array: ArrayLike) -> None:
        if TRACE.get() is not None:
            raise TraceError(at_users_line("A `Variable` made in traced code would be lost; make it outside."))
        contents = as_array(array, "array")
        self._is_users, location = True, Location("cpu", natural(contents.ndim))
        self._bind(Allocation("", Spec(contents.shape, contents.dtype), location, contents))

    @classmethod
    def _new(cls, name: str, spec: Spec, where: Location | Variable | None, contents: ArrayLike | None = 0) -> Self:
        """An internal variable: at a location, beside another variable, or with None wherever it is first used."""
        variable = cls.__new__(cls)
        if isinstance(where, Variable) and where._is_placed:
            where = where._location(spec.ndim)
        if isinstance(where, Location):
            variable._is_placed = True
        else:
            variable._like, where = where, Location("cpu", natural(spec.ndim))
        variable._bind(Allocation(name, spec, where, contents))
        return variable

    def _location(self, ndim: int) -> Location:
        """The location for an array of `ndim` axes that is to lie beside this variable."""
        location = STORE.locations[self._ref]
        return location if ndim == self.ndim else Location(location.device, natural(ndim))

    def _place(self, location: Location) -> None:
        """Move the variable to its final location. No plan has its address yet."""
        if location != STORE.locations[self._ref]:
            STORE.create(self._ref, location, self.numpy())
        self._is_placed = True

    def _bind(self, allocation: Allocation) -> None:
        self._ref, self._allocation = allocation.ref, allocation

    def numpy(self) -> np.ndarray:
        """A copy of what it holds."""
        return STORE.read(self._ref)

    def assign(self, value: Any) -> None:
        """Replace what it holds with an array of its shape, or fill it with a number. No gradient passes through."""
        if TRACE.get() is None:
            STORE.write(self._ref, checked_contents(self, value))
        else:
            self._assign(assignable(self, value))

    def _assign(self, value: Value) -> None:
        call = current_call(self)
        call.check_proposals()
        call.assign([self], [value])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:  # type: ignore[override]
        return super().__array__() if TRACE.get() else np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """A weight that is copied along with its model is that copy's."""
        model = self._owner and self._owner()
        return (_weight_of, (model, self._ref.path)) if model else (Variable, (self.numpy(),))

    def __copy__(self) -> Variable:
        return Variable(self.numpy())

    @property
    def _stands_alone(self) -> bool:
        """Whether it is the user's own, or a weight that has outlived its model."""
        return self._is_users or bool(self._owner and not self._owner())


def _weight_of(model: Any, name: str) -> Variable:
    return model._state.weights[name]


class Buffer(Variable):
    """A variable that a forward pass writes, such as a running mean. If the step diverges, it stays as it was."""

    def _bind(self, allocation: Allocation) -> None:
        super()._bind(allocation)
        self._backing = Mutable(allocation.ref)

    def propose(self, value: Value) -> None:
        current_call(self).propose(self, self._backing, value)

    def _assign(self, value: Value) -> None:
        current_call(self).check_proposals(besides={self})
        self.propose(value)
        current_call(self).settle([self])
