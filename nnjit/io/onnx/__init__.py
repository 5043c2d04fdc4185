"""Models as ONNX files. Importing this package needs `onnx`. See docs/onnx.md."""

from nnjit.io.onnx import arrays, control, formulas, layers, scatter  # noqa: F401 (they fill in the table of rules)
from nnjit.io.onnx.export import export

__all__ = ["export"]
