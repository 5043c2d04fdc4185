"""From a traced net and its weights to an ONNX file."""

import os
from collections.abc import Mapping, Sequence

import numpy as np

from nnjit.errors import FormatError
from nnjit.graph import Graph, placeholder
from nnjit.graph.trace import tracing
from nnjit.io.onnx import file
from nnjit.io.onnx.builder import Body, Tensor
from nnjit.io.onnx.rules import model_body, obstacles
from nnjit.nn.expansion import expanded
from nnjit.nn.modes import Mode
from nnjit.nn.network import Network
from nnjit.support.streams import warn

FLOAT32_ONLY = {
    "AveragePool",
    "Conv",
    "ConvTranspose",
}  # in ONNX Runtime, of the operators that float64 is written with


def export(path: str | os.PathLike[str], network: Network, weights: Mapping[str, np.ndarray]) -> None:
    graph = _for_inference(network)
    if lines := dict.fromkeys(obstacles(graph)):
        raise FormatError("\n- ".join([f"The model cannot be exported to {os.fspath(path)}, because of:", *lines]))
    body = model_body(graph, weights)
    _name(body.inputs, "input", network.lists_inputs)
    _name(body.outputs, "output", network.lists_outputs)
    _warn_of_float64(body)
    file.write(path, body)


def _for_inference(network: Network) -> Graph:
    """The net as written. `Network.apply` would move ReLU away from the convolution that a runtime joins it to."""
    inputs = [placeholder(value.spec) for value in network.graph.inputs]
    with tracing() as trace:
        outputs = expanded(network.graph, inputs, Mode())
    return Graph(inputs, outputs[: network.output_count], trace.effects)


def _name(tensors: Sequence[Tensor], name: str, are_listed: bool) -> None:
    for position, tensor in enumerate(tensors):
        tensor.name = f"{name}_{position}" if are_listed else name


def _warn_of_float64(body: Body) -> None:
    steps = (step for step in body.all_steps() if step.op_type in FLOAT32_ONLY and step.inputs[0].dtype == np.float64)
    if names := dict.fromkeys(step.name for step in steps):
        warn(
            f"The file is valid ONNX, but ONNX Runtime cannot run {', '.join(names)} in float64. For that runtime, "
            "load the weights into a float32 model and export it.",
            stacklevel=4,
        )
