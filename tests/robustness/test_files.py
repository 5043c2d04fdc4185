import errno
import json
import os
import pickle
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save

import nnjit as nj
from nnjit.io.saving import limits
from tests.gpu_rig import run_python
from tests.nets import assert_same, mlp
from tests.robustness.fuzzing import contents, forge


@pytest.fixture
def path(tmp_path):
    mlp(device="reference").save(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_a_kill_during_save_leaves_the_earlier_file(path):
    """The saver stops itself where a limit on file sizes cuts its write short, and is killed there."""
    code = f"""
import os, resource, signal
from tests.nets import mlp
model = mlp(1000, 3, device="reference")
signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGSTOP))
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
model.save({str(path)!r})
"""
    before = path.read_bytes()
    with subprocess.Popen([sys.executable, "-B", "-c", code], cwd=Path(__file__).parents[2]) as saver:
        assert os.WIFSTOPPED(os.waitpid(saver.pid, os.WUNTRACED)[1])
        saver.kill()
    assert saver.returncode == -signal.SIGKILL
    assert [draft.stat().st_size for draft in path.parent.glob(".*.partial")] == [20_000]
    assert path.read_bytes() == before
    (later := mlp(seed=1, device="reference")).save(path)
    assert_same(nj.load(path, device="reference").state_dict(), later.state_dict())


def test_a_full_disk_leaves_the_earlier_file_and_nothing_else(path):
    code = f"""
import resource
from tests.nets import mlp
model = mlp(1000, 3, device="reference")
for room in 0, 100, 20_000:
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
    try:
        model.save({str(path)!r})
    except OSError as error:
        print(error.errno, error.filename)
"""
    before = path.read_bytes()
    assert run_python(code, rig=False).splitlines() == 3 * [f"{errno.EFBIG} {path}"]
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def of_a_type_that_numpy_lacks(_):
    tensor = {"dtype": "F8_E4M3", "shape": [1], "data_offsets": [0, 1]}
    header = json.dumps({"__metadata__": {"nnjit.format": "1"}, "w": tensor}).encode()
    return len(header).to_bytes(8, "little") + header + b"\0"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda good: b"", "is empty"),
        (lambda good: good[:5], "cut off"),
        (lambda good: good[:500], "cut off"),
        (lambda good: good[:-1], "cut off"),
        (lambda good: good + b"\0", "damaged"),
        (lambda good: good[:-1] + bytes([good[-1] ^ 1]), "checksum"),
        (lambda good: good.replace(b"relu", b"selu"), "checksum"),
        (lambda good: pickle.dumps({"weights": [1, 2]}), "not a safetensors file"),
        (lambda good: b"PK\x03\x04" + bytes(100), "not a safetensors file: it starts with b'PK"),
        (lambda good: save({"w": np.ones(2)}), "no nnjit model"),
        (lambda good: re.sub(rb'"nnjit.format":"."', b'"nnjit.format":"9"', good), "in format 9"),
        (of_a_type_that_numpy_lacks, "damaged"),
    ],
)
def test_an_error_names_the_path_and_the_cause(path, damage, cause):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(nj.FormatError, match=f"{re.escape(str(path))} .*{cause}"):
        nj.load(path)


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(nj.FormatError, match="is a pipe"):
        nj.load(tmp_path / "pipe")


def test_what_is_past_a_limit_is_refused_under_a_memory_cap(path):
    description, arrays = contents(path)
    edits = {
        "nodes, and the limit": ('"nodes":[', '"nodes":[' + "{}," * limits.NODES),
        "levels of nesting or more": ('"frozen":[]', '"frozen":' + "[" * limits.NESTING + "]" * limits.NESTING),
        "levels of nesting": ('"frozen":[]', '"frozen":' + "[" * 10**5 + "]" * 10**5),
        "terms in a formula, and": ('"terms":[', '"terms":[' + '["input",0],' * limits.FORMULA_TERMS),
        "1,000,000,000,000 terms": ('"arity":1', f'"arity":{10**12}'),
        "axes in an array": ('"shape":[8,4]', f'"shape":{[1] * (limits.AXES + 1)}'),
        "elements in an array": ('"shape":[8,4]', f'"shape":[{2**32},{2**32}]'),
        "threads, and the limit": ('"threads":null', '"threads":1000000'),
        "bytes of header": ('"frozen":[]', '"frozen":[' + " " * limits.HEADER_BYTES + "]"),
    }
    files = {cause: path.with_name(str(number)) for number, cause in enumerate(edits)}
    for cause, (old, new) in edits.items():
        forge(files[cause], description.replace(old, new), arrays)
    for cause, size in ("cut off or damaged", 0), ("is out of memory", 2**32):  # 4 GiB declared: absent, or a hole
        header = json.dumps({"w": {"dtype": "U8", "shape": [2**32], "data_offsets": [0, 2**32]}}).encode()
        files[cause] = path.with_name(f"declared-{size}")
        files[cause].write_bytes(len(header).to_bytes(8, "little") + header)
        os.truncate(files[cause], 8 + len(header) + size)
    code = f"""
import nnjit as nj
from tests.robustness.fuzzing import cap_memory
nj.load({str(path)!r}, device="reference")
cap_memory(2**27)
for path in {list(map(str, files.values()))}:
    try:
        nj.load(path, device="reference")
    except (nj.FormatError, nj.DeviceError) as error:
        print(error)
"""
    for (cause, file), message in zip(files.items(), run_python(code, rig=False).splitlines(), strict=True):
        assert cause in message
        assert str(file) in message


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"arity":1', '"arity":2'),
        ('"inputs":[0,1,2]', '"inputs":[0,1,2,2]'),
        ('"output_count":1', '"output_count":0'),
        ('"path":"2.bias"', '"path":"0.bias"'),
        ('"columns":[null,null]', '"columns":[]'),
        ('"frozen":[]', '"frozen":["absent"]'),
        ('"prefix":""', '"prefix":1'),
        ('"precision":"full"', '"precision":"half"'),
    ],
)
def test_parts_that_do_not_fit_together_are_refused(path, old, new):
    description, arrays = contents(path)
    forge(path, description.replace(old, new, 1), arrays)
    with pytest.raises(nj.FormatError, match="does not describe a valid model"):
        nj.load(path, device="reference")


def branching(depth):
    def net(x, depth=depth):
        return nj.cond(nj.ops.sum(x) > 0, lambda x: net(x, depth - 1), lambda x: x, x) if depth else -x

    return nj.Model(net, (1,), device="reference")


def test_what_could_not_be_loaded_is_not_saved(path):
    branching(32).save(path)
    with pytest.raises(nj.FormatError, match=r"cannot be saved .* nesting"):
        branching(40).save(path)
    assert nj.load(path, device="reference").predict([[2]]) == -2
