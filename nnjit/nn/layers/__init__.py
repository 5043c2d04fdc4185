"""The built-in layers. A layer is a description: input widths are inferred, and the model owns the weights."""

from nnjit.nn.layers.activations import (
    ELU,
    GELU,
    ClippedReLU,
    Identity,
    LeakyReLU,
    LogSoftmax,
    PReLU,
    ReLU,
    Sigmoid,
    Softmax,
    Softplus,
    Swish,
    Tanh,
)
from nnjit.nn.layers.attention import MultiheadAttention, TransformerEncoderLayer
from nnjit.nn.layers.dense import Bias, Embedding, Linear
from nnjit.nn.layers.normalization import BatchNorm, Dropout, GroupNorm, LayerNorm, RMSNorm, Standardize
from nnjit.nn.layers.recurrent import GRU, LSTM, RNN
from nnjit.nn.layers.reshaping import Flatten, Reshape
from nnjit.nn.layers.resizing import AdaptiveAvgPool2d, Upsample
from nnjit.nn.layers.sparse import DiffLinear
from nnjit.nn.layers.spatial import (
    AvgPool1d,
    AvgPool2d,
    Conv1d,
    Conv2d,
    ConvTranspose1d,
    ConvTranspose2d,
    GlobalAvgPool,
    MaxPool1d,
    MaxPool2d,
)

__all__ = [
    "ELU",
    "GELU",
    "GRU",
    "LSTM",
    "RNN",
    "AdaptiveAvgPool2d",
    "AvgPool1d",
    "AvgPool2d",
    "BatchNorm",
    "Bias",
    "ClippedReLU",
    "Conv1d",
    "Conv2d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "DiffLinear",
    "Dropout",
    "Embedding",
    "Flatten",
    "GlobalAvgPool",
    "GroupNorm",
    "Identity",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "MaxPool1d",
    "MaxPool2d",
    "MultiheadAttention",
    "PReLU",
    "RMSNorm",
    "ReLU",
    "Reshape",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Standardize",
    "Swish",
    "Tanh",
    "TransformerEncoderLayer",
    "Upsample",
]
