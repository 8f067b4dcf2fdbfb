"""Modules on disk: ordinary MLIR with its signatures in comments, and weights in safetensors files."""
