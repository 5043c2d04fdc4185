"""Makes Python functions callable as the driver's API, under the name `libcuda.so.1`."""

import ctypes
import gc
import inspect
import os
import threading
import traceback

from cuda.bindings.driver import CUresult

from .machine import KernelFault, Refusal
from .products import shared_library

_callbacks = {}
_one_call_at_a_time = threading.RLock()
last_refusal = threading.local()


def entry_point(function):
    """The function's annotations are the C types of its parameters. What it raises becomes its status."""

    def call(*args):
        with _one_call_at_a_time:
            # The collector would call the driver, to free memory, from inside the driver.
            collecting = gc.isenabled()
            gc.disable()
            try:
                function(*args)
                return CUresult.CUDA_SUCCESS.value
            except Refusal as refusal:
                status, reason = refusal.args
            except KernelFault as fault:
                status, reason = "LAUNCH_FAILED", str(fault)
            except BaseException:  # ctypes would print it and go on
                status, reason = "UNKNOWN", traceback.format_exc()
            finally:
                if collecting:
                    gc.enable()
            last_refusal.reason, last_refusal.name = reason.encode(), f"CUDA_ERROR_{status}".encode()
            return getattr(CUresult, f"CUDA_ERROR_{status}").value

    parameters = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]
    _callbacks[function.__name__.encode()] = ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(call)
    return function


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
def _look_up(name):
    if name not in _callbacks:

        def missing():
            raise Refusal("NOT_SUPPORTED", f"the stand-in driver does not implement {name.decode()}")

        missing.__name__ = name.decode()
        entry_point(missing)
    return ctypes.cast(_callbacks[name], ctypes.c_void_p).value


def install():
    library = shared_library("libcuda.so.1", "libcuda.c")
    ctypes.c_void_p.in_dll(library, "stand_in_lookup").value = ctypes.cast(_look_up, ctypes.c_void_p).value
    if ctypes.CDLL("libcuda.so.1")._handle != library._handle:
        raise RuntimeError("NVIDIA's driver is already loaded. Install the rig before anything touches CUDA.")
    lock = _one_call_at_a_time
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
