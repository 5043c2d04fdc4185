"""Time a training step at `precision="bf16"` on the CPU, beside nnjit's own float32 and PyTorch's autocast."""

import contextlib
from dataclasses import replace
from statistics import median

from benchmarks import contenders, options, race, report
from benchmarks.algorithms import Batch
from benchmarks.architectures import ARCHITECTURES
from benchmarks.contenders import NNJIT, PYTORCH, Settings
from benchmarks.worker import Worker
from benchmarks.workloads import WORKLOADS

FULL, ROUNDED, AUTOCAST = f"{NNJIT}, float32", f"{NNJIT}, bf16", "PyTorch autocast"
ENTRANTS = {FULL: (NNJIT, "full"), ROUNDED: (NNJIT, "bf16"), AUTOCAST: (PYTORCH, "bf16")}
BATCHES = 3


def subject_of(name: str) -> tuple[object, list[Batch], dict[str, str]]:
    """What to load, its batches, and the contenders' modules."""
    if name in ARCHITECTURES:
        return ARCHITECTURES[name], ARCHITECTURES[name].batches(BATCHES), contenders.NETS
    workload = replace(WORKLOADS[name], steps=BATCHES)
    columns = (column.reshape(BATCHES, workload.batch_size, *column.shape[1:]) for column in workload.data())
    return workload, list(zip(*columns, strict=True)), contenders.PLAIN


def row(name: str, threads: int, rounds: int) -> dict[str, str]:
    subject, batches, modules = subject_of(name)
    with contextlib.ExitStack() as stack:
        workers: dict[str, Worker] = {}
        for title, (library, precision) in ENTRANTS.items():
            workers |= stack.enter_context(race.start({title: modules[library]}, Settings("cpu", threads, precision)))
            workers[title].load_function("train_step", subject)
        gap = race.require_same_results(workers, batches, race.LOSS_TOLERANCE["bf16"], name)
        times = {title: result.milliseconds for title, result in race.call(workers, batches, rounds, name).items()}
    full, rounded, autocast = (median(times[title]) for title in ENTRANTS)
    return (
        {"Workload": name}
        | {f"{title}, ms": report.median_and_range(own) for title, own in times.items()}
        | {"Over float32": f"{full / rounded:.2f}x", "Over autocast": f"{autocast / rounded:.2f}x"}
        | {"Losses differ by": f"{gap:.0e}"}
    )


def main() -> None:
    parser = options.parser(__doc__, ("wide", "mlp", "gpt"))
    options.add_rounds(parser)
    arguments = parser.parse_args()
    options.require("torch")
    print(report.machine(), end="\n\n", flush=True)
    print(report.table([row(name, arguments.threads, arguments.rounds) for name in arguments.workloads]))
    print(f"\nA `train_step`'s median (and range) in {arguments.rounds} rounds, with threads={arguments.threads}.\n")


if __name__ == "__main__":
    main()
