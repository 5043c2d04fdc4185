"""Recurrent layers in ONNX Runtime, at any batch size and number of steps."""

import numpy as np
import pytest

import nnjit as nj
from tests.integrations.onnx_files import Exported, assert_all_close, assert_reproduces
from tests.nets import floats
from tests.nn.test_recurrent import LENGTHS, is_padding, ragged

KINDS = [(nj.LSTM, {}), (nj.GRU, {}), (nj.RNN, {}), (nj.RNN, {"nonlinearity": "relu", "bias": False})]


@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_a_ragged_batch_with_nan_in_its_padding(kind, options):
    model = ragged("reference", kind, num_layers=2, **options)
    exported = Exported(model.export_onnx)
    for steps, lengths in (5, LENGTHS), (8, LENGTHS[:3]), (1, np.array([1])):
        x = floats(len(lengths), steps, 3)
        expected = model.predict([x, lengths])
        x[is_padding(lengths, steps)] = np.nan
        assert_all_close(exported(x, lengths), expected)
    assert all(np.isnan(result).all() for result in exported(floats(2, 4, 3), np.array([-1, 5])))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_in_a_sequential(dtype):
    net = nj.Sequential(nj.GRU(5, output="sequence"), nj.LSTM(4, bidirectional=True, output="last"), nj.Linear(2))
    model = nj.Model(net, (6, 3), dtype=dtype, device="reference", seed=0)
    scans = [
        node for node in assert_reproduces(model, floats(7, 6, 3).astype(dtype)).graph.node if node.op_type == "Scan"
    ]
    assert [len(node.output) for node in scans] == [2, 2, 2]  # h and the outputs, or h and c: nothing for a gradient
