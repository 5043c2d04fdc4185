"""Assigning to the attributes of a model that stand for its constructor's arguments.

Each takes effect or is refused. A subclass may have an attribute of its own by one of these names, so in a subclass a
value that is None, empty or no valid setting is only kept.
"""

from __future__ import annotations

from collections.abc import Sized
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from nnjit.errors import DataError, NnjitError

if TYPE_CHECKING:
    from nnjit.training.model import Model


class Setting:
    def __set_name__(self, owner: type, name: str) -> None:
        self._owner, self._name = owner, name

    def __get__(self, model: Model | None, owner: type | None = None) -> Any:
        if model is None:
            return self
        return vars(model)[self._name] if self._name in vars(model) else self._read(model)

    def __set__(self, model: Model, value: Any) -> None:
        if type(model) is self._owner:
            self._apply(model, value)
            value = tuple(value) if isinstance(value, list) else value  # an edit of a list would have no effect
        elif "_state" in vars(model) and not (value is None or (isinstance(value, Sized) and not len(value))):
            with suppress(*[NnjitError] * (not self._is_surely_meant(value))):
                self._apply(model, value)
        vars(model)[self._name] = value

    def _read(self, model: Model) -> Any:
        raise AttributeError(f"{type(model).__name__!r} object has no attribute {self._name!r}")

    def _apply(self, model: Model, value: Any) -> None:
        raise NotImplementedError

    def _is_surely_meant(self, value: Any) -> bool:
        return False


class Fixed(Setting):
    """One that cannot be assigned."""

    def __init__(self, advice: str) -> None:
        self._advice = advice

    def _apply(self, model: Model, value: Any) -> None:
        if not (self._name == "device" and value == model._device):
            raise DataError(f"Assigning a model's `{self._name}` would have no effect. {self._advice}")


class OfObjective(Setting):
    """The `loss`, `loss_weights` or `metrics`."""

    def __init__(self, field: str, doc: str) -> None:
        self._field, self.__doc__ = field, doc

    def _read(self, model: Model) -> Any:
        if (objective := model._state.objective) is None:
            return None
        each = tuple(getattr(head, self._field) for head in objective.heads)
        return each if model._network.lists_outputs else each[0]

    def _apply(self, model: Model, value: Any) -> None:
        model._change_objective(self._name, value)

    def _is_surely_meant(self, value: Any) -> bool:
        return isinstance(value, str)
