"""ATen graphs to and from MLIR's Torch dialect. Writing needs nothing but PyTorch; reading needs IREE's bindings."""
