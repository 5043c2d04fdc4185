"""Hardware and results, as Markdown."""

from __future__ import annotations

import contextlib
import os
import platform
import re
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.contenders import NNJIT
from benchmarks.race import Result


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def host() -> str:
    processor = platform.processor() or "unknown processor"
    with contextlib.suppress(OSError):
        if name := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            processor = name[1]
    return f"{processor}, {usable_cores()} cores, {platform.system()} {platform.machine()}"


def machine(*peers: str) -> str:
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("nnjit", "numba", "torch", *peers))
    return f"{host()}. Python {platform.python_version()}, {versions}."


def figure(value: float) -> str:
    """Three significant digits, never with an exponent."""
    return np.format_float_positional(value, precision=3, fractional=False, trim="-")


def median_and_range(values: Sequence[float]) -> str:
    return f"{figure(median(values))} ({figure(min(values))}-{figure(max(values))})"


def _times(results: dict[str, Result]) -> dict[str, str]:
    return {f"{name}, ms": f"{median_and_range(r.milliseconds)} {r.variant}".strip() for name, r in results.items()}


def _speed_ups(results: dict[str, Result]) -> dict[str, float]:
    ours = median(results[NNJIT].milliseconds)
    return {name: median(result.milliseconds) / ours for name, result in results.items() if name != NNJIT}


def timings(results: dict[str, Result]) -> dict[str, str]:
    """Columns: each contender's median and range, then each peer's median over nnjit's."""
    return _times(results) | {f"Speed-up over {name}": f"{ratio:.2f}x" for name, ratio in _speed_ups(results).items()}


def standings(results: dict[str, Result]) -> dict[str, str]:
    """Columns: each contender's median and range, then the fastest peer's median over nnjit's."""
    ratio = min(_speed_ups(results).values())
    return _times(results) | {"Over the fastest": f"{ratio:.2f}x"}


def gflops(flops: float, result: Result) -> float:
    return flops / median(result.milliseconds) / 1e6


def losses(results: dict[str, Result]) -> dict[str, str]:
    return {f"Loss, {name}": figure(result.loss) for name, result in results.items()}


def weight_gap(results: dict[str, Result]) -> str:
    return f"{max(result.weight_gap for result in results.values()):.0e}"


def table(rows: Sequence[dict[str, str]]) -> str:
    widths = {heading: max(len(heading), *(len(row[heading]) for row in rows)) for heading in rows[0]}
    headings = {heading: heading for heading in widths}
    rule = {heading: "-" * width for heading, width in widths.items()}
    return "\n".join(
        "| " + " | ".join(row[heading].ljust(width) for heading, width in widths.items()) + " |"
        for row in (headings, rule, *rows)
    )
