"""The table of ops: for each, a recipe for cases. The tests and `python -m nnjit check` run over it.

A test fails for a built-in op with a kernel or a decomposition but no row. Sizes reach past several tiles of every
kernel, and `few` cases are small enough for finite differences and for Numba's CUDA simulator.
"""

from nnjit.backends.registry import import_modules
from nnjit.testing.table.rows import ROWS

__all__ = ["ROWS"]

import_modules(__name__, __path__)
