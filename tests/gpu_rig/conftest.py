import numpy as np
import pytest

from nnjit.backends.cuda import open_device
from nnjit.backends.device import Settings
from tests import gpu_rig


class _Skipped(pytest.Module):
    def collect(self):
        pytest.skip(gpu_rig.unavailable())


def pytest_pycollect_makemodule(module_path, parent):
    """With neither the rig nor a card these files may not even import, so skip each one whole."""
    has_gpu = gpu_rig.installed() or parent.config.getoption("--gpu")
    return None if has_gpu else _Skipped.from_parent(parent, path=module_path)


@pytest.fixture
def gpu():
    return open_device(0)


@pytest.fixture
def put(gpu):
    """Copies a host array to the GPU."""

    def put(values):
        array = gpu.empty(values.shape, values.dtype)
        gpu.write(array, values)
        return array

    return put


@pytest.fixture
def run(gpu, put):
    """Launches a kernel once, on copies of any NumPy arrays, and returns what the last argument then holds."""

    def run(kernel, grid, block, *args, shared=0):
        args = [put(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
        program = gpu.program(Settings())
        program.launch(kernel, grid, block, *args, shared=shared)
        program.finish()
        program.run()
        return gpu.read(args[-1])

    return run
