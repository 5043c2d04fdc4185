"""Losses. Each is a scalar function of a prediction and a target, with a mean or a sum around it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nnjit import scalar
from nnjit.errors import DataError, ShapeError
from nnjit.graph import Constant, Value, constant
from nnjit.graph.conditions import same_shape
from nnjit.graph.spec import Shape
from nnjit.ops import reduce
from nnjit.ops.checks import normal_axis
from nnjit.ops.creation import length_value
from nnjit.ops.dispatch import array_function, as_array
from nnjit.ops.elementwise import cast, elementwise
from nnjit.ops.shape import moveaxis, reshape
from nnjit.ops.softmax import log_softmax
from nnjit.ops.softmax_cross_entropy import SoftmaxCrossEntropy, label_losses
from nnjit.support.options import whole_number

SMALLEST_PROBABILITY = 1e-37  # keeps a logarithm and its derivative finite in float32


def squared_error(prediction: Any, target: Any) -> Any:
    return (prediction - target) ** 2


def log_loss_of_logit(logit: Any, target: Any) -> Any:
    """Binary cross-entropy from a logit, with one softplus of -|logit|. It selects, since `abs` has no slope at 0."""
    is_positive = logit > 0
    negative, wrong_side = scalar.where(is_positive, -logit, logit), scalar.where(is_positive, 1 - target, target)
    return scalar.softplus(negative) + _weighted(wrong_side, -negative)


def log_loss_of_probability(probability: Any, target: Any) -> Any:
    return -target * floored_log(probability) - (1 - target) * floored_log(1 - probability)


def floored_log(probability: Any) -> Any:
    floored = np.log(np.maximum(probability, SMALLEST_PROBABILITY))
    return scalar.where((probability < 0) | (probability > 1), np.nan, floored)


def _weighted(weight: Any, loss: Any) -> Any:
    """weight * loss, where 0 times the infinite loss of a masked class is 0."""
    return weight * scalar.where((weight == 0) & (loss == np.inf), 0, loss)


def weigh(term: Any, weight: Any) -> Any:
    """term * weight, but 0 for no weight even if the term is not finite."""
    return scalar.where(weight == 0, 0, term * weight)


def paired(function: Callable[[Any, Any], Any], prediction: Value, target: Value) -> Value:
    """`function` of each prediction and its target. (N, 1) pairs with (N,); nothing ever broadcasts."""
    given = target.shape
    if given[-1:] == (1,) and target.ndim == prediction.ndim + 1:
        target = reshape(target, given[:-1])
    elif prediction.shape[-1:] == (1,) and target.ndim == prediction.ndim - 1:
        target = reshape(target, (*given, 1))
    if not same_shape(target.shape, prediction.shape):
        raise ShapeError(f"A prediction of shape {prediction.shape} cannot pair with a target of {given}.")
    return elementwise(function, prediction, cast(target, prediction.dtype) if prediction.dtype.kind == "f" else target)


def class_losses(log_probabilities: Value, target: Value) -> Value:
    """The cross-entropy of each row, against integer labels or against rows of probabilities."""
    if _are_labels(target, log_probabilities.shape):
        return label_losses(log_probabilities, target)
    return reduce.sum(elementwise(_term_for_probability, log_probabilities, cast(target, log_probabilities.dtype)), -1)


def class_losses_of_logits(logits: Value, target: Value) -> Value:
    if _are_labels(target, logits.shape):
        return SoftmaxCrossEntropy()(logits, target)[0]
    return class_losses(log_softmax(logits), target)


def _are_labels(target: Value, shape: Shape) -> bool:
    if same_shape(target.shape, shape):
        return False
    if same_shape(target.shape, shape[:-1]) and target.dtype.kind == "i":
        return True
    raise ShapeError(
        f"Cross-entropy of a prediction {shape} needs integer labels {shape[:-1]} or probabilities "
        f"{shape}, but the target is {target.spec}."
    )


def _term_for_probability(log_probability: Any, target: Any) -> Any:
    return _weighted(target, -log_probability)


@array_function("prediction", "target")
def mse_loss(prediction: Value, target: Value) -> Value:
    """The mean of (prediction - target)²."""
    return reduce.mean(paired(squared_error, prediction, target))


@array_function("prediction", "target")
def binary_cross_entropy(prediction: Value, target: Value) -> Value:
    """The mean of -t log(p) - (1 - t) log(1 - p), for probabilities p."""
    return reduce.mean(paired(log_loss_of_probability, prediction, target))


@array_function("prediction", "target")
def binary_cross_entropy_with_logits(prediction: Value, target: Value) -> Value:
    """`binary_cross_entropy` of sigmoid(prediction), exact for logits of any size."""
    return reduce.mean(paired(log_loss_of_logit, prediction, target))


def cross_entropy(prediction: Any, target: Any, *, axis: int = -1, ignore_index: int | None = None) -> Any:
    """The mean of -sum(t * log_softmax(prediction)), where the sum is over the classes.

    Args:
        target: integer labels, or probabilities t. Labels in an array are checked at once; a traced label that is out
            of range makes the loss NaN.
        axis: that of the classes. For PyTorch's (N, classes, ...) it is 1.
        ignore_index: a label that marks padding. The mean is over the others, and is 0 if there are none.
    """
    prediction = prediction if isinstance(prediction, Value) else as_array(prediction, "prediction")
    target = target if isinstance(target, Value) else as_array(target, "target")
    axis = normal_axis(axis, prediction.ndim)
    if ignore_index is not None:
        ignore_index = whole_number("ignore_index", ignore_index, least=-(2**63))
        if target.ndim == prediction.ndim:
            raise DataError("`ignore_index` is for labels, but `target` has as many axes as the prediction.")
    if not isinstance(target, Value) and target.ndim + 1 == prediction.ndim:
        classes = prediction.shape[axis]
        _check_labels(target, classes if isinstance(classes, int) else 2**63 - 1, ignore_index)
    elif (
        not isinstance(target, Value) and target.ndim == prediction.ndim and (found := misplaced_classes(target, axis))
    ):
        raise DataError(
            f"`target` adds up to 1 along axis {found}, but not along axis {axis}, where the classes are taken to be. "
            f"Pass `axis={found}`."
        )
    return _cross_entropy(prediction, target, axis, ignore_index)


def misplaced_classes(targets: np.ndarray, class_axis: int) -> int | None:
    """The axis along which a batch of targets are probabilities, if they are not along `class_axis`."""

    def are_probabilities(axis: int) -> bool:
        sums = targets.sum(axis, np.float64)
        are_one = np.abs(sums - 1) < 1e-2
        return bool((are_one | (sums == 0)).all() and (axis == class_axis or are_one.mean() > 0.5))  # 0 is padding

    if targets.ndim < 3 or not targets.size or are_probabilities(class_axis):
        return None
    return next((axis for axis in range(1, targets.ndim) if targets.shape[axis] > 1 and are_probabilities(axis)), None)


@array_function("prediction", "target")
def _cross_entropy(prediction: Value, target: Value, axis: int, ignore_index: int | None) -> Value:
    are_labels = target.ndim != prediction.ndim
    is_checked = isinstance(target.node.op, Constant) and isinstance(prediction.shape[axis], int)
    if axis != prediction.ndim - 1:
        prediction, target = moveaxis(prediction, axis, -1), target if are_labels else moveaxis(target, axis, -1)
    losses = class_losses_of_logits(prediction, target)
    if are_labels and not is_checked:
        losses = elementwise(_poison_bad_label, losses, target, length_value(prediction.shape[-1]))
    if ignore_index is None:
        return reduce.mean(losses)
    counts = cast(target != constant(ignore_index), losses.dtype)
    return reduce.sum(elementwise(weigh, losses, counts)) / np.maximum(reduce.sum(counts), 1)


def _poison_bad_label(loss: Any, label: Any, classes: Any) -> Any:
    return scalar.where((label >= 0) & (label < classes), loss, np.nan)


def _check_labels(labels: np.ndarray, classes: int, ignored: int | None) -> None:
    wrong = ~((labels >= 0) & (labels < classes) & (labels == np.floor(labels)))
    wrong = wrong if ignored is None else wrong & (labels != ignored)
    if wrong.any():
        place = np.argwhere(np.atleast_1d(wrong))[0]
        raise DataError(
            f"`target` has the label {np.atleast_1d(labels)[tuple(place)]} in row {place[0]}, but "
            f"with {classes} outputs a label must be an integer from 0 to {classes - 1}, or the `ignore_index`."
        )
