"""Checks of the settings that users give."""

import difflib
import inspect
import math
import numbers
import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from nnjit.errors import DataError, NnjitError, ShapeError


def whole_number(name: str, value: object, least: int = 1, *, error: type[NnjitError] = DataError) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise error(f"`{name}` must be an integer of at least {least}, but got {value!r}.")
    return int(value)


def whole_length(name: str, value: object, least: int = 1) -> int:
    """`whole_number` for the length of an axis, so that it raises `ShapeError`."""
    return whole_number(name, value, least, error=ShapeError)


def real_number(
    name: str, value: object, least: float = -math.inf, most: float = math.inf, *, exclusive: Iterable[float] = ()
) -> float:
    """`value` as a finite float from `least` to `most`, leaving out the ends in `exclusive`."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
        if math.isfinite(number) and least <= number <= most and number not in exclusive:
            return number
    if math.isfinite(least + most) and not exclusive:
        raise DataError(f"`{name}` must be a finite number from {least:g} to {most:g}, but got {value!r}.")
    low = "" if least == -math.inf else f" {'above' if least in exclusive else 'of at least'} {least:g}"
    high = "" if most == math.inf else f" {'below' if most in exclusive else 'at most'} {most:g}"
    raise DataError(f"`{name}` must be a finite number{low}{' and' * bool(low and high)}{high}, but got {value!r}.")


def positive(name: str, value: object) -> float:
    return real_number(name, value, least=0, exclusive=[0])


def non_negative(name: str, value: object) -> float:
    return real_number(name, value, least=0)


def fraction(name: str, value: object) -> float:
    return real_number(name, value, least=0, most=1)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise DataError(f"`{name}` must be True or False, but got {value!r}.")
    return bool(value)


def flag_or_level(name: str, value: object) -> bool:
    """`flag`, but an integer passes too, since Keras's users write `verbose=0`."""
    return bool(value) if isinstance(value, numbers.Integral) else flag(name, value)


def as_paths(name: str, given: object) -> list[str]:
    paths: list[Any] = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(path, str) for path in paths):
        raise DataError(f'`{name}` must be paths of layers, as text such as "0" or "block.conv", but got {given!r}.')
    return paths


def function_name(function: object) -> str:
    inner = getattr(function, "func", function)  # of a partial
    return getattr(inner, "__name__", type(inner).__name__).strip("<>")


def require_arguments(function: Callable[..., Any], role: str, *names: str) -> None:
    """Refuse now a function that would fail only when it is first called, which may be an epoch later."""
    try:
        inspect.signature(function, follow_wrapped=False).bind(*names)
    except TypeError as error:
        raise DataError(
            f"{role} must be a function of ({', '.join(names)}), but {function!r} is not: {error}."
        ) from None
    except ValueError:  # it does not say what it takes
        pass


def unknown(kind: str, name: object, known: Iterable[str]) -> DataError:
    """The error for a name that is not among `known`."""
    choices = list(known)
    close = difflib.get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return DataError(f"There is no {kind} {name!r}.{hint} The choices are {listed(choices) or 'none'}.")


def listed(names: Iterable[object], most: int = 12) -> str:
    texts = [repr(name) for name in names]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")


def checked_path(path: Any) -> str | os.PathLike[str]:
    if not isinstance(path, str | os.PathLike):
        raise DataError(f"`path` must be a str or a Path, but got a {type(path).__name__}.")
    return path
