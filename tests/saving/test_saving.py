import copy
import dataclasses
import functools
import json
import os
import pickle

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import nnjit as nj
from nnjit.graph import Op
from nnjit.io.saving.file import checksum
from tests.checks import assert_close
from tests.gpu_rig import run_python
from tests.nets import assert_near, assert_same, blobs, cnn, floats, mlp, stateful


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_training_resumes_in_a_new_process_to_identical_bits(path):
    whole, half = stateful(), stateful()
    options = {"validation_split": 0.2, "batch_size": 16, "verbose": False}
    whole.fit(*blobs(), epochs=4, **options)
    half.fit(*blobs(), epochs=2, **options)
    half.save(path)
    code = f"""
import nnjit as nj
from tests.nets import blobs
model = nj.load({str(path)!r}, device="cpu")
model.fit(*blobs(), epochs=2, **{options})
model.save({str(path)!r})
"""
    run_python(code, rig=False)
    assert_same(nj.load(path, device="cpu").state_dict(), whole.state_dict())


def through_file(model, path):
    model.save(path)
    return nj.load(path, device="cpu")


@pytest.mark.parametrize(
    "duplicate",
    [through_file, lambda model, _: pickle.loads(pickle.dumps(model)), lambda model, _: copy.deepcopy(model)],
    ids=["file", "pickle", "deepcopy"],
)
def test_a_duplicate_trains_on_alike_and_apart(duplicate, path):
    model, (x, y) = stateful(threads=3), blobs()
    model.freeze("0", "4")
    model.fit(pd.DataFrame(x, columns=list("abcd")), y, verbose=False)
    model.unfreeze("4")
    other = duplicate(model, path)
    assert other.summary() == model.summary()
    for each in model, other:
        each.fit(x, y, verbose=False)
        each.unfreeze()
        each.fit(x, y, verbose=False)
    assert other.history == model.history
    assert_same(other.state_dict(), model.state_dict())
    with pytest.raises(nj.DataError, match="columns"):
        other.predict(pd.DataFrame(x))


def test_a_file_loads_on_either_device_and_a_named_one_wins(cuda, path):
    model, x = nj.Model(cnn(cuda, "cpu"), (1, 8, 8)), floats(3, 1, 8, 8)
    model.save(path)
    assert nj.load(path).placement == pickle.loads(pickle.dumps(model)).placement == model.placement
    for device in "cpu", cuda, "reference":
        loaded = nj.load(path, device=device)
        assert set(loaded.placement.values()) == {device}
        assert_close(loaded.predict(x), model.predict(x), 1e-6)


def test_a_users_classes_and_maths_are_not_needed(path):
    class Net(nj.Module):
        def __init__(self):
            self.linear, self.bend = nj.Linear(3), nj.activation(lambda x: x if x > 0 else x / 3)()

        def forward(self, x):
            return self.bend(self.linear(x))

    def squared(prediction, target):
        return nj.ops.sum((prediction - target) ** 2, -1)

    signed = nj.optimizer(lambda w, g, lr: w - lr * np.sign(g))
    model = nj.Model(Net(), (4,), loss=squared, optimizer=signed(lambda step: 0.1 / (1 + step)), device="cpu")
    loaded, batch = through_file(model, path), (floats(5, 4), floats(5, 3))
    assert [loaded.train_step(*batch) for _ in range(3)] == [model.train_step(*batch) for _ in range(3)]
    with pytest.raises(nj.FormatError, match=r"functions=\[squared\]"):
        loaded.train_step(floats(5, 4), floats(5, 3) > 0)
    assert nj.load(path, functions=[squared], device="cpu").train_step(floats(5, 4), floats(5, 3) > 0) > 0


@dataclasses.dataclass(frozen=True)
class Times(Op):
    factor: float

    def infer(self, x):
        return x

    def reference(self, x):
        return self.factor * x


def worst(prediction, target):
    return np.abs(prediction - target).max()


def test_ops_and_metrics_are_supplied_by_name(path):
    model = nj.Model(nj.Sequential(Times(3.0)), (1,), loss="mse", metrics=[worst], device="reference")
    model.save(path)
    for given, missing in ([Times], "worst"), ([worst], "Times"):
        with pytest.raises(nj.FormatError, match=rf"functions=\[{missing}\]"):
            nj.load(path, device="reference", functions=given)
    for loaded in nj.load(path, device="reference", functions=[Times, worst]), pickle.loads(pickle.dumps(model)):
        assert loaded.evaluate([1, 2], [3, 2]) == {"loss": 8, "worst": 4}


def test_other_tools_can_read_the_weights(path):
    model = stateful()
    model.train_step(*blobs())
    model.save(path)
    assert_same({name: array for name, array in load_file(path).items() if "/" not in name}, model.state_dict())


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    mlp().save(path)
    before = path.read_bytes()

    def full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        mlp(seed=1).save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_saving_keeps_a_link_and_the_files_permissions(path):
    mlp().save(path)
    path.chmod(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    mlp(seed=1).save(link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o600)
    assert_same(nj.load(path, device="cpu").state_dict(), mlp(seed=1).state_dict())


def test_any_damage_is_a_format_error(path):
    model = stateful()
    model.train_step(*blobs())
    model.save(path)
    content, random = path.read_bytes(), np.random.default_rng(0)
    for place in random.integers(len(content), size=200):
        flipped = content[:place] + bytes([content[place] ^ 1 << random.integers(8)]) + content[place + 1 :]
        for damaged in flipped, content[:place]:
            path.write_bytes(damaged)
            with pytest.raises(nj.FormatError):
                nj.load(path, device="cpu")


def test_files_that_are_no_models(path):
    with pytest.raises(FileNotFoundError):
        nj.load(path)
    save_file(mlp().state_dict(), path)
    with pytest.raises(nj.FormatError, match="load_state_dict"):
        nj.load(path)
    save_file({}, path, {"nnjit.format": "9"})
    with pytest.raises(nj.FormatError, match="Upgrade nnjit"):
        nj.load(path)


def rewritten(path, old, new):
    """The file with an edited description, and a checksum to match."""
    with safe_open(path, "np") as file:
        metadata = file.metadata()
    assert old in metadata["nnjit.model"]
    description, arrays = metadata["nnjit.model"].replace(old, new), load_file(path)
    save_file(arrays, path, metadata | {"nnjit.model": description, "nnjit.sha256": checksum(description, arrays)})
    return path


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"op.linear"', '"os.system"'),
        ('["relu",0]', '["print(1) or relu",0]'),
        ('["input",0]', '["input","0; print(1)"]'),
        ('["input",0]', '["input",5]'),
        ('"kind":"mean"', '"kind":"tofile"'),
        ('"name":"float32"', '"name":"object"'),
        ('"shape":[8,4]', '"shape":[8,400]'),
        ('"shape":[8]', '"shape":[-8]'),
        ('"device":null', '"device":"os"'),
        ('"step":0', '"step":-1'),
        ('"seed"', '"sown"'),
    ],
)
def test_a_description_can_name_only_what_is_known(path, old, new):
    net = nj.Sequential(nj.Linear(8), nj.ReLU(), lambda x: nj.ops.mean(x, 1))
    nj.Model(net, (4,), device="cpu").save(path)
    with pytest.raises(nj.FormatError, match="does not describe a valid model"):
        nj.load(rewritten(path, old, new), device="cpu")


def test_names_in_a_file_stay_out_of_generated_code(path, device):
    model, code = mlp(), '"); raise SystemExit #\n'
    model.save(path)
    loaded = nj.load(rewritten(path, '"name":"relu"', f'"name":{json.dumps(code)}'), device=device)
    assert code in loaded.explain()
    assert_near(loaded.loss_and_gradients(*blobs())[1], model.loss_and_gradients(*blobs())[1])


def test_a_foreign_function_brings_its_fallbacks(path):
    lifted = nj.lift(np.negative)
    chain = nj.foreign(fallback=nj.foreign(fallback=lifted))
    nj.Model(nj.Sequential(lifted, nj.ReLU(), chain), (2,), device="reference").save(path)
    for functions in chain, [chain], [lifted, chain]:
        assert nj.load(path, device="reference", functions=functions).predict([[-1, 2]]).tolist() == [[-1, 0]]
    with pytest.raises(nj.DataError, match="two different things called `negative`"):
        nj.load(path, functions=[chain, lifted, np.negative])


def scaled_error(prediction, target, factor):
    return factor * (prediction - target)


def test_two_losses_of_one_name_stay_apart():
    losses = [functools.partial(scaled_error, factor=factor) for factor in (1, 10)]
    model = nj.Model(lambda x: (x, x), (), loss=losses, device="reference")
    integers = [np.zeros(1, int)] * 2  # which neither loss has been traced for
    assert pickle.loads(pickle.dumps(model)).evaluate([1], integers) == {"loss": 11, "0.loss": 1, "1.loss": 10}
