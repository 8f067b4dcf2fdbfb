"""Helpers under the import paths that torch-mlir gives them."""
