"""The ops that let a plan run step after step without the host: one fetches a batch, one logs a result."""

from dataclasses import dataclass

import numpy as np

from nnjit.graph import Op, Spec


@dataclass(frozen=True)
class TakeBatch(Op):
    """(data, batches, step) -> data[batches[step]], where `batches` has a row of row numbers for each step."""

    def infer(self, data: Spec, batches: Spec, step: Spec) -> Spec:
        return data.with_shape((batches.shape[1], *data.shape[1:]))

    def reference(self, data: np.ndarray, batches: np.ndarray, step: np.ndarray) -> np.ndarray:
        return data[batches[step]]


@dataclass(frozen=True)
class Record(Op):
    """(log, step, value): log[step] = value, in place."""

    def infer(self, log: Spec, step: Spec, value: Spec) -> Spec:
        return log

    def overwrites(self, input_count: int) -> dict[int, int]:
        return {0: 0}

    def reference(self, log: np.ndarray, step: np.ndarray, value: np.ndarray) -> np.ndarray:
        log = log.copy()
        log[step] = value
        return log
