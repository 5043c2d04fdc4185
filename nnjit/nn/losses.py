"""Losses. Each gives a term for every element or row, and the model takes their mean."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self
from weakref import WeakKeyDictionary

import numpy as np

from nnjit import ops
from nnjit.errors import DataError, FormatError, ShapeError, TraceError
from nnjit.graph import BATCH, Graph, Spec, Value, constant, placeholder
from nnjit.graph.size import Sizes, bound, has_batch, solved
from nnjit.graph.trace import tracing
from nnjit.nn import links
from nnjit.nn.constraints import PROBABILITY, Wanted, convertible, label_below
from nnjit.nn.expansion import expanded
from nnjit.nn.free_axes import FreeAxes, free_sizes
from nnjit.nn.modes import Mode
from nnjit.nn.network import free_axes_of, row_of
from nnjit.ops.elementwise import elementwise, indicator
from nnjit.ops.loss import (
    class_losses,
    class_losses_of_logits,
    floored_log,
    log_loss_of_logit,
    log_loss_of_probability,
    paired,
    squared_error,
    weigh,
)
from nnjit.scalar import Formula, where
from nnjit.scalar.formula import retraced
from nnjit.support.options import flag, fraction, function_name, positive, require_arguments, unknown, whole_number

MOST_TRACES = 64  # per user's loss. Only targets whose lengths vary apart from the output's need many.

_free_axes = WeakKeyDictionary[Graph, FreeAxes]()  # cached by trace, since every batch is checked against one


class Loss:
    """The base of the losses, for annotations. To write your own, see `nnjit.loss`."""

    # Below, `output` is the spec of one row of the net's output, and `given` that of one row of `y`.

    def _for_output(self, output: Value) -> Self:
        """A copy of the loss that is specialised to this output of the net."""
        return self

    def _target(self, output: Spec, given: Spec, name: str) -> Wanted:
        return convertible(self._paired(output, given, name), given.dtype)

    def _usual_target(self, output: Spec) -> Spec | None:
        """A row of the targets to expect, if that can be said before any have come."""
        return output

    def _terms_shape(self, output: Spec, target: Spec) -> tuple[Any, ...]:
        """The shape of one row of `_terms`."""
        return output.shape

    def _terms(self, prediction: Value, target: Value) -> Value:
        return paired(self._term, prediction, target)

    def _term(self, prediction: Any, target: Any) -> Any:
        raise NotImplementedError

    def _classes_last(self, prediction: Value, target: Value) -> tuple[Value, Value]:
        return prediction, target

    @staticmethod
    def _paired(output: Spec, given: Spec, name: str) -> Spec:
        if given.shape != output.shape and {given.shape, output.shape} != {(), (1,)}:
            hint = ' For class labels use the loss "cross_entropy".' * (given.dtype.kind in "iu" and not given.shape)
            raise ShapeError(
                f"The net gives rows of shape {output.shape}, but `{name}` has rows of {given.shape}.{hint}"
            )
        return output


@dataclass(frozen=True)
class MSE(Loss):
    """(prediction - target)²"""

    def _terms(self, prediction: Value, target: Value) -> Value:
        return paired(squared_error, prediction, target)


@dataclass(frozen=True)
class MAE(Loss):
    """|prediction - target|"""

    def _term(self, prediction: Any, target: Any) -> Any:
        return abs(prediction - target)


@dataclass(frozen=True)
class Huber(Loss):
    """Half the squared error up to an error of `delta`, and a straight line from there."""

    delta: float = 1.0

    def __post_init__(self) -> None:
        positive("delta", self.delta)

    def _term(self, prediction: Any, target: Any) -> Any:
        error = abs(prediction - target)
        return where(error < self.delta, error**2 / 2, self.delta * (error - self.delta / 2))


@dataclass(frozen=True)
class MeanBias(Loss):
    """prediction - target, with its sign. It has no minimum; a Wasserstein critic trains on it."""

    def _term(self, prediction: Any, target: Any) -> Any:
        return prediction - target


@dataclass(frozen=True)
class Pointwise(Loss):
    """A user's scalar function of a prediction and a target."""

    formula: Formula

    def _terms(self, prediction: Value, target: Value) -> Value:
        return elementwise(self.formula, prediction, target, name=self.formula.name)


@dataclass(frozen=True, kw_only=True)
class LogLoss(Loss):
    from_logits: bool | None = None
    label_smoothing: float = 0.0

    link: ClassVar[str]
    _logits_behind: ClassVar[Callable[[Value], Value | None]]

    def __post_init__(self) -> None:
        fraction("label_smoothing", self.label_smoothing)
        if self.from_logits is not None:
            flag("from_logits", self.from_logits)

    def _for_output(self, output: Value) -> Self:
        if self.from_logits is not None:
            return self
        activation = links.final_activation(output)
        if activation and type(self)._logits_behind(output) is None:
            name = f"nj.losses.{type(self).__name__}"
            raise DataError(
                f"The net ends in {activation.name}, so the loss cannot tell what its outputs are. End in "
                f"{self.link} or in no activation, or pass `{name}(from_logits=...)`: True for logits, False for "
                "probabilities."
            )
        return replace(self, from_logits=activation is None)

    def _terms(self, prediction: Value, target: Value, class_weights: Sequence[float] | None = None) -> Value:
        """With `class_weights`, each class's part of a term has that class's weight."""
        raise NotImplementedError

    def _logits(self, prediction: Value) -> Value | None:
        return prediction if self.from_logits else type(self)._logits_behind(prediction)


class BinaryCrossEntropy(LogLoss):
    """-t log(p) - (1 - t) log(1 - p). A final `Sigmoid` is fused; with no final activation, outputs are logits."""

    link, _logits_behind = "Sigmoid", links.before_sigmoid

    def _target(self, output: Spec, given: Spec, name: str) -> Wanted:
        return Wanted(self._paired(output, given, name), PROBABILITY)

    def _terms(self, prediction: Value, target: Value, class_weights: Sequence[float] | None = None) -> Value:
        if self.label_smoothing:
            target = elementwise(lambda t: t + self.label_smoothing * (0.5 - t), target, name="smooth labels")
        logits = self._logits(prediction)
        term = log_loss_of_probability if logits is None else log_loss_of_logit
        weighted = term if class_weights is None else _weighted_by_class(term, *class_weights)
        return paired(weighted, prediction if logits is None else logits, target)


def _weighted_by_class(term: Callable[[Any, Any], Any], negative: float, positive: float) -> Callable[[Any, Any], Any]:
    def weighted_log_loss(prediction: Any, target: Any) -> Any:
        weight = negative * (1 - target) + positive * target
        return where(weight == 0, 0, weight * term(prediction, positive * target / weight))

    return weighted_log_loss


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(LogLoss):
    """-sum(t log(p)) over the classes, for integer labels or probabilities t.

    A final `Softmax` is fused; with no final activation, outputs are logits.

    Args:
        label_smoothing: moves that fraction of each target evenly onto the classes whose logits are finite.
        axis: that of the classes. For PyTorch's (N, classes, ...) it is 1.
        ignore_index: a label that marks padding, which the loss and the metrics leave out.
    """

    axis: int = -1
    ignore_index: int | None = None

    link, _logits_behind = "Softmax", links.before_softmax

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("axis", self.axis, least=-64)
        if self.ignore_index is not None:
            whole_number("ignore_index", self.ignore_index, least=-(2**63))

    def _for_output(self, output: Value) -> Self:
        if output.ndim < 2 or not 0 < abs(self.axis) < output.ndim or output.shape[self.axis] in (0, 1):
            axis = "the last axis" if self.axis == -1 else f"axis {self.axis}, which cannot be the batch's"
            raise ShapeError(
                f"Cross-entropy needs at least 2 classes on {axis}, but the net gives {output.shape}. "
                'For one output use "binary_cross_entropy".'
            )
        return replace(self, from_logits=LogLoss._for_output(self, self._moved(output)).from_logits)

    def _target(self, output: Spec, given: Spec, name: str) -> Wanted:
        place = self.axis - (self.axis > 0)
        labels, classes = self._terms_shape(output, given), output.shape[place]
        if given.shape == output.shape:
            if self.ignore_index is not None:
                raise DataError(f"`ignore_index` is for labels, but `{name}` has probabilities; use `sample_weight`.")
            return Wanted(output, PROBABILITY)
        if given.shape in (labels, (*labels, 1), (*output.shape[:place], 1, *output.shape[place:][1:])):
            return Wanted(Spec(labels, np.int64), label_below(classes, self.ignore_index))
        others = [axis for axis in range(output.ndim) if given.shape == _without(output.shape, axis)]
        hint = f" For classes on axis {others[0] + 1}, pass `CrossEntropy(axis={others[0] + 1})`." if others else ""
        raise ShapeError(
            f"The net gives rows of shape {output.shape}, so `{name}` needs rows of labels {labels} or of "
            f"probabilities {output.shape}, but its rows have the shape {given.shape}.{hint}"
        )

    def _usual_target(self, output: Spec) -> Spec:
        return Spec(self._terms_shape(output, output), np.int64)

    def _terms_shape(self, output: Spec, target: Spec) -> tuple[Any, ...]:
        return _without(output.shape, self.axis - (self.axis > 0))

    def _moved(self, x: Value) -> Value:
        return x if self.axis in (-1, x.ndim - 1) else ops.moveaxis(x, self.axis, -1)

    def _classes_last(self, prediction: Value, target: Value) -> tuple[Value, Value]:
        return self._moved(prediction), self._moved(target) if target.ndim == prediction.ndim else target

    def _terms(self, prediction: Value, target: Value, class_weights: Sequence[float] | None = None) -> Value:
        prediction, target = self._classes_last(prediction, target)
        logits = self._logits(prediction)
        if logits is not None and class_weights is None and not self.label_smoothing:
            return class_losses_of_logits(logits, target)
        logs = weighted = elementwise(floored_log, prediction) if logits is None else ops.log_softmax(logits)
        if class_weights is not None:
            weighted = elementwise(weigh, logs, constant(class_weights, logs.dtype))
        losses = class_losses(weighted, target)
        if not self.label_smoothing:
            return losses
        is_open: Any = prediction > 0 if logits is None else np.isfinite(logs)
        count = ops.sum(indicator(lambda x: x, logs.dtype, is_open), -1)
        uniform = ops.sum(ops.where(is_open, weighted, 0.0), -1) / count
        share = self.label_smoothing
        return elementwise(lambda own, other: (1 - share) * own - share * other, losses, uniform, name="smooth labels")


def _without(shape: tuple[Any, ...], axis: int) -> tuple[Any, ...]:
    return *shape[:axis], *shape[axis:][1:]


@dataclass(frozen=True, eq=False)
class OfArrays(Loss):
    """A user's function of `nnjit.ops`. A file holds its traces, one for each kind of target that it has met."""

    name: str
    function: Callable[[Value, Value], Value] | None
    traces: list[Graph] = field(default_factory=list)
    free_axes: tuple[int, ...] = ()  # of a row of the prediction. One trace serves all their lengths.

    def _for_output(self, output: Value) -> Self:
        return replace(self, traces=[], free_axes=free_axes_of(output))

    def _target(self, output: Spec, given: Spec, name: str) -> Wanted:
        shape = output.shape if {given.shape, output.shape} == {(), (1,)} else given.shape
        dtype: Any = {"f": output.dtype, "b": bool}.get(given.dtype.kind, np.int64)
        self._trace(output, Spec(shape, dtype))
        return convertible(Spec(shape, dtype), given.dtype)

    def _usual_target(self, output: Spec) -> Spec | None:
        if not self.traces:
            with contextlib.suppress(Exception):  # it wants other targets
                self._trace(output, output)
        targets = (bound(row_of(graph.inputs[1]), _row_sizes(graph, output)) for graph in self.traces)
        return next(targets, None)

    def _terms_shape(self, output: Spec, target: Spec) -> tuple[Any, ...]:
        graph = self._trace(output, target)
        return bound(graph.outputs[0].shape[1:], _row_sizes(graph, output, target))

    def _terms(self, prediction: Value, target: Value) -> Value:
        return expanded(self._trace(row_of(prediction), row_of(target)), [prediction, target], Mode())[0]

    def _trace(self, output: Spec, target: Spec) -> Graph:
        graph = next((graph for graph in self.traces if _takes(graph, output, target)), None)
        if graph is None:
            graph = self._new_trace(output, target)
            self.traces[:] = [*self.traces[1 - MOST_TRACES :], graph]
        if self.free_axes:
            axes = _free_axes.get(graph) or _free_axes.setdefault(graph, FreeAxes(graph))
            axes.check(_row_sizes(graph, output, target), f"The loss `{self.name}`")
        return graph

    def _new_trace(self, output: Spec, target: Spec) -> Graph:
        """An axis of the target counts as free if it is as long as a free one of the output, and in the same place."""
        if self.function is None:
            raise FormatError(
                f"The loss `{self.name}` was saved before it had met targets like "
                f"{target.with_shape((BATCH, *target.shape))}. Load the model with `functions=[{self.name}]`."
            )
        free = dict(zip(self.free_axes, free_sizes(), strict=False))
        prediction = output.with_shape(free.get(axis, length) for axis, length in enumerate(output.shape))
        errors = []
        for shift in dict.fromkeys([0, output.ndim - target.ndim]):  # places count from the front, or from the back
            if free and all(
                target.shape[axis - shift :][:1] == (output.shape[axis],) and axis >= shift for axis in free
            ):
                shape = [free.get(axis + shift, length) for axis, length in enumerate(target.shape)]
                try:
                    return self._traced(prediction, target.with_shape(shape))
                except (ShapeError, TraceError) as error:  # the lengths may be alike by chance
                    errors.append(error)
        try:
            return self._traced(prediction, target)
        except ShapeError as error:
            if errors or not free:
                raise errors[0] if errors else error from None
            raise ShapeError(
                f"The net gives rows of {output.shape}, and the targets' are {target.shape}. {error}"
            ) from None

    def _traced(self, *rows: Spec) -> Graph:
        assert self.function is not None
        specs = [row.with_shape((BATCH, *row.shape)) for row in rows]
        inputs = [placeholder(spec) for spec in specs]
        with tracing() as trace:
            trace.is_template, trace.follows_writes, trace.floats = True, True, rows[0].dtype
            terms = self.function(*inputs)
            if not isinstance(terms, Value) or terms.dtype.kind != "f":
                raise TraceError(f"The loss `{self.name}` must compute floats from its arguments, but gave {terms!r}.")
            terms.require_unchanged()
        if terms.shape[:1] != (BATCH,) or any(map(has_batch, terms.shape[1:])):
            raise ShapeError(f"The loss `{self.name}` must give one value a row, but it gave the shape {terms.shape}.")
        return Graph(inputs, [terms], trace.effects)


def _row_sizes(graph: Graph, *rows: Spec) -> Sizes:
    return solved((value.shape[1:] for value in graph.inputs[: len(rows)]), (row.shape for row in rows))


def _takes(graph: Graph, *rows: Spec) -> bool:
    sizes = _row_sizes(graph, *rows)
    return all(bound(row_of(value), sizes) == row for value, row in zip(graph.inputs, rows, strict=True))


NAMED: dict[str, type[Loss]] = {
    "mse": MSE,
    "mae": MAE,
    "huber": Huber,
    "mean_bias": MeanBias,
    "binary_cross_entropy": BinaryCrossEntropy,
    "cross_entropy": CrossEntropy,
}


class LossFactory:
    """A callable that returns a loss. Uncalled, it stands for that loss with its default options."""

    __call__: Callable[..., Loss]


def as_loss(given: object) -> Loss:
    if isinstance(given, str):
        if given not in NAMED:
            raise unknown("loss", given, NAMED)
        return NAMED[given]()
    if isinstance(given, LossFactory) or (isinstance(given, type) and issubclass(given, Loss)):
        return given()
    if isinstance(given, Loss):
        return retraced(given) if isinstance(given, Pointwise) else given
    if isinstance(given, type) or not callable(given):
        raise DataError(f"`loss` must be a name, one from `nnjit.losses` or a function, but got {given!r}.")
    require_arguments(given, "A loss", "prediction", "target")
    return OfArrays(function_name(given), given)
