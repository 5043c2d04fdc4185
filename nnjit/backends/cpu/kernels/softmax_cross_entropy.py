"""Cross-entropy from logits and labels, a block of rows at a time, so that every pass but the first is in cache."""

import functools
from typing import Any

import numpy as np

from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.intrinsics import larger
from nnjit.backends.cpu.kernels.reduce import BLOCK
from nnjit.backends.cpu.kernels.softmax import total_of
from nnjit.backends.cpu.maths import library
from nnjit.backends.cpu.program import CpuProgram
from nnjit.backends.registry import Call, kernel
from nnjit.backends.strides import flat
from nnjit.ops.softmax_cross_entropy import SoftmaxCrossEntropy

NANOSECONDS_AN_ELEMENT = 1.5


@functools.cache
def _cross_entropy_rows(dtype: np.dtype) -> Any:
    exp, log = library(dtype)["exp"], library(dtype)["log"]

    @njit
    def cross_entropy_rows(x: np.ndarray, labels: np.ndarray, width: int, losses: np.ndarray, y: np.ndarray) -> None:
        """`exp` runs over a block as one vector, since a row may be shorter than a register."""
        number, rows_a_block = x.dtype.type, max(BLOCK // width, 1)
        for first in range(0, len(labels), rows_a_block):
            end = min(first + rows_a_block, len(labels))
            for row in range(first, end):
                logits, shifted, top = x[row * width :], y[row * width :], x[row * width]
                for i in range(width):
                    top = larger(top, logits[i])
                for i in range(width):
                    shifted[i] = logits[i] - top
                losses[row] = shifted[labels[row]] if 0 <= labels[row] < width else number(0)
            block = y[first * width : end * width]
            for i in range(len(block)):
                block[i] = exp(block[i])
            for row in range(first, end):
                terms = y[row * width : (row + 1) * width]
                total = number(total_of(terms))
                if 0 <= labels[row] < width:
                    losses[row] = log(total) - losses[row]
                scale = number(1) / total
                for i in range(width):
                    terms[i] *= scale

    return cross_entropy_rows


@kernel(SoftmaxCrossEntropy, "cpu")
def row_cross_entropy(program: CpuProgram, call: Call) -> None:
    x, labels, losses, y = map(flat, (*call.inputs, *call.outputs))
    width, rows_of = call.inputs[0].shape[-1], _cross_entropy_rows(x.dtype)
    x, y = x.reshape(-1, width), y.reshape(-1, width)
    program.launch_shards(
        [(rows_of, flat(x[rows]), labels[rows], width, losses[rows], flat(y[rows]))]
        for rows in program.split(len(x), NANOSECONDS_AN_ELEMENT * x.size)
    )
