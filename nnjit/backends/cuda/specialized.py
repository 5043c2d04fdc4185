"""Specialised code for one thread of a GPU: values are local arrays, and all that is constant lies in `weights`."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nnjit.backends.cuda.kernels.scalar import code_of, larger, library, select, smaller
from nnjit.backends.cuda.threads import device_function
from nnjit.backends.cuda.toolkit import cuda
from nnjit.backends.specialized.products import plain_product
from nnjit.backends.specialized.source import Matrix, Source, Vector, offset
from nnjit.backends.strides import flat
from nnjit.scalar import Formula
from nnjit.scalar.emit import Code

TILE = 8  # sums that share each load of an input
MOST_REGISTER_BYTES = 400  # of intermediate values
ALIGNMENT = 16  # bytes, of each array in `weights`

_functions: dict[str, Any] = {}  # by their text


@device_function
def spoil(out: Any) -> None:
    """A device function cannot raise an error that anyone would see."""
    for i in range(out.size):
        out.flat[i] = np.nan


HELPERS = {"cuda": cuda, "added": operator.add, "select": select, "spoil": spoil}
HELPERS |= {"larger": device_function(larger), "smaller": device_function(smaller)}


class CudaSource(Source):
    """The function `net(weights, x, out)`.

    Args:
        constants: the arrays that it only reads, which `packed` lays end to end as numbers of `dtype`.
        working: those that it computes.
    """

    def __init__(self, constants: Sequence[np.ndarray], working: Sequence[np.ndarray], dtype: np.dtype) -> None:
        super().__init__()
        self._dtype, self._constants = dtype, [flat(array) for array in constants if array.size]
        self._lengths = {Vector.of(array): array.size for array in sorted(working, key=np.size)}
        self.local_bytes = sum(length * vector.dtype.itemsize for vector, length in self._lengths.items())
        self._places: dict[Vector, slice] = {}
        self._preamble: list[str] = []
        self._size = 0
        for array in self._constants:
            start, self._size = self._size, self._size + -(-array.nbytes // ALIGNMENT) * ALIGNMENT // dtype.itemsize
            self._places[Vector.of(array)] = slice(start, self._size)
        self._size = max(self._size, 1)

    def packed(self) -> np.ndarray:
        """What `weights` must hold, from the constants as they are now."""
        weights = np.zeros(self._size, self._dtype)
        for array in self._constants:
            weights[self._places[Vector.of(array)]].view(array.dtype)[: array.size] = array
        return weights

    def product(self, a: Matrix, b: Matrix, bias: np.ndarray | None, c: Matrix) -> None:
        plain_product(self, a, b, bias, c, TILE)

    def count(self, length: int) -> str:
        """Unrolled loops keep values in registers. If those are too few, it is better not to try."""
        return f"{length} + unknown" if self.local_bytes > MOST_REGISTER_BYTES else str(length)

    def code(self, formula: Formula) -> Code:
        return code_of(formula)

    def read_inputs(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        """Check the sizes of the arguments, and copy `x` into row-major inputs."""
        sizes = {"weights": self._size, "x": sum(map(np.size, inputs)), "out": sum(map(np.size, outputs))}
        tests = (f"{name}.size != {size}" for name, size in sizes.items())
        self._spoil_if(" or ".join([*tests, f"weights.itemsize != {self._dtype.itemsize}"]))
        if self.local_bytes > MOST_REGISTER_BYTES:
            self.line("unknown = (weights.strides[0] & 1) * weights.strides[0]  # zero, which the compiler cannot know")
        self._preamble, self._lines = self._lines, []
        for array, ours, theirs in self._end_to_end(inputs, "x"):
            if array.dtype.kind != "f":
                is_finite = f"abs(float32({theirs})) < float32(2.0**63)"
                self._spoil_if(f"not ({is_finite} and x.dtype.type({array.dtype.name}({theirs})) == {theirs})")
            self.line(f"{ours} = {theirs}")

    def write_outputs(self, outputs: Sequence[np.ndarray]) -> None:
        for _, ours, theirs in self._end_to_end(outputs, "out"):
            self.line(f"{theirs} = {ours}")

    def _end_to_end(self, arrays: Sequence[np.ndarray], argument: str) -> Iterator[tuple[np.ndarray, str, str]]:
        """Within a loop over each array: the array, its element, and the same element of the caller's argument."""
        start = 0
        for array in arrays:
            with self.loops(array.size) as [i]:
                yield array, self.at(flat(array), i), f"{argument}.flat[{offset([i], [1], start)}]"
            start += array.size

    def _spoil_if(self, test: str) -> None:
        with self.block(f"if {test}"):
            self.line("spoil(out)")
            self.line("return")

    def text(self) -> str:
        def definition(vector: Vector) -> str:
            if not (place := self._places.get(vector)):
                return f"cuda.local.array({self._lengths.get(vector) or 1}, {vector.stored.name})"
            return f"weights[{place.start}:{place.stop}]" + f".view({vector.stored.name})" * (
                vector.dtype != self._dtype
            )

        return self._text("net(weights, x, out)", definition, self._preamble)

    def function(self) -> Any:
        if (text := self.text()) not in _functions:
            exec(text, namespace := self._namespace(library) | HELPERS)
            _functions[text] = device_function(namespace["net"])
        return _functions[text]
