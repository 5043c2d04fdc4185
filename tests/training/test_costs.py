"""What must cost nothing: new shapes, a second process, importing, and a step's memory."""

import concurrent.futures
import gc
import tracemalloc
import weakref

import numpy as np
import pytest

import nnjit as nj
from nnjit.backends.cache import statistics
from nnjit.compiler.store import STORE
from tests.gpu_rig import run_python
from tests.nets import blobs, floats, mlp


def train_cnn(device, channels, widths, size, batch, lr):
    convs = [layer for count in channels for layer in (nj.Conv2d(count, 3, padding=1), nj.ReLU(), nj.MaxPool2d(2))]
    dense = [layer for width in widths for layer in (nj.Linear(width), nj.ReLU())][:-1]
    net, optimizer = nj.Sequential(*convs, nj.Flatten(), *dense), nj.optim.Adam(lr)
    model = nj.Model(net, (3, size, size), loss="cross_entropy", optimizer=optimizer, device=device)
    model.fit(floats(2 * batch, 3, size, size), np.arange(2 * batch) % 2, batch_size=batch, verbose=False)
    model.optimizer.lr = lr / 2
    model.train_step(floats(batch, 3, size, size), np.arange(batch) % 2)


def test_a_new_width_depth_batch_or_rate_compiles_nothing():
    train_cnn("cpu", [4, 8], [16, 3], size=8, batch=8, lr=0.01)
    before = statistics.copy()
    train_cnn("cpu", [33, 17, 70], [300, 65, 10], size=19, batch=65, lr=0.5)
    train_cnn("cpu", [2], [2], size=4, batch=1, lr=1.0)
    train_cnn("cpu", [3], [7, 1000], size=6, batch=1000, lr=1e-4)
    assert statistics == before


def test_importing_compiles_nothing_and_nor_does_a_second_process():
    code = """
import nnjit as nj
from nnjit.backends.cache import statistics
assert not statistics
from tests.nets import blobs, mlp
mlp().fit(*blobs(), verbose=False)
print(statistics["compiled"], statistics["loaded"])
"""
    run_python(code, rig=False)
    compiled, loaded = map(int, run_python(code, rig=False).split())
    assert compiled == 0 < loaded


def test_steps_allocate_nothing():
    model, (x, y) = mlp(64, 3), blobs(4000)
    model.fit(x, y, batch_size=1000, verbose=False)
    [[feed]] = model._runtime.feeds._idle.values()
    [[loop]] = feed._loops._idle.values()
    loop.step.assign(0)
    STORE.write(loop.tables[range(1000)]._ref, np.zeros((20, 1000), np.int64), 0)
    tracemalloc.start()
    loop.plan.repeat(20)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model._runtime.state.steps == 24
    assert peak < 1000  # the call into native code; one layer's output is 256,000


def test_a_model_does_not_keep_its_data():
    model, x = mlp(3, inputs=1000), floats(3000, 1000)
    model.fit(x, np.zeros(3000), batch_size=500, verbose=False)
    data = weakref.ref(x)
    del x
    gc.collect()
    assert data() is None


@pytest.mark.parametrize("by_function", [False, True])
def test_a_model_frees_its_memory_without_the_garbage_collector(by_function):
    x = floats(64, 1000)

    def use():
        model = nj.Model(nj.Sequential(nj.Linear(1000), nj.BatchNorm()), (1000,), loss="mse", device="cpu")
        model.fit(x, x, verbose=False), model.predict(x), model.train_step(x, x), model.to("cpu")
        if by_function:
            nj.fit(
                lambda x: nj.cond(x[0, 0] > 0, lambda: model.minimize(model(x).sum()), lambda: None), x, verbose=False
            )

    use()
    gc.disable()
    tracemalloc.start()
    use()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    gc.enable()
    assert held < 4 * 1000 * 1000  # one copy of the weights


def test_threads_can_share_a_model():
    model, inputs = mlp(300, 300, 3), [floats(200, 4, seed=seed) for seed in range(64)]
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        results = list(threads.map(model.predict, inputs))
    np.testing.assert_array_equal(results, [model.predict(x) for x in inputs])


def test_the_first_small_net_compiles_the_kernels_that_larger_ones_choose():
    code = """
from nnjit.backends.cache import statistics
from tests.training.test_costs import train_cnn
train_cnn("cpu", [2, 2], [2, 2], size=4, batch=2, lr=0.1)
before = statistics.copy()
train_cnn("cpu", [32, 64], [128, 10], size=28, batch=64, lr=0.01)
print(statistics == before)
"""
    assert run_python(code, rig=False).strip() == "True"


def test_an_epoch_takes_little_more_than_an_index_a_row():
    def peak(rows):
        model, x, y = mlp(3, inputs=32, threads=1), np.zeros((rows, 32), np.float32), np.zeros(rows, np.int64)
        model.fit(x[:128], y[:128], batch_size=128, verbose=False)
        tracemalloc.start()
        model.fit(x, y, batch_size=128, epochs=2, validation_split=0.5, verbose=False)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(2**19) - peak(2**17) < 10 * (2**19 - 2**17)
