"""Time one step of DQN, a physics-informed net, a VAE and a GAN, called from Python, and DQN's inside `@njit`."""

import numpy as np

from benchmarks import contenders, options, race, report
from benchmarks.algorithms import ALGORITHMS, Batch

TOLERANCES = {"dqn": 1e-5, "pinn": 1e-4, "vae": 1e-4, "gan": 1e-3}  # of the largest loss; a GAN amplifies rounding
CHECKED_STEPS, BATCHES = 10, 20
STACKED_BATCHES = 200


def stacked(batches: list[Batch]) -> Batch:
    return tuple(map(np.stack, zip(*batches, strict=True)))


def inside_njit(rounds: int) -> dict[str, str]:
    """The row for DQN's step in a compiled loop, beside PyTorch eager's in a Python loop, each on one thread."""
    algorithm, title = ALGORITHMS["dqn"], "dqn, inside `@njit`"
    entrants = contenders.beside_nnjit([contenders.PYTORCH], contenders.STEPS)
    with race.start(entrants, contenders.Settings("cpu", 1, specialize=True)) as workers:
        for worker in workers.values():
            worker.load_function("dqn_loop", algorithm)
        gap = race.require_same_results(workers, [stacked(algorithm.batches(CHECKED_STEPS))], TOLERANCES["dqn"], title)
        results = race.call(workers, [stacked(algorithm.batches(STACKED_BATCHES))], rounds, title)
    for result in results.values():
        result.milliseconds = [time / STACKED_BATCHES for time in result.milliseconds]
    return {"Step": title} | report.standings(results) | {"Losses differ by": f"{gap:.0e}"}


def main() -> None:
    parser = options.parser(__doc__, ALGORITHMS)
    options.add_rounds(parser)
    options.add_peers(parser, contenders.STEPS)
    arguments = parser.parse_args()
    options.require("torch")
    print(report.machine(), end="\n\n", flush=True)

    rows, entrants = [], contenders.beside_nnjit(arguments.peers, contenders.STEPS)
    with race.start(entrants, contenders.Settings("cpu", arguments.threads)) as workers:
        for name in arguments.workloads:
            algorithm = ALGORITHMS[name]
            for worker in workers.values():
                worker.load_function("step", algorithm)
            first_batches = algorithm.batches(CHECKED_STEPS, with_noise=True)
            gap = race.require_same_results(workers, first_batches, TOLERANCES[name], name)
            results = race.call(workers, algorithm.batches(BATCHES), arguments.rounds, name)
            rows.append({"Step": name} | report.standings(results) | {"Losses differ by": f"{gap:.0e}"})
    print(report.table(rows))
    print(
        f"\nA step's median time (and range) in {arguments.rounds} rounds, with threads={arguments.threads}."
        "\n`torch.compile` takes the whole step as one graph, with its second derivatives and Adam."
        f"\nLosses are compared over the first {CHECKED_STEPS} steps, as a share of the largest, from equal weights, "
        "data and noise.\nThe timed steps draw their own noise.\n"
    )
    if "dqn" in arguments.workloads:
        print(report.table([inside_njit(arguments.rounds)]))
        print("\nThe same on one thread, specialised, and with the loop over the batches compiled too.\n")


if __name__ == "__main__":
    main()
