"""The ONNX file: a finished graph as protocol buffers, written whole or not at all."""

import hashlib
import itertools
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from nnjit.backends import host_memory
from nnjit.graph import Size
from nnjit.io.onnx.builder import Body, OnnxNode, Tensor
from nnjit.support.files import write_atomically

OPSET, IR_VERSION = 20, 9  # the first with Gelu
MOST_BYTES = 2**31 - 1  # of a protocol buffer
FRAMING_BYTES = 16  # the most that an array's contents add to one, beyond their own length
LEAST_EXTERNAL_BYTES = 1024  # a runtime needs axes and shapes before it opens any other file
ALIGNMENT = 2**16  # so that a runtime can map the arrays on any system


def write(path: str | os.PathLike[str], body: Body) -> None:
    """Arrays that do not fit go in a second file, which is written first.

    It is named after its contents, so that a graph is never found beside the weights of another export.
    """
    model, arrays = _outline(body)
    size = sum(array.nbytes + FRAMING_BYTES for array in arrays)
    host_memory.require(2 * size, "Exporting this model")
    is_split = model.ByteSize() + size > MOST_BYTES
    external = []
    for initializer, array in zip(model.graph.initializer, arrays, strict=True):
        if is_split and array.nbytes >= LEAST_EXTERNAL_BYTES:
            external.append((initializer, array))
        else:
            initializer.raw_data = _bytes_of(array)
    if not is_split:
        write_atomically(path, model.SerializeToString())
        return
    companion, contents = _moved_out(external, Path(path))
    is_new = not companion.exists()
    write_atomically(companion, contents)
    try:
        write_atomically(path, model.SerializeToString())
    except OSError:
        if is_new:
            companion.unlink()
        raise


def _moved_out(external: list[tuple[onnx.TensorProto, np.ndarray]], path: Path) -> tuple[Path, bytearray]:
    """The second file's path and contents, at which the initializers then point."""
    contents, offsets = bytearray(), []
    for _, array in external:
        contents += bytes(-len(contents) % ALIGNMENT)
        offsets.append(len(contents))
        contents += _bytes_of(array)
    companion = path.with_name(f"{path.name}.{hashlib.sha256(contents).hexdigest()[:16]}.data")
    for (initializer, array), offset in zip(external, offsets, strict=True):
        initializer.data_location = onnx.TensorProto.EXTERNAL
        for key, value in {"location": companion.name, "offset": offset, "length": array.nbytes}.items():
            initializer.external_data.add(key=key, value=str(value))
    return companion, contents


def _bytes_of(array: np.ndarray) -> bytes:
    return array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()


def _outline(body: Body) -> tuple[onnx.ModelProto, list[np.ndarray]]:
    """The model with its initializers still empty, and their arrays."""
    stored = {tensor: tensor.array for step in body.steps for tensor in step.reads if tensor.array is not None}
    names = Names([*body.inputs, *body.outputs, *stored])
    graph = _graph(body, "nnjit", names)
    for tensor, array in stored.items():
        graph.initializer.add(name=names[tensor], data_type=_element_type(array.dtype), dims=array.shape)
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="nnjit")
    return model, list(stored.values())


class Names(dict[Tensor | OnnxNode, str]):
    """A unique name for each tensor and node: its own, with a suffix if that is taken. `first` have priority."""

    def __init__(self, first: Iterable[Tensor]) -> None:
        self._taken: set[tuple[type, str]] = set()
        self._counts: defaultdict[tuple[type, str], Any] = defaultdict(lambda: itertools.count(1))
        for tensor in first:
            self.__missing__(tensor)

    def __missing__(self, asker: Tensor | OnnxNode) -> str:
        kind, name = type(asker), asker.name
        while (kind, name) in self._taken:
            name = f"{asker.name}_{next(self._counts[kind, asker.name])}"
        self._taken.add((kind, name))
        self[asker] = name
        return name


def _graph(body: Body, name: str, names: Names) -> onnx.GraphProto:
    def described(tensors: Iterable[Tensor]) -> list[onnx.ValueInfoProto]:
        return [helper.make_tensor_value_info(names[x], _element_type(x.dtype), _dimensions(x)) for x in tensors]

    inputs, nodes, results = described(body.inputs), [_node(step, names) for step in body.steps], set(body.outputs)
    between = (x for step in body.steps for x in step.outputs if x not in results and hasattr(x, "shape"))
    return helper.make_graph(nodes, name, inputs, described(body.outputs), value_info=described(between))


def _node(step: OnnxNode, names: Names) -> onnx.NodeProto:
    def converted(key: str, attribute: Any) -> Any:
        if isinstance(attribute, Body):
            return _graph(attribute, f"{names[step]}/{key}", names)
        return _element_type(attribute) if isinstance(attribute, np.dtype) else attribute

    inputs, outputs = ([names[tensor] for tensor in tensors] for tensors in (step.inputs, step.outputs))
    attributes = {key: converted(key, attribute) for key, attribute in step.attributes.items()}
    return helper.make_node(step.op_type, inputs, outputs, names[step], **attributes)


def _dimensions(tensor: Tensor) -> list[int | str]:
    return [repr(length) if isinstance(length, Size) else int(length) for length in tensor.shape]


def _element_type(dtype: np.dtype) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype)
