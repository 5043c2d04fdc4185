"""One node of a chess engine's search: an accumulator in float32 and in int16, beside a loop written by hand."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

import nnjit as nj
from benchmarks.by_hand import aligned

FEATURES, WIDTHS, PIECES, MOVES = 768, (256, 1024), 32, 256
BY_HAND, FLOAT32, INT16 = "By hand, int16", "float32", "int16"


@numba.njit
def search(accumulator: Any, moves: np.ndarray, count: int) -> float:
    """Each node moves one piece in both views, and evaluates the position."""
    out, deltas, total = np.empty(1, np.float32), np.array([[-1, 1], [-1, 1]]), 0.0
    for node in range(count):
        accumulator.push(moves[node % MOVES], deltas)
        accumulator.evaluate(out)
        accumulator.pop()
        total += out[0]
    return total


def search_by_hand(width: int, moves: np.ndarray) -> Callable[[int], object]:
    """The same work as an engine does it: with the width as a constant, one scale, and no checks."""

    @numba.njit
    def search(weight: np.ndarray, head: np.ndarray, moves: np.ndarray, count: int) -> int:
        root, child, total = np.zeros((2, width), np.int16), np.zeros((2, width), np.int16), 0
        for node in range(count):
            score = np.int32(0)
            for view in range(2):
                left, entered = weight[moves[node % MOVES, view, 0]], weight[moves[node % MOVES, view, 1]]
                for j in range(width):
                    child[view, j] = np.int16(root[view, j] - left[j] + entered[j])
                for j in range(width):
                    active = np.int16(min(max(child[view, j], np.int16(0)), np.int16(255)))
                    score = np.int32(score + np.int32(active) * np.int32(head[view, j]))
            total += score
        return total

    rows = aligned(np.random.default_rng(0).integers(-64, 64, (FEATURES + 2, width)).astype(np.int16))
    return lambda count: search(rows[2:], rows[:2], moves, count)


def contenders(width: int) -> dict[str, Callable[[int], object]]:
    random = np.random.default_rng(0)
    moves, boards = random.integers(FEATURES, size=(MOVES, 2, 2)), random.random((200, 2, FEATURES)).argsort() < PIECES
    net = nj.Sequential(nj.Linear(width), nj.ClippedReLU(1.0), nj.Flatten(), nj.Linear(1))
    model = nj.Model(net, (2, FEATURES), device="cpu", threads=1, seed=0)
    floats, integers = (
        model.accumulator(specialize=True, **more) for more in ({}, {"quantize": "int16", "calibration": boards})
    )
    for accumulator in floats, integers:
        accumulator.refresh(boards[0])
    np.testing.assert_allclose(search(integers, moves, 1), search(floats, moves, 1), atol=1e-3)
    (by_hand := search_by_hand(width, moves))(1)
    return {
        BY_HAND: by_hand,
        FLOAT32: lambda count: search(floats, moves, count),
        INT16: lambda count: search(integers, moves, count),
    }
