import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import nnjit as nj
from nnjit.backends.cache import statistics
from nnjit.training.inspection import profile as profiling
from tests.control.nets import Recurrent, parities
from tests.nets import assert_same, cnn, floats, mlp


def test_summary():
    shared = nj.Linear(4)
    model = nj.Model(nj.Sequential(shared, nj.BatchNorm(), shared, nj.Linear(300)), (4,), device="cpu")
    model.freeze("1")
    lines = [" ".join(line.split()) for line in model.summary().splitlines()]
    assert lines[2:] == [
        "0 Linear(4) (batch, 4) 20 cpu",
        "1 BatchNorm() (batch, 4) 8 frozen cpu",
        "0:1 Linear(4) (batch, 4) shared cpu",
        "3 Linear(300) (batch, 300) 1,500 cpu",
        "",
        "1,528 parameters, 1,520 of them trainable; the weights take 6 KiB.",
    ]
    assert repr(model) == "<Model with 1,528 parameters on cpu>"


def test_explain_shows_kernels_fusions_and_memory_without_compiling():
    before = statistics.copy()
    text = nj.Model(cnn(), (1, 8, 8), loss="cross_entropy", device="cpu").explain(batch_size=7)
    assert statistics == before
    for expected in "A training step for a batch of 7", "float32[7, 4, 8, 8]", "+ relu", "Adam", "Memory on cpu":
        assert expected in text
    assert mlp(loss=None).explain().startswith("Inference")
    assert "NumPy" in mlp(device="reference").explain()


def test_explain_says_why_a_kernel_was_passed_over(cuda):
    assert "passed over tensor_core_product: " in mlp(device=cuda).explain()


def test_reports_are_text_at_a_prompt_and_escaped_html_in_jupyter():
    summary = nj.Model(nj.Sequential(lambda x: x + 1), (1,), device="cpu").summary()
    assert repr(summary) == str(summary)
    assert "<lambda>" in summary
    assert ">&lt;lambda&gt;</td>" in summary._repr_html_()


def test_profile_counts_each_pass_and_changes_nothing(device):
    model, x = nj.Model(cnn(), (1, 8, 8), loss="cross_entropy", device=device), floats(5, 1, 8, 8)
    before = model.state_dict()
    profile = model.profile(x, [0, 1, 2, 3, 4])
    assert_same(model.state_dict(), before)
    convolution, product = 2 * 5 * 64 * 4 * 9, 2 * 5 * 64 * 10
    assert sorted(each.flops for each in profile.timings if each.flops) == [product] * 3 + [convolution] * 2
    assert all(each.seconds > 0 for each in profile.timings)
    assert "Adam" in profile
    assert "Adam" not in model.profile(x)
    pytest.importorskip("matplotlib").use("agg")
    assert len(profile.plot().axes[0].patches) == min(20, len(profile.timings))


def products(profile):
    """The layer and the operations of each row that has any."""
    return sorted((each.layer, each.flops) for each in profile.timings if each.flops)


def test_profile_sums_each_kernel_of_a_recurrent_net_over_its_iterations(device, monkeypatch):
    monkeypatch.setattr(profiling, "SECONDS", 0)
    monkeypatch.setattr(profiling, "time", SimpleNamespace(perf_counter=itertools.count().__next__))  # a run takes 1
    model, (x, y) = nj.Model(Recurrent(16, 2), (5, 1), loss="cross_entropy", device=device), parities(7)
    from_input, from_state, head = ("from_input", 5 * 2 * 7 * 16), ("from_state", 5 * 2 * 7 * 256), ("head", 2 * 7 * 32)
    profile = model.profile(x)
    assert products(profile) == [from_input, from_state, head]
    assert [each.seconds for each in profile.timings if each.flops] == [5, 5, 1]
    assert [line.split(device)[1].split()[0] for line in profile.splitlines() if "linear" in line] == ["5", "5", "1"]
    assert products(model.profile(x, y)) == [from_input] * 2 + [from_state] * 3 + [head] * 3


class Nested(nj.Module):
    """3 times over, a loop of as many iterations as the input says. The first takes one branch, the rest another."""

    def __init__(self):
        self.first, self.rest, self.never = nj.Linear(2), nj.Linear(2), nj.Linear(2)

    def forward(self, x):
        def inner(state):
            count, h = state
            return count + 1, nj.cond(count == 0, self.first, self.rest, h)

        def outer(h, _):
            return nj.while_loop(lambda state: state[0] < x.max(), inner, (0, h), max_steps=9)[1], None

        return nj.cond(
            x.max() < 0, self.never, nj.lift(np.negative, grad=lambda h, g: -g), nj.scan(outer, x, length=3)[0]
        )


def test_profile_follows_nested_loops_and_branches(monkeypatch):
    monkeypatch.setattr(profiling, "SECONDS", 0)
    model, x, product = nj.Model(Nested(), (2,), loss="mse", device="cpu"), np.full((1, 2), 5, np.float32), 2 * 2 * 2
    first, rest = ("first", 3 * product), ("rest", 3 * 4 * product)
    profile = model.profile(x)
    assert products(profile) == [first, rest]
    assert sum("negative" in each.op for each in profile.timings) == 1
    assert products(model.profile(x, x)) == [first] * 3 + [rest] * 3


def test_a_models_html_says_how_it_trains():
    model = mlp(metrics=["accuracy"], optimizer=nj.optim.SGD(0.5))
    for fact in "float32[batch, 4] → float32[batch, 3]", "CrossEntropy. Metrics: accuracy.", "SGD, lr=0.5", "Linear(8)":
        assert fact in model._repr_html_()
    assert "Optimizer" not in mlp(loss=None)._repr_html_()


def test_explain_indents_what_is_in_a_loop():
    report = nj.function(lambda x: nj.while_loop(lambda x: x < 9, lambda x: x * 2, x) + 1, device="cpu").explain(1.0)
    indents = {line.split()[0]: len(line) - len(line.lstrip()) for line in report.splitlines() if line.startswith(" ")}
    assert indents["multiply"] - 2 == indents["start"] == indents["end"] == indents["add"]
    assert ">&ensp;&ensp;multiply" in report._repr_html_()
