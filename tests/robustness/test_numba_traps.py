"""What Numba does by default that would make a kernel wrong, slow or stale. Machine code is read with objdump."""

import functools
import os
import platform
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from numba.core.registry import CPUDispatcher

import nnjit as nj
from nnjit.backends import cache
from nnjit.backends.cpu import compile as compiling
from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.runner import native
from nnjit.backends.devices import open_device
from nnjit.ops.elementwise import elementwise
from nnjit.scalar import trace
from nnjit.testing.table import ROWS
from tests.checks import check_op
from tests.nets import blobs, floats, stateful
from tests.training.test_costs import train_cnn

PACKED = r"\bv?(add|sub|mul|div|max|min|cmp\w*|fn?m(add|sub)\d+)ps\b"
DOUBLE = r"\bv?(cvt(ss|si)2sd|cvtps2pd|(add|sub|mul|div|max|min|sqrt|fn?m(add|sub)\d+)[sp]d)\b"
# Long totals, and what is worked out once for a row or a channel.
MEANT_IN_FLOAT64 = {
    *("sum_axis", "sum_squares", "softmax_rows", "layer_norm_forward", "layer_norm_backward"),
    *("finish_spread", "finish_gradients", "divide_by_std", "group_norm_forward", "group_norm_backward"),
    *("running_sums", "cross_entropy_rows", "finish_moments"),
}


def test_every_kernel_and_helper_sets_its_own_flags_and_keeps_nan():
    open_device("cpu")
    modules = [module for name, module in sys.modules.items() if name.startswith("nnjit.backends.cpu")]
    jitted = {each for module in modules for each in vars(module).values() if isinstance(each, CPUDispatcher)}
    assert len(jitted) > 50
    for each in jitted:
        exact = each.__module__.endswith(("maths", "maths64", "trigonometry", "formula"))
        assert each.targetoptions["fastmath"] <= ({"contract"} if exact else {"contract", "reassoc"}), each


def test_min_and_max_keep_a_nan_on_either_side(device):
    x = np.float32([np.nan, -2, 3])
    for function in lambda x: max(x, 0), lambda x: max(0, x), lambda x: min(x, 0), lambda x: min(0, x):
        y, _ = nj.vjp(functools.partial(elementwise, trace(function, 1), name="extreme"), x, device=device)
        np.testing.assert_array_equal(y, [np.nan, function(-2), function(3)])


def test_a_changed_global_array_is_not_served_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NNJIT_CACHE_DIR", str(tmp_path))
    for value in 1.0, 2.0:
        namespace, out = {"njit": njit, "TABLE": np.array([value])}, np.zeros(1)
        exec("@njit\ndef kernel(out): out[0] = TABLE[0]", namespace)
        native(namespace["kernel"], out)()
        assert out[0] == value


def run_script(script, **environment):
    return subprocess.check_output([sys.executable, "-B", script], env=os.environ | environment, text=True).split()


EDITED_HELPER = """
import numpy as np
from nnjit.backends.cpu.compile import njit
from nnjit.backends.cpu.runner import native
from helpers import helper
@njit
def kernel(out): out[0] = helper()
out = np.zeros(1, int)
native(kernel, out)()
print(out[0])
"""


@pytest.mark.full
def test_an_edit_to_a_helper_in_another_file_is_seen(tmp_path):
    (tmp_path / "main.py").write_text(EDITED_HELPER)
    environment = {"PYTHONPATH": str(Path(nj.__file__).parents[1]), "NNJIT_CACHE_DIR": str(tmp_path / "cache")}
    for value in "1", "2":
        (tmp_path / "helpers.py").write_text(f"import numba\n@numba.njit\ndef helper(): return {value}")
        assert run_script(tmp_path / "main.py", **environment) == [value]


USERS_CACHED_FUNCTION = """
import numba, numpy as np, nnjit as nj
@numba.njit(cache=True)
def use(predictor, x, out): predictor.predict(x, out)
use(nj.Model(nj.Linear(2), (3,), device="cpu").predictor(), np.ones(3, np.float32), np.ones(2, np.float32))
print(len(use.stats.cache_misses))
"""


@pytest.mark.full
def test_an_upgrade_recompiles_a_users_cached_function(tmp_path):
    shutil.copytree(Path(nj.__file__).parent, tmp_path / "nnjit")
    (script := tmp_path / "main.py").write_text(USERS_CACHED_FUNCTION)
    assert run_script(script) + run_script(script) == ["1", "0"]
    with (tmp_path / "nnjit/native/predictor.py").open("a") as source:
        source.write("# a later release\n")
    assert run_script(script) == ["1"]


@pytest.fixture
def disassemble(tmp_path, monkeypatch):
    """A function that does some work, and returns the machine code of its kernels, by their names."""
    if platform.machine() != "x86_64" or not shutil.which("objdump"):
        pytest.skip("it reads x86 code with objdump")
    listings, names, new_entry = defaultdict(list), [], compiling._new_entry

    def naming(kernel, signature):
        names.append(kernel.__name__)
        return new_entry(kernel, signature)

    def listing(key, build):
        compiled = cache.cached(key, build)
        (tmp_path / "kernel.o").write_bytes(compiled.partition(b"\n")[2])
        listings[names[-1]].append(subprocess.check_output(["objdump", "-d", tmp_path / "kernel.o"], text=True))
        return compiled

    def run(work):
        listings.clear()
        monkeypatch.setattr(compiling, "_entries", {})
        work()
        return dict(listings)

    monkeypatch.setattr(compiling, "_new_entry", naming)
    monkeypatch.setattr(compiling, "cached", listing)
    return run


def matching(pattern, listings):
    return {name for name, codes in listings.items() if any(re.search(pattern, code) for code in codes)}


@njit
def untyped_literal(x):
    for i in range(len(x)):
        x[i] = x[i] * 0.1


def test_float32_kernels_compute_in_float64_only_where_they_mean_to(disassemble):
    assert matching(DOUBLE, disassemble(lambda: native(untyped_literal, floats(3)))) == {"untyped_literal"}

    def every_op():
        for recipe in ROWS.values():
            check_op(recipe, "cpu", gradient=False, dtypes=["float32"], examples=4)
        train_cnn("cpu", [32, 64], [128, 10], size=28, batch=8, lr=0.01)

    assert matching(DOUBLE, disassemble(every_op)) <= MEANT_IN_FLOAT64


def test_the_hot_loops_of_training_are_vectorised(disassemble):
    def train():
        train_cnn("cpu", [32, 64], [128, 10], size=28, batch=8, lr=0.01)
        stateful().fit(*blobs(), verbose=False)

    listings = disassemble(train)
    assert len(matching(PACKED, listings)) > 10
    scalar = matching(PACKED.replace("ps", "ss") + r"|\bv?u?comiss\b", listings) - matching(PACKED, listings)
    assert scalar == {"argmax_axis"}  # of the accuracy, over a row of classes. Each comparison needs the last.


@pytest.mark.parametrize("name", ["relu", "leaky_relu", "sigmoid", "tanh", "gelu"])
def test_activations_and_their_gradients_are_vectorised_in_float32(name, disassemble):
    x = floats(100)
    loops = disassemble(lambda: nj.vjp(getattr(nj.ops, name), x, device="cpu")[1](x))["formula_loop"]
    assert len(loops) >= 2
    assert all(re.search(PACKED, code) and not re.search(DOUBLE, code) for code in loops)


def test_sine_and_cosine_are_vectorised(disassemble):
    x = floats(100)
    loops = disassemble(lambda: nj.vjp(np.sin, x, device="cpu")[1](x))["formula_loop"]
    assert len(loops) >= 2
    assert all(re.search(r"\bv?cvtpd2ps\w?\b", code) for code in loops)  # only the branch-free reduction has it
