"""ONNX Runtime with all its graph optimisations, on what `export_onnx` writes."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime

import nnjit as nj
from benchmarks.contenders import Settings
from benchmarks.resnet import ResNet18


def session(model: nj.Model, batch: int, threads: int) -> onnxruntime.InferenceSession:
    """It is told the batch size, so that it can plan for fixed shapes."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.add_free_dimension_override_by_name("batch", batch)
    with tempfile.TemporaryDirectory() as folder:
        model.export_onnx(path := Path(folder, "model.onnx"))
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def resnet18(weights: dict[str, np.ndarray], x: np.ndarray, settings: Settings) -> Callable[[], np.ndarray]:
    model = nj.Model(ResNet18(), x.shape[1:], device="reference")
    model.load_state_dict(weights)
    loaded = session(model, len(x), settings.threads)
    return lambda: loaded.run(None, {"input": x})[0]
