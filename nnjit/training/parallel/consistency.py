"""Checking that the ranks are about to do the same thing."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from nnjit.data.arrays import downloaded
from nnjit.data.columns import Column
from nnjit.data.examples import Examples
from nnjit.errors import DataError
from nnjit.graph import Spec
from nnjit.io.saving.encode import Describer
from nnjit.nn import losses
from nnjit.nn.updater import Updater
from nnjit.training.state import State

Facts: TypeAlias = dict[str, Any]
"""What ranks must agree on, by its name in errors. Arrays need only be close: machines may round differently."""

SAMPLED_ROWS, SAMPLED_ELEMENTS = 16, 1024
LONGEST_SHOWN = 100
SAME_CALL = "Every rank must build the same model, and pass `fit` the same data and settings."
SAME_DATA = "Each rank takes its own part of the data, so give all of it to every rank, and seed whatever is random."


def require_alike(by_rank: Sequence[Facts]) -> None:
    first, *others = by_rank
    for rank, facts in enumerate(others, 1):
        for name in first | facts:
            ours, theirs = first.get(name), facts.get(name)
            if isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray):
                if not _are_close(ours, theirs):
                    raise DataError(f"Ranks 0 and {rank} differ in {name}. {SAME_DATA}")
            elif ours != theirs:
                is_short = len(f"{ours!r}{theirs!r}") < 2 * LONGEST_SHOWN and not isinstance(ours, bytes)
                values = f": {ours!r} against {theirs!r}" * is_short
                raise DataError(f"Ranks 0 and {rank} differ in {name}{values}. {SAME_CALL}")


def _are_close(ours: np.ndarray, theirs: np.ndarray) -> bool:
    if ours.shape != theirs.shape:
        return False
    return np.array_equal(ours, theirs) or np.allclose(ours, theirs, rtol=1e-3, atol=1e-5, equal_nan=True)


class _RankDescriber(Describer):
    """A describer for which a user's loss or metric is also only its name."""

    def _object(self, thing: Any) -> Any:
        return thing.name if isinstance(thing, losses.OfArrays) else super()._object(thing)

    def digest(self, thing: Any) -> bytes:
        return hashlib.sha256(json.dumps(self(thing)).encode()).digest()


def of_model(state: State) -> Facts:
    """The facts of a model that ranks must share: all but its devices and threads, and what rank 0 sends."""
    network, describe = state.network, _RankDescriber()
    return {
        "the net's inputs": [value.spec for value in network.graph.inputs],
        **{f"the weight '{name}'": variable.spec for name, variable in network.weights.items()},
        "what the net computes": describe.digest(network.without_pins(network.pins).graphs),
        **{f"the values of the net's {name.removeprefix('nnjit/')}": _sample(x) for name, x in describe.arrays.items()},
        "the loss, its weights or the metrics": describe.digest(state.objective),
        "`precision`": state.engine.settings.precision,
        "whether they use device='reference'": state.home == "reference",
    }


def of_settings(updaters: Sequence[Updater]) -> Facts:
    """The optimizers' settings and frozen weights, which a callback may change between two steps."""
    facts: Facts = {}
    for number, updater in enumerate(updaters):
        optimizer = "the optimizer" if len(updaters) == 1 else f"optimizer {number}"
        facts[optimizer] = type(updater.optimizer).__name__
        facts |= {f"{optimizer}'s `{name}`": _RankDescriber()(value) for name, value in vars(updater.optimizer).items()}
        facts["the frozen weights" + f" of {optimizer}" * (len(updaters) > 1)] = sorted(updater.frozen)
    return facts


def of_data(examples: Examples[Column]) -> Facts:
    """The data's shapes, and a sample of its values that is enough to show another order, split or scaling."""
    rows = _evenly(examples.rows, SAMPLED_ROWS)
    facts: Facts = {}
    for column in examples.flat:
        facts[f"the shape of `{column.name}`"] = Spec((len(column), *column.row.shape), column.row.dtype)
        facts[f"the columns of `{column.name}`"] = column.names
        parts = [downloaded(column.array[row : row + 1]) for row in rows] if column.gpu else column.array[rows]
        facts[f"the values of `{column.name}`"] = _sample(np.asarray(parts))
    return facts


def _sample(array: np.ndarray) -> np.ndarray:
    return array.flat[_evenly(array.size, SAMPLED_ELEMENTS)].astype(np.float64)


def _evenly(length: int, most: int) -> np.ndarray:
    count = min(length, most)
    return np.arange(count) * (length - 1) // max(count - 1, 1)
