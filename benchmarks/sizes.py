"""Time calls from Python on a small net: cycling through 200 batch sizes, and what a call adds to a tiny step."""

import argparse
from dataclasses import replace

import numpy as np

from benchmarks import contenders, options, race, report
from benchmarks.algorithms import Batch
from benchmarks.contenders import NNJIT, Settings
from benchmarks.workloads import SEED, WORKLOADS

SIZES = 200
NET = replace(WORKLOADS["tiny"], batch_size=1, steps=20_000)
METHODS = "predict", "train_step"
TOLERANCE = 1e-4  # of the largest output or loss


def cycle(method: str, settings: Settings, rounds: int) -> tuple[dict[str, str], dict[str, str]]:
    """A row of times, and one of what the new sizes cost. The processes are new, so that their peak memory tells."""
    x, y = NET.data()
    columns = (x,) if method == "predict" else (x, y)
    sizes = np.random.default_rng(SEED).permutation(SIZES) + 1
    batches: list[Batch] = [
        tuple(column[SIZES * n // 4 :][:size] for column in columns) for n, size in enumerate(sizes)
    ]
    costs = {"Call": f"`{method}`"}
    with race.start(contenders.PLAIN, settings) as workers:
        for name, worker in workers.items():
            worker.load_function(method, NET)
            worker.call_seconds([batches[sizes.argmax()]] * SIZES)
            before = worker.peak_bytes()
            costs[f"{name}, first pass, ms a call"] = report.figure(1e3 * worker.call_seconds(batches))
            costs[f"{name}, more memory, MB"] = f"{(worker.peak_bytes() - before) / 1e6:.1f}"
        race.require_same_results(workers, batches, TOLERANCE, method)
        results = race.call(workers, batches, rounds, method)
    return {"Call": f"`{method}`"} | report.standings(results), costs


def overhead(settings: Settings, rounds: int) -> dict[str, str]:
    """The time of `train_step` on one row, less that of the same step inside `fit`."""
    batches: list[Batch] = [(x[None], y[None]) for x, y in zip(*(column[:SIZES] for column in NET.data()), strict=True)]
    with race.start({NNJIT: contenders.PLAIN[NNJIT]}, settings) as workers:
        worker = workers[NNJIT]
        worker.load(NET)
        worker.load_function("train_step", NET)
        times = [
            (1e6 * worker.call_seconds(batches, race.CALLING_SECONDS), 1e6 * worker.fit(epochs=1)[0] / NET.steps)
            for _ in range(1 + rounds)
        ][1:]  # The first round compiles.
    called, native = zip(*times, strict=True)
    added = [call - step for call, step in times]
    return {
        "`train_step`, µs": report.median_and_range(called),
        "A step of `fit`, µs": report.median_and_range(native),
        "The call, µs": report.median_and_range(added),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    options.add_threads(parser)
    options.add_rounds(parser)
    arguments = parser.parse_args()
    options.require("torch")
    print(report.machine(), end="\n\n", flush=True)

    settings = Settings("cpu", arguments.threads)
    times, costs = zip(*(cycle(method, settings, arguments.rounds) for method in METHODS), strict=True)
    print(*map(report.table, (times, costs, [overhead(settings, arguments.rounds)])), sep="\n\n")
    print(
        f"\nA call's median time (and range) in {arguments.rounds} rounds, with threads={arguments.threads}, on "
        f"4-32-16-4.\nA pass takes each batch size from 1 to {SIZES} once, in a shuffled order. Both give the same "
        "results.\nThe memory is what the first pass adds to the process's peak, after calls at the largest size alone."
        "\nThe last table is for batches of one row.\n"
    )


if __name__ == "__main__":
    main()
