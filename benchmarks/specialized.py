"""Time `specialize=True` on one thread inside `@njit`: a forward pass beside one by hand, streams, and compiling."""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from statistics import median
from typing import Any

import numba
import numpy as np

import nnjit as nj
from benchmarks import by_hand, options, report, streams
from benchmarks.inference import Loop, Net, nnjit_model, race

BY_HAND, GENERIC, SPECIALIZED = "By hand", "Generic", "Specialised"
MODES = {GENERIC: False, SPECIALIZED: True}
NETS = [Net(widths, nj.ReLU) for widths in ((4, 32, 16, 4), (8, 64, 64, 4), (16, 128, 32, 8), (5, 33, 17, 3))]
STREAMS = {
    "GRU-32": functools.partial(streams.recurrent, nj.GRU, 32),
    "LSTM-32": functools.partial(streams.recurrent, nj.LSTM, 32),
    "GRU-8": functools.partial(streams.recurrent, nj.GRU, 8),
    "LSTM-64": functools.partial(streams.recurrent, nj.LSTM, 64),
    "10 causal convolutions of 16": functools.partial(streams.causal_convolutions, 10, 16),
    "6 causal convolutions of 40": functools.partial(streams.causal_convolutions, 6, 40),
}
CHECKED_SAMPLES = 4096


@numba.njit
def rollout(predictor: Any, start: np.ndarray, outputs: int, count: int) -> float:
    x, out, place = start.copy(), np.empty(outputs, np.float32), 0
    for _ in range(count):
        predictor.predict(x, out)
        x[place], place = out[0], place + 1 if place + 1 < len(x) else 0
    return out[0]


def nanoseconds(results: dict[str, list[float]]) -> dict[str, str]:
    return {f"{name}, ns": report.median_and_range([1000 * t for t in times]) for name, times in results.items()}


def forward_rows(rounds: int) -> Iterator[dict[str, str]]:
    for net in NETS:
        model, start = nnjit_model(net), np.linspace(-1, 1, net.widths[0], dtype=np.float32)
        arrays = list(model.state_dict().values())
        loops: dict[str, Loop] = {BY_HAND: by_hand.rollout(arrays[::2], arrays[1::2], start)}
        for name, specialize in MODES.items():
            loops[name] = functools.partial(rollout, model.predictor(specialize=specialize), start, net.widths[-1])
            np.testing.assert_allclose(loops[name](10), loops[BY_HAND](10), atol=1e-6)  # type: ignore[call-overload]
        results = race(loops, rounds)
        ratio = median(results[SPECIALIZED]) / median(results[BY_HAND])
        yield {"Net": net.name} | nanoseconds(results) | {"Over by hand": f"{ratio:.2f}x"}


def stream_rows(rounds: int) -> Iterator[dict[str, str]]:
    signal = np.random.default_rng(0).standard_normal(2**22, np.float32)
    out = np.empty_like(signal)

    def play(step: Any, count: int) -> None:
        streams.play(step, signal[:count], out)

    for title, make in STREAMS.items():
        stream, loops = make(), dict[str, Loop]()
        for name, specialize in MODES.items():
            step = nj.function(stream.new_step(), "cpu", threads=1, specialize=specialize).native(signal[0])
            loops[name] = functools.partial(play, step)
            loops[name](CHECKED_SAMPLES)
            np.testing.assert_allclose(out[:CHECKED_SAMPLES], stream.whole(signal[:CHECKED_SAMPLES]), atol=1e-4)
        results = race(loops, rounds)
        generic, ours = (1000 * median(times) for times in results.values())
        yield {"Stream": title} | nanoseconds(results) | {"Speed-up": f"{generic / ours:.2f}x"}


def time_a_predictor(widths: tuple[int, ...]) -> None:
    from nnjit.backends.cache import statistics

    model, started = nnjit_model(Net(widths, nj.ReLU)), time.perf_counter()
    model.predictor(specialize=True)
    print(time.perf_counter() - started, statistics["compiled"])


def compile_rows() -> Iterator[dict[str, str]]:
    turns = {"The first ever": NETS[1], "Another net": NETS[0], "The same net again": NETS[0]}
    with tempfile.TemporaryDirectory() as cache:
        for title, net in turns.items():
            code = f"from benchmarks.specialized import time_a_predictor; time_a_predictor({net.widths})"
            printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"NNJIT_CACHE_DIR": cache})
            seconds, kernels = map(float, printed.split())
            yield {"Predictor": title, "Seconds": f"{seconds:.2f}", "Compiled": f"{kernels:.0f}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    options.add_rounds(parser)
    rounds = parser.parse_args().rounds
    print(report.machine(), end="\n\n", flush=True)
    print(report.table(list(forward_rows(rounds))))
    print(f"\nA forward pass's median time (and range) in {rounds} rounds. Each pass waits for the one before.\n")
    print(report.table(list(stream_rows(rounds))))
    print("\nLikewise for one sample through `function.native`.\n")
    print(report.table(list(compile_rows())))
    print("\n`model.predictor(specialize=True)`, each in a new process, from an empty cache.")


if __name__ == "__main__":
    main()
