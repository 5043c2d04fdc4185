"""A model with free axes is exported with dynamic ones."""

import pytest

import nnjit as nj
from tests.integrations.onnx_files import Exported, assert_all_close
from tests.sizes.nets import EXPORTABLE, batch


@pytest.mark.parametrize("name", EXPORTABLE)
def test_one_file_serves_every_size(name):
    net, free_shape, shapes = EXPORTABLE[name]
    model = nj.Model(net, free_shape, device="reference", seed=0)
    exported = Exported(model.export_onnx)
    assert "n1" in [axis.dim_param for axis in exported.graph.input[0].type.tensor_type.shape.dim]
    for rows, shape in enumerate(shapes, 1):
        x = batch(shape, rows)
        assert_all_close(exported(*x) if isinstance(x, list) else exported(x), [model.predict(x)])
