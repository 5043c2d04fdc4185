"""The contract that every layer keeps."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nnjit.testing.checks import assert_slope, weighted_sum
from nnjit.testing.comparison import assert_close, blaming, devices_to_check, largest
from nnjit.training.model import Model

ROWS, OTHER_SEED = 5, 8191
SLOPE_TOLERANCE = 1e-6
CANCELLED = (
    1e-12  # a share of the largest result that is only rounding, as is the gradient of a bias before a batch norm
)


def check_layer(
    layer: Any,
    input_shape: Any,
    devices: str | Sequence[str] | None = None,
    *,
    x: ArrayLike | Sequence[ArrayLike] | None = None,
    dtype: DTypeLike = "float32",
    tolerance: float | None = None,
    floor: float = 1.0,
) -> None:
    """Raise `AssertionError` unless a layer, or a whole net, keeps the contract of one.

    In training and in inference, its gradients match finite differences, and each device gives the reference's
    outputs and gradients. In inference, a batch equals its rows one at a time.

    Args:
        input_shape: of one sample; a list of shapes for a layer with several inputs.
        devices: by default the CPU and, if there is one, the GPU.
        x: a batch of inputs, for a layer that takes integers or only some numbers. The default is normal noise.
        tolerance, floor: as in `assert_close`.
    """
    # Seed 0 may have drawn `x`, and a cotangent that equals the input makes a norm's gradient cancel.
    random = np.random.default_rng(0 if x is None else OTHER_SEED)
    is_listed = isinstance(input_shape, list) and not all(map(np.isscalar, input_shape))
    if x is None:
        shapes = input_shape if is_listed else [input_shape]
        given: Any = [random.standard_normal(np.append(ROWS, shape).astype(int)) for shape in shapes]
    else:
        given = x if is_listed else [x]
    inputs = [array.astype(dtype) if array.dtype.kind == "f" else array for array in map(np.asarray, given)]
    input_dtypes = [None if array.dtype.kind == "f" else array.dtype for array in inputs]

    def probe(device: str, dtype: DTypeLike) -> _Probe:
        input_dtype = input_dtypes if is_listed else input_dtypes[0]
        return _Probe(Model(layer, input_shape, device=device, dtype=dtype, input_dtype=input_dtype, seed=0), is_listed)

    reference = probe("reference", dtype)
    outputs = reference.outputs(inputs, training=False)
    cotangents = [random.standard_normal(output.shape).astype(dtype) for output in outputs]
    # First weights are often zeros and ones, which hide mistakes.
    weights, trained = reference.model.state_dict(), reference.gradients(inputs, cotangents, training=False)
    for name in sorted(weights.keys() & trained.keys()):
        weights[name] = np.asarray(weights[name] + 0.1 * random.standard_normal(weights[name].shape), dtype)
    reference.load(weights)

    with blaming(f"{layer!r}, a batch against its rows one at a time"):
        rows = [reference.outputs([array[[row]] for array in inputs], False) for row in range(len(inputs[0]))]
        for whole, *parts in zip(reference.outputs(inputs, False), *rows, strict=True):
            assert_close(whole, np.concatenate(parts), tolerance, floor=floor)
    exact, others = probe("reference", "float64"), {name: probe(name, dtype) for name in devices_to_check(devices)}
    for training in (True, False):
        mode = "training" if training else "inference"
        with blaming(f"{layer!r} in {mode}"):
            exact.assert_slopes(weights, inputs, cotangents, training, floor)
        expected = reference.results(inputs, cotangents, training)
        terms = min(1.0, max(map(largest, expected.values())))
        for device, other in others.items():
            other.load(weights)
            for name, actual in other.results(inputs, cotangents, training).items():
                with blaming(f"{layer!r} in {mode} on {device}, {name}"):
                    has_cancelled = largest(expected[name]) < CANCELLED * terms
                    assert_close(actual, expected[name], tolerance, floor=max(floor, terms * has_cancelled))


class _Probe:
    """A model that takes and gives lists, however many inputs and outputs it has."""

    def __init__(self, model: Model, is_listed: bool) -> None:
        self.model, self._is_listed = model, is_listed

    def load(self, weights: dict[str, np.ndarray]) -> None:
        """A shared weight has several names, and takes the value under the first."""
        aliases = self.model._network.aliases
        self.model.load_state_dict({name: weights[aliases.get(name, name)] for name in weights})

    def outputs(self, inputs: list[np.ndarray], training: bool) -> list[np.ndarray]:
        result = self.model.predict(inputs if self._is_listed else inputs[0], training=training)
        return result if isinstance(result, list) else [result]

    def gradients(
        self, inputs: list[np.ndarray], cotangents: list[np.ndarray], training: bool
    ) -> dict[Any, np.ndarray]:
        """The gradients, keyed by a weight's name or an input's position."""
        cotangent = cotangents if self.model._network.lists_outputs else cotangents[0]
        of_x, of_weights = self.model.backward(inputs if self._is_listed else inputs[0], cotangent, training=training)
        of_inputs = enumerate(of_x if self._is_listed else [of_x])
        return {**{position: each for position, each in of_inputs if each is not None}, **of_weights}

    def results(self, inputs: list[np.ndarray], cotangents: list[np.ndarray], training: bool) -> dict[str, np.ndarray]:
        outputs = {f"output {position}": each for position, each in enumerate(self.outputs(inputs, training))}
        return outputs | {_label(key): each for key, each in self.gradients(inputs, cotangents, training).items()}

    def assert_slopes(
        self,
        weights: dict[str, np.ndarray],
        inputs: list[np.ndarray],
        cotangents: list[np.ndarray],
        training: bool,
        floor: float,
    ) -> None:
        point: dict[Any, np.ndarray] = {**dict(enumerate(inputs)), **weights}

        def objective(key: int | str, moved: np.ndarray) -> float:
            at = point | {key: moved}
            self.load({name: at[name] for name in weights})
            outputs = self.outputs([at[position] for position in range(len(inputs))], training)
            return sum(map(weighted_sum, cotangents, outputs))

        self.load(weights)
        for key, gradient in self.gradients(inputs, cotangents, training).items():
            with blaming(_label(key)):
                assert_slope(partial(objective, key), point[key], gradient, SLOPE_TOLERANCE, floor)


def _label(key: int | str) -> str:
    return f"the gradient of input {key}" if isinstance(key, int) else f"the gradient of {key}"
