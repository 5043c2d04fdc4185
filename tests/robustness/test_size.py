import json
import math
import sys
from collections import Counter

import numpy as np
import pytest

import nnjit as nj
from nnjit.backends import host_memory
from nnjit.backends.device import Settings
from nnjit.backends.devices import open_device
from nnjit.compiler import new_engine
from nnjit.graph import Graph, Ref, Spec, constant, placeholder
from nnjit.ops.feed import TakeBatch
from tests.gpu_rig import run_python
from tests.nets import floats

GIB = 2**30


class Block(nj.Module):
    def __init__(self):
        self.linear, self.relu = nj.Linear(4), nj.ReLU()

    def forward(self, x):
        return x + self.relu(self.linear(x)) / 1000


def refusal(statements, room):
    """The error of `statements` under a memory cap, and how much memory they had filled by then."""
    code = f"""
import resource, numpy as np, nnjit as nj
from tests.robustness.fuzzing import cap_memory
peak = lambda: 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
nj.Model(nj.Linear(1), (1,), loss="mse", device="cpu").train_step([1.0], [1.0])
{statements[0]}
cap_memory({room})
before = peak()
try:
    {statements[1]}
except nj.DeviceError as error:
    print(peak() - before, error)
"""
    filled, message = run_python(code, rig=False).split(" ", 1)
    return message, int(filled)


def layers(width, count, device="cpu"):
    net = f"nj.Sequential([nj.Linear({width}, bias=False) for _ in range({count})])"
    return f"nj.Model({net}, ({width},), loss='mse', device={device!r})"


@pytest.mark.parametrize(
    ("statements", "size"),
    [
        (("", layers(1024, 100)), f"{100 * 4 * 1024**2:,} bytes of weights"),
        (("", layers(1024, 100, "reference")), f"{100 * 8 * 1024**2:,} bytes of weights"),
        (
            (f"model = {layers(1024, 20)}", "model.train_step(*np.ones((2, 1, 1024)))"),
            f"optimizer's state needs {2 * 20 * 4 * 1024**2:,} bytes",
        ),
        (
            ("model = nj.Model(nj.Linear(2**20), (1,), device='cpu')", "model.predict(np.ones(256), batch_size=256)"),
            "One batch needs 1,073,74",
        ),
        (
            (
                "model = nj.Model(nj.Linear(2**20), (1,), device='cpu'); model.predict([1])",
                "model.predict(np.ones(256))",
            ),
            f"needs {GIB:,} bytes",
        ),
    ],
    ids=["weights", "reference", "optimizer", "batch", "outputs"],
)
def test_what_is_too_large_for_a_cap_is_refused_with_its_size_before_it_is_filled(statements, size):
    message, filled = refusal(statements, room=2**27)
    assert size in message
    assert filled < 2**25


def test_a_net_too_large_for_the_machine_is_refused_though_each_weight_fits():
    def never(shape, random):
        raise AssertionError("a weight was about to be filled")

    class Wide(nj.Module):
        def forward(self, x):
            return x + sum(self.parameter(str(n), (GIB // 16,), never).sum() for n in range(count))

    count = math.ceil(8 * host_memory.free_bytes() / GIB)
    with pytest.raises(nj.DeviceError, match=f"{count * GIB // 4:,} bytes of weights"):
        nj.Model(Wide(), (1,), device="cpu")


@pytest.mark.parametrize("width", [2**31, 2**32 + 1, 2**62, 2**70])
def test_a_size_never_wraps(width, device):
    with pytest.raises(nj.DeviceError, match=f"needs {8 * width * 1024:,} bytes"):
        nj.Model(lambda x: nj.ops.broadcast_to(x, (x.shape[0], width, 1024)), (1, 1), dtype="float64", device=device)


def test_memory_that_is_granted_but_not_written_to_counts():
    cpu, part = open_device("cpu"), int(0.4 * host_memory.free_bytes())
    held = [cpu.allocate(part)]
    with pytest.raises(nj.DeviceError, match=f"{part:,} bytes"):
        held += (cpu.allocate(part) for _ in range(4))
    held.clear()
    assert cpu.allocate(part).nbytes == part


@pytest.mark.parametrize(
    ("group", "folder", "files"),
    [
        ("0::/pod/job", "pod", {"memory.max": 900, "memory.current": 500, "memory.stat": "inactive_file 100"}),
        (
            "4:memory:/elsewhere",
            "memory",
            {"memory.limit_in_bytes": 900, "memory.usage_in_bytes": 500, "memory.stat": "total_active_file 100"},
        ),
    ],
)
def test_a_containers_limit_counts(tmp_path, group, folder, files):
    texts = {f"sys/fs/cgroup/{folder}/{name}": text for name, text in files.items()}
    texts |= {"proc/self/cgroup": group, "proc/meminfo": "MemAvailable: 9 kB", "proc/self/status": f"RssAnon: {GIB}"}
    assert host_memory.free_bytes(tmp_path) == math.inf
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host_memory.free_bytes(tmp_path) == 500


def lines_run(blocks, path):
    """By function, from building a net to having trained, described, saved and loaded it."""
    counts = Counter()

    def count(frame, event, argument):
        counts[frame.f_code] += 1
        return count

    previous = sys.gettrace()
    sys.settrace(lambda frame, *_: count if "/nnjit/" in frame.f_code.co_filename else None)
    try:
        model = nj.Model(nj.Sequential([Block() for _ in range(blocks)]), (4,), loss="mse", device="cpu", seed=0)
        model.train_step(floats(2, 4), floats(2, 4))
        model.predict(floats(2, 4))
        model.summary()
        model.save(path)
        nj.load(path, device="cpu")
    finally:
        sys.settrace(previous)
    return counts


@pytest.mark.parametrize("blocks", [60, pytest.param(500, marks=pytest.mark.full)])
def test_work_is_linear_in_the_layers(blocks, tmp_path):
    """A block has two layers. Each function is judged alone, so that a small quadratic term cannot hide."""
    _, small, large = (lines_run(count, tmp_path / "model") for count in (3, blocks // 5, blocks))
    assert 4 * small.total() < large.total() < 5.1 * small.total()
    assert not {code: (small[code], count) for code, count in large.items() if count > 6 * small[code] + 500}


@pytest.mark.full
def test_a_mapped_data_set_of_5_gb_trains_without_a_copy(tmp_path):
    """The file is a hole but for its last row, which lies past element 2**32 and alone gives the weights a gradient."""
    rows, width = 5 * 2**14, 2**16
    x = np.memmap(tmp_path / "x", np.uint8, "w+", shape=(rows, width))
    x[-1, -3:] = 1, 2, 3
    x.flush()
    code = f"""
import resource, numpy as np, nnjit as nj
model = nj.Model(nj.Linear(1, bias=False), ({width},), loss="mse", optimizer=nj.optim.SGD(1), device="cpu")
model.load_state_dict({{"weight": np.zeros((1, {width}))}})
x, y = np.memmap({str(tmp_path / "x")!r}, np.uint8, "r", shape=({rows}, {width})), np.ones({rows})
model.fit(x[:64], y[:64], verbose=False)
private = 1024 * int(open("/proc/self/status").read().split("VmData:")[1].split()[0])
resource.setrlimit(resource.RLIMIT_DATA, (private + 2**28, resource.RLIM_INFINITY))  # a file's pages do not count
model.fit(x, y, verbose=False)
weight = model.state_dict()["weight"][0]
print([*weight[-3:].tolist(), int(np.count_nonzero(weight))])
"""
    assert json.loads(run_python(code, rig=False)) == [1 / 16, 2 / 16, 3 / 16, 3]


def test_kernels_reach_past_elements_2_to_the_31_and_32(tmp_path):
    """They read a table that is a hole in a file, but for the rows that are asked for."""
    table, rows = np.memmap(tmp_path / "table", np.float32, "w+", shape=(2**28 + 8, 16)), [3, 2**27 + 3, 2**28 + 3]
    (tmp_path / "table").unlink()
    table[rows] = floats(3, 16)
    engine, variable = new_engine("cpu", Settings()), Ref("table", Spec(table.shape, table.dtype))
    engine.store.borrow(variable, "cpu", np.asarray(table))
    batches = placeholder(Spec((1, 3), np.int64))
    fetched = [TakeBatch()(variable(), batches, constant(0)), nj.ops.take(variable(), batches[0], axis=0)]
    for result in engine.plan(Graph([batches], fetched))(np.array([rows])):
        np.testing.assert_array_equal(result, floats(3, 16))
