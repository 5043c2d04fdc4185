"""The cross-entropy of logits against labels as one op, so that each pass reads a large vocabulary's logits once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnjit import scalar
from nnjit.errors import ShapeError
from nnjit.graph import Node, Op, Spec, Value
from nnjit.graph.conditions import same_shape
from nnjit.ops import reduce
from nnjit.ops.creation import length_value, positions
from nnjit.ops.elementwise import elementwise
from nnjit.ops.shape import expand_dims
from nnjit.ops.softmax import Softmax, log_softmax


@dataclass(frozen=True)
class SoftmaxCrossEntropy(Op, saved_as="op.softmax_cross_entropy"):
    """(logits, labels) -> (-log_softmax(logits)[label] for each row, softmax(logits))

    The classes are on the last axis. A label that is none of them gives a loss of 0, and no gradient.
    """

    @property
    def residual_count(self) -> int:
        return 1

    def infer(self, logits: Spec, labels: Spec) -> tuple[Spec, Spec]:
        Softmax(logits.ndim - 1, log=True).infer(logits)
        if labels.dtype != np.int64 or not same_shape(labels.shape, logits.shape[:-1]):
            raise ShapeError(f"expected integer labels {logits.shape[:-1]} for logits {logits.shape}, but got {labels}")
        return logits.with_shape(logits.shape[:-1]), logits

    def reference(self, logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        logs = Softmax(-1, log=True).reference(logits)
        return np.where(labels[..., None] == np.arange(logits.shape[-1]), -logs, 0).sum(-1), np.exp(logs)

    def decompose(self, logits: Value, labels: Value) -> tuple[Value, Value]:
        logs = log_softmax(logits)
        return label_losses(logs, labels), np.exp(logs)

    def gradient(self, node: Node, cotangent: Value) -> list[Value | None]:
        probabilities, count = node.outputs[1], node.outputs[1].shape[-1]
        by_row = (expand_dims(x, -1) for x in (cotangent, node.inputs[1]))
        operands = probabilities, *by_row, positions(count), length_value(count)
        return [elementwise(_slope, *operands, name=f"{self.name} gradient"), None]

    def keeps_rows_independent(self, batched: Sequence[bool]) -> bool:
        return True


def label_losses(log_probabilities: Value, labels: Value) -> Value:
    """Minus the element of each row that its label names, or 0 if it names none."""
    classes = positions(log_probabilities.shape[-1])
    return reduce.sum(elementwise(_term_for_label, log_probabilities, expand_dims(labels, -1), classes), -1)


def _term_for_label(log_probability: Any, label: Any, this_class: Any) -> Any:
    return scalar.where(label == this_class, -log_probability, 0)


def _slope(probability: Any, cotangent: Any, label: Any, this_class: Any, classes: Any) -> Any:
    error = scalar.where(label == this_class, probability - 1, probability)
    return scalar.where((label >= 0) & (label < classes), cotangent * error, 0)
