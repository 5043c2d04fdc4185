"""Time small nets on one thread, on one sample and on small batches, beside ONNX Runtime in alternating rounds."""

import argparse
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any, NamedTuple

import numba
import numpy as np

import nnjit as nj
from benchmarks import nnue, options, report

ROUND_SECONDS = 0.05
CHANGES, MOVES = 4, 4096  # inputs that a move changes; different moves, which between them reach every weight
ACTIVE_INPUTS = 40
BATCH_ROWS = 4, 8, 16, 23
BOARD, FILTERS, BLOCKS, MOVES_OF_A_BOARD = (2, 6, 7), 32, 4, 7
BOARD_NET = f"{BLOCKS} residual blocks of {FILTERS}, on 6x7"


class Net(NamedTuple):
    widths: tuple[int, ...]
    activation: type[nj.Module]

    @property
    def name(self) -> str:
        return "-".join(map(str, self.widths))


TINY, EVALUATOR = Net((4, 32, 16, 4), nj.Tanh), Net((2517, 256, 32, 1), nj.ReLU)

MODEL, PREDICTOR = "`model.predict`, from Python", "`predictor.predict`, in `@njit`"
ACCUMULATOR = f"`push` of {CHANGES}, `evaluate`, `pop`, in `@njit`"

Loop = Callable[[int], object]  # evaluates that many times


def nnjit_model(net: Net) -> nj.Model:
    layers = [layer for width in net.widths[1:] for layer in (nj.Linear(width), net.activation())]
    return nj.Model(nj.Sequential(layers[:-1]), net.widths[:1], device="cpu", threads=1, seed=0)


class Residual(nj.Module):
    def __init__(self) -> None:
        self.body = nj.Sequential(*convolution(FILTERS, 3), nj.ReLU(), *convolution(FILTERS, 3))

    def forward(self, x: Any) -> Any:
        return nj.ops.relu(x + self.body(x))


def convolution(filters: int, size: int) -> list[nj.Module]:
    return [nj.Conv2d(filters, size, padding="same", bias=False), nj.BatchNorm()]


def board_model() -> nj.Model:
    """AlphaZero's tower and policy head, at the size of Connect Four."""
    tower = [*convolution(FILTERS, 3), nj.ReLU(), *(Residual() for _ in range(BLOCKS))]
    head = [*convolution(2, 1), nj.ReLU(), nj.Flatten(), nj.Linear(MOVES_OF_A_BOARD)]
    return nj.Model(nj.Sequential(*tower, *head), BOARD, device="cpu", threads=1, seed=0)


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
def predict_rows_often(predictor: Any, xs: np.ndarray, outs: np.ndarray, together: bool, count: int) -> None:
    for _ in range(count):
        if together:
            predictor.predict_batch(xs, outs)
        else:
            for row in range(len(xs)):
                predictor.predict(xs[row], outs[row])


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
        "`predictor.predict`, from Python": from_python(predictor.predict, x, out),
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


def batch_contenders(model: nj.Model, xs: np.ndarray) -> dict[str, Loop]:
    from benchmarks.contenders import onnx_runtime

    session, predictor = onnx_runtime.session(model, batch=len(xs), threads=1), model.predictor()
    [expected] = session.run(["output"], {"input": xs})
    loops = {"ONNX Runtime": from_python(session.run, ["output"], {"input": xs})}
    for name, together in ("`predict` on each row", False), ("`predict_batch`", True):
        outs = np.zeros_like(expected)
        loops[name] = functools.partial(predict_rows_often, predictor, xs.reshape(len(xs), -1), outs, together)
        loops[name](1)
        np.testing.assert_allclose(outs, expected, atol=1e-5)
    return loops


def batch_rows(rounds: int) -> Iterator[dict[str, str]]:
    nets = [(net.name, nnjit_model(net), net.widths[:1]) for net in (TINY, EVALUATOR)]
    for name, model, shape in *nets, (BOARD_NET, board_model(), BOARD):
        for rows in BATCH_ROWS:
            results = race(batch_contenders(model, np.random.default_rng(0).random((rows, *shape), np.float32)), rounds)
            peer, singly, together = map(median, results.values())
            yield {
                "Net": name,
                "Rows": str(rows),
                **{call: report.median_and_range(times) for call, times in results.items()},
                "Over each row": f"{singly / together:.2f}x",
                "Over ONNX Runtime": f"{peer / together:.2f}x",
            }


def node_rows(rounds: int) -> Iterator[dict[str, str]]:
    for width in nnue.WIDTHS:
        results = race(nnue.contenders(width), rounds)
        ratio = median(results[nnue.INT16]) / median(results[nnue.BY_HAND])
        yield {
            "Net": f"{nnue.FEATURES} to 2x{width}",
            **{name: report.median_and_range(times) for name, times in results.items()},
            "int16 over by hand": f"{ratio:.2f}x",
        }


def microseconds(loop: Loop, count: int) -> float:
    started = time.perf_counter()
    loop(count)
    return 1e6 * (time.perf_counter() - started) / count


def race(loops: dict[str, Loop], rounds: int) -> dict[str, list[float]]:
    counts = {name: int(1e6 * ROUND_SECONDS / microseconds(loop, 200)) + 1 for name, loop in loops.items()}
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
            ratio = peer / median(times)
            timing = {"Microseconds": report.median_and_range(times), "Over ONNX Runtime": f"{ratio:.2f}x"}
            rows.append({"Net": net.name, "Call": name} | timing)
    print(report.table(rows))
    print(f"\nOne evaluation's median time (and range) in {rounds} rounds, on one thread, in float32.\n")
    print(report.table(list(batch_rows(rounds))))
    print("\nLikewise for a batch, in microseconds. The predictor is called inside `@njit`.\n")
    print(report.table(list(node_rows(rounds))))
    print("\nLikewise for an NNUE node: a move in both views, and an evaluation.")


if __name__ == "__main__":
    main()
