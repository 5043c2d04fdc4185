"""The report, fit to be pasted as it is: short, and with no paths of this machine."""

import platform
import re
from collections import Counter
from statistics import median

import nnjit
from benchmarks import report
from benchmarks.card.outcome import Outcome, StageResult, Status
from benchmarks.card.stages import MULTIPLIERS, STAGES, TRAINERS, Run
from benchmarks.card.tasks.timing import ROUNDS
from benchmarks.contenders import GRAPHS, NNJIT, PYTORCH
from nnjit import check

MOST_CHARACTERS = 140  # of a fault
MOST_FAULTS = 12  # that are listed under the table
MISSING = "-"


def without_card(probe: Outcome) -> str:
    return f"**`make card` found no NVIDIA GPU that it can use:** {_without_folders(probe.text)}\n\n{_software()}\n"


def with_card(run: Run) -> str:
    parts = (
        run.sizes.notice and f"**{run.sizes.notice}**",
        f"- Card: {run.card.description}\n{_software()}",
        report.table([_stage_row(name, result) for name, result in run.results.items()]),
        _further_faults(run),
        _training(run),
        _matmuls(run),
    )
    return "\n\n".join(filter(None, parts)) + "\n"


def _software() -> str:
    packages = f"Python {platform.python_version()}, nnjit {nnjit.__version__}, {check.versions('torch')}"
    return f"- Host: {report.host()}\n- Packages: {packages}"


def _stage_row(name: str, result: StageResult) -> dict[str, str]:
    return {
        "Stage": name,
        "Result": result.status.value,
        "Seconds": f"{result.seconds:.0f}",
        "Found": _found(result, STAGES[name].unit),
        "First fault": _fault(*result.faults[0]) if result.faults else "",
    }


def _found(result: StageResult, unit: str) -> str:
    outcomes = list(result.outcomes.values())
    if not outcomes:
        return "not reached"
    reasons = "; ".join(dict.fromkeys(each.text for each in outcomes if each.status is Status.NOT_RUN))
    if result.status is Status.NOT_RUN:
        return reasons
    if not unit:
        return outcomes[0].text if result.status is Status.PASSED else ""
    passed = sum(each.passes for each in outcomes)
    others = Counter(each.status for each in outcomes if each.status is not Status.PASSED)
    counts = [f"{unit}: {passed} passed", *(f"{others[each]} {each.lower()}" for each in Status if others[each])]
    return ", ".join(counts) + (reasons and f" ({reasons})")


def _fault(task: str, outcome: Outcome) -> str:
    """Its first line, as code, so that Markdown leaves it alone."""
    line = f"{task}: {outcome.text}".splitlines()[0]
    line = _without_folders(line).replace("`", "'").replace("|", "¦")
    return f"`{line if len(line) <= MOST_CHARACTERS else line[: MOST_CHARACTERS - 3] + '...'}`"


def _without_folders(text: str) -> str:
    return re.sub(r"(?<![\w.)\]])/(?:[^\s/]+/)+", "", text)


def _further_faults(run: Run) -> str:
    """Each stage's second fault comes before any stage's third, so that one with many hides no other's."""
    ranked = sorted(
        (
            (rank, f"- {stage}, {_fault(task, outcome)}")
            for stage, result in run.results.items()
            for rank, (task, outcome) in enumerate(result.faults)
            if rank and outcome.status is not Status.INTERRUPTED
        ),
        key=lambda fault: fault[0],
    )
    lines = [line for _, line in ranked[:MOST_FAULTS]]
    if len(ranked) > MOST_FAULTS:
        lines.append(f"- and {len(ranked) - MOST_FAULTS} more, which are in the log")
    return "Further faults:\n\n" + "\n".join(lines) if lines else ""


def _training(run: Run) -> str:
    measured = {workload.name: run.measured(TRAINERS, workload.name) for workload in run.sizes.workloads}
    placements = run.results.get("auto", StageResult()).values
    if not (placements or any(measured.values())):
        return ""
    rows, one_core = [], TRAINERS["train-core"][0]
    for name, trainings in measured.items():
        times = {title: training.milliseconds for title, training in trainings.items()}
        ours = {TRAINERS[stage][2]: times.get(TRAINERS[stage][0]) for stage in ("train-gpu", "train-cpu")}
        rows.append(
            {"Workload": name}
            | {f"{title}, ms": _spread(times.get(title)) for title, *_ in TRAINERS.values() if title != one_core}
            | {"Over eager": _speed_up(times, PYTORCH), "Over graphs": _speed_up(times, GRAPHS)}
            | {"All cores over one": _speed_up(times, one_core, TRAINERS["train-cpu"][0])}
            | {"Faster device": min(ours, key=lambda device: median(ours[device])) if all(ours.values()) else MISSING}
            | {'"auto" picks': placements.get(name, MISSING)}
        )
    caption = f'A training step at precision "{run.precision}": the median (and range) of {ROUNDS} rounds.'
    return f"{caption}\n\n{report.table(rows)}"


def _matmuls(run: Run) -> str:
    measured = {precision: run.measured(MULTIPLIERS, precision) for precision in run.matmul_precisions}
    if not any(measured.values()):
        return ""
    rows, flops = [], 2 * run.sizes.matmul_size**3
    for precision, matmuls in measured.items():
        times = {title: matmul.milliseconds for title, matmul in matmuls.items()}
        row = {"Precision": precision}
        for title, *_ in MULTIPLIERS.values():
            matmul = matmuls.get(title)
            row[f"{title}, ms"] = _spread(times.get(title))
            row[f"{title}, TFLOP/s"] = report.figure(flops / median(times[title]) / 1e9) if matmul else MISSING
            row[f"{title}, error"] = f"{matmul.error:.0e}" if matmul else MISSING
        row["Of nnjit's, packing, ms"] = f"{matmuls[NNJIT].packing:.3f}" if NNJIT in matmuls else MISSING
        rows.append(row | {"Over cuBLAS": _speed_up(times, "cuBLAS")})
    caption = f"A {run.sizes.matmul_size}-cubed matrix product: the median (and range) of {ROUNDS} rounds."
    if not run.card.has_tensor_cores:
        caption += " tf32 and bf16 are not run, as they need compute capability 8.0."
    return f"{caption}\n\n{report.table(rows)}"


def _spread(milliseconds: list[float] | None) -> str:
    return report.median_and_range(milliseconds) if milliseconds else MISSING


def _speed_up(times: dict[str, list[float]], peer: str, ours: str = NNJIT) -> str:
    return f"{median(times[peer]) / median(times[ours]):.2f}x" if {peer, ours} <= times.keys() else MISSING
