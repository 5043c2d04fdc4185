"""`python -m nnjit check`."""

import dataclasses

import pytest

from nnjit import check
from nnjit.backends.cpu import host
from nnjit.backends.cpu.program import CpuProgram
from nnjit.backends.devices import open_device
from nnjit.backends.registry import CHAINS
from nnjit.ops.softmax import Softmax
from nnjit.testing.table import ROWS
from tests.gpu_rig import run_python


@pytest.fixture
def one_op(monkeypatch):
    monkeypatch.setattr(check, "ROWS", {Softmax: ROWS[Softmax]})
    monkeypatch.setattr(check, "DTYPES", ["float32"])


def test_it_reports_versions_devices_and_kernels(one_op, cuda, capsys):
    assert check.main() == 0
    report = " ".join(capsys.readouterr().out.split())
    for kernel in (*CHAINS[Softmax, "cpu"], *CHAINS[Softmax, "cuda"]):
        assert f"Softmax: {kernel.name} ok in float32" in report
    for part in ("numba 0.", "cpu: ", "compute capability", "graph replay ok", "No check failed"):
        assert part in report


def test_having_no_gpu_is_reported_and_is_no_failure(one_op, no_gpu, capsys):
    assert check.main() == 0
    assert "cuda: not checked. CUDA needs NVIDIA's driver" in capsys.readouterr().out


def test_a_wrong_kernel_fails_even_behind_a_right_one(one_op, no_gpu, monkeypatch, capsys):
    open_device("cpu")
    right = CHAINS[Softmax, "cpu"][0]

    def lower(program, call):
        right.lower(program, dataclasses.replace(call, op=dataclasses.replace(call.op, log=False)))

    chain = [right, dataclasses.replace(right, name="wrong", lower=lower)]
    monkeypatch.setitem(CHAINS, (Softmax, "cpu"), chain)
    assert check.main() == 1
    report = " ".join(capsys.readouterr().out.split())
    assert "Softmax: wrong FAILED AssertionError: Case(Softmax(" in report
    assert "1 of 3 checks FAILED" in report
    assert CHAINS[Softmax, "cpu"] is chain


def test_a_lost_replay_fails(one_op, no_gpu, monkeypatch, capsys):
    run = CpuProgram.run
    monkeypatch.setattr(CpuProgram, "run", lambda program, repeats=1: run(program, max(1, repeats - 1)))
    assert check.main() == 1
    assert "repeated plan FAILED" in " ".join(capsys.readouterr().out.split())


WITHOUT_HYPOTHESIS = "sys.modules['hypothesis'] = None; from nnjit.check import main; sys.exit(main())"


@pytest.mark.full
def test_every_kernel_passes_without_hypothesis(rig):
    report = run_python(WITHOUT_HYPOTHESIS)
    assert report.count("ok in float32") >= 3 * len(ROWS)
    assert "ok in tf32, bf16" in report
    skipped = [line for line in report.splitlines() if "skipped" in line]
    assert skipped == ([] if host.HAS_BF16 else [line for line in skipped if ": bf16_linear" in line])


@pytest.mark.full
@pytest.mark.parametrize("unit", ["avx512", "avx2", "neon", "generic"])
def test_every_cpu_kernel_passes_with_each_vector_unit(unit):
    no_gpu = "import nnjit.backends.cuda as cuda; cuda.DRIVER_LIBRARY = 'libnot-installed.so'\n"
    report = run_python(no_gpu + WITHOUT_HYPOTHESIS, rig=False, NNJIT_SIMD=unit)
    assert report.count("ok in float32, float64") >= len(ROWS)
