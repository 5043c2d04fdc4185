"""How much work the stages do."""

from dataclasses import dataclass, replace

from benchmarks.workloads import WORKLOADS, Workload
from nnjit import check, demo

MOST_STEPS = 1000  # in an epoch, which the slowest contender must get through seven times


@dataclass(frozen=True)
class Sizes:
    """The defaults are for a card. A rehearsal passes smaller ones, and a notice to head its report."""

    notice: str = ""
    most_lanes: int = 32
    kernel_cases: int = check.CASES
    demo_epochs: int = demo.EPOCHS
    demo_rows: int | None = None
    demo_accuracy: float = 0.97  # the least that passes
    workloads: tuple[Workload, ...] = tuple(replace(w, steps=min(w.steps, MOST_STEPS)) for w in WORKLOADS.values())
    round_seconds: float = 0.25
    matmul_size: int = 4096
    sanitized_tests: tuple[str, ...] = (
        "tests/cuda/test_kernels.py::test_kernel_passes_the_gates",
        "tests/cuda/test_gemm.py::test_several_tiles_with_ragged_edges",
        "tests/cuda/test_gemm.py::test_splits_add_up_through_every_level_and_again_in_the_next_run",
        "tests/cuda/test_gemm.py::test_packed_operands",
        "tests/cuda/test_gemm.py::test_arrays_off_a_16_byte_boundary",
        "tests/cuda/test_gemm.py::test_bias_relu_and_its_gradient_are_fused",
        "tests/cuda/test_kernels_edges.py::test_long_reductions",
        "tests/cuda/test_steps.py::test_a_resident_step_trains_as_the_reference_does",
        "tests/cuda/test_steps.py::test_rows_that_were_read_ahead_are_not_used_for_other_data",
        "tests/training/test_devices.py::test_a_split_net_trains_to_the_weights_of_an_all_cpu_one",
    )
