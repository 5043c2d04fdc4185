"""Time an Adam step of a GPT, recurrent nets, a U-Net and nets over large tables, and a token from the GPT's cache."""

from dataclasses import replace
from statistics import median

from benchmarks import contenders, options, race, report
from benchmarks.architectures import ARCHITECTURES, Architecture, tokens_in_turn
from benchmarks.contenders import NNJIT, Settings
from benchmarks.worker import Worker

TOLERANCE = 1e-4  # of the largest loss or logit
CHECKED_STEPS = 3
BATCHES = {"gpt-1024": 1, "embedding": 200, "nnue": 50}  # Tables get enough that their rows do not stay in cache.
SMALLER = 100
LENGTHS = 256, 512, 1024, 2048

ONLY_NNJIT = {NNJIT: contenders.NETS[NNJIT]}


def standing(workers: dict[str, Worker], name: str, rounds: int) -> dict[str, str]:
    architecture, is_token = ARCHITECTURES[name], name == "token"
    for worker in workers.values():
        worker.load_function("next_logits" if is_token else "train_step", architecture)
    batches = (
        tokens_in_turn(architecture.options["length"]) if is_token else architecture.batches(BATCHES.get(name, 10))
    )
    gap = race.require_same_results(
        workers, batches if is_token else architecture.batches(CHECKED_STEPS), TOLERANCE, name
    )
    results = race.call(workers, batches, rounds, name)
    return {"Workload": name} | report.standings(results) | {"Results differ by": f"{gap:.0e}"}


def _with(architecture: Architecture, **changes: int) -> Architecture:
    return replace(architecture, options=architecture.options | changes)


def table_scaling(name: str, settings: Settings, rounds: int) -> dict[str, str]:
    large = ARCHITECTURES[name]
    tables = {"large": large, "small": _with(large, rows=large.options["rows"] // SMALLER)}
    batches = {size: table.batches(BATCHES[name]) for size, table in tables.items()}
    times: dict[str, list[float]] = {size: [] for size in tables}
    with race.start(dict.fromkeys(tables, ONLY_NNJIT[NNJIT]), settings) as workers:
        for size, worker in workers.items():
            worker.load_function("train_step", tables[size])
            worker.call_seconds(batches[size])
        for size in race.turns(tables, rounds, name):
            times[size].append(1e3 * workers[size].call_seconds(batches[size], race.CALLING_SECONDS))
    ratio = median(times["large"]) / median(times["small"])
    return {
        "Workload": name,
        "Whole table, ms": report.median_and_range(times["large"]),
        f"1/{SMALLER} of it, ms": report.median_and_range(times["small"]),
        "Ratio": f"{ratio:.2f}",
    }


def memory(length: int, settings: Settings) -> dict[str, str]:
    """What a step of the GPT adds to the peak memory of a new process that has run it at a length of 8."""
    with race.start(ONLY_NNJIT, settings) as workers:
        worker, peaks = workers[NNJIT], []
        for architecture in (_with(ARCHITECTURES["gpt"], length=each) for each in (8, length)):
            worker.load_function("train_step", architecture)
            worker.results(architecture.batches(1))
            peaks.append(worker.peak_bytes())
    added = peaks[1] - peaks[0]
    return {"Length": f"{length:,}", "Memory, MB": f"{added / 1e6:.0f}", "kB a position": f"{added / length / 1e3:.0f}"}


def main() -> None:
    parser = options.parser(__doc__, ARCHITECTURES)
    options.add_rounds(parser)
    options.add_peers(parser, contenders.NETS)
    arguments = parser.parse_args()
    options.require("torch")
    print(report.machine(), end="\n\n", flush=True)

    settings, names = Settings("cpu", arguments.threads), arguments.workloads
    with race.start(contenders.beside_nnjit(arguments.peers, contenders.NETS), settings) as workers:
        tables = [[standing(workers, name, arguments.rounds) for name in names]]
    tables.append([table_scaling(name, settings, arguments.rounds) for name in names if name in ("embedding", "nnue")])
    tables.append([memory(length, settings) for length in LENGTHS if "gpt-1024" in names])
    print(*map(report.table, filter(None, tables)), sep="\n\n")
    print(
        f"\nA call's median time (and range) in {arguments.rounds} rounds, with threads={arguments.threads}."
        f"\nLosses are compared over the first {CHECKED_STEPS} steps, and a token's logits at every position, as a "
        "share of the largest.\nThe memory is what a step of the GPT, on a batch of 16, adds to nnjit's peak.\n"
    )


if __name__ == "__main__":
    main()
