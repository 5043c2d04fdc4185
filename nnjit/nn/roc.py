"""The area under the ROC curve of a whole data set, from the ranks of its scores. A label of -1 is left out."""

import math
from collections.abc import Iterable

import numpy as np


def mean_area(scores: np.ndarray, labels: np.ndarray) -> float:
    """The mean over the columns, each of which has its own labels of 0 and 1."""
    return _mean_area((column[own == 1], column[own == 0]) for column, own in zip(scores.T, labels.T, strict=True))


def mean_area_of_classes(scores: np.ndarray, labels: np.ndarray, are_logits: bool) -> float:
    """The mean over the classes, each against the rest. With two classes, that of class 1."""
    scores, labels = scores[labels >= 0], labels[labels >= 0]
    by_class = _log_odds(scores) if are_logits else scores.T
    classes = range(1 if len(by_class) == 2 else 0, len(by_class))
    return _mean_area((by_class[each][labels == each], by_class[each][labels != each]) for each in classes)


def _mean_area(groups: Iterable[tuple[np.ndarray, np.ndarray]]) -> float:
    """Of the groups of positives and negatives that have some of both. NaN if none has."""
    areas = [_area(positives, negatives) for positives, negatives in groups if len(positives) and len(negatives)]
    return float(np.mean(areas)) if areas else math.nan


def _area(positives: np.ndarray, negatives: np.ndarray) -> float:
    positives, negatives = np.sort(positives), np.sort(negatives)  # the search is quicker for keys in order
    if np.isnan(positives[-1]) or np.isnan(negatives[-1]):
        return math.nan
    below, not_above = negatives.searchsorted(positives, "left"), negatives.searchsorted(positives, "right")
    return int(below.sum() + not_above.sum()) / (2 * len(positives) * len(negatives))


def _log_odds(logits: np.ndarray) -> np.ndarray:
    """A row for each class. It ranks as the probabilities do, but still tells apart those that would round to 1."""
    logits = logits.T.astype(np.float64, order="C")
    with np.errstate(all="ignore"):  # a masked class has a logit of -inf
        if len(logits) == 2:
            return logits - logits[::-1]
        logits -= logits.max(0)
        terms, others = np.exp(logits), np.zeros_like(logits)
        # Those before a class plus those after it. The total less its own term would cancel.
        others[1:] += terms[:-1].cumsum(0)
        others[:-1] += terms[:0:-1].cumsum(0)[::-1]
        return logits - np.log(others)
