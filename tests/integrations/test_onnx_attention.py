"""Transformers and `x.at` in ONNX Runtime, at any length."""

import numpy as np

import nnjit as nj
from tests.integrations.onnx_files import Exported, assert_all_close
from tests.nets import floats


class Encoder(nj.Module):
    def __init__(self):
        self.block = nj.TransformerEncoderLayer(2, dim_feedforward=6, causal=True)

    def forward(self, x, padding):
        return self.block(x.at[:, 1:, 0].add(1).at[:, -1].set(0), key_padding_mask=padding)


def test_an_encoder_with_padding():
    model = nj.Model(Encoder(), [(None, 4), (None,)], input_dtype=[None, bool], device="reference", seed=0)
    exported = Exported(model.export_onnx)
    for rows, length in (1, 1), (4, 7):
        x, padding = floats(rows, length, 4), np.arange(length) >= np.arange(rows)[:, None]
        assert_all_close(exported(x, padding), [model.predict([x, padding])])
