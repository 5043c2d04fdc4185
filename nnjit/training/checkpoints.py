"""The files of a `Checkpoint`: their names, and the note in each of the score that earned it."""

from __future__ import annotations

import glob
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from nnjit.errors import DataError, FormatError
from nnjit.io.saving.file import checksum, note_in, read_arrays
from nnjit.support.options import listed
from nnjit.training.trainer import Trainable

FIELD = re.compile(r"\{(\w[\w.]*)(?:![rs])?(?::([^{}]*))?\}")
FOREIGN = FormatError, OSError, ValueError, LookupError, TypeError  # from a file that is not a checkpoint


class PathPattern:
    """A path with fields such as "{epoch:02d}", for the `names`. Other braces in a folder that exists are literal."""

    def __init__(self, path: str, names: Iterable[str]) -> None:
        self._path, self._names = path, ["epoch", *names]
        fields = [field for field in FIELD.finditer(path) if field[1] in self._names]
        folder = os.path.dirname(path[: fields[0].start()] if fields else path)
        self.folder = Path(folder)  # the innermost whose name has no field
        for field in FIELD.finditer(path, len(folder)):
            if field[1] not in self._names:
                raise DataError(f"Checkpoint's path has {field[0]}, but `fit` will give only {listed(self._names)}.")

    def at(self, epoch: int, logs: Mapping[str, float]) -> Path:
        values = {**logs, "epoch": epoch + 1}

        def filled(field: re.Match[str]) -> str:
            try:
                return format(values[field[1]], field[2] or "") if field[1] in self._names else field[0]
            except ValueError as error:
                raise DataError(f"Checkpoint cannot fill in {field[0]}: {error}.") from None

        return Path(FIELD.sub(filled, self._path))

    def existing(self) -> Iterator[Path]:
        starred = FIELD.sub(lambda field: "\0" if field[1] in self._names else field[0], self._path)
        found = glob.iglob("*".join(map(glob.escape, starred.split("\0"))), include_hidden=True)
        return (Path(path) for path in found if os.path.isfile(path))


def note_of(subject: Trainable, monitor: str, value: float) -> str:
    run, weights = _identity(subject)
    return json.dumps({"monitor": monitor, "value": value, "run": run, "weights": weights})


def score_to_beat(pattern: PathPattern, subject: Trainable, monitor: str, sign: int) -> float:
    """The best of `sign` times the monitored value, among the files of the runs that `subject` continues.

    That is its own, if it has trained already, and that of any file whose weights it has been found to have.
    """
    notes = []
    for path in pattern.existing():
        with suppress(*FOREIGN):
            if (note := json.loads(note_in(path)))["monitor"] == monitor:
                notes.append((str(note["run"]), note["weights"], float(note["value"])))
    if not notes:
        return -math.inf
    own_run, own_weights = _identity(subject)
    subject._continues |= {run for run, weights, _ in notes if weights == own_weights}
    runs = subject._continues | ({own_run} if subject._epochs else set())
    return max((sign * value for run, _, value in notes if run in runs), default=-math.inf)


def holds_weights_of(path: Path, subject: Trainable) -> bool:
    with suppress(*FOREIGN):
        arrays = read_arrays(path)
        return all(np.array_equal(arrays[name], array) for name, array in subject._learnt().items())
    return False


def _identity(subject: Trainable) -> tuple[str, str]:
    """Hashes of its seed with its weights' shapes, which stand for its run, and of its weights."""
    arrays = {str(position): array for position, array in enumerate(subject._learnt().values())}
    return checksum(repr([subject._seed, *(array.shape for array in arrays.values())]), {}), checksum("", arrays)
