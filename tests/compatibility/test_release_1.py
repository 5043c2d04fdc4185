"""A program for release 1 keeps working, and what that release saved or pickled opens whole."""

import pickle

import numpy as np
import pytest

import nnjit as nj
from tests.compatibility import models, objects, program
from tests.compatibility.record import FOLDER, assert_repeats, pickles, plain, recorded


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", recorded("models"))
@pytest.mark.parametrize("where", ["reference", "cpu"])
def test_a_saved_model_predicts_and_trains_as_it_did(name, where):
    model = nj.load(FOLDER / f"{name}.safetensors", device=where)
    assert_repeats(models.behaviour(model), recorded("models")[name][where])


@pytest.mark.parametrize("name", recorded("models"))
def test_a_saved_model_loses_nothing_when_it_is_saved_again(name):
    nj.load(FOLDER / f"{name}.safetensors", device="reference").save("again")
    model = nj.load("again", device="reference")
    assert_repeats(models.behaviour(model), recorded("models")[name]["reference"])


@pytest.mark.parametrize("name", recorded("objects"))
def test_a_pickled_object_works_as_it_did(name):
    assert_repeats(objects.SAMPLES[name].use(pickle.loads(pickles()[name])), recorded("objects")[name])


@pytest.mark.parametrize("name", recorded("program"))
def test_the_program_computes_what_it_did(name):
    assert_repeats(program.PARTS[name](), recorded("program")[name])


def test_every_case_has_a_record():
    assert recorded("models").keys() == models.MODELS.keys()
    assert recorded("objects").keys() == objects.SAMPLES.keys() == pickles().keys()
    assert recorded("program").keys() == program.PARTS.keys()


@pytest.mark.parametrize(
    "changed",
    [
        {"small": np.float32([1e-6, 2.001e-6]), "count": 3},
        {"small": np.float64([1e-6, 2e-6]), "count": 3},
        {"small": np.float32([[1e-6, 2e-6]]), "count": 3},
        {"small": np.float32([1e-6, np.nan]), "count": 3},
        {"small": np.float32([1e-6, 2e-6]), "count": 4},
        {"small": np.float32([1e-6, 2e-6])},
    ],
)
def test_the_comparison_sees_a_change(changed):
    with pytest.raises(AssertionError):
        assert_repeats(changed, plain({"small": np.float32([1e-6, 2e-6]), "count": 3}))
