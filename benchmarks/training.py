"""Time a training step on the CPU: nnjit's `fit` beside its peers, in alternating rounds of one epoch."""

import os
import tempfile

from benchmarks import contenders, options, race, report
from benchmarks.worker import Worker
from benchmarks.workloads import WORKLOADS

MATMUL_SIZE = 2048
MATMUL_TRIES = 3
ONLY_AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2 --xla_cpu_experimental_ynn_fusion_type=",  # YNNPACK ignores the first
    "OPENBLAS_CORETYPE": "Haswell",
    # With one cache, `torch.compile` would reuse code that it made for wider vectors, and get wrong results.
    "TORCHINDUCTOR_CACHE_DIR": os.path.join(tempfile.gettempdir(), "torchinductor_avx2"),
}


def matmul_rates(workers: dict[str, Worker]) -> list[tuple[float, str]]:
    """GFLOP/s in each try, with who reached them."""
    return [
        (2 * MATMUL_SIZE**3 / worker.matmul_seconds(MATMUL_SIZE, depth=1) / 1e9, name)
        for name, worker in workers.items()
        for _ in range(MATMUL_TRIES)
    ]


def main() -> None:
    parser = options.parser(__doc__, WORKLOADS)
    options.add_rounds(parser)
    options.add_peers(parser, contenders.ON_CPU)
    parser.add_argument("--specialize", action="store_true", help="give nnjit's models `specialize=True`")
    parser.add_argument("--avx2", action="store_true", help="hold every contender to AVX2")
    arguments = parser.parse_args()
    os.environ.update(ONLY_AVX2 if arguments.avx2 else {})
    options.require("torch", "jax")
    print(report.machine("jax"), end="\n\n", flush=True)

    settings = contenders.Settings("cpu", arguments.threads, specialize=arguments.specialize)
    entrants = contenders.beside_nnjit(arguments.peers)
    results, rates = {}, []
    with race.start(entrants, settings) as workers, race.start(contenders.MATMULS, settings) as multipliers:
        for name in arguments.workloads:
            results[name] = race.train(workers, WORKLOADS[name], arguments.rounds, epochs=1)
            rates += matmul_rates(multipliers)  # All through the run, since too low a rate would flatter nnjit.
    matmul_rate, record_holder = max(rates)
    best = {name: rate for rate, name in sorted(rates)}

    timings, losses = [], []
    for name, result in results.items():
        rate = report.gflops(WORKLOADS[name].flops_per_step(), result[contenders.NNJIT])
        share = {"nnjit, GFLOP/s": f"{report.figure(rate)} ({rate / matmul_rate:.0%})"}
        timings.append({"Workload": name} | report.standings(result) | share)
        losses.append({"Workload": name} | report.losses(result) | {"Weights differ by": report.weight_gap(result)})
    print(report.table(timings), report.table(losses), sep="\n\n")
    print(
        f"\nA step's median time (and range) in {arguments.rounds} rounds, with threads={arguments.threads} and "
        f"specialize={arguments.specialize}."
        "\nEach peer runs in the fastest of its variants for that workload."
        f"\nShares are of {matmul_rate:.0f} GFLOP/s, the best {MATMUL_SIZE}-cubed matmul, by {record_holder}."
        f"\nEach library's best: {', '.join(f'{name} {rate:.0f}' for name, rate in best.items())}."
        "\nLosses are means over the last epoch. Weights, data and steps are equal; the shuffles differ."
        f"\nWeights are compared after {race.CHECKED_STEPS} equal steps, as a share of how far they moved.\n"
    )


if __name__ == "__main__":
    main()
