"""ONNX as MLIR text, in the form that torch-mlir's importer writes: a `torch.operator "onnx.NAME"` for each node."""
