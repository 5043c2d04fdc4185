"""Time imported nets on one sample: nnjit's `predict` beside PyTorch and ONNX Runtime. And time importing MiniLM."""

import multiprocessing
import re
import time
from pathlib import Path

import numpy as np

import nnjit as nj
from benchmarks import contenders, options, race, report
from benchmarks.imported_nets import MINILM, MOBILENET_V2, RESNET18, TOKENS, minilm_file

NETS = RESNET18, MOBILENET_V2, MINILM
CALLS_PER_ROUND = 20
TOLERANCE = 1e-4  # of the largest output


def disagreement(outputs: dict[str, np.ndarray]) -> float:
    """The widest gap between two contenders, as a share of the largest output."""
    stacked = np.stack(list(outputs.values()))
    return float(np.ptp(stacked, axis=0).max() / np.abs(stacked).max())


def _status_bytes(field: str) -> int:
    [kibibytes] = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)


def cost_of_importing(path: str) -> tuple[float, float]:
    """In a new process: the seconds with the loading of libraries, and the peak of memory beyond theirs, in weights."""
    start = time.perf_counter()
    import onnx  # noqa: F401

    nj.Model(nj.Linear(1), (1,), device="cpu")
    before = _status_bytes("VmRSS")
    model = nj.from_onnx(path, device="cpu")
    seconds, peak = time.perf_counter() - start, _status_bytes("VmHWM")
    return seconds, (peak - before) / sum(weight.spec.nbytes for weight in model.weights.values())


def main() -> None:
    parser = options.parser(__doc__, NETS)
    options.add_rounds(parser)
    arguments = parser.parse_args()
    options.require("torch", "onnx", "onnxruntime", "transformers")
    print(report.machine("onnxruntime"), end="\n\n", flush=True)

    rows = []
    for net in arguments.workloads:
        with race.start(contenders.IMPORTED, contenders.Settings("cpu", arguments.threads)) as workers:
            gap = disagreement({name: worker.load_imported(net) for name, worker in workers.items()})
            if not gap <= TOLERANCE:
                raise SystemExit(f"{net}: the outputs differ by {gap:.1e} of the largest. The limit is {TOLERANCE}.")
            results = {name: race.Result() for name in workers}
            for name in race.turns(workers, arguments.rounds, net):
                results[name].milliseconds.append(1e3 * workers[name].predict_seconds(CALLS_PER_ROUND))
        title = f"{net}, {TOKENS} tokens" if net == MINILM else net
        rows.append({"Batch 1": title} | report.standings(results) | {"Outputs agree to": f"{gap:.0e}"})
    print(report.table(rows))
    print(f"\nA call's median time (and range) in {arguments.rounds} rounds, with threads={arguments.threads}.\n")

    if MINILM in arguments.workloads:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seconds, copies = pool.apply(cost_of_importing, [minilm_file()])
        print(f"Importing MiniLM takes {seconds:.1f} s, and {copies:.2f} times its weights in memory.\n")


if __name__ == "__main__":
    main()
