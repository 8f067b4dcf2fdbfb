"""Names under the import paths that torch-mlir gives its dialects."""
