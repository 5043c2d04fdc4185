"""What the built-in layers share."""

import dataclasses
import inspect
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

import numpy as np

from nnjit.backends.devices import canonical
from nnjit.errors import DataError, ShapeError, TraceError
from nnjit.graph import Value
from nnjit.nn.module import ONE_OUTPUT, Module

Kind = TypeVar("Kind")


@dataclass_transform(eq_default=False, field_specifiers=(field,))
def layer(cls: type[Kind]) -> type[Kind]:
    """A layer is a dataclass of its options, in PyTorch's order. Two layers are never equal."""
    return dataclass(eq=False, repr=False)(cls)


@layer
class Layer(Module):
    device: str | None = field(default=None, kw_only=True)

    _width_in_pytorch: ClassVar[str | None] = None
    """The first argument of PyTorch's layer, if that is the input's width, which is inferred here."""

    _order_in_pytorch: ClassVar[str | None] = None
    """PyTorch's positional arguments, if they are not the width and then our options in their order."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if args or kwargs:  # copying and unpickling pass none
            try:
                inspect.signature(cls.__init__).bind(None, *args, **kwargs)
            except TypeError as error:
                raise TraceError(cls._advice(args, kwargs) or f"{cls.__name__}: {error}.") from None
        return super().__new__(cls)

    def __post_init__(self) -> None:
        if self.device is not None:
            canonical(self.device, also=("auto",))
        self._check_options()

    def _check_options(self) -> None:
        pass

    @classmethod
    def _advice(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """The correct call to suggest, if these arguments are those of PyTorch's layer."""
        names = [option.name for option in dataclasses.fields(cls) if option.name != "device"]
        in_pytorch = [cls._width_in_pytorch, *names] if cls._width_in_pytorch else names
        in_pytorch = cls._order_in_pytorch.split() if cls._order_in_pytorch else in_pytorch
        options = dict(zip(in_pytorch, args, strict=False)) | kwargs
        has_width = options.pop(cls._width_in_pytorch or "", None) is not None
        try:
            inspect.signature(cls.__init__).bind(None, **options)
        except TypeError:
            return None
        if len(args) > len(in_pytorch):
            return None
        reason = "infers the width of its input" if has_width else "takes its options by keyword"
        return f"{cls.__name__} {reason}: write `{cls._call_with(options)}`."

    @classmethod
    def _call_with(cls, options: dict[str, Any]) -> str:
        shown = [
            f"{option.name}=" * bool(option.kw_only) + _brief(options[option.name])
            for option in sorted(dataclasses.fields(cls), key=lambda option: option.name == "device")
            if option.name in options and _brief(options[option.name]) != _brief(option.default)
        ]
        return f"{cls.__name__}({', '.join(shown)})"

    def __repr__(self) -> str:
        return self._call_with(vars(self))


class SequenceLayer(Layer):
    """A layer over (batch, steps, features), whose like in PyTorch has a `batch_first`."""

    @classmethod
    def _advice(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        options = {name: value for name, value in kwargs.items() if name != "batch_first"}
        advice = super()._advice(args, options)
        if "batch_first" not in kwargs:
            return advice
        has_width = len(args) > 1 or cls._width_in_pytorch in kwargs
        layout = f"{cls.__name__} has no `batch_first`: its input is always (batch, steps, features)."
        return f"{advice} {layout}" if advice and has_width else layout


def _brief(option: object) -> str:
    if isinstance(option, np.ndarray):
        return f"array{option.shape}" if option.ndim else repr(option.item())
    return getattr(option, "__name__", None) or repr(option)


def require_float_input(x: Value) -> None:
    if x.dtype.kind != "f":
        raise DataError(
            f"expected floats, but the input is {x.dtype}. `input_dtype` is for indices and masks: leave it out, and "
            "arrays of any type arrive as floats."
        )


def require_rank(x: Value, least: int, most: float, expected: str) -> None:
    if isinstance(x, tuple):
        raise ShapeError(f"expected an array of shape {expected}, but got a tuple.{ONE_OUTPUT}")
    if not least <= x.ndim <= most:
        raise ShapeError(f"expected an input of shape {expected}, but got {x.shape}.")
