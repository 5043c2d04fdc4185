from tests.gpu_rig import run_python


def test_importing_loads_only_numpy_and_platformdirs():
    """Every other dependency, Numba too, waits for the feature that needs it."""
    code = """
before = set(sys.modules)
from nnjit import *
print(*sorted({name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names))
"""
    loaded = run_python(code, rig=False).split()
    assert [name for name in loaded if not name.startswith(("_", "cython"))] == ["nnjit", "numpy", "platformdirs"]
