"""Incremental evaluation: keep the first layer's output, and add only the weights of the inputs that change."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import types
from numba.core.errors import TypingError
from numba.extending import overload_attribute

from nnjit.backends.cpu import open_device
from nnjit.backends.cpu.intrinsics import word_at
from nnjit.errors import DataError
from nnjit.native import block, positions
from nnjit.native.block import DEPTH
from nnjit.native.calibration import Calibration
from nnjit.native.first_layer import cut_behind_first_layer
from nnjit.native.float_sums import FloatSums
from nnjit.native.frozen import Frozen, inference_graph
from nnjit.native.handle import Handle, HandleType, invoke, method, register
from nnjit.native.int16_sums import Int16Sums
from nnjit.native.operands import (
    ABSENT,
    DTYPES,
    as_input,
    as_output,
    describe,
    describe_lists,
    lists_operand,
    operand,
    require_writable,
)
from nnjit.native.positions import FORGETS, IS_FULL, OPENS, RESTARTS, Ends, Stack
from nnjit.native.running import Row, new_runner
from nnjit.native.stages import POOLS
from nnjit.native.sync import NetIdentity
from nnjit.nn.network import Network
from nnjit.support.options import whole_number

CHANGE, POP, EVALUATE = 1, 2, 3
NOTHING = tuple(ABSENT)


@dataclass
class Origin:
    """What an accumulator and all its copies share."""

    sums: FloatSums | Int16Sums
    rest: Frozen
    outputs: Row
    generation: np.ndarray
    net: NetIdentity
    quantization_error: float = 0.0


class Accumulator(Handle):
    """A snapshot of a model whose first layer is linear, at a position that starts as the input of all zeros.

    It works as a `Predictor` does. Each view that the first layer reads is a slot. A call that raises changes nothing.
    Where the views share one input, `indices` and their numbers may have a row for each slot.
    """

    _maker = "Send the model, and call `accumulator()` there."

    def __init__(
        self,
        network: Network,
        weights: Mapping[str, np.ndarray],
        max_depth: int,
        calibration: Sequence[np.ndarray] | None = None,
        specialize: bool = False,
    ) -> None:
        levels = whole_number("max_depth", max_depth, least=0) + 2  # the root, and one more to draft a change in
        cut = cut_behind_first_layer(graph := inference_graph(network))
        sums = FloatSums(cut) if calibration is None else Int16Sums(cut, Calibration(graph, cut, calibration))
        sums.load(weights)
        frozen, layer, head = Frozen(sums.rest, weights), sums.layer, block.new_head()
        rest, relocations = new_runner(frozen, 1, specialize)
        rows = open_device().empty((levels, cut.slots, len(layer.bias)), layer.bias.dtype)
        rows[0] = layer.bias
        stack = Stack(rows, np.zeros((levels, cut.slots), np.int64), np.zeros(1, np.int64), int(cut.is_stacked))
        extra_count = sum(value.spec.with_batch(1).size for value in cut.extras)
        ends = Ends(len(sums.rest.inputs) - len(cut.extras), extra_count, Row.of(sums.rest.outputs))
        methods = [
            (sums.change, ABSENT, ABSENT, 0, 0, layer, stack, head),
            (positions.pop, 0, head),
            (sums.evaluate, ABSENT, ABSENT, 0, ends, layer, rest, stack, head),
        ]
        shared = [*frozen.shared, *POOLS, *sums.shared, stack.generation]
        origin = Origin(sums, frozen, ends.outputs, stack.generation, NetIdentity(network, graph, "accumulator"))
        self._adopt(block.pack(head, methods, relocations, shared), origin)
        self._measure_error(weights)

    @property
    def depth(self) -> int:
        """How many pushes there are to pop."""
        return self._block.head[DEPTH]

    @property
    def quantization_error(self) -> float:
        """From Python only: the RMS error on the calibration over the RMS of the output. It is 0 without `quantize`."""
        return self._origin.quantization_error

    def refresh(self, x: Any, slot: int = 0, keep_history: bool = False) -> None:
        """Start from a full input, of one slot or of all end to end.

        The position becomes the root, unless `keep_history` leaves the way back open.
        """
        x, flags = as_input(x, "x"), RESTARTS | IS_FULL | (0 if keep_history else FORGETS)
        self._block.invoke(CHANGE, *ABSENT, *describe(x, "x"), _checked_slot(slot), flags)

    def refresh_sparse(self, indices: Any, values: Any = None, slot: int = 0, keep_history: bool = False) -> None:
        """`refresh` from an input that is zero but for `values`, or ones, at `indices`. An index of -1 is padding."""
        indices = as_input(indices, "indices")
        values = np.ones(indices.size, bool) if values is None else values
        self._change(indices, values, "values", slot, RESTARTS | (0 if keep_history else FORGETS))

    def push(self, indices: Any, deltas: Any, slot: int = 0) -> None:
        """Open a new position, in which x[indices] += deltas. Repeated indices add up."""
        self._change(indices, deltas, "deltas", slot, OPENS)

    def update(self, indices: Any, deltas: Any, slot: int = 0) -> None:
        """x[indices] += deltas, in the current position."""
        self._change(indices, deltas, "deltas", slot, 0)

    def pop(self) -> None:
        """Go back, exactly, to the position before the last `push`, in every slot."""
        self._block.invoke(POP, 0)

    def evaluate(self, out: np.ndarray, swap: bool = False, extra: Any = None) -> None:
        """Write the net's output into `out`. With `swap`, the two slots change places.

        `extra` holds the net's other inputs end to end, such as the index of an output bucket.
        """
        extra_words = ABSENT if extra is None else describe(extra := as_input(extra, "extra"), "extra")
        self._block.invoke(EVALUATE, *describe(as_output(out, "out"), "out"), *extra_words, bool(swap))

    def sync(self, model: Any) -> None:
        """Take the weights of a model of the same net. Copies take them too, so none should be running.

        The sums are then out of date, and `evaluate` raises until each slot has been refreshed.
        """
        origin = self._origin
        with origin.net.weights_of(model) as weights:
            origin.sums.load(weights)
            origin.generation[0] += 1
            origin.rest.load(weights)
            self._measure_error(weights)

    def _measure_error(self, weights: Mapping[str, np.ndarray]) -> None:
        origin = self._origin
        if not isinstance(origin.sums, Int16Sums):
            return
        twin, error, size = self.copy(), 0.0, 0.0
        for chunk in origin.sums.calibration.chunks(weights):
            outs = np.empty(chunk.outputs.shape, DTYPES[origin.outputs.kind])
            for row, out in enumerate(outs):
                for slot, (indices, values) in enumerate(chunk.lists):
                    twin.refresh_sparse(indices[row], values[row], slot)
                twin.evaluate(out, extra=chunk.extras[row])
            error, size = error + ((outs - chunk.outputs) ** 2).sum(), size + (chunk.outputs**2).sum()
        origin.quantization_error = math.sqrt(error / size) if size else math.inf if error else 0.0

    def _change(self, indices: Any, values: Any, name: str, slot: int, flags: int) -> None:
        indices, values = as_input(indices, "indices"), as_input(values, name)
        self._block.invoke(
            CHANGE, *describe_lists(indices, "indices"), *describe(values, name), _checked_slot(slot), flags
        )


def _checked_slot(slot: Any) -> int:
    if not (isinstance(slot, int | np.integer) and abs(int(slot)) < 2**63):
        raise DataError(f"`slot` must be a small integer, but got {slot!r}.")
    return slot  # type: ignore[return-value]


class AccumulatorType(HandleType):
    pass


register(AccumulatorType, Accumulator)


def _require_integer(slot: Any) -> None:
    if not isinstance(slot, int | types.Integer | types.Boolean | types.Omitted):
        raise TypingError(f"nnjit expected an integer for `slot`, but got {slot}.")


@overload_attribute(AccumulatorType, "depth")
def _compiled_depth(self: Any) -> Any:
    def depth(self: Any) -> int:
        return word_at(self._address + 8 * DEPTH)

    return depth


@method(Accumulator, "refresh")
def _compiled_refresh(self: Any, x: Any, slot: Any = 0, keep_history: Any = False) -> Any:
    _require_integer(slot)

    def refresh(self: Any, x: Any, slot: Any = 0, keep_history: Any = False) -> None:
        flags = RESTARTS | IS_FULL | (0 if keep_history else FORGETS)
        invoke(self._address, CHANGE, NOTHING + operand(x) + (np.int64(slot), flags))

    return refresh


def _is_none(argument: Any) -> bool:
    return argument is None or isinstance(argument, types.NoneType | types.Omitted)


@method(Accumulator, "refresh_sparse")
def _compiled_refresh_sparse(
    self: Any, indices: Any, values: Any = None, slot: Any = 0, keep_history: Any = False
) -> Any:
    _require_integer(slot)

    def from_values(self: Any, indices: Any, values: Any = None, slot: Any = 0, keep_history: Any = False) -> None:
        flags = RESTARTS | (0 if keep_history else FORGETS)
        invoke(self._address, CHANGE, lists_operand(indices) + operand(values) + (np.int64(slot), flags))

    def from_ones(self: Any, indices: Any, values: Any = None, slot: Any = 0, keep_history: Any = False) -> None:
        flags, listed, one = RESTARTS | (0 if keep_history else FORGETS), lists_operand(indices), operand(1)
        ones = one[0], one[1], listed[2], 0, 1, 0  # as many as there are indices, with a step of 0
        invoke(self._address, CHANGE, listed + ones + (np.int64(slot), flags))

    return from_ones if _is_none(values) else from_values


@method(Accumulator, "push")
def _compiled_push(self: Any, indices: Any, deltas: Any, slot: Any = 0) -> Any:
    _require_integer(slot)

    def push(self: Any, indices: Any, deltas: Any, slot: Any = 0) -> None:
        invoke(self._address, CHANGE, lists_operand(indices) + operand(deltas) + (np.int64(slot), OPENS))

    return push


@method(Accumulator, "update")
def _compiled_update(self: Any, indices: Any, deltas: Any, slot: Any = 0) -> Any:
    _require_integer(slot)

    def update(self: Any, indices: Any, deltas: Any, slot: Any = 0) -> None:
        invoke(self._address, CHANGE, lists_operand(indices) + operand(deltas) + (np.int64(slot), 0))

    return update


@method(Accumulator, "pop")
def _compiled_pop(self: Any) -> Any:
    def pop(self: Any) -> None:
        invoke(self._address, POP, (0,))

    return pop


@method(Accumulator, "evaluate")
def _compiled_evaluate(self: Any, out: Any, swap: Any = False, extra: Any = None) -> Any:
    require_writable(out)

    def with_extra(self: Any, out: Any, swap: Any = False, extra: Any = None) -> None:
        invoke(self._address, EVALUATE, operand(out) + operand(extra) + (1 if swap else 0,))

    def without_extra(self: Any, out: Any, swap: Any = False, extra: Any = None) -> None:
        invoke(self._address, EVALUATE, operand(out) + NOTHING + (1 if swap else 0,))

    return without_extra if _is_none(extra) else with_extra
