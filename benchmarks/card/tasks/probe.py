"""Finding the card."""

import shutil
import subprocess
from typing import NamedTuple

from benchmarks.card.outcome import Outcome, Status
from nnjit import DeviceError, check
from nnjit.backends.devices import open_device


class Card(NamedTuple):
    description: str
    free_bytes: int
    has_tensor_cores: bool  # of the kind that nnjit uses
    checks: list[str]  # their names


def find_card() -> Outcome:
    try:
        gpu = open_device("cuda")
    except DeviceError as error:
        return Outcome(Status.FAILED, str(error))
    if gpu.simulated:
        return Outcome(Status.FAILED, "NUMBA_ENABLE_CUDASIM is set, and Numba's simulator is no card.")
    description = f"{check.describe_gpu(gpu)}. {_describe_driver()}"
    checks = [name for name, _ in check.checks("cuda")]
    return Outcome(
        Status.PASSED, description, Card(description, gpu.free_bytes(), gpu.compute_capability >= (8, 0), checks)
    )


def _describe_driver() -> str:
    from cuda.bindings import driver

    _, version = driver.cuDriverGetVersion()
    release = "of unknown release"
    if shutil.which("nvidia-smi"):  # some containers lack it
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"]
        if (done := subprocess.run(query, stdout=subprocess.PIPE, text=True)).returncode == 0:
            release = done.stdout.strip()
    return f"Driver {release}, for CUDA {version // 1000}.{version % 1000 // 10}"
