"""Write the folder `release-1`, with release 1. What it has written never changes; new cases may join it.

    mkdir -p build/release-1 && git archive e173f44 nnjit | tar -x -C build/release-1
    PYTHONPATH=build/release-1:. python -P -m tests.compatibility.write

`-P` keeps the checkout's own nnjit from coming first.
"""

import contextlib
import hashlib
import json
import pickle
import sys
import tempfile
from pathlib import Path

import nnjit as nj
from tests.compatibility import models, objects, program
from tests.compatibility.record import FOLDER, pickles, plain

RELEASE_1 = "9d8e52fc427874e0f857d5e5d4341fe63c111dee3a6d8126d12602a4b9c04c1f"  # the digest of its sources
PROTOCOL = 4  # with 5, NumPy's pickles do not open in all of its earlier releases


def digest_of_sources():
    sources = sorted(Path(nj.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def extend(part, names, result_of):
    """Add to a record the names that it lacks, each on a line. `result_of(name)` runs in an empty folder."""
    path = FOLDER / f"{part}.json"
    record = json.loads(path.read_text()) if path.exists() else {}
    for name in names:
        if name not in record:
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                record[name] = plain(result_of(name))
    lines = (f"{json.dumps(name)}: {json.dumps(result, allow_nan=False)}" for name, result in record.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def save_model(name):
    """The behaviour on the CPU is that of the model itself, so that record does not rest on loading."""
    model, path = models.trained(name), FOLDER / f"{name}.safetensors"
    model.save(path)
    return {"cpu": models.behaviour(model), "reference": models.behaviour(nj.load(path, device="reference"))}


def write():
    FOLDER.mkdir(exist_ok=True)
    extend("models", models.MODELS, save_model)
    extend("program", program.PARTS, lambda name: program.PARTS[name]())

    path = FOLDER / "objects.pickle"
    pickled = pickles() if path.exists() else {}

    def pickle_object(name):
        make, use = objects.SAMPLES[name]
        original = make()
        pickled[name] = pickle.dumps(original, PROTOCOL)
        return use(original)

    extend("objects", objects.SAMPLES, pickle_object)
    path.write_bytes(pickle.dumps(pickled, PROTOCOL))


if __name__ == "__main__":
    if digest_of_sources() != RELEASE_1:
        sys.exit(f"{Path(nj.__file__).parent} is not release 1.\n\n{__doc__}")
    write()
