"""`python -m tests.gpu_rig nnjit demo --device cuda` runs a module, with the rig for a GPU."""

import runpy
import sys

from . import install

install()
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
