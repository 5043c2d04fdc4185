"""Which device runs a node, and what happens when that device is not there."""

from dataclasses import dataclass

import numpy as np
import pytest

import nnjit as nj
from nnjit.backends.device import Settings
from nnjit.backends.registry import CHAINS, kernel
from nnjit.compiler import new_engine
from nnjit.compiler.settings import usable_cores
from nnjit.graph import Graph, Spec, placeholder, scope
from nnjit.ops.plumbing import Transfer, Unchanged
from tests.checks import assert_close

SHAPES = [(3, 2, 6, 5), (4, 2, 3, 3), (7, 48)]


def net(body, head):
    def forward(x, filters, weight):
        with scope("body", body):
            features = nj.ops.tanh(nj.ops.conv2d(x, filters))
        with scope("head", head):
            return nj.ops.linear(nj.ops.flatten(features), weight)

    return forward


def graph_of(function, shapes=SHAPES):
    inputs = [placeholder(Spec(shape, "float32")) for shape in shapes]
    return Graph(inputs, [function(*inputs)])


def devices_of(graph):
    return {(node.scope.layer, node.device) for node in graph.nodes if node.inputs}


@pytest.mark.parametrize(("body", "head", "transfers"), [("cuda", "cpu", 1), ("cpu", "cuda", 1), ("cuda", "cuda", 0)])
def test_a_split_net_equals_one_on_the_cpu(cuda, body, head, transfers):
    graph, _ = new_engine("cpu", Settings()).schedule(graph_of(net(body, head)))
    assert devices_of(graph) == {("body", body), ("head", head)}
    assert sum(isinstance(node.op, Transfer) for node in graph.nodes) == transfers

    random = np.random.default_rng(0)
    *arrays, cotangent = (0.3 * random.standard_normal(shape, np.float32) for shape in (*SHAPES, (3, 7)))
    (y, pullback), (cpu_y, cpu_pullback) = (
        nj.vjp(f, *arrays, device="cpu") for f in (net(body, head), net(None, None))
    )
    for actual, expected in zip([y, *pullback(cotangent)], [cpu_y, *cpu_pullback(cotangent)], strict=True):
        assert_close(actual, expected)


def test_auto_takes_a_faster_gpu_for_the_layers_that_name_no_device(cuda):
    engine = new_engine("auto", Settings())
    assert devices_of(engine.place(graph_of(net(None, "cpu")))) == {("body", "cuda"), ("head", "cpu")}
    assert not engine.placer.notes


def test_auto_falls_back_and_says_why(no_gpu):
    engine = new_engine("auto", Settings())
    assert devices_of(engine.place(graph_of(net(None, "auto")))) == {("body", "cpu"), ("head", "cpu")}
    [reason] = engine.placer.notes
    assert "Install the driver" in reason


def test_a_missing_device_is_an_error_that_says_what_to_install(no_gpu):
    with pytest.raises(nj.DeviceError, match="Install the driver"):
        new_engine("cuda", Settings())
    with pytest.raises(nj.DeviceError, match=r"Layer 'body' asks for 'cuda'.*Install the driver"):
        new_engine("auto", Settings()).place(graph_of(net("cuda", None)))


def test_the_reference_needs_no_device(no_gpu):
    placed = new_engine("reference", Settings()).place(graph_of(net("cuda", "cpu")))
    assert devices_of(placed) == {("body", "reference"), ("head", "reference")}


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "CPU", "cpu:0", None, 0])
def test_an_unknown_device_lists_the_known(name):
    with pytest.raises(nj.DeviceError, match="'cpu', 'cuda', 'cuda:N', 'auto', 'reference'"):
        new_engine(name, Settings())


def test_an_op_with_no_gpu_kernel(cuda, request):
    @dataclass(frozen=True)
    class Homebody(Unchanged):
        pass

    kernel(Homebody, "cpu")(lambda program, call: None)
    request.addfinalizer(lambda: CHAINS.pop((Homebody, "cpu")))
    graph, engine = graph_of(Homebody(), [(2,)]), new_engine("auto", Settings())
    assert devices_of(engine.place(graph)) == {("", "cpu")}
    assert list(engine.placer.notes) == ["homebody is on the CPU: no cuda kernel is registered for Homebody"]
    with pytest.raises(nj.DeviceError, match="homebody cannot run on cuda: no cuda kernel"):
        new_engine(cuda, Settings()).place(graph)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu.max": "9900000 100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_threads_respect_affinity_and_quotas(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores
