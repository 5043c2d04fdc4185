"""Every error derives from `NnjitError` and from the built-in that a caller would think to catch."""

__all__ = [
    "DataError",
    "DeviceError",
    "DivergenceError",
    "FormatError",
    "NnjitError",
    "RankError",
    "ShapeError",
    "TraceError",
]


class NnjitError(Exception):
    """The base of all of nnjit's errors."""


class ShapeError(NnjitError, ValueError):
    """Shapes do not fit together."""


class DataError(NnjitError, ValueError):
    """An array or a setting holds a value that cannot be used."""


class TraceError(NnjitError, TypeError):
    """Python code does something that cannot become part of a graph."""


class DeviceError(NnjitError, RuntimeError):
    """A device is missing, out of memory, or cannot run what was asked of it."""


class RankError(NnjitError, RuntimeError):
    """Another process of the group has failed or ended, or is out of step with this one."""


class FormatError(NnjitError, ValueError):
    """A file is damaged or is not what it should be."""


class DivergenceError(NnjitError, FloatingPointError):
    """The loss or a gradient stopped being finite. The update that it would have caused was not made."""
