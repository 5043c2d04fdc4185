"""`function.into`, and arguments that are on a GPU."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import nnjit as nj
from nnjit.backends.devices import open_device
from tests import gpu_rig
from tests.checks import assert_close
from tests.foreign_arrays import PER_THREAD_STREAM, GpuArray, driver, host_traffic, new_stream, on_host, warm_counts
from tests.functions.steps import scalar, squared_error

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def doubled(x):
    return 2 * x


def blank(shape=X.shape, dtype=np.float32):
    return np.full(shape, 7, dtype)


@pytest.fixture(params=["host", "gpu"])
def put(request):
    """Makes one of the caller's arrays."""
    return np.array if request.param == "host" else request.getfixturevalue("cuda") and GpuArray


@pytest.mark.parametrize("where", ["cpu", "cuda", "auto", "reference"])
def test_outs_get_what_a_call_returns(cuda, put, where):
    """The results: computed, transposed, an argument, a variable, a constant, twice the same, and empty."""
    weight = nj.Variable(X + 1)

    def results(x, *, scale):
        y = scale * x
        return {"y": (y, y.T, y), "rest": [x, weight, 3, x[:0]], "sum": x.sum(), "sign": x > 2, "none": None}

    function = nj.function(results, where)
    expected = function(X, scale=2.0)

    def like(array):
        return put(np.zeros(array.shape, array.dtype))

    outs = {name: like(expected[name]) for name in ("sign", "sum")}
    outs |= {name: list(map(like, expected[name])) for name in ("rest", "y")}
    assert function.into(outs, put(X), scale=2.0) is outs
    for name in "y", "rest":
        for out, array in zip(outs[name], expected[name], strict=True):
            np.testing.assert_array_equal(on_host(out), array, strict=True)
    assert on_host(outs["sum"]) == 15
    np.testing.assert_array_equal(on_host(outs["sign"]), X > 2)


def test_host_and_gpu_arrays_mix_and_those_on_the_host_may_have_any_strides(cuda, device):
    function, wide = nj.function(lambda x, y: (x + y, x - y), device), blank((3, 4))
    on_gpu = GpuArray(blank())
    function.into((wide[:, ::-2].T, on_gpu), GpuArray(X), np.ones(3, np.float32))
    np.testing.assert_array_equal(wide[:, ::-2].T, X + 1)
    np.testing.assert_array_equal(on_gpu.numpy(), X - 1)
    assert (wide[:, ::2] == 7).all()


def test_outs_may_be_the_arguments(put, device):
    function, a, b = nj.function(lambda a, b: (b, a), device), put(X), put(-X)
    for sign in -1, 1:
        function.into((a, b), a, b)
        np.testing.assert_array_equal([on_host(a), on_host(b)], [sign * X, -sign * X])


def test_a_model_that_is_trained_or_moved_is_followed(cuda):
    model = nj.Model(nj.Linear(3), (3,), loss="mse", device=cuda, seed=0)
    function, x, out = nj.function(model), GpuArray(X), GpuArray(blank())
    for change in lambda: None, lambda: model.train_step(X, X), lambda: model.to("cpu"):
        change()
        function.into(out, x)
        assert_close(out.numpy(), model.predict(X))


def test_loops_and_random_numbers_work(cuda):
    def noisy(x):
        return nj.while_loop(lambda y: y.sum() < 100, doubled, x) + nj.ops.random_uniform(x.shape)

    function, twin, out = nj.function(noisy, cuda, seed=0), nj.function(noisy, cuda, seed=0), GpuArray(blank())
    for _ in range(2):
        np.testing.assert_array_equal(function.into(out, GpuArray(X)).numpy(), twin(X))


# Refusals.


def read_only():
    array = blank()
    array.flags.writeable = False
    return array


def gpu_read_only():
    array = GpuArray(blank())
    array.__cuda_array_interface__["data"] = array.__cuda_array_interface__["data"][0], True
    return array


BAD_OUTS = {
    "shape": (lambda: blank((3, 2)), nj.ShapeError, r"`outs\[1\]` must have .* \(2, 3\), but it has \(3, 2\)"),
    "would broadcast": (lambda: blank((1, 2, 3)), nj.ShapeError, "result's shape"),
    "dtype": (lambda: blank(dtype=np.float64), nj.DataError, "dtype, float32, but it has float64"),
    "read-only": (read_only, nj.DataError, "read-only"),
    "broadcast": (lambda: np.ndarray((2, 3), np.float32, blank(), 0, (0, 4)), nj.ShapeError, "broadcast"),
    "masked": (lambda: np.ma.array(blank()), nj.DataError, "plain NumPy array"),
    "number": (lambda: 1.0, nj.DataError, "it is a float"),
    "nested": (lambda: [blank()], nj.DataError, r"nested as the results .* 'outs\[1\]\[0\]'"),
    "missing": (lambda: None, nj.DataError, "nested as the results"),
    "gpu shape": (lambda: GpuArray(blank((6,))), nj.ShapeError, "result's shape"),
    "gpu dtype": (lambda: GpuArray(blank(dtype=np.int32)), nj.DataError, "result's dtype"),
    "gpu float16": (lambda: GpuArray(blank(dtype=np.float16)), nj.DataError, "float16 on a GPU"),
    "gpu read-only": (gpu_read_only, nj.DataError, "read-only"),
    "gpu strides": (lambda: GpuArray(blank(), strides=(4, 8)), nj.ShapeError, "C-contiguous"),
    "gpu mask": (lambda: GpuArray(blank(), mask=object()), nj.DataError, "mask"),
    "gpu address": (lambda: GpuArray(blank(), data=(X.ctypes.data, False)), nj.DeviceError, "not in a GPU's memory"),
    "gradients": (lambda: SimpleNamespace(requires_grad=True), nj.DataError, "detach"),
}


@pytest.fixture(scope="module")
def counted():
    """A function that has run well once, and the number of its calls."""
    calls = nj.Variable(0)

    def step(x):
        calls.assign(calls + 1)
        return x, x

    function = nj.function(step, "cpu")
    function.into((blank(), blank()), X)
    return function, calls


@pytest.mark.parametrize("fault", BAD_OUTS)
def test_a_bad_out_is_refused_before_anything_changes(cuda, counted, fault):
    (function, calls), (make, error, message), good = counted, BAD_OUTS[fault], blank()
    with pytest.raises(error, match=message):
        function.into((good, make()), X)
    assert calls.numpy() == 1
    assert (good == 7).all()


def test_outs_that_share_memory_are_refused(cuda, counted):
    host, gpu = blank((3, 3)), GpuArray(blank((3, 3)))
    for outs in (host[:2], host[1:]), (gpu.rows(0, 2), gpu.rows(1, 3)):
        with pytest.raises(nj.DataError, match=r"`outs\[0\]` and `outs\[1\]` share memory"):
            counted[0].into(outs, X)
    host, gpu, function = blank((2, 6)), GpuArray(blank((4, 3))), nj.function(lambda x: (x, x), "cpu")
    function.into((host[:, ::2], host[:, 1::2]), X)
    function.into((gpu.rows(0, 2), gpu.rows(2, 4)), X)
    np.testing.assert_array_equal(host, X.repeat(2, 1))
    np.testing.assert_array_equal(gpu.numpy(), [*X, *X])


@pytest.mark.parametrize("stream", ["default", 1.0, True, -1, np.zeros(1, int), ...], ids=repr)
def test_what_is_no_stream_is_refused(counted, stream):
    with pytest.raises(nj.DataError, match="`stream` must be a CUDA stream"):
        counted[0].into((blank(), blank()), X, stream=stream)


def test_into_cannot_be_traced():
    with pytest.raises(nj.TraceError, match="`into` cannot be traced"):
        nj.function(lambda x: nj.function(doubled).into(blank(), x))(X)


def test_one_call_keeps_to_one_gpu_which_auto_follows(rig):
    function, x, out = nj.function(doubled), GpuArray(X, "cuda:1"), GpuArray(blank(), "cuda:1")
    with pytest.raises(nj.DeviceError, match="`outs` is on cuda:0, but other arrays of this call are on cuda:1"):
        function.into(GpuArray(blank()), x)
    with pytest.raises(nj.DeviceError, match="not a usable stream of cuda:1"):
        function.into(out, x, stream=new_stream())
    assert (out.numpy() == 7).all()
    stream = new_stream(device="cuda:1")
    assert not host_traffic(warm_counts(rig, lambda: function.into(out, x, stream=stream)))
    np.testing.assert_array_equal(out.numpy(), 2 * X)


# Arguments on a GPU.


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.uint8, bool])
def test_an_argument_stays_on_its_gpu_and_is_typed_as_on_the_host(rig, true_estimates, dtype):
    function, values = nj.function(lambda x, y: (x, y)), X.astype(dtype)
    x = GpuArray(values)
    for ours, expected in zip(function(x, 0.1), function(values, 0.1), strict=True):
        np.testing.assert_array_equal(ours, expected, strict=True)
    total = nj.function(lambda x: nj.ops.astype(x, "float32").sum())
    counts = warm_counts(rig, lambda: total(x), times=1)
    assert (counts["uploads"], counts["downloads"], counts["replays"]) == (0, 1, 1)
    assert "cuda" in total.explain(x)
    assert "cuda" not in total.explain(values).partition("auto")[0]


@pytest.mark.parametrize("entries", [{"strides": (4, 8)}, {"typestr": "<f2"}, {"typestr": "<u8", "shape": (3,)}])
def test_what_kernels_cannot_read_is_downloaded_by_a_call_but_refused_by_into(cuda, entries):
    class Downloadable(GpuArray):
        def __array__(self, dtype=None, copy=None):
            return X

    function, x = nj.function(doubled, "cpu"), Downloadable(X, **entries)
    np.testing.assert_array_equal(function(x), 2 * X)
    with pytest.raises(nj.NnjitError, match=r"`args\[0\]` is .*on a GPU"):
        function.into(blank(), x)


def test_a_call_downloads_an_array_whose_gpu_nnjit_cannot_open(no_gpu):
    class Foreign:
        __cuda_array_interface__ = X.__array_interface__

        def __array__(self, dtype=None, copy=None):
            return X

    np.testing.assert_array_equal(nj.function(doubled)(Foreign()), 2 * X)


# Streams.


@pytest.mark.parametrize("where", ["cuda", "auto"])
def test_a_warm_call_copies_nothing_to_or_from_the_host_and_never_waits(rig, true_estimates, where):
    total, stream = nj.Variable(0 * X), new_stream()

    def step(x, unused):
        total.assign(total + x + 0 * nj.ops.random_normal(x.shape))
        return total.T

    function, x, out = nj.function(step, where), GpuArray(X, stream=stream), GpuArray(blank((3, 2)), stream=stream)
    counts = warm_counts(rig, lambda: function.into(out, x, x, stream=stream), times=10)
    assert not host_traffic(counts)
    assert (counts["replays"], counts["stream waits"]) == (10, 20)
    assert counts["events"] == 0
    np.testing.assert_array_equal(out.numpy(), 12 * X.T)


def result_after_pending_work(how):
    """The argument is still to be written by the caller's stream, which is then the first to read the result."""
    stream = {"default": 0, "per-thread": PER_THREAD_STREAM}.get(how, new_stream())
    given = {"handle": stream, "per-thread": stream, "protocol": SimpleNamespace(__cuda_stream__=lambda: (0, stream))}
    x = GpuArray(0 * X, stream=stream if how == "argument" else None)
    out = GpuArray(blank(), stream=stream if how == "out" else None)
    function, source, spare = nj.function(doubled, "cuda"), GpuArray(X), GpuArray(blank())
    function.into(spare, source)
    gc.collect()  # freeing memory later would wait for the GPU, and hide a missing wait
    x.queue_copy(source, stream)
    function.into(out, x, stream=given.get(how))
    return out.seen_from(stream)


@pytest.mark.parametrize("how", ["handle", "protocol", "argument", "out", "default", "per-thread"])
def test_a_call_keeps_its_place_in_the_callers_stream(cuda, how):
    np.testing.assert_array_equal(result_after_pending_work(how), 2 * X)


@pytest.mark.parametrize(("wait", "seen"), [("run_after", 0), ("run_before", 7)])
def test_the_rig_notices_a_missing_wait(rig, monkeypatch, wait, seen):
    monkeypatch.setattr(open_device("cuda").context, wait, lambda stream: None)
    assert (result_after_pending_work("handle") == seen).all()


def test_a_call_waits_for_the_stream_of_each_array(cuda):
    streams, source = [new_stream(), new_stream()], GpuArray(X)
    arrays, function = [GpuArray(0 * X, stream=stream) for stream in streams], nj.function(lambda x, y: x + y, cuda)
    function(source, source)
    for array, stream in zip(arrays, streams, strict=True):
        array.queue_copy(source, stream)
    np.testing.assert_array_equal(function(*arrays), 2 * X)


def test_an_array_that_is_dropped_lasts_until_its_work_is_done(rig):
    function, x, out = nj.function(doubled, "cuda"), GpuArray(X), GpuArray(blank())
    gc.collect()  # freeing memory later would wait for the GPU
    function.into(out, x)
    dropped = weakref.ref(out)
    del out
    gc.collect()
    assert dropped() is not None
    open_device("cuda").synchronize()
    assert dropped() is None


def test_threads_with_streams_of_their_own_share_a_function(cuda):
    function = nj.function(doubled, cuda)

    def work(number):
        stream, x, sources = new_stream(), GpuArray(X), [GpuArray(X + number + turn) for turn in range(10)]
        for turn, source in enumerate(sources):
            x.queue_copy(source, stream)
            np.testing.assert_array_equal(function.into(x, x, stream=stream).seen_from(stream), 2 * (X + number + turn))
        driver("cuStreamDestroy", stream)

    list(ThreadPoolExecutor(3).map(work, [0, 100, 200]))


def test_a_function_that_can_diverge_waits_for_its_flag_and_nothing_else(rig):
    weight, optimizer = scalar(1), nj.optim.SGD(0.01)

    def step(x):
        optimizer.minimize(loss := squared_error(weight * x, 0), [weight])
        return loss

    function, x, loss = nj.function(step, "cuda"), GpuArray(X), GpuArray(blank(()))
    assert host_traffic(warm_counts(rig, lambda: function.into(loss, x), 1)) == {"downloads": 1, "synchronisations": 1}
    before = weight.numpy()
    with pytest.raises(nj.DivergenceError):
        function.into(loss, GpuArray(np.nan * X))
    assert weight.numpy() == before < 1
    assert np.isnan(loss.numpy())


def test_the_arrays_and_streams_of_numba_and_cuda_core_work(cuda):
    """In a process of its own, since both leave a context current."""
    code = """
import numpy as np, nnjit as nj
from nnjit.backends.cuda.toolkit import cuda
from cuda.core import Device

function, ones = nj.function(lambda x: 2 * x), cuda.to_device(np.ones(3, np.float32))
Device().set_current()
core = Device().create_stream()
for stream, given in (own := cuda.stream(), own), (cuda.external_stream(int(core.handle)), core), (0, None):
    x, out = (cuda.to_device(np.zeros(3, np.float32)) for _ in range(2))
    x.copy_to_device(ones, stream=stream) if stream else x.copy_to_device(np.ones(3, np.float32))
    x.stream = 0  # so that only `given` tells of the copy
    print(*function.into(out, x, stream=given).copy_to_host(stream=stream))
"""
    assert gpu_rig.run_python(code, rig=gpu_rig.installed()).split() == ["2.0"] * 9
