"""Inputs from arithmetic, since NumPy's generators may change, and the comparison with release 1's results."""

import functools
import json
import math
import pickle
from collections.abc import Mapping
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent / "release-1"
TOLERANCE = 2e-5  # times the largest number of an array. It allows for float32's rounding over a few steps.


def wave(*shape, phase=0.0):
    """float32 numbers from -1 to 1, with no ties and no pattern among the rows."""
    count = np.arange(1.0, 1 + math.prod(shape))
    return np.sin(0.37 * count**2 + phase).reshape(shape).astype(np.float32)


def with_fixed_weights(model):
    """The model, with arithmetic in place of the weights that it drew. Equal ones stay equal, as shared ones must."""
    weights, phases = model.state_dict(), {}
    for name, weight in sorted(weights.items()):
        if "running_" not in name and weight.dtype.kind == "f":
            weights[name] = 0.7 * wave(*weight.shape, phase=phases.setdefault(weight.tobytes(), len(phases)))
    model.load_state_dict(weights)
    return model


def plain(result):
    """A result as JSON holds it. An array keeps its dtype and its shape."""
    if isinstance(result, Mapping):
        return {key: plain(value) for key, value in result.items()}
    if isinstance(result, list | tuple):
        return [plain(item) for item in result]
    if isinstance(result, np.ndarray):
        return {"dtype": result.dtype.name, "shape": list(result.shape), "elements": plain(result.ravel().tolist())}
    if isinstance(result, np.generic):
        return plain(result.item())
    return float(f"{result:.8g}") if isinstance(result, float) else result


def assert_repeats(result, recorded):
    """Floats may differ by rounding. All else must be equal."""
    _compare(plain(result), recorded, "result")


def _compare(actual, expected, where):
    assert type(actual) is type(expected), f"{where} is {actual!r}, and was {expected!r}"
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), f"{where} has {sorted(actual)}, and had {sorted(expected)}"
        for key, value in expected.items():
            _compare(actual[key], value, f"{where}[{key!r}]")
    elif isinstance(expected, list) and not (expected and all(isinstance(item, float) for item in expected)):
        assert len(actual) == len(expected), f"{where} is {actual!r}, and was {expected!r}"
        for position, value in enumerate(expected):
            _compare(actual[position], value, f"{where}[{position}]")
    elif isinstance(expected, list | float):
        limit = TOLERANCE * np.abs(expected).max()
        np.testing.assert_allclose(actual, expected, rtol=0, atol=limit, err_msg=where, strict=True)
    else:
        assert actual == expected, f"{where} is {actual!r}, and was {expected!r}"


@functools.cache
def recorded(part):
    """Release 1's results, by name, for "models", "objects" or "program"."""
    return json.loads((FOLDER / f"{part}.json").read_text())


@functools.cache
def pickles():
    """The bytes of each pickle, by name. They are apart, so that one that no longer opens hides no other."""
    return pickle.loads((FOLDER / "objects.pickle").read_bytes())
