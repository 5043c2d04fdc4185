"""`device="auto"` picks what it estimates to be fastest. Nothing here is timed."""

import copy
import itertools
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnjit as nj
from nnjit.backends.cuda import open_device
from nnjit.compiler.cost import flops
from nnjit.graph import Spec, placeholder
from tests import gpu_rig
from tests.nets import assert_near, floats

pytestmark = pytest.mark.usefixtures("true_estimates")

CARDS = {"T4": {"multiprocessors": 40, "compute_capability": (7, 5)}, "H100": {}}


def dense(*widths, **options):
    return nj.Sequential(*[layer for width in widths for layer in (nj.Linear(width), nj.Tanh())][:-1], **options)


def devices(model):
    return set(model.placement.values())


class Recurrent(nj.Module):
    """A heavy body, and then many small turns."""

    def __init__(self):
        self.body, self.cell, self.head = dense(1024, 400), dense(4), nj.Linear(2)

    def forward(self, x):
        steps = self.body(x).reshape(-1, 100, 4).transpose(1, 0, 2)
        return self.head(nj.scan(lambda state, row: (nj.ops.tanh(self.cell(state + row)), None), steps[0], steps)[0])


@pytest.fixture(params=CARDS)
def card(request, rig, unopened):
    with rig.configured(**CARDS[request.param]):
        yield


@pytest.mark.parametrize("threads", [1, 2, 16])
def test_a_tiny_net_stays_on_the_cpu_and_a_wide_one_does_not(card, rig, threads):
    with rig.counting() as counts:
        assert devices(nj.Model(dense(32, 16, 4), (4,), loss="mse", threads=threads)) == {"cpu"}
    assert not counts["contexts"]
    assert devices(nj.Model(dense(1024, 1024, 10), (512,), loss="mse", threads=threads)) == {"cuda"}


def test_more_threads_keep_larger_nets_on_the_cpu(card):
    def widest_on_the_cpu(threads):
        models = {n: nj.Model(dense(n, 10), (n,), loss="mse", threads=threads) for n in range(64, 320, 8)}
        return max(width for width, model in models.items() if devices(model) == {"cpu"})

    assert widest_on_the_cpu(1) < widest_on_the_cpu(16) < 312


def test_a_named_device_wins(card):
    assert devices(nj.Model(dense(32, 4), (4,), device="cuda")) == {"cuda"}
    assert devices(nj.Model(dense(1024, 1024), (512,), device="cpu")) == {"cpu"}
    net = nj.Sequential(dense(1024, device="cpu"), dense(1024, device="auto"), dense(2, device="cuda"))
    model = nj.Model(net, (512,), loss="mse", device="cpu", threads=1)
    assert list(model.placement.values()) == ["cpu", "cuda", "cuda"]


def test_a_small_layer_stays_between_its_neighbours(card):
    net = nj.Sequential(dense(4, device="cuda"), nj.Linear(4), dense(4, device="cuda"))
    assert devices(nj.Model(net, (4,), loss="mse")) == {"cuda"}


def test_a_net_is_split_where_that_pays_and_trains_alike(rig):
    options = {"loss": "mse", "optimizer": nj.optim.SGD(0.1), "threads": 1, "seed": 0}
    split, whole = (nj.Model(Recurrent(), (256,), device=device, **options) for device in ("auto", "cpu"))
    assert [split.placement[path] for path in ("body.0", "body.2", "cell.0", "head")] == ["cuda"] * 2 + ["cpu"] * 2
    assert copy.deepcopy(split).placement == split.placement
    for model in split, whole:
        model.fit(floats(4, 256), floats(4, 2), batch_size=2, verbose=False)
    assert_near(split.state_dict(), whole.state_dict())


def devices_in_a_training_step(model):
    """By layer, as `explain` shows them. A copy is not work of the layer that waits for it."""
    found = {}
    for layer, device in re.findall(r"^(\S+) .* (cpu|cuda) +(?!copy)\w+ *$", model.explain(), re.MULTILINE):
        found.setdefault(layer, set()).add(device)
    return found


def test_dropout_goes_with_its_input(card):
    wide = [nj.Dropout(), nj.Linear(2048), nj.Dropout(), nj.Dropout(), nj.Linear(4)]
    net = nj.Sequential(*wide, nj.Linear(4, device="cpu"), nj.Dropout(), nj.Linear(4, device="cpu"))
    model = nj.Model(net, (2048,), loss="mse", threads=1)
    assert list(model.placement.values()) == ["cuda"] * 5 + ["cpu"] * 3
    found = devices_in_a_training_step(model)
    assert {layer: found[layer] for layer in model.placement} == {k: {v} for k, v in model.placement.items()}


class DroppingInALoop(nj.Module):
    def __init__(self):
        self.drop, self.cell, self.head = nj.Dropout(), nj.Linear(2048), nj.Linear(2, device="cpu")

    def forward(self, x):
        return self.head(nj.scan(lambda state, _: (self.cell(self.drop(state)), None), x, length=3)[0])


def test_dropout_in_a_loop_goes_with_the_loop(card):
    found = devices_in_a_training_step(nj.Model(DroppingInALoop(), (2048,), loss="mse", threads=1))
    assert found["drop"] == found["cell"] == {"cuda"}


class TwoHeads(nj.Module):
    def __init__(self, order):
        self.small, self.wide, self.order = nj.Linear(2, device="cpu"), nj.Linear(2048), order

    def forward(self, x):
        return [self.small(x), self.wide(x)][:: self.order]


@pytest.mark.parametrize("order", [1, -1])
def test_each_loss_goes_with_its_own_output(card, order):
    found = devices_in_a_training_step(nj.Model(TwoHeads(order), (2048,), loss="mse", threads=1))
    assert [found["0.loss"], found["1.loss"]] == [{"cpu"}, {"cuda"}][::order]


def test_a_function_is_placed_for_each_size_and_pays_for_its_arguments(card):
    def where(function, size):
        square = np.zeros((size, size), np.float32)
        return set(re.findall(r"\] +(cpu|cuda) ", function.explain(square, square)))

    product, total = nj.function(nj.ops.matmul, threads=2), nj.function(lambda a, b: a + b, threads=2)
    assert [where(product, 16), where(product, 1024), where(total, 1024)] == [{"cpu"}, {"cuda"}, {"cpu"}]


def test_explain_shows_the_estimate_at_the_batch_that_it_is_asked_about(card):
    model = nj.Model(dense(32, 16, 4), (4,), loss="mse", threads=2)

    def totals(batch_size):
        report = model.explain(batch_size=batch_size).replace(",", "")
        return map(float, re.search(r"(\S+) on cpu (\S+) on cuda and (\S+) as chosen", report).groups())

    (cpu, gpu, chosen), (large_cpu, large_gpu, large_chosen) = totals(32), totals(8192)
    assert chosen == cpu < gpu / 5
    assert large_chosen == large_cpu > large_gpu
    assert "estimates" not in nj.Model(dense(4), (4,), device="cuda").explain()


def test_weights_that_the_card_has_no_room_for_stay_on_the_cpu(rig, unopened):
    with rig.configured(memory_limit=1 << 20), pytest.warns(UserWarning, match="too little free memory"):
        model = nj.Model(dense(1024, 1024), (512,), loss="mse")
    assert devices(model) == {"cpu"}
    assert "too little free memory" in model.explain()


def test_a_card_that_another_process_holds_is_passed_over(rig, unopened, monkeypatch):
    def refuse():
        raise nj.DeviceError("cuDevicePrimaryCtxRetain failed with CUDA_ERROR_DEVICE_UNAVAILABLE")

    monkeypatch.setattr(open_device().context, "_start", refuse)
    with pytest.warns(UserWarning, match="would not start.*UNAVAILABLE"):
        assert devices(nj.Model(dense(1024, 1024), (512,), loss="mse")) == {"cpu"}


class Chain(nj.Module):
    def __init__(self, widths, pins, skips):
        self.layers = [nj.Linear(width, device=pin) for width, pin in zip(widths, pins, strict=False)]
        self.skips = skips

    def forward(self, x):
        values = [x]
        for layer in self.layers:
            values.append(layer(nj.ops.concatenate(values[-2:], 1) if self.skips else values[-1]))
        return values[-1]


@given(
    st.lists(st.sampled_from([1, 8, 64, 512, 2048]), min_size=1, max_size=6),
    st.lists(st.sampled_from([None, None, None, "cpu", "cuda"]), min_size=6, max_size=6),
    st.booleans(),
    st.booleans(),
)
def test_no_placement_of_a_chain_beats_the_choice_nor_one_device_of_any_net(rig, widths, pins, skips, trains):
    state = nj.Model(Chain(widths, pins, skips), (64,), threads=2)._runtime.state
    estimate = state.engine.placer.estimate(state.forward_graph(32), trains)
    every = itertools.product(("cpu", "cuda"), repeat=len(estimate.layers))
    rivals = [dict(zip(estimate.layers, way, strict=True)) for way in every if not skips or len(set(way)) < 2]
    assert estimate.total(estimate.fastest()) <= min(map(estimate.total, rivals)) * (1 + 1e-9)


def test_products_and_convolutions_count_their_operations():
    x, image = (placeholder(Spec(shape, "float32")) for shape in ((5, 2, 3), (2, 3, 6, 6)))
    values = x @ floats(5, 3, 7), nj.ops.linear(x, floats(4, 3)), nj.ops.conv2d(image, floats(8, 3, 3, 3)), x + x
    assert [flops(value.node) for value in values] == [2 * 5 * 2 * 3 * 7, 2 * 10 * 3 * 4, 2 * 2 * 8 * 16 * 27, 0]


def test_a_function_that_computes_nothing(cuda):
    nothing = nj.function(lambda: None)
    assert nothing() is None
    assert "Kernels: 0." in nothing.explain()


ON_THE_SIMULATOR = """
import numpy as np
from numba import cuda
import nnjit as nj

@cuda.jit
def double(x, y):
    if (i := cuda.grid(1)) < y.size:
        y[i] = 2 * x[i]

link, x = nj.foreign(cuda=double, cpu=np.negative), np.float32([1, 2])
run, wide = nj.function(lambda x: link(x) + 1), nj.Model(nj.Linear(2048), (2048,), loss="mse")
print(run(x).tolist(), wide.placement, run.explain(x), wide.explain(), sep="\\n")
"""


def test_the_simulator_runs_only_a_cuda_link_and_gets_no_estimate(cuda):
    output = gpu_rig.run_python(ON_THE_SIMULATOR, rig=False, NUMBA_ENABLE_CUDASIM=1)
    assert output.splitlines()[:2] == ["[3.0, 5.0]", "{'': 'cpu'}"]
    assert re.search(r"add .* cpu ", output)
    assert "cuda is Numba's simulator" in output
    assert "estimates" not in output
