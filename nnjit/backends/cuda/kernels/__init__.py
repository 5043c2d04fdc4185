"""The CUDA kernels. Importing this package registers those of every module in it, and compiles nothing."""

from nnjit.backends.registry import import_modules

import_modules(__name__, __path__)
