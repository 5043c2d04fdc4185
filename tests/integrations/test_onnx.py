"""ONNX Runtime reproduces `predict`, from a graph that looks as one written for it would."""

import math

import numpy as np
import onnxruntime
import pytest
from onnx import numpy_helper

import nnjit as nj
from nnjit.nn import layers
from tests.checks import assert_close
from tests.control.nets import Recurrent
from tests.extending.test_decompose import Gate, Gated, Halves
from tests.integrations.onnx_files import Exported, assert_reproduces, session
from tests.nets import assert_same, blobs, cnn, floats, stateful

VECTOR, SEQUENCE, IMAGE = (6,), (4, 9), (4, 7, 6)
both_floats = pytest.mark.parametrize("dtype", ["float32", "float64"])


def built(net, input_shape, **options):
    """With weights and statistics that are not the zeros and ones that hide mistakes."""
    model, random = nj.Model(net, input_shape, **{"device": "reference", "seed": 0} | options), np.random.default_rng(0)
    shifts = {name: random.uniform(0, 0.2, array.shape) for name, array in model.state_dict().items()}
    aliases = model._network.aliases
    model.load_state_dict({name: x + shifts[aliases.get(name, name)] for name, x in model.state_dict().items()})
    return model


# A layer, the shape of a sample, and the operators that it becomes in float32.
ACTIVATIONS = [
    (nj.Identity(), VECTOR, "Identity"),
    (nj.Sigmoid(), VECTOR, "Sigmoid"),
    (nj.Tanh(), VECTOR, "Tanh"),
    (nj.ReLU(), VECTOR, "Relu"),
    (nj.LeakyReLU(), VECTOR, "LeakyRelu"),
    (nj.LeakyReLU(-2.0), VECTOR, "LeakyRelu"),
    (nj.ClippedReLU(0.7), VECTOR, "Clip"),
    (nj.ELU(), VECTOR, "Elu"),
    (nj.ELU(0.3), VECTOR, "Elu"),
    (nj.GELU(), VECTOR, "Gelu"),
    (nj.Softplus(), VECTOR, "Softplus"),
    (nj.Swish(), VECTOR, "Sigmoid Mul"),
]
LAYERS = [
    *ACTIVATIONS,
    (nj.Softmax(), VECTOR, "Softmax"),
    (nj.LogSoftmax(axis=1), IMAGE, "LogSoftmax"),
    (nj.Linear(3), VECTOR, "Gemm"),
    (nj.Linear(3, bias=False), VECTOR, "Gemm"),
    (nj.Linear(3), SEQUENCE, "Transpose MatMul Add"),
    (nj.DiffLinear(3), VECTOR, "Gemm"),
    (nj.Bias(), SEQUENCE, "Add"),
    (nj.Embedding(5, 3), VECTOR, "Less Where Gather"),
    (nj.Conv1d(6, 3, stride=2, padding=1, dilation=2, groups=2), SEQUENCE, "Conv"),
    (nj.Conv1d(2, 4, stride=2, padding="same", bias=False), SEQUENCE, "Conv"),
    (nj.Conv2d(3, 3), IMAGE, "Conv"),
    (nj.Conv2d(4, (2, 4), padding="same", groups=4), IMAGE, "Conv"),
    (nj.Conv2d(3, 4, stride=(2, 3), padding="same", dilation=(1, 2)), IMAGE, "Conv"),
    (nj.ConvTranspose1d(2, 3, stride=2, padding=1, output_padding=1), SEQUENCE, "ConvTranspose"),
    (nj.ConvTranspose2d(4, 2, stride=(2, 3), dilation=(1, 2), bias=False), IMAGE, "ConvTranspose"),
    (nj.Upsample(2), IMAGE, "Resize"),
    (nj.Upsample((3, 2), mode="bilinear"), IMAGE, "Resize"),
    (nj.AdaptiveAvgPool2d((1, None)), IMAGE, "AveragePool"),
    (nj.GroupNorm(2), IMAGE, "Shape Reshape InstanceNormalization Concat Reshape Reshape Mul Reshape Add"),
    (nj.RMSNorm(), SEQUENCE, "Mul GlobalAveragePool Flatten Reshape Add Sqrt Div Mul Mul"),
    (nj.PReLU(), VECTOR, "Greater Mul Where"),
    (nj.MaxPool1d(2, padding="same"), SEQUENCE, "MaxPool"),
    (nj.MaxPool2d(3, stride=2, padding=1), IMAGE, "MaxPool"),
    (nj.AvgPool1d(3, stride=2, padding=1), SEQUENCE, "AveragePool"),
    (nj.AvgPool2d(2, padding="same"), IMAGE, "AveragePool"),
    (nj.GlobalAvgPool(), IMAGE, "GlobalAveragePool Flatten"),
    (nj.BatchNorm(), VECTOR, "BatchNormalization"),
    (nj.BatchNorm(eps=0.1), IMAGE, "BatchNormalization"),
    (nj.LayerNorm(eps=0.1), SEQUENCE, "LayerNormalization"),
    (nj.Dropout(0.5), VECTOR, "Identity"),
    (nj.Standardize(np.arange(6), np.arange(6) / 3), VECTOR, "Sub Div"),
    (nj.Flatten(), IMAGE, "Flatten"),
    (nj.Reshape((-1, 2)), IMAGE, "Reshape"),
    # These are dozens of operators, of which the ones after "..." must be there.
    (nj.MultiheadAttention(1, causal=True), SEQUENCE, "... MatMul Exp"),
    (nj.TransformerEncoderLayer(1, dim_feedforward=4), SEQUENCE, "... MatMul Exp LayerNormalization"),
    *((kind(3, output="sequence"), SEQUENCE, "... Scan") for kind in (nj.LSTM, nj.GRU, nj.RNN)),
]


def test_every_layer_is_tried():
    assert {type(layer).__name__ for layer, *_ in LAYERS} == set(layers.__all__)


@both_floats
@pytest.mark.filterwarnings("ignore:The file is valid ONNX")
@pytest.mark.parametrize(("layer", "shape", "operators"), LAYERS, ids=[repr(layer) for layer, *_ in LAYERS])
def test_a_layer(layer, shape, operators, dtype):
    x = np.arange(42).reshape(7, 6) % 5 if isinstance(layer, nj.Embedding) else floats(7, *shape).astype(dtype)
    model = built(layer, shape, dtype=dtype, input_dtype=x.dtype)
    exported = assert_reproduces(model, x, run=Exported.in_any_runtime)
    if operators.startswith("..."):
        assert dtype == "float64" or set(operators.split()[1:]) <= set(exported.operators)
    else:
        assert dtype == "float64" or exported.operators == operators.split()


@nj.activation
def soft_knee(x, knee=0.0):
    return x if x > knee else math.tanh(x)


@nj.activation
def mish(x):
    return x * math.tanh(math.log1p(math.exp(x)))


@nj.activation
def log_sigmoid(x):
    return math.log(nj.ops.sigmoid(x)) if x > -80 else x


@nj.activation
def staircase(x):
    if abs(x) > 100 or x != x:
        return -1
    return math.floor(x) % 3 if x > 0 and x < 30 else max(x, -2) ** 2


@nj.activation
def constant(x):
    return 2.5


@both_floats
@pytest.mark.parametrize(
    "layer",
    [
        *(layer for layer, *_ in ACTIVATIONS),
        soft_knee(),
        soft_knee(0.6),
        mish(),
        log_sigmoid(),
        staircase(),
        constant(),
    ],
    ids=repr,
)
def test_an_activation_at_the_extremes(layer, dtype):
    """`predict` takes only finite numbers, so the net itself makes infinities and NaN, by dividing by zero."""
    x = np.array([[0, 1e-6, 0.5, 20.5, 89, 1e4, 1, 0]]) * [[1], [-1]]
    inputs = [x.astype(dtype), np.array([[1, 1, 1, 1, 1, 1, 0, 0]] * 2, dtype)]
    model = nj.Model(nj.Sequential(np.divide, layer), [(8,), (8,)], dtype=dtype, device="cpu")
    [actual], allowed = Exported(model.export_onnx)(*inputs), 4 * np.finfo(dtype).eps
    np.testing.assert_allclose(actual, model.predict(inputs), rtol=allowed, atol=allowed, strict=True)


def test_names_and_shapes_are_the_models():
    model = built(nj.Sequential(cnn(), nj.BatchNorm(), nj.Softmax()), (1, 8, 8))
    graph = Exported(model.export_onnx).graph
    assert [node.name for node in graph.node] == [
        *("0.0.0/Conv", "0.0.1/Relu", "0.0.2/MaxPool", "0.1.0/Flatten", "0.1.1/Gemm"),
        *("1/BatchNormalization", "2/Softmax"),
    ]
    weights = {name: array.astype(np.float32) for name, array in model.state_dict().items()}
    assert_same({each.name: numpy_helper.to_array(each) for each in graph.initializer}, weights)
    shapes = {
        each.name: [axis.dim_param or axis.dim_value for axis in each.type.tensor_type.shape.dim]
        for each in (*graph.input, graph.value_info[0], *graph.output)
    }
    assert shapes == {"input": ["batch", 1, 8, 8], "0.0.0/Conv": ["batch", 4, 8, 8], "output": ["batch", 10]}


def test_a_trained_model_before_and_after_a_file(tmp_path):
    model, (x, y) = stateful(), blobs()
    model.fit(x, y, epochs=2, verbose=False)
    exported = assert_reproduces(model, x)
    model.save(tmp_path / "model")
    assert Exported(nj.load(tmp_path / "model", device="cpu").export_onnx).proto == exported.proto


def test_a_model_that_is_split_across_devices(cuda):
    model = nj.Model(cnn(conv_device=cuda, head_device="cpu"), (1, 8, 8), device="cpu", seed=0)
    exported = assert_reproduces(model, floats(7, 1, 8, 8))
    assert Exported(model.to("cpu").export_onnx).proto == exported.proto


@pytest.mark.parametrize(("link", "loss"), [(nj.Softmax(), "cross_entropy"), (nj.Sigmoid(), "binary_cross_entropy")])
def test_a_canonical_link_gives_probabilities(link, loss):
    exported = assert_reproduces(built(nj.Sequential(nj.Linear(3), link), (4,), loss=loss), floats(7, 4))
    assert exported.operators == ["Gemm", type(link).__name__]


class Player(nj.Module):
    def __init__(self):
        self.pieces, self.shared, self.value = nj.Embedding(5, 2), nj.Linear(6), nj.Linear(1)
        self.again = self.shared

    def forward(self, board, pieces, legal, ignored):
        hidden = self.again(self.shared(board) + nj.ops.flatten(self.pieces(pieces)))
        logits = nj.ops.where(legal, hidden * self.parameter("input_0", (), 2.0), -np.inf)
        value = nj.ops.tanh(self.value(hidden))
        return logits, value, value, logits.argmax(1), ~legal, board


def test_several_inputs_and_outputs_of_every_kind_and_shared_weights():
    model = built(Player(), [(6,), (3,), (6,), ()], input_dtype=[None, "uint8", bool, None])
    inputs = floats(7, 6), np.arange(21).reshape(7, 3) % 5, floats(7, 6, seed=1) > -0.5, floats(7)
    graph = assert_reproduces(model, *inputs).graph
    assert [each.name for each in graph.input] == [f"input_{n}" for n in range(4)]
    assert [each.name for each in graph.output] == [f"output_{n}" for n in range(6)]
    assert [list(node.input[1:]) for node in graph.node if node.op_type == "Gemm"][:2] == [
        ["shared.weight", "shared.bias"]
    ] * 2


@pytest.mark.parametrize("index", [-1, 5])
def test_an_index_that_predict_refuses_is_refused(index):
    model, x = built(nj.Embedding(5, 3), (2,), input_dtype="int64"), np.array([[0, index]])
    with pytest.raises(nj.DataError):
        model.predict(x)
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument, match="out of data bounds"):
        Exported(model.export_onnx)(x)


class Evaluator(nj.Module):
    def __init__(self):
        self.first = nj.DiffLinear(4, in_features=9)

    def forward(self, indices, values):
        before = self.first.sparse(indices)
        return before, self.first.update(before, indices[:, ::-1], values)


def test_lists_of_entries():
    model = built(Evaluator(), [(3,), (3,)], input_dtype=["int64", None])
    assert_reproduces(model, np.arange(21).reshape(7, 3) % 10 - 1, floats(7, 3))


class Attention(nj.Module):
    def __init__(self):
        self.norm, self.project = nj.LayerNorm(), nj.Linear(24)

    def forward(self, x):
        q, k, v = self.project(self.norm(x)).reshape(x.shape[0], 5, 3, 2, 4).transpose(2, 0, 3, 1, 4)
        scores = nj.ops.where(np.tri(5, dtype=bool), q @ k.mT / math.sqrt(3), -np.inf)
        mixed = (nj.ops.softmax(scores) @ v).swapaxes(1, 2).reshape(x.shape)
        return x + nj.ops.swish(mixed).clip(-0.1, 0.3)


@both_floats
def test_attention(dtype):
    assert_reproduces(built(Attention(), (5, 8), dtype=dtype), floats(7, 5, 8).astype(dtype))


class Pondering(nj.Module):
    def __init__(self):
        self.step, self.other = nj.Sequential(nj.Linear(4), nj.BatchNorm(), nj.Dropout(0.5), nj.Tanh()), nj.Linear(4)

    def forward(self, x):
        turns, x = nj.while_loop(lambda s: s[0] < x.shape[1] - 1, lambda s: (s[0] + 1, self.step(s[1])), (0, x))
        x = nj.while_loop(lambda x: (x < 100).all(), lambda x: 2 * x + 3, x, max_steps=3) / turns
        return nj.cond(nj.ops.arange(x.shape[0]).max() > 0, self.other, lambda x: x, x)


def over_the_batch(x):
    return nj.scan(lambda total, row: (total + row, total), np.zeros(4, np.float32), x, reverse=True)[1]


def without_rows(x):
    last, doubles = nj.scan(lambda x, _: (2 * x, x), x, length=3)
    same, nothing = nj.scan(lambda x, _: (x + 1, x), x, length=0)
    return last + same + doubles.sum(0) + nothing.sum(0)


@pytest.mark.parametrize(
    ("net", "shape", "operators"),
    [
        (Recurrent(5, 2), (6, 3), {"Scan"}),
        (Pondering(), (4,), {"If", "Loop"}),
        (over_the_batch, (4,), {"Scan"}),
        (without_rows, (4,), {"Scan"}),
    ],
)
def test_branches_and_loops(net, shape, operators):
    exported = assert_reproduces(built(net, shape), floats(7, *shape))
    assert {"If", "Loop", "Scan"} & set(exported.operators) == operators


def test_a_foreign_function_is_exported_as_its_fallback():
    cube = nj.foreign(cpu=lambda x: x**3, fallback=lambda x: x * x * x)
    assert_reproduces(built(nj.Sequential(nj.Linear(3), cube), (4,), device="cpu"), floats(7, 4))


def test_what_onnx_runtime_lacks_in_float64_is_named(tmp_path):
    net = nj.Sequential(nj.Conv2d(2, 3), nj.GELU(), nj.AvgPool2d(2), np.arctan, nj.Linear(2))
    with pytest.warns(UserWarning, match="cannot run 0/Conv, 2/AveragePool in float64") as warned:
        built(net, IMAGE, dtype="float64").export_onnx(tmp_path / "model.onnx")
    assert warned[0].filename == __file__
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented):
        session(tmp_path / "model.onnx")


def test_the_weights_of_a_float64_model_serve_a_float32_one():
    precise, x = built(cnn(), (1, 8, 8), dtype="float64"), floats(3, 1, 8, 8)
    single = nj.Model(cnn(), (1, 8, 8), device="reference")
    single.load_state_dict(precise.state_dict())
    assert_close(Exported(single.export_onnx)(x)[0], precise.predict(x))


def test_an_op_with_no_rule_is_exported_as_its_decomposition():
    def in_a_loop(x):
        return nj.scan(lambda x, _: (sum(Halves()(x)[:2]) / 4, None), x, length=2)[0]

    assert_reproduces(nj.Model(nj.Sequential(Gate(Gated()), in_a_loop), (4,), device="reference"), floats(5, 4))
