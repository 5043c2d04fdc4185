"""Time one evaluation of a small net on one thread: nnjit beside ONNX Runtime, in alternating rounds."""

import argparse
import itertools
import time
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

import numba
import numpy as np

import nnjit as nj
from benchmarks import options, report

ROUND_SECONDS = 0.05
CHANGES, MOVES = 4, 4096  # inputs that a move changes; different moves, which between them reach every weight
ACTIVE_INPUTS = 40


class Net(NamedTuple):
    widths: tuple[int, ...]
    activation: type[nj.Module]

    @property
    def name(self) -> str:
        return "-".join(map(str, self.widths))


TINY, EVALUATOR = Net((4, 32, 16, 4), nj.Tanh), Net((2517, 256, 32, 1), nj.ReLU)

MODEL, PREDICTOR = "`model.predict`, from Python", "`predictor.predict`, in `@njit`"
ACCUMULATOR = f"`push` of {CHANGES}, `evaluate`, `pop`, in `@njit`"
TARGETS = {(TINY, MODEL): 1, (TINY, PREDICTOR): 40, (EVALUATOR, MODEL): 1, (EVALUATOR, ACCUMULATOR): 100}

Loop = Callable[[int], object]  # evaluates that many times


def nnjit_model(net: Net) -> nj.Model:
    layers = [layer for width in net.widths[1:] for layer in (nj.Linear(width), net.activation())]
    return nj.Model(nj.Sequential(layers[:-1]), net.widths[:1], device="cpu", threads=1, seed=0)


def from_python(function: Callable[..., object], *arguments: object) -> Loop:
    def loop(count: int) -> None:
        for _ in itertools.repeat(None, count):
            function(*arguments)

    return loop


@numba.njit
def predict_often(predictor: Any, x: np.ndarray, out: np.ndarray, count: int) -> None:
    for _ in range(count):
        predictor.predict(x, out)


@numba.njit
def search_leaves(accumulator: Any, moves: np.ndarray, deltas: np.ndarray, out: np.ndarray, count: int) -> None:
    for turn in range(count):
        accumulator.push(moves[turn % MOVES], deltas)
        accumulator.evaluate(out)
        accumulator.pop()


def contenders(net: Net) -> dict[str, Loop]:
    """ONNX Runtime comes first. All are checked against it."""
    from benchmarks.contenders import onnx_runtime

    model, random = nnjit_model(net), np.random.default_rng(0)
    session, predictor = onnx_runtime.session(model, batch=1, threads=1), model.predictor()
    x, out = np.zeros((1, net.widths[0]), np.float32), np.zeros(net.widths[-1], np.float32)
    x[0, random.integers(x.size, size=ACTIVE_INPUTS)] = 1

    def check(result: np.ndarray, x: np.ndarray) -> None:
        np.testing.assert_allclose(result, session.run(["output"], {"input": x})[0][0], atol=1e-5)

    check(model.predict(x)[0], x)
    predict_often(predictor, x, out, 1)
    check(out, x)
    loops = {
        "ONNX Runtime, from Python": from_python(session.run, ["output"], {"input": x}),
        MODEL: from_python(model.predict, x),
        PREDICTOR: lambda count: predict_often(predictor, x, out, count),
    }
    if net is EVALUATOR:
        accumulator, moves = model.accumulator(), random.integers(x.size, size=(MOVES, CHANGES))
        deltas, moved = np.resize(np.float32([1, -1]), CHANGES), x.copy()
        accumulator.refresh(x)
        search_leaves(accumulator, moves, deltas, out, 1)
        np.add.at(moved[0], moves[0], deltas)
        check(out, moved)
        loops[ACCUMULATOR] = lambda count: search_leaves(accumulator, moves, deltas, out, count)
    return loops


def microseconds(loop: Loop, count: int) -> float:
    started = time.perf_counter()
    loop(count)
    return 1e6 * (time.perf_counter() - started) / count


def race(loops: dict[str, Loop], rounds: int) -> dict[str, list[float]]:
    counts = {name: int(1e6 * ROUND_SECONDS / microseconds(loop, 1000)) + 1 for name, loop in loops.items()}
    times = [[microseconds(loop, counts[name]) for name, loop in loops.items()] for _ in range(rounds)]
    return dict(zip(loops, map(list, zip(*times, strict=True)), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    options.add_rounds(parser)
    rounds = parser.parse_args().rounds
    options.require("onnx", "onnxruntime")
    print(report.machine("onnxruntime"), end="\n\n", flush=True)

    rows = []
    for net in TINY, EVALUATOR:
        results = race(contenders(net), rounds)
        peer = median(next(iter(results.values())))
        for name, times in results.items():
            ratio, target = peer / median(times), TARGETS.get((net, name))
            timing = {"Microseconds": report.median_and_range(times), "Over ONNX Runtime": f"{ratio:.2f}x"}
            verdict = f"{target}x, {report.verdict(ratio >= target)}" if target else ""
            rows.append({"Net": net.name, "Call": name} | timing | {"Target": verdict})
    print(report.table(rows))
    print(f"\nOne evaluation's median time (and range) in {rounds} rounds, on one thread, in float32.")


if __name__ == "__main__":
    main()
