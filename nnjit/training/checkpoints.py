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

from nnjit.errors import DataError, FormatError
from nnjit.io.saving.file import checksum, note_in
from nnjit.support.options import listed
from nnjit.training.trainer import Trainable

FIELD = re.compile(r"\{(\w[\w.]*)(?::([^{}]*))?\}")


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
    return json.dumps({"monitor": monitor, "value": value, "seed": subject._seed, "weights": _digest(subject)})


def score_to_beat(pattern: PathPattern, subject: Trainable, monitor: str, sign: int) -> float:
    """The best of `sign` times the monitored value, among the files that are of the run that `subject` continues.

    Those have its seed, if it has trained already; or the seed of a file whose weights it has.
    """
    notes = []
    for path in pattern.existing():
        with suppress(FormatError, OSError, ValueError, LookupError, TypeError):  # it is not one of ours
            if (note := json.loads(note_in(path)))["monitor"] == monitor:
                notes.append((int(note["seed"]), note["weights"], float(note["value"])))
    digest = _digest(subject) if notes else None
    seeds = {seed for seed, weights, _ in notes if weights == digest or (subject._epochs and seed == subject._seed)}
    return max((sign * value for seed, _, value in notes if seed in seeds), default=-math.inf)


def _digest(subject: Trainable) -> str:
    return checksum("", {str(position): array for position, array in enumerate(subject._learnt().values())})
