"""From scikit-learn's conventions to the arguments of `Model`."""

import inspect
import numbers
import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from sklearn.utils import check_array, check_random_state

from nnjit.compiler.settings import usable_cores
from nnjit.errors import DataError, ShapeError
from nnjit.nn.layers import Flatten, Linear, ReLU
from nnjit.nn.module import Module, Sequential
from nnjit.support.options import whole_length, whole_number
from nnjit.training.building import checked_seed


def perceptron(widths: Any, outputs: int, *, flatten: bool) -> Sequential:
    """The default ReLU perceptron. Its weights start as those of scikit-learn's own do."""
    linear = partial(Linear, weight_init="glorot_uniform")
    are_several = isinstance(widths, Iterable) and not isinstance(widths, str)
    sizes = [whole_length("hidden_layer_sizes", width) for width in (widths if are_several else [widths])]
    hidden = [layer for size in sizes for layer in (linear(size), ReLU())]
    return Sequential(*[Flatten()] * flatten, *hidden, linear(outputs))


def made_by(maker: Any, outputs: int, options: Mapping[str, Any]) -> Module:
    expected = "`net` must be a net, or a function or class that makes one from the number of outputs"
    try:
        inspect.signature(maker).bind(outputs, **options)
    except TypeError as error:
        raise DataError(f"{expected}{' and `net_options`' * bool(options)}, but got {maker!r}: {error}.") from None
    if not isinstance(net := maker(outputs, **options), Module):
        raise DataError(f"{expected}, but it made {net!r}. Put a function of `nnjit.ops` in a `Sequential`.")
    return net


def floats_for(dtypes: Iterable[np.dtype]) -> np.dtype:
    """The narrower of a model's two types that holds all of these exactly."""
    return np.dtype(np.float32 if all(np.can_cast(dtype, np.float32) for dtype in dtypes) else np.float64)


def seed_from(random_state: Any) -> int:
    """A seed from scikit-learn's `random_state`. An integer is the seed itself, so a `Model` can repeat the fit."""
    if isinstance(random_state, numbers.Integral):
        return checked_seed(whole_number("random_state", random_state, least=0))
    if not (random_state is None or isinstance(random_state, np.random.RandomState)):
        raise DataError(f"`random_state` must be an integer, a `RandomState` or None, but got {random_state!r}.")
    return int(check_random_state(random_state).randint(2**63, dtype=np.int64))


def allowed_threads() -> int | None:
    """The limit in OMP_NUM_THREADS, if any, through which joblib divides the cores among its workers."""
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(limit), usable_cores()) if limit.isdecimal() and int(limit) else None


def row_weights(given: Any, rows: int) -> np.ndarray | None:
    if given is None:
        return None
    listed = np.full(rows, given) if isinstance(given, numbers.Real) else given
    weights = check_array(listed, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (rows,):
        raise ShapeError(f"`sample_weight` must have one number for each of {rows} rows, but it is {weights.shape}.")
    if weights.min() < 0:
        raise DataError(f"`sample_weight` must not be negative, but row {weights.argmin()} has {weights.min():g}.")
    if not weights.any():
        raise DataError("`sample_weight` is zero in every row, so there is nothing to learn from.")
    return weights
