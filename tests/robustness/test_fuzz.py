import gzip
import hashlib
import io
import json
import random
import struct

import pytest

from nnjit import FormatError
from nnjit.datasets import idx
from tests.gpu_rig import run_python
from tests.nets import blobs, stateful
from tests.saving import sample

SAMPLE = sample.FOLDER / "format-2.safetensors"


def fuzzed(original, folder, device, batch, seeds):
    code = f"""
from tests.nets import blobs
from tests.robustness.fuzzing import fuzz, sample
fuzz({str(original)!r}, {str(folder / "mutant")!r}, {device!r}, {batch}, {seeds})
"""
    outcomes = json.loads(run_python(code, rig=False).splitlines()[-1])
    assert min(outcomes["ran"], outcomes["refused"]) > len(seeds) / 10


def test_a_mutated_model_is_refused_or_runs_safely(tmp_path):
    model = stateful()
    model.train_step(*blobs())
    model.save(tmp_path / "model")
    fuzzed(tmp_path / "model", tmp_path, "cpu", "blobs()", range(80))


@pytest.mark.parametrize("version", [1, 2])
def test_mutations_of_every_op(version, tmp_path):
    fuzzed(sample.FOLDER / f"format-{version}.safetensors", tmp_path, "reference", "sample.batch()", range(100))


@pytest.mark.full
def test_mutations_of_every_op_through_the_kernels(tmp_path):
    fuzzed(SAMPLE, tmp_path, "cpu", "sample.batch()", range(100, 228))


def mangled(content, chance):
    place = chance.randrange(chance.choice([16, len(content)]))  # often in the header
    patch = chance.choice([b"", b"\xff" * 4, bytes(4), chance.randbytes(chance.randrange(1, 5))])
    return content[:place] + patch + content[chance.choice([place, place + 1, place + len(patch), len(content)]) :]


def test_the_idx_reader_gives_the_right_values_or_a_format_error():
    chance, refused = random.Random(0), 0
    values = chance.randbytes(60)
    content = b"\0\0\x08\x03" + struct.pack(">3I", 3, 4, 5) + values
    expected = idx.IdxFile("images", (3, 4, 5), hashlib.sha256(content).hexdigest())
    for _ in range(2000):
        plain = mangled(content, chance)
        for damaged in plain, gzip.compress(plain, mtime=0), mangled(gzip.compress(content, mtime=0), chance):
            try:
                answer = idx.parse(io.BytesIO(damaged), expected, "the mutant").tobytes()
            except FormatError as error:
                refused += "the mutant" in str(error)
            else:
                assert answer == values
    assert refused > 5000


def test_the_idx_reader_stays_under_a_memory_cap(tmp_path):
    header = b"\0\0\x08\x01" + struct.pack(">I", 10)
    (tmp_path / "bomb").write_bytes(gzip.compress(header) + 4096 * gzip.compress(bytes(2**20)))
    (tmp_path / "boast").write_bytes(header[:4] + b"\xff" * 14)
    code = f"""
from pathlib import Path
from nnjit import FormatError
from nnjit.datasets import idx
from tests.robustness.fuzzing import cap_memory
cap_memory(2**24)
for name in "bomb", "boast":
    try:
        idx.read(Path({str(tmp_path)!r}, name), idx.IdxFile("labels", (10,), ""))
    except FormatError as error:
        print(error)
"""
    bomb, boast = run_python(code, rig=False).splitlines()
    assert "longer than the 18 bytes" in bomb
    assert "declares shape (4294967295,)" in boast
