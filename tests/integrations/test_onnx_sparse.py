"""A table exports alike whether or not it is sparse."""

import pytest

from tests.integrations.onnx_files import assert_reproduces
from tests.nn.sparse_nets import Bag, Scanned, TwoViews, batch, built


@pytest.mark.parametrize(("kind", "options"), [(Bag, {"padding_idx": 1}), (Scanned, {}), (TwoViews, {})])
def test_a_trained_sparse_table(kind, options):
    model, (x, y) = built(kind, layer={"sparse": True} | options), batch(9)
    model.train_step(x, y)
    assert_reproduces(model, x)
