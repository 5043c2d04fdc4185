"""Models in files: saving and loading, and ONNX."""
