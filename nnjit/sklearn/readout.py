"""How a classifier's outputs stand for classes: which loss trains them, and how they become probabilities."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.special import log_expit, log_softmax

from nnjit.errors import ShapeError
from nnjit.graph import Value
from nnjit.nn import links
from nnjit.nn.losses import BinaryCrossEntropy, CrossEntropy, LogLoss, Loss, as_loss
from nnjit.ops.softmax import Softmax


class Readout(NamedTuple):
    width: int
    is_multilabel: bool
    is_yes_or_no: bool  # whether each output answers for its own class, rather than competing with the others
    gives_logits: bool

    @classmethod
    def with_loss(cls, output: Value, classes: int, is_multilabel: bool, given: Any) -> tuple[Readout, Loss]:
        width = math.prod(output.shape[1:])
        if width != classes and (is_multilabel or (width, classes) != (1, 2)):
            raise ShapeError(
                f"`y` has {classes} {'labels' if is_multilabel else 'classes'}, but the net gives {width} outputs. "
                f"End it in `Linear({classes})`, or let `net` be a function of the number of outputs."
            )
        loss = None if given is None else as_loss(given)
        has_sigmoid, has_softmax = links.before_sigmoid(output) is not None, links.before_softmax(output) is not None
        is_yes_or_no = is_multilabel or width == 1 or isinstance(loss, BinaryCrossEntropy)
        is_yes_or_no |= has_sigmoid and not isinstance(loss, CrossEntropy)
        if loss is None:
            last = links.final_activation(output)
            has_log_softmax = isinstance(last, Softmax) and last.log  # its outputs are logits too
            loss = BinaryCrossEntropy() if is_yes_or_no else CrossEntropy(from_logits=has_log_softmax or None)
        declared = loss.from_logits if isinstance(loss, LogLoss) else None
        gives_logits = not (has_sigmoid or has_softmax) if declared is None else declared
        return cls(width, is_multilabel, is_yes_or_no, gives_logits), loss

    def targets(self, labels: np.ndarray) -> np.ndarray:
        """The loss's targets, from class numbers or a multilabel matrix."""
        if not self.is_yes_or_no:
            return labels
        is_as_wide = self.is_multilabel or self.width == 1
        return (labels if is_as_wide else labels[:, None] == np.arange(self.width)).astype(np.float32)

    def log_probabilities(self, outputs: np.ndarray) -> np.ndarray:
        """A column for each class or label."""
        if self.width == 1:
            outputs = np.hstack([-outputs if self.gives_logits else 1 - outputs, outputs])
        if self.gives_logits:
            logs = log_expit(outputs) if self.is_yes_or_no else outputs
        else:
            logs = np.log(np.maximum(outputs, np.finfo(outputs.dtype).tiny))  # a row of zeros must still normalise
        return logs if self.is_multilabel else log_softmax(logs, axis=1)
