"""The compiled steps, with C++ in place of the Python that calls their kernels."""

import functools

from benchmarks.contenders import torch_compiled_steps

step = functools.partial(torch_compiled_steps.step, cpp_wrapper=True)
