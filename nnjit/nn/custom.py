"""Decorators that turn a scalar function into a layer, a loss or an optimizer, for both devices."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from nnjit import scalar
from nnjit.errors import TraceError
from nnjit.graph import Value
from nnjit.nn.losses import LossFactory, Pointwise
from nnjit.nn.module import Module
from nnjit.nn.optim import Custom, checked_overrides
from nnjit.ops.elementwise import elementwise
from nnjit.scalar import Formula
from nnjit.scalar.formula import retraced
from nnjit.scalar.probes import Counter

RATES = "lr", "lr_scale"  # the overrides that are not options of an optimizer's rule


class Decorated:
    """A function whose first `arity` parameters are traced. The others are options, fixed when it is called."""

    __call__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], arity: int) -> None:
        functools.update_wrapper(self, function)
        self.function, self.arity = function, arity
        if len(inspect.signature(function).parameters) < arity:
            raise TraceError(f"`{function.__name__}` must take at least {arity} arguments.")

    def _options(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        try:
            bound = inspect.signature(self.function).bind(*range(self.arity), *args, **kwargs)
        except TypeError as error:
            raise TraceError(f"Calling `{self.function.__name__}` sets its options, but: {error}.") from None
        return dict(list(bound.arguments.items())[self.arity :])

    def _traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Formula:
        formula = scalar.trace(self.function, self.arity, **self._options(args, kwargs))
        if len(formula.results) != 1:
            raise TraceError(f"`{formula.name}` must return one number, but it returns {len(formula.results)}.")
        return formula


class Activation(Module):
    def __init__(self, formula: Formula, device: str | None) -> None:
        self.formula, self.device = formula, device

    def forward(self, x: Value) -> Value:
        return elementwise(retraced(self.formula), x, name=self.formula.name)

    def __repr__(self) -> str:
        return f"{self.formula.name}()"


class activation(Decorated):
    """Make a layer of a function of one number.

    Any further parameters are the layer's options.

        @nj.activation
        def soft_knee(x, knee=0.0):
            return x if x > knee else math.tanh(x)

        net = nj.Sequential(nj.Linear(8), soft_knee())
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function, 1)

    def __call__(self, *args: Any, device: str | None = None, **kwargs: Any) -> Module:
        if any(isinstance(arg, Value) for arg in args):
            name = self.function.__name__
            raise TraceError(
                f"`{name}` makes a layer: write `{name}()` in a Sequential, or `{name}()(x)` in `forward`."
            )
        return Activation(self._traced(args, kwargs), device)


class loss(Decorated, LossFactory):
    """Make a loss of a function of one prediction and its target.

    The model takes the mean. Any further parameters are the loss's options.

        @nj.loss
        def pinball(prediction, target, q=0.9):
            return max(q * (target - prediction), (q - 1) * (target - prediction))

        model = nj.Model(net, (4,), loss=pinball(q=0.5))
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function, 2)

    def __call__(self, *args: Any, **kwargs: Any) -> Pointwise:
        return Pointwise(self._traced(args, kwargs))


class optimizer:
    """Make an optimizer of a rule that updates one element of a weight.

    The rule takes the weight, its gradient and then its state: every further parameter without a default, each
    starting at 0. It returns the new weight and the new state. `lr` and `step` (1 at first) are passed by name if
    it asks for them, and the parameters with defaults are options.

        @nj.optimizer
        def signum(weight, gradient, velocity, lr=1e-3, beta=0.9):
            velocity = beta * velocity + (1 - beta) * gradient
            return weight - lr * np.sign(velocity), velocity

        model = nj.Model(net, (4,), loss="mse", optimizer=signum(lr=0.01, clip_norm=1.0))
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self.function, self.parameters = function, inspect.signature(function).parameters
        required = [name for name, each in self.parameters.items() if each.default is each.empty]
        self.arrays = [name for name in required if name not in ("lr", "step")]
        if len(self.arrays) < 2:
            raise TraceError(f"`{function.__name__}` must take a weight and a gradient, in that order.")

    def __call__(
        self,
        lr: Any = None,
        *,
        clip_norm: float | None = None,
        overrides: Mapping[str, Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> Custom:
        if "lr" not in self.parameters and lr is not None:
            raise TraceError(f"`{self.function.__name__}` has no parameter `lr`, so it would ignore one.")
        if lr is None:
            default = self.parameters["lr"].default if "lr" in self.parameters else 0.0
            lr = Custom.lr if default is inspect.Parameter.empty else default
        changes = {
            path: {"rule": self._rule(options | {name: value for name, value in own.items() if name not in RATES})}
            | {name: value for name, value in own.items() if name in RATES}
            for path, own in checked_overrides("overrides", overrides or {}).items()
        }
        return Custom(
            lr, clip_norm=clip_norm, overrides=changes, rule=self._rule(options), state=tuple(self.arrays[2:])
        )

    def _rule(self, options: dict[str, Any]) -> Formula:
        name = self.function.__name__
        for option in options.keys() - (self.parameters.keys() - {*self.arrays, "step"}):
            raise TraceError(f"`{name}` has no option {option!r}.")
        function, arrays = self.function, self.arrays
        asked = [each for each in ("lr", "step") if each in self.parameters]

        @functools.wraps(function, assigned=(), updated=())
        def in_our_order(lr: Any, step: Any, gradient: Any, weight: Any, *state: Any) -> Any:
            scalars = {"lr": lr, "step": step}
            given = dict(zip(arrays, (weight, gradient, *state), strict=True)) | {key: scalars[key] for key in asked}
            return function(**given, **options)

        rule = scalar.trace(in_our_order, 2 + len(arrays), name, Counter(1, first=1))
        if len(rule.results) != len(arrays) - 1:
            expected = ", ".join([arrays[0], *arrays[2:]])
            raise TraceError(f"`{name}` must return the new {expected}, but it returns {len(rule.results)} numbers.")
        return rule
