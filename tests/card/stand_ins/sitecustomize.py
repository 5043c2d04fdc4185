"""Python runs this as it starts, in each process of a rehearsal. It puts the stand-ins in place as they are needed."""

import importlib
import os
import sys
from importlib.machinery import PathFinder


class AfterImport:
    """Calls a function as soon as a module has been imported. Most processes need only one of these slow ones."""

    def __init__(self, name, function):
        self.name, self.function = name, function

    def find_spec(self, name, path, target=None):
        if name != self.name or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_call(module):
            execute(module)
            self.function()

        spec.loader.exec_module = execute_and_call
        return spec


sys.meta_path[:0] = [
    AfterImport("nnjit.backends.cuda", lambda: importlib.import_module("tests.gpu_rig").install()),
    AfterImport("pytest", lambda: importlib.import_module("nnjit.backends.cuda")),  # ahead of conftest.py
    AfterImport("torch", lambda: importlib.import_module("tests.card.torch_cuda").install()),
]
if planted := os.environ.get("PLANTED_FAULTS"):

    def plant():
        importlib.import_module("tests.card.faults").plant(planted.split())

    sys.meta_path.insert(0, AfterImport("benchmarks.card.outcome", plant))  # which each worker imports first
