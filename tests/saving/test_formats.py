"""A model saved by any release opens in every later one."""

import json
import pickle

import pytest
from safetensors import safe_open

import nnjit as nj
from nnjit.graph import Op
from nnjit.io.saving.file import FORMAT
from nnjit.io.saving.kinds import KINDS, saved_name
from nnjit.testing.table import ROWS
from tests.saving import sample


def record(version):
    return json.loads((sample.FOLDER / f"format-{version}.json").read_text())


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
@pytest.mark.parametrize("where", ["reference", "cpu"])
def test_the_sample_predicts_and_trains_as_it_did(version, where):
    model = nj.load(sample.FOLDER / f"format-{version}.safetensors", device=where, functions=sample.FUNCTIONS)
    assert sample.behaviour(model) == pytest.approx(record(version)["behaviour"], abs=1e-5)


def test_no_name_of_the_format_has_gone():
    today = sample.vocabulary()
    for kind, names in record(FORMAT)["vocabulary"].items():
        assert set(names) <= set(today[kind]), kind


def test_the_sample_holds_every_op_of_its_format():
    with safe_open(sample.FOLDER / f"format-{FORMAT}.safetensors", "np") as file:
        description = file.metadata()["nnjit.model"]
    ops = [kind for kind in record(FORMAT)["vocabulary"] if kind in KINDS and issubclass(KINDS[kind], Op)]
    assert [kind for kind in ops if f'"{kind}"' not in description] == []


def test_a_file_can_hold_every_op_of_a_forward_pass():
    only_in_steps = {
        "Update",
        "SquaredNorm",
        "TakeBatch",
        "Record",
        "Relayout",
        "Moments",
        "ScatterInPlace",
        "SortEntries",
        "RowNorms",
        "UpdateRows",
    }
    assert {op.__name__ for op in ROWS if not saved_name(op) and "Gradient" not in op.__name__} == only_in_steps


def test_two_ops_cannot_share_a_name():
    with pytest.raises(TypeError, match=r"cannot be saved as 'op\.linear': Linear is"):

        class Impostor(Op, saved_as="op.linear"):
            pass


@pytest.mark.parametrize("path", ["probability.softmax", "probability.log_softmax", "norm.layer_norm"])
def test_a_function_is_found_where_release_1_pickled_it(path):
    module, name = path.split(".")
    assert pickle.loads(f"cnnjit.ops.{module}\n{name}\n.".encode()) is getattr(nj.ops, name)
