import pytest

import nnjit as nj
from nnjit.backends.cache import statistics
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


def test_profile_takes_a_loop_as_one_piece():
    def repeated(x):
        return nj.while_loop(lambda state: state[0] < 3, lambda state: (state[0] + 1, state[1] * 2), (0, x))[1]

    model = nj.Model(nj.Sequential(nj.Linear(2), repeated, nj.Linear(2)), (2,), device="cpu")
    assert [each.op for each in model.profile(floats(3, 2)).timings].count("control flow") == 1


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
