"""What each net of a sweep costs before it trains: building it, and planning its steps and its evaluation."""

import argparse
import time

import numpy as np

import nnjit as nj
from benchmarks import options, report

NETS, ROWS, FEATURES, CLASSES = 50, 1000, 20, 3  # the rows leave a short last batch, which has a plan of its own
PHASES = "Building", "Planning", "An epoch and an evaluation"


def milliseconds(number: int, x: np.ndarray, y: np.ndarray) -> list[float]:
    """Those of each phase. Each net has its own widths, rate and seed."""
    marks = [time.perf_counter()]
    net = nj.Sequential(nj.Linear(32 + number), nj.ReLU(), nj.Linear(16 + number), nj.ReLU(), nj.Linear(CLASSES))
    optimizer = nj.optim.Adam(1e-4 * (1 + number))
    model = nj.Model(net, (FEATURES,), loss="cross_entropy", optimizer=optimizer, metrics=["accuracy"], device="cpu")
    for _ in range(2):
        marks.append(time.perf_counter())
        model.fit(x, y, verbose=False)
        model.evaluate(x[:200], y[:200])
    building, first, second = 1e3 * np.diff([*marks, time.perf_counter()])
    return [building, first - second, second]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    options.add_rounds(parser, default=5)
    rounds, random = parser.parse_args().rounds, np.random.default_rng(0)
    x, y = random.standard_normal((ROWS, FEATURES), np.float32), random.integers(CLASSES, size=ROWS)
    milliseconds(0, x, y)
    means = [np.mean([milliseconds(number, x, y) for number in range(NETS)], axis=0) for _ in range(rounds)]
    row = {f"{phase}, ms": report.median_and_range(own) for phase, own in zip(PHASES, np.transpose(means), strict=True)}
    print(report.host(), report.table([row]), sep="\n\n")
    print(f"\nMeans over {NETS} nets: their median (and range) in {rounds} rounds.\n")


if __name__ == "__main__":
    main()
