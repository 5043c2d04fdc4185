"""Time a whole `fit` on the digits: `NetClassifier` beside scikit-learn's `MLPClassifier`."""

import itertools
import time
import warnings
from collections.abc import Callable
from statistics import mean, median
from typing import Any, NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier
from threadpoolctl import threadpool_limits

import nnjit as nj
from benchmarks import options, race, report
from benchmarks.contenders import NNJIT

PEER = "MLPClassifier"
ACCURACY_TOLERANCE = 1 / 355  # one test image
TRAIN, TEST = ((x.reshape(len(x), -1), y) for x, y in nj.datasets.digits())


class Recipe(NamedTuple):
    batch_size: int
    epochs: int


# Each side's default recipe, given to both; and then each with its own.
WORKLOADS = {"batch-200": Recipe(200, 200), "batch-32": Recipe(32, 50), "no-arguments": None}


class Setting(NamedTuple):
    dtype: str
    threads: int | None

    def __str__(self) -> str:
        return f"{self.dtype}, {self.threads or 'all'} thread{'s' * (self.threads != 1)}"


def ours(recipe: Recipe | None, threads: int | None, seed: int) -> Any:
    if recipe is None:
        return nj.sklearn.NetClassifier(random_state=seed)
    return nj.sklearn.NetClassifier(**recipe._asdict(), device="cpu", threads=threads, random_state=seed)


def theirs(recipe: Recipe | None, threads: int | None, seed: int) -> Any:
    if recipe is None:
        return MLPClassifier(random_state=seed)
    batch_size, epochs = recipe
    return MLPClassifier(alpha=0, batch_size=batch_size, max_iter=epochs, n_iter_no_change=epochs, random_state=seed)


CONTENDERS = {NNJIT: ours, PEER: theirs}


class Run(NamedTuple):
    milliseconds: float  # to make an estimator and fit it
    accuracy: float  # on the test images


def fit(make: Callable[..., Any], recipe: Recipe | None, setting: Setting, seed: int) -> Run:
    x, x_test = (images.astype(setting.dtype) for images, _ in (TRAIN, TEST))
    time.sleep(0.2)  # BLAS threads spin for a while after their last call, which would slow the next contender
    with threadpool_limits(setting.threads):
        started = time.perf_counter()
        estimator = make(recipe, setting.threads, seed).fit(x, TRAIN[1])
        milliseconds = 1e3 * (time.perf_counter() - started)
    if recipe and estimator.n_iter_ != recipe.epochs:
        raise SystemExit(f"{estimator} trained for {estimator.n_iter_} epochs, not {recipe.epochs}.")
    return Run(milliseconds, estimator.score(x_test, TEST[1]))


def compare(name: str, threads: int, rounds: int) -> dict[str, str]:
    """Every setting runs in every round, so that one lucky heat cannot saddle a contender with a slow one."""
    recipe = WORKLOADS[name]
    choices = itertools.product(("float32", "float64"), sorted({1, threads})) if recipe else [("float64", None)]
    settings = list(itertools.starmap(Setting, choices))
    runs: dict[Any, list[Run]] = {entry: [] for entry in itertools.product(CONTENDERS, settings)}
    for contender, setting in runs:  # this compiles and loads the kernels
        fit(CONTENDERS[contender], Recipe(32, 1), setting, seed=0)
    for contender, setting in race.turns(runs, rounds, name):
        earlier = runs[contender, setting]
        earlier.append(fit(CONTENDERS[contender], recipe, setting, seed=len(earlier)))

    best, times, accuracies = {}, {}, {}
    for each in CONTENDERS:
        medians = {setting: median(run.milliseconds for run in runs[each, setting]) for setting in settings}
        best[each] = min(medians, key=medians.__getitem__)
        times[each], accuracies[each] = zip(*runs[each, best[each]], strict=True)
    speed_up = median(times[PEER]) / median(times[NNJIT])
    is_as_accurate = mean(accuracies[NNJIT]) >= mean(accuracies[PEER]) - ACCURACY_TOLERANCE
    return (
        {"Workload": name}
        | {f"{each}, ms": f"{report.median_and_range(times[each])} {best[each]}" for each in CONTENDERS}
        | {f"Accuracy, {each}": f"{mean(own):.2%} ± {np.std(own):.2%}" for each, own in accuracies.items()}
        | {
            "Speed-up": f"{speed_up:.2f}x",
            "As accurate": "yes" if is_as_accurate else "no",
        }
    )


def main() -> None:
    parser = options.parser(__doc__, WORKLOADS)
    options.add_rounds(parser, default=10)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    print(report.machine("scikit-learn"), end="\n\n", flush=True)
    print(report.table([compare(name, arguments.threads, arguments.rounds) for name in arguments.workloads]))
    print(
        f"\nThe median time (and range) to make and fit a 64-100-10 net with Adam, and its mean test accuracy (and "
        f"standard deviation),\nover {arguments.rounds} seeds in alternating rounds. Kernels are compiled already. "
        "With a recipe, each side has its fastest dtype\nand thread count. As accurate means at most one "
        "test image below the peer.\n"
    )


if __name__ == "__main__":
    main()
