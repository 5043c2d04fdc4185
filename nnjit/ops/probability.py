"""The module in which pickles of release 1 look for what `softmax.py` defines."""

from nnjit.ops.softmax import Softmax, log_softmax, softmax

__all__ = ["Softmax", "log_softmax", "softmax"]
