"""Arrays and streams on a GPU, as another library would make them."""

import gc

import numpy as np

from nnjit.backends.devices import open_device

PER_THREAD_STREAM = 2
HOST_TRAFFIC = ("uploads", "downloads", "synchronisations", "allocations", "pinned allocations", "frees", "graphs")


def driver(name, *args, device="cuda"):
    from nnjit.backends.cuda.driver import call, cu  # only once a test has asked for a GPU

    with open_device(device).context._current():
        return call(getattr(cu, name), *args)


def new_stream(blocking=False, device="cuda"):
    return int(driver("cuStreamCreate", int(not blocking), device=device))


class GpuArray:
    """A copy of `values`, which nnjit knows only by its interface. `entries` replace those of that."""

    def __init__(self, values, device="cuda", **entries):
        values, self._gpu = np.asarray(values), open_device(device)
        self._array = self._gpu.empty(values.shape, values.dtype)
        self._gpu.write(self._array, values)
        self._gpu.synchronize()
        self.__cuda_array_interface__ = self._array.__cuda_array_interface__ | {"stream": None} | entries

    def numpy(self):
        return self._gpu.read(self._array)

    def rows(self, start, stop):
        view = GpuArray.__new__(GpuArray)
        view._gpu, view._array = self._gpu, self._array[start:stop]
        view.__cuda_array_interface__ = view._array.__cuda_array_interface__ | {"stream": None}
        return view

    def queue_copy(self, source, stream):
        """The rig leaves it undone until something waits for `stream`."""
        driver("cuMemcpyDtoDAsync", self._array.address, source._array.address, self._array.nbytes, stream)

    def seen_from(self, stream):
        """What the next kernel on `stream` would read."""
        values = np.empty(self._array.shape, self._array.dtype)
        driver("cuMemcpyDtoHAsync", values.ctypes.data, self._array.address, values.nbytes, stream)
        driver("cuStreamSynchronize", stream)
        return values


def on_host(array):
    return array.numpy() if isinstance(array, GpuArray) else array


def warm_counts(rig, call, times=3):
    """What the driver does in some calls, after the first two."""
    call(), call()
    gc.collect()
    with rig.counting() as counts:
        for _ in range(times):
            call()
    return counts


def host_traffic(counts):
    """Whatever copies to or from the host, allocates, or makes the host wait."""
    return {name: counts[name] for name in HOST_TRAFFIC if counts[name]}
